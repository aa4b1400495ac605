//! HTTP on the control socket, whose mode admits only its owner and group, and on TCP if the config asks.

mod actors;
mod events;
mod exec;
mod failure;
mod lifecycle;
mod metrics;
pub mod openapi;
mod services;
mod tcp;
mod trace;
mod uploads;
mod work;

use std::{io, sync::Arc, time::Duration};

use async_trait::async_trait;
use axum::{
    Json, Router, middleware,
    routing::{get, post},
};
use berth_actors::{
    model::{Code, Error, Result, User},
    ports::{Duplex, Gate},
    runtime::AddressBook,
    sessions::despite_retirement,
};
use failure::Failure;
use futures_util::FutureExt;
use http::{HeaderMap, Request, Uri, header};
use hyper::{server::conn::http1, service::Service};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
pub use metrics::Histograms;
pub use tcp::TcpPort;
use tokio::net::UnixListener;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::store::Sqlite;

const STRANGERS_HEAD_WITHIN: Duration = Duration::from_secs(30);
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
            let Some((stream, _)) = accepted(self.listener.accept().await).await else { continue };
            let Ok(peer) = stream.peer_cred() else { continue };
            let caller = User { uid: peer.uid(), gid: peer.gid() };
            self.connections.spawn(converse(stream, Some(caller), router.clone(), self.closing.clone()));
        }
    }

    pub async fn drain(&self) {
        self.closing.cancel();
        self.connections.close();
        let _ = tokio::time::timeout(DRAIN_WITHIN, self.connections.wait()).await;
    }
}

/// Every way in to the API.
pub struct Listeners {
    pub control: ControlSocket,
    pub tcp: Option<TcpPort>,
    pub database: Arc<Sqlite>,
    pub histograms: Arc<Histograms>,
}

impl Listeners {
    async fn accept_tcp(&self, router: Router) -> ! {
        let Some(port) = &self.tcp else { std::future::pending().await };
        let router = router.layer(middleware::from_fn_with_state(port.token_file.clone(), tcp::authorize));
        loop {
            let seat = port.seats.clone().acquire_owned().await;
            let Some((stream, _)) = accepted(port.listener.accept().await).await else { continue };
            let _ = stream.set_nodelay(true);
            let conversation = converse(stream, None, router.clone(), self.control.closing.clone());
            self.control.connections.spawn(conversation.map(|()| drop(seat)));
        }
    }
}

#[async_trait]
impl Gate for Listeners {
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
            .route("/v1/sessions/{session}/logs", get(services::logs))
            .route("/v1/uploads", post(uploads::receive))
            .route("/v1/events", get(lifecycle::stream).with_state(self.database.clone()))
            .route("/v1/openapi.json", get(async || Json(openapi::document())))
            .route("/metrics", get(metrics::scrape).with_state((book.clone(), self.histograms.clone())))
            .fallback(no_route)
            .method_not_allowed_fallback(no_route)
            .with_state(book);
        tokio::select! {
            never = self.control.accept(router.clone()) => never,
            never = self.accept_tcp(router) => never,
        }
    }

    fn connections(&self) -> usize {
        self.control.connections.len()
    }
}

/// Running out of descriptors passes, and a restart would not help.
async fn accepted<T>(result: io::Result<T>) -> Option<T> {
    if let Err(error) = &result {
        tracing::warn!(cause = %error, "a client could not be accepted");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    result.ok()
}

/// With no `caller`, the peer is a stranger until a request of its shows the token.
async fn converse(
    stream: impl Duplex + 'static,
    caller: Option<User>,
    router: Router,
    closing: CancellationToken,
) {
    let router = TowerToHyperService::new(router);
    let service = hyper::service::service_fn(move |mut request: Request<_>| {
        if let Some(caller) = caller {
            request.extensions_mut().insert(caller);
        }
        router.call(request)
    });
    let mut http = http1::Builder::new();
    http.auto_date_header(false)
        .timer(TokioTimer::new())
        .header_read_timeout(caller.is_none().then_some(STRANGERS_HEAD_WITHIN));
    let connection = http.serve_connection(TokioIo::new(stream), service);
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
