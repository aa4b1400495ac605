//! HTTP on the control socket. Its mode admits only its owner and group.

mod actors;
mod events;
mod exec;
mod failure;
mod trace;
mod uploads;
mod work;

use std::{io, time::Duration};

use async_trait::async_trait;
use axum::{
    Router,
    routing::{get, post},
};
use berth_actors::{
    model::{Code, Error, Result, User},
    ports::Gate,
    runtime::AddressBook,
    sessions::despite_retirement,
};
use failure::Failure;
use http::{HeaderMap, Request, Uri, header};
use hyper::{server::conn::http1, service::Service};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::net::{UnixListener, UnixStream};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

const JSON_LINES: &str = "application/x-ndjson";
/// How long replies that are on their way get when the daemon exits.
const DRAIN_WITHIN: Duration = Duration::from_millis(500);

pub struct ControlSocket {
    listener: UnixListener,
    connections: TaskTracker,
    closing: CancellationToken,
}

impl ControlSocket {
    pub fn new(listener: std::os::unix::net::UnixListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(listener)?;
        Ok(Self { listener, connections: TaskTracker::new(), closing: CancellationToken::new() })
    }

    /// Answers every request with this error, for as long as it is polled.
    pub async fn refuse(&self, error: Error) -> ! {
        self.accept(Router::new().fallback(async || Failure::from(error))).await
    }

    async fn accept(&self, router: Router) -> ! {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    drop(self.connections.spawn(converse(stream, router.clone(), self.closing.clone())))
                }
                // Running out of descriptors passes, and a restart would not help.
                Err(error) => {
                    tracing::warn!(cause = %error, "a client could not be accepted");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    pub async fn drain(&self) {
        self.closing.cancel();
        self.connections.close();
        let _ = tokio::time::timeout(DRAIN_WITHIN, self.connections.wait()).await;
    }
}

#[async_trait]
impl Gate for ControlSocket {
    async fn serve(&self, book: AddressBook) -> Result<()> {
        let router = Router::new()
            .route("/v1/actors", get(actors::messages))
            .route("/v1/actors/", get(actors::messages))
            .route("/v1/actors/{*path}", get(actors::messages).post(actors::send))
            .route("/v1/sessions/{session}/events", get(events::stream))
            .route("/v1/sessions/{session}/exec", get(exec::tunnel))
            .route("/v1/sessions/{session}/diff", get(work::diff))
            .route("/v1/sessions/{session}/export", post(work::export))
            .route("/v1/trace", get(trace::stream))
            .route("/v1/uploads", post(uploads::receive))
            .fallback(no_route)
            .method_not_allowed_fallback(no_route)
            .with_state(book);
        self.accept(router).await
    }

    fn connections(&self) -> usize {
        self.connections.len()
    }
}

async fn converse(stream: UnixStream, router: Router, closing: CancellationToken) {
    let Ok(peer) = stream.peer_cred() else { return };
    let (caller, router) = (User { uid: peer.uid(), gid: peer.gid() }, TowerToHyperService::new(router));
    let service = hyper::service::service_fn(move |mut request: Request<_>| {
        request.extensions_mut().insert(caller);
        router.call(request)
    });
    let connection =
        http1::Builder::new().auto_date_header(false).serve_connection(TokioIo::new(stream), service);
    let mut connection = std::pin::pin!(connection.with_upgrades());
    if closing.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

async fn no_route(method: http::Method, uri: Uri) -> Failure {
    let hint = "send a message with POST /v1/actors/<path>/<message>";
    Code::UnknownActor.error(format_args!("there is nothing at {method} {}; {hint}", uri.path())).into()
}

fn wants_json_lines(headers: &HeaderMap) -> bool {
    headers.get(header::ACCEPT).is_some_and(|accept| accept == JSON_LINES)
}
