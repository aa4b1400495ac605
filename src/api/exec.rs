//! Joins a client to a worker for one command. The daemon reads none of what passes.

use axum::{
    extract::{Path, Request, State, rejection::PathRejection},
    response::{IntoResponse, Response},
};
use berth_actors::{
    ports::Connection,
    runtime::AddressBook,
    session::{Attach, Attached},
    sessions,
};
use http::{StatusCode, header};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{self, AsyncWriteExt, BufReader};

use super::{Failure, despite_retirement};

pub(super) const PROTOCOL: &str = "berth-exec";
const OUTPUT_BUFFER: usize = 256 << 10;
const INPUT_BUFFER: usize = 64 << 10;

pub(super) async fn tunnel(
    State(book): State<AddressBook>,
    selector: Result<Path<String>, PathRejection>,
    mut request: Request,
) -> Result<Response, Failure> {
    let Path(selector) = selector.map_err(Failure::bad_request)?;
    if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != PROTOCOL) {
        return Err(Failure::bad_request(
            "this needs `Upgrade: berth-exec`; for plain JSON, send the session an `exec` message",
        ));
    }
    let Attached { connection, presence } =
        despite_retirement(|| async { sessions::find(&book, &selector).await?.call(Attach {}).await })
            .await?;
    let upgrade = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        if let Ok(client) = upgrade.await {
            splice(client, connection).await;
        }
        drop(presence);
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(header::CONNECTION, "upgrade"), (header::UPGRADE, PROTOCOL)])
        .into_response())
}

/// Ends with the worker's side, so that a command that stops reading still gets all its output through.
async fn splice(client: Upgraded, worker: Connection) {
    let (from_client, mut to_client) = io::split(TokioIo::new(client));
    let (from_worker, mut to_worker) = io::split(worker);
    let mut from_worker = BufReader::with_capacity(OUTPUT_BUFFER, from_worker);
    let input = async {
        let _ = io::copy_buf(&mut BufReader::with_capacity(INPUT_BUFFER, from_client), &mut to_worker).await;
        let _ = to_worker.shutdown().await;
        std::future::pending().await
    };
    tokio::select! {
        _ = io::copy_buf(&mut from_worker, &mut to_client) => {}
        () = input => {}
    }
}
