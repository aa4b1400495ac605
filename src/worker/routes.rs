//! The worker's HTTP interface.

use std::{convert::Infallible, rc::Rc};

use axum::{
    Json,
    body::Body,
    response::{IntoResponse, Response},
};
use berth_actors::{
    limits::PROMPT_BYTES,
    model::{Code, Result},
    protocol::{Admission, StartTurn},
};
use http::{Method, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::{net::UnixStream, task::spawn_local};

use super::{Worker, events, exec};
use crate::wire::{self, Ack, route};

/// JSON can take six bytes for one of the prompt's.
const REQUEST_BYTES: usize = 6 * PROMPT_BYTES + (4 << 20);

type Request = http::Request<Incoming>;

pub async fn serve(worker: Rc<Worker>, connection: UnixStream) {
    let service = service_fn(|request| async {
        Ok::<_, Infallible>(answer(&worker, request).await.unwrap_or_else(|error| {
            let status = match error.code {
                Code::StoreFailed => StatusCode::INSUFFICIENT_STORAGE,
                Code::UnknownMessage => StatusCode::NOT_FOUND,
                _ => StatusCode::BAD_REQUEST,
            };
            (status, Json(error)).into_response()
        }))
    });
    // A broken connection is the daemon's to notice and make again.
    let _ = http1::Builder::new().serve_connection(TokioIo::new(connection), service).with_upgrades().await;
}

async fn answer(worker: &Rc<Worker>, request: Request) -> Result<Response> {
    if request.headers().contains_key(header::UPGRADE) {
        worker.installer.note_company();
    }
    Ok(match (request.method(), request.uri().path()) {
        (&Method::GET, route::HEALTH) => Json(()).into_response(),
        (&Method::GET, route::STATUS) => Json(worker.status()).into_response(),
        (&Method::POST, route::TURNS) => {
            Json(start_turn(worker, read(request).await?).await?).into_response()
        }
        (&Method::POST, route::INSTALL) => {
            worker.installer.consider(read(request).await?).await?;
            Json(worker.status()).into_response()
        }
        (&Method::POST, route::INTERRUPT_INSTALL) => {
            worker.installer.interrupt();
            Json(()).into_response()
        }
        (&Method::POST, route::INTERRUPT) => {
            Json(worker.agents.interrupt(read(request).await?)?).into_response()
        }
        (&Method::POST, route::ANSWER) => {
            worker.agents.answer(read(request).await?);
            Json(()).into_response()
        }
        (&Method::POST, route::KILL) => {
            worker.agents.kill(read(request).await?);
            Json(()).into_response()
        }
        (&Method::POST, route::ACK) => {
            worker.spool.acknowledge(read::<Ack>(request).await?.seq);
            Json(()).into_response()
        }
        (&Method::POST, route::TUNNEL) => crate::tunnel::open(request).await?,
        (&Method::GET, route::EVENTS) => {
            let after = last_event_id(&request)?;
            worker.spool.acknowledge(after);
            let frames = events::follow(worker.spool.clone(), after, worker.heartbeat);
            ([(header::CONTENT_TYPE, "text/event-stream")], frames).into_response()
        }
        (&Method::POST, route::EXEC) => {
            spawn_local(upgrade_to_exec(worker.clone(), request));
            let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, wire::exec::PROTOCOL)];
            (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
        }
        (method, path) => {
            return Err(Code::UnknownMessage.error(format_args!(
                "this worker has no {method} {path}: restart the session to update it"
            )));
        }
    })
}

async fn start_turn(worker: &Worker, mut turn: StartTurn) -> Result<Admission> {
    if let Some(plan) = turn.install.take().filter(|_| !worker.agents.knows(&turn.key)) {
        worker.installer.consider(plan).await?;
    }
    if worker.installer.is_running() && !worker.agents.knows(&turn.key) {
        return Ok(Admission::Busy);
    }
    worker.installer.note_company();
    worker.agents.start(turn)
}

async fn upgrade_to_exec(worker: Rc<Worker>, request: Request) {
    if let Ok(upgraded) = hyper::upgrade::on(request).await
        && let Ok(parts) = upgraded.downcast::<TokioIo<UnixStream>>()
    {
        exec::serve(&worker, parts.io.into_inner(), parts.read_buf).await;
    }
}

async fn read<T: DeserializeOwned>(request: Request) -> Result<T> {
    let body = axum::body::to_bytes(Body::new(request.into_body()), REQUEST_BYTES)
        .await
        .map_err(|error| Code::InvalidRequest.error(format_args!("can't read the request: {error}")))?;
    serde_json::from_slice(&body)
        .map_err(|error| Code::InvalidRequest.error(format_args!("the request is malformed: {error}")))
}

fn last_event_id(request: &Request) -> Result<u64> {
    let Some(id) = request.headers().get("last-event-id") else { return Ok(0) };
    (id.to_str().ok().and_then(|id| id.parse().ok()))
        .ok_or_else(|| Code::InvalidRequest.error("Last-Event-ID must be a sequence number"))
}
