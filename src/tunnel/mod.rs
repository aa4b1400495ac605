//! The way in to a port: an HTTP upgrade on a container's socket, and then raw bytes.
//!
//! A session's worker and a stack's relay both serve it, on the caller's `LocalSet`.

pub mod stdio;

use std::{
    convert::Infallible,
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use axum::{
    Json,
    extract::Query,
    response::{IntoResponse, Response},
};
use berth_actors::{
    model::{Code, Error, Result},
    network::Host,
    protocol::{Upstream, VERSION, WorkerStatus},
};
use hickory_resolver::{TokioResolver, proto::rr::Name};
use http::{Request, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::{
    net::{TcpStream, UnixStream},
    task::spawn_local,
    time::timeout,
};

use crate::{gateway::splice, wire::route};

pub const PROTOCOL: &str = "berth-tunnel";
/// Less than the daemon waits for a reply, so that it hears the reason.
const CONNECT_WITHIN: Duration = Duration::from_secs(5);

/// The path and query that ask for a tunnel.
pub fn route_to(Upstream { host, port }: &Upstream) -> String {
    let host = host.as_ref().map(|host| format!("&host={}", utf8_percent_encode(host, NON_ALPHANUMERIC)));
    format!("{}?port={port}{}", route::TUNNEL, host.unwrap_or_default())
}

/// Serves a connection to a container that offers only tunnels. Any other request gets its status.
pub async fn serve(connection: UnixStream) {
    let service = service_fn(|request: Request<Incoming>| async {
        Ok::<_, Infallible>(if request.uri().path() == route::TUNNEL {
            open(request).await.unwrap_or_else(|error| (StatusCode::BAD_GATEWAY, Json(error)).into_response())
        } else {
            Json(WorkerStatus { protocol: Some(VERSION), ..WorkerStatus::default() }).into_response()
        })
    });
    let _ = http1::Builder::new().serve_connection(TokioIo::new(connection), service).with_upgrades().await;
}

/// Connects before it agrees to the upgrade, so that a failure can be explained.
pub async fn open(request: Request<Incoming>) -> Result<Response> {
    let Query(upstream) =
        Query::<Upstream>::try_from_uri(request.uri()).map_err(|error| Code::InvalidRequest.error(error))?;
    let server = (timeout(CONNECT_WITHIN, connect(&upstream)).await)
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
        .map_err(|error| unreachable(upstream.port, &error))?;
    spawn_local(async move {
        if let Ok(client) = hyper::upgrade::on(request).await {
            // Each end learns of a failure from its closed connection.
            let _ = splice(TokioIo::new(client), server, |_| {}).await;
        }
    });
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, PROTOCOL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

async fn connect(Upstream { host, port }: &Upstream) -> io::Result<TcpStream> {
    let addresses = match host {
        Some(name) => resolve(name).await?,
        None => Host::LOCAL_ADDRESSES.into(),
    };
    let mut first_failure = None;
    for address in addresses {
        match TcpStream::connect(SocketAddr::new(address, *port)).await {
            Ok(server) => return server.set_nodelay(true).map(|()| server),
            // A later one may say only that IPv6 is turned off.
            Err(error) => first_failure = first_failure.or(Some(error)),
        }
    }
    Err(first_failure.unwrap_or_else(|| io::Error::other("its host has no address")))
}

/// Nothing is cached, because a service that restarts can get another address.
pub async fn resolve(name: &str) -> io::Result<Vec<IpAddr>> {
    if let Ok(address) = name.parse() {
        return Ok(vec![address]);
    }
    let resolver = TokioResolver::builder_tokio().and_then(|builder| builder.build());
    // The dot keeps the host's search domains out of it. Given as text, it could have no underscore.
    let whole = Name::from_ascii(format!("{name}.")).map_err(io::Error::other)?;
    let found = resolver.map_err(io::Error::other)?.lookup_ip(whole).await;
    Ok(found.map_err(|_| io::Error::other(format!("{name} is not running")))?.iter().collect())
}

fn unreachable(port: u16, error: &io::Error) -> Error {
    Code::UpstreamUnavailable.error(match error.kind() {
        io::ErrorKind::ConnectionRefused => format!("nothing listens on port {port}"),
        _ => format!("can't connect to port {port}: {error}"),
    })
}
