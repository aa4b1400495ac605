//! One HTTP proxy request. A connection carries no second one, so none can pass unchecked.

use std::{
    convert::Infallible,
    fmt::Display,
    io,
    net::SocketAddr,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use axum::body::Body;
use berth_actors::network::{Destination, Refusal};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri, Version, header};
use hyper::{body::Incoming, ext::ReasonPhrase, service::service_fn, upgrade::OnUpgrade};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::{TcpStream, UnixStream},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    policy::Policy,
    route::{self, Peer},
    wire,
};

const HEAD_BYTES: usize = 64 << 10;
const HEAD_WITHIN: Duration = Duration::from_secs(30);

/// A response of Berth's own. Its one line is both the status line's reason and the body.
pub struct Answer {
    status: StatusCode,
    line: String,
}

impl Answer {
    fn new(status: StatusCode, line: String) -> Self {
        Self { status, line: line.replace(|letter: char| !letter.is_ascii_graphic(), " ") }
    }

    pub fn forbidden(line: String) -> Self {
        Self::new(StatusCode::FORBIDDEN, line)
    }

    pub fn refused(destination: &Destination, refusal: Refusal, profile: &str) -> Self {
        Self::forbidden(wire::refusal(destination, refusal.explain(destination, profile)))
    }

    pub fn malformed() -> Self {
        let line = "Berth's proxy takes CONNECT HOST:PORT, or a request for a whole http:// URL";
        Self::new(StatusCode::BAD_REQUEST, line.into())
    }

    pub fn unreachable(destination: &Destination, cause: impl Display) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, format!("Berth could not reach {destination}: {cause}"))
    }

    pub fn unavailable(cause: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, format!("Berth's gateway is unavailable: {cause}"))
    }

    pub fn encode(&self) -> String {
        let (status, line, length) = (self.status.as_u16(), &self.line, self.line.len() + 1);
        format!("HTTP/1.1 {status} {line}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{line}\n")
    }

    /// For a connection whose request may still be unread.
    pub async fn send(&self, connection: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
        connection.write_all(self.encode().as_bytes()).await?;
        connection.shutdown().await?;
        tokio::time::timeout(wire::LINGER, wire::drain(connection)).await?
    }

    fn into_response(self) -> Response<Body> {
        let mut response = Response::new(format!("{}\n", self.line).into());
        *response.status_mut() = self.status;
        if let Ok(reason) = ReasonPhrase::try_from(self.line) {
            response.extensions_mut().insert(reason);
        }
        response
    }
}

/// Where a proxy request wants to go.
pub fn destination(method: &Method, uri: &Uri) -> Option<Destination> {
    let default_port = match uri.scheme_str() {
        None if method == Method::CONNECT => None,
        Some("http") if method != Method::CONNECT => Some(80),
        _ => return None,
    };
    Destination::parse(host_and_port(uri)?, default_port)
}

fn host_and_port(uri: &Uri) -> Option<&str> {
    uri.authority()?.as_str().rsplit('@').next()
}

/// What must outlive the response's head.
#[derive(Default)]
struct Exchange {
    tunnel: Option<(OnUpgrade, FarEnd)>,
    _driver: Option<AbortOnDropHandle<hyper::Result<()>>>,
}

enum FarEnd {
    Direct(TcpStream),
    Upgraded(OnUpgrade),
}

#[derive(Clone, Copy)]
pub enum Way<'a> {
    Policy {
        policy: &'a Policy,
        profile: &'a str,
    },
    /// On the caller's own network, where no policy applies.
    Neighbour(SocketAddr),
}

pub async fn serve(connection: UnixStream, policy: &Policy, profile: &str) {
    serve_for(connection, Way::Policy { policy, profile }).await;
}

pub async fn serve_for(connection: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, way: Way<'_>) {
    let kept = Mutex::new(Exchange::default());
    let service = service_fn(|request| async {
        let mut exchange = Exchange::default();
        let mut response = exchange.run(request, way).await.unwrap_or_else(Answer::into_response);
        if exchange.tunnel.is_none() {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        *kept.lock().unwrap_or_else(PoisonError::into_inner) = exchange;
        Ok::<_, Infallible>(response)
    });
    let served = hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_WITHIN)
        .max_buf_size(HEAD_BYTES)
        .preserve_header_case(true)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(connection), service)
        .with_upgrades()
        .await;
    let Exchange { tunnel, _driver } = kept.into_inner().unwrap_or_else(PoisonError::into_inner);
    let (Ok(()), Some((near, far))) = (served, tunnel) else { return };
    let Ok(near) = near.await.map(TokioIo::new) else { return };
    let _ = match far {
        FarEnd::Direct(far) => wire::splice(near, far, |_| {}).await,
        FarEnd::Upgraded(far) => match far.await {
            Ok(far) => wire::splice(near, TokioIo::new(far), |_| {}).await,
            Err(_) => return,
        },
    };
}

impl Exchange {
    async fn run(&mut self, mut request: Request<Incoming>, way: Way<'_>) -> Result<Response<Body>, Answer> {
        let destination = destination(request.method(), request.uri()).ok_or_else(Answer::malformed)?;
        let is_connect = request.method() == Method::CONNECT;
        let scheme = if is_connect { "https" } else { "http" };
        let (connection, peer) = match way {
            Way::Policy { policy, profile } => route::open(policy, profile, &destination, scheme).await?,
            Way::Neighbour(address) => {
                let dialled = route::dial(&[address.ip()], address.port()).await;
                (dialled.map_err(|error| Answer::unreachable(&destination, error))?, Peer::Origin)
            }
        };
        let near = hyper::upgrade::on(&mut request);
        let is_upstream = matches!(peer, Peer::Upstream { .. });
        if is_connect && !is_upstream {
            self.tunnel = Some((near, FarEnd::Direct(connection)));
            return Ok(Response::default());
        }

        let failed = |error: hyper::Error| Answer::unreachable(&destination, error);
        let request = onward(request, &destination, peer).ok_or_else(Answer::malformed)?;
        let (mut sender, driver) = hyper::client::conn::http1::Builder::new()
            .max_buf_size(HEAD_BYTES)
            .preserve_header_case(true)
            .handshake(TokioIo::new(connection))
            .await
            .map_err(failed)?;
        self._driver = Some(AbortOnDropHandle::new(tokio::spawn(driver.with_upgrades())));
        let mut response = sender.send_request(request).await.map_err(failed)?;
        let status = response.status();
        if is_connect && status.is_success() {
            self.tunnel = Some((near, FarEnd::Upgraded(hyper::upgrade::on(response))));
            return Ok(Response::default());
        }
        if is_connect || (is_upstream && status == StatusCode::PROXY_AUTHENTICATION_REQUIRED) {
            return Err(Answer::unreachable(
                &destination,
                format_args!("the upstream proxy answered {status}"),
            ));
        }
        let switching = status == StatusCode::SWITCHING_PROTOCOLS;
        if switching {
            self.tunnel = Some((near, FarEnd::Upgraded(hyper::upgrade::on(&mut response))));
        }
        drop_hop_headers(response.headers_mut(), switching);
        // Otherwise a server could word a refusal in Berth's name.
        response.extensions_mut().remove::<ReasonPhrase>();
        *response.version_mut() = Version::HTTP_11;
        Ok(response.map(Body::new))
    }
}

/// The request as the next hop gets it. It names only the host that was checked.
pub fn onward(request: Request<Incoming>, destination: &Destination, peer: Peer) -> Option<Request<Body>> {
    let (mut head, body) = request.into_parts();
    let is_connect = head.method == Method::CONNECT;
    if is_connect {
        head.headers.clear();
    }
    let upgrading = head.headers.contains_key(header::UPGRADE);
    drop_hop_headers(&mut head.headers, upgrading);
    head.headers.insert(header::HOST, host_and_port(&head.uri)?.parse().ok()?);
    let path =
        head.uri.query().map_or(head.uri.path().into(), |query| format!("{}?{query}", head.uri.path()));
    let target = match peer {
        Peer::Origin => path,
        Peer::Upstream { authorization } => {
            head.headers.extend(authorization.map(|value| (header::PROXY_AUTHORIZATION, value)));
            if is_connect { destination.to_string() } else { format!("http://{destination}{path}") }
        }
    };
    head.uri = target.parse().ok()?;
    Some(Request::from_parts(head, if is_connect { Body::empty() } else { Body::new(body) }))
}

fn drop_hop_headers(headers: &mut HeaderMap, upgrading: bool) {
    let upgrade = headers.get(header::UPGRADE).filter(|_| upgrading).cloned();
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<String> =
        listed.flat_map(|names| names.split(',')).map(|name| name.trim().into()).collect();
    let always = ["connection", "keep-alive", "proxy-connection", "proxy-authorization", "te", "upgrade"];
    for name in listed.iter().map(String::as_str).chain(always) {
        headers.remove(name);
    }
    if let Some(protocol) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}
