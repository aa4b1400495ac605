//! Sends any message to any actor.

use std::convert::Infallible;

use axum::{
    Extension, Json,
    body::{Body, HttpBody},
    extract::{Path, State, rejection::PathRejection},
    response::{IntoResponse, Response},
};
use berth_actors::{
    limits,
    model::{Code, Progress, ProgressSink, Result, User},
    runtime::{AddressBook, MessageHelp, Origin},
    sessions::locate,
};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture, stream};
use http::{HeaderMap, header};
use serde_json::json;
use tokio::sync::watch;

use super::{Failure, JSON_LINES, despite_retirement, wants_json_lines};

/// The largest prompt with every byte escaped, and room for the rest.
const BODY_BYTES: usize = 6 * limits::PROMPT_BYTES + (1 << 20);

pub(super) async fn messages(
    State(book): State<AddressBook>,
    path: Result<Option<Path<String>>, PathRejection>,
) -> Result<Json<Vec<MessageHelp>>, Failure> {
    let path = path.map_err(Failure::bad_request)?.map(|Path(path)| path).unwrap_or_default();
    Ok(Json(despite_retirement(|| locate(&book, &path)).await?.messages()))
}

pub(super) async fn send(
    State(book): State<AddressBook>,
    Extension(caller): Extension<User>,
    path: Result<Path<String>, PathRejection>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Failure> {
    let Path(path) = path.map_err(Failure::bad_request)?;
    let too_large = || Code::LimitExceeded.error("the message is too large; a prompt's limit is 8 MiB");
    if body.size_hint().lower() > BODY_BYTES as u64 {
        return Err(too_large().into());
    }
    let json = axum::body::to_bytes(body, BODY_BYTES).await.map_err(|_| too_large())?;
    if !wants_json_lines(&headers) {
        let reply = deliver(book, path, json, Origin { caller: Some(caller), progress: None }).await?;
        return Ok(([(header::CONTENT_TYPE, "application/json")], reply).into_response());
    }

    let (sink, (latest, progress)) = (ProgressSink::default(), watch::channel(None));
    sink.listen(move |progress| drop(latest.send_replace(Some(progress.clone()))));
    let reply = deliver(book, path, json, Origin { caller: Some(caller), progress: Some(sink) }).boxed();
    let lines = stream::unfold(Some((reply, progress)), next_line);
    Ok(([(header::CONTENT_TYPE, JSON_LINES)], Body::from_stream(lines)).into_response())
}

async fn deliver(book: AddressBook, path: String, json: Bytes, origin: Origin) -> Result<String> {
    let (actor, message) = path.rsplit_once('/').unwrap_or(("", &path));
    despite_retirement(|| async { locate(&book, actor).await?.send(message, &json, origin.clone()).await })
        .await
}

type Awaited = Option<(BoxFuture<'static, Result<String>>, watch::Receiver<Option<Progress>>)>;

async fn next_line(awaited: Awaited) -> Option<(Result<String, Infallible>, Awaited)> {
    let (mut reply, mut progress) = awaited?;
    tokio::select! {
        biased;
        Ok(()) = progress.changed() => {
            let line = format!("{}\n", json!({ "progress": *progress.borrow_and_update() }));
            Some((Ok(line), Some((reply, progress))))
        }
        reply = &mut reply => match reply {
            Ok(reply) => Some((Ok(format!("{{\"reply\":{reply}}}\n")), None)),
            Err(error) => Some((Ok(format!("{}\n", json!({ "error": error }))), None)),
        },
    }
}
