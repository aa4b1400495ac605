//! One client's connection. Each request is routed anew, since a reverse proxy sends many hosts' down one.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use axum::{
    body::{Body, HttpBody},
    response::Response,
};
use futures_util::FutureExt;
use http::{HeaderMap, HeaderValue, Request, StatusCode, Version, header, uri::Authority};
use hyper::{
    body::Incoming,
    client::conn::http1::{self as upstream, SendRequest},
    server::conn::http1,
    service::service_fn,
    upgrade::{self, OnUpgrade},
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{copy, split},
    net::TcpStream,
    sync::OwnedSemaphorePermit,
    time::timeout,
};

use super::{Dial, Route, Shared, disguise, lock, page::Page};

/// `Transfer-Encoding` stays, because hyper frames each side's body by it.
const HOP_BY_HOP: [&str; 5] = ["connection", "keep-alive", "proxy-connection", "te", "upgrade"];

struct Client {
    shared: Arc<Shared>,
    dial: Dial,
    /// The connection that served its last request.
    kept: Mutex<Option<Line>>,
    _seat: OwnedSemaphorePermit,
}

/// A connection to a server.
struct Line {
    route: Arc<Route>,
    sender: SendRequest<Body>,
    seat: Arc<OwnedSemaphorePermit>,
}

pub async fn converse(stream: TcpStream, seat: OwnedSemaphorePermit, shared: Arc<Shared>, dial: Dial) {
    let _ = stream.set_nodelay(true);
    let _ = rustix::net::sockopt::set_socket_keepalive(&stream, true);
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(shared.limits.head_within).preserve_header_case(true);
    let client = Arc::new(Client { shared, dial, kept: Mutex::default(), _seat: seat });
    let service = service_fn(|request: Request<Incoming>| {
        let (client, method) = (client.clone(), request.method().clone());
        async move {
            Ok::<_, Infallible>(client.relay(request).await.unwrap_or_else(|page| page.answering(&method)))
        }
    });
    let _ = server.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}

impl Client {
    async fn relay(self: Arc<Self>, mut request: Request<Incoming>) -> Result<Response, Page> {
        let host = host_of(&request).ok_or(Page::Unknown)?;
        // The rest of the name is whatever led here, be it a tunnel or a proxy.
        let label = host.split('.').next().unwrap_or_default();
        let route = lock(&self.shared.routes).get(label).cloned().ok_or(Page::Unknown)?;
        let port = route.passage.endpoint.port.get();

        *request.uri_mut() = request.uri().path_and_query().cloned().ok_or(Page::NotAPath)?.into();
        *request.version_mut() = Version::HTTP_11;
        let upgrading = keep_end_to_end(request.headers_mut()).then(|| upgrade::on(&mut request));
        if !route.passage.keep_host {
            disguise::request(request.headers_mut(), &host, port);
        }

        let exchange =
            timeout(self.shared.limits.answer_within, self.exchange(&route, request.map(Body::new)));
        let exchanged = route.revoked.run_until_cancelled(exchange).await.ok_or(Page::Unknown)?;
        let (mut response, line) = exchanged.map_err(|_| Page::Silent)??;
        *response.version_mut() = Version::HTTP_11;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let ours =
                upgrading.ok_or_else(|| Page::dead(&route.passage, "it switched protocols unasked"))?;
            tokio::spawn(self.join(ours, upgrade::on(&mut response), line));
        } else {
            strip_hop_by_hop(response.headers_mut());
            *lock(&self.kept) = Some(line);
        }
        if !route.passage.keep_host {
            disguise::response(response.headers_mut(), port);
        }
        Ok(response.map(Body::new))
    }

    async fn exchange(
        &self,
        route: &Arc<Route>,
        mut request: Request<Body>,
    ) -> Result<(Response<Incoming>, Line), Page> {
        let broken = |error: hyper::Error| {
            Page::dead(&route.passage, format_args!("it gave no HTTP answer ({error})"))
        };
        let kept = lock(&self.kept).take().filter(|line| Arc::ptr_eq(&line.route, route));
        if let Some(mut line) = kept
            && line.sender.ready().await.is_ok()
        {
            // A server may close an idle connection just as a request is on its way.
            let spare = repeatable_copy(&request);
            match line.sender.try_send_request(request).await {
                Ok(response) => return Ok((response, line)),
                Err(mut error) => {
                    request = error.take_message().or(spare).ok_or_else(|| broken(error.into_error()))?;
                }
            }
        }
        let seat = Arc::new(route.seats.clone().try_acquire_owned().map_err(|_| Page::Crowded)?);
        let connection = (self.dial)(route.passage.clone()).await;
        let connection = TokioIo::new(connection.map_err(|error| Page::unreachable(&route.passage, error))?);
        let handshake = upstream::Builder::new().preserve_header_case(true).handshake(connection);
        let (mut sender, driver) = handshake.await.map_err(broken)?;
        let (driver, held) = (driver.with_upgrades().boxed(), seat.clone());
        tokio::spawn(route.revoked.clone().run_until_cancelled_owned(driver).map(|_| drop(held)));
        let response = sender.send_request(request).await.map_err(broken)?;
        Ok((response, Line { route: route.clone(), sender, seat }))
    }

    /// Carries raw bytes until either side ends, so that neither can hold the other's seat.
    async fn join(self: Arc<Self>, client: OnUpgrade, server: OnUpgrade, line: Line) {
        let carry = async {
            let Ok((client, server)) = tokio::try_join!(client, server) else { return };
            let (mut from_client, mut to_client) = split(TokioIo::new(client));
            let (mut from_server, mut to_server) = split(TokioIo::new(server));
            tokio::select! {
                _ = copy(&mut from_client, &mut to_server) => {}
                _ = copy(&mut from_server, &mut to_client) => {}
            }
        };
        line.route.revoked.run_until_cancelled(carry).await;
        drop(line.seat);
    }
}

fn host_of(request: &Request<Incoming>) -> Option<String> {
    let authority = Authority::try_from(request.headers().get(header::HOST)?.as_bytes()).ok()?;
    Some(authority.host().to_ascii_lowercase())
}

fn repeatable_copy(request: &Request<Body>) -> Option<Request<Body>> {
    if !request.method().is_idempotent() || !request.body().is_end_stream() {
        return None;
    }
    let mut copy = Request::new(Body::empty());
    (*copy.method_mut(), *copy.uri_mut()) = (request.method().clone(), request.uri().clone());
    *copy.headers_mut() = request.headers().clone();
    Some(copy)
}

/// Leaves a request's wish for an upgrade in place, and says whether it has one.
fn keep_end_to_end(headers: &mut HeaderMap) -> bool {
    let protocol = headers.get(header::UPGRADE).cloned();
    let wished = strip_hop_by_hop(headers).iter().any(|option| option == "upgrade");
    let Some(protocol) = protocol.filter(|_| wished) else { return false };
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, protocol);
    true
}

/// Gives the options that `Connection` named.
fn strip_hop_by_hop(headers: &mut HeaderMap) -> Vec<String> {
    let options: Vec<_> = (headers.get_all(header::CONNECTION).iter())
        .flat_map(|value| value.to_str().unwrap_or_default().split(','))
        .map(|option| option.trim().to_ascii_lowercase())
        .collect();
    for name in options.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    options
}
