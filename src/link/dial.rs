//! HTTP requests to a worker's socket.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use berth_actors::model::{Code, Error, Result};
use bytes::Bytes;
use http::{StatusCode, header};
use reqwest::{Client, RequestBuilder, Response, Upgraded};
use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::unavailable;
use crate::{chaos::crash, socket::PinnedSocket, wire};

const DEADLINE: Duration = Duration::from_secs(10);
const REPLY_BYTES: usize = 64 << 10;

pub enum Failure {
    Unreachable(String),
    /// No reply by the deadline.
    Silent,
    Refused(Error),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Unreachable(cause) => unavailable(cause),
            Failure::Silent => unavailable(format_args!("no reply in {DEADLINE:?}")),
            Failure::Refused(error) => error,
        }
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        Self::Unreachable(anyhow::Error::new(error).root_cause().to_string())
    }
}

pub struct Dialer {
    pub run_dir: PathBuf,
    line: Mutex<Option<Arc<Line>>>,
}

/// Kept-alive connections to one socket file.
struct Line {
    client: Client,
    /// The client's address is valid only while this is open.
    _socket: PinnedSocket,
}

pub fn url(route: &str) -> String {
    format!("http://worker{route}")
}

impl Dialer {
    pub fn new(run_dir: PathBuf) -> Self {
        Self { run_dir, line: Mutex::default() }
    }

    pub async fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T, Failure> {
        in_time(async { reply(self.send(|client| client.get(url(route))).await?).await }).await
    }

    pub async fn post<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        let body = Bytes::from(serde_json::to_vec(body).expect("a request is plain data"));
        let request = |client: &Client| {
            client.post(url(route)).header(header::CONTENT_TYPE, "application/json").body(body.clone())
        };
        let point = crash::Point::before(|| Some(format!("worker: {route}")));
        let replied = in_time(async { reply(self.send(request).await?).await }).await;
        point.after();
        Ok(replied?)
    }

    pub async fn tell(&self, route: &str, body: &impl Serialize) -> Result<()> {
        self.post(route, body).await.map(|IgnoredAny| ())
    }

    pub async fn upgrade(&self, route: &str, protocol: &str) -> Result<Upgraded, Failure> {
        let request = |client: &Client| {
            client.post(url(route)).header(header::CONNECTION, "upgrade").header(header::UPGRADE, protocol)
        };
        in_time(async { Ok(self.send(request).await?.upgrade().await?) }).await
    }

    /// Sends a request with no deadline, and returns the response if it is a success.
    pub async fn send(&self, request: impl Fn(&Client) -> RequestBuilder) -> Result<Response, Failure> {
        let known = self.line().clone();
        if let Some(line) = known {
            match request(&line.client).send().await {
                // Nothing was sent, and the worker may have bound a new socket.
                Err(error) if error.is_connect() => {}
                response => return accepted(response?).await,
            }
        }
        let line = self.open_line()?;
        accepted(request(&line.client).send().await?).await
    }

    fn open_line(&self) -> Result<Arc<Line>, Failure> {
        let socket = PinnedSocket::open(&self.run_dir.join(wire::SOCKET))
            .map_err(|error| Failure::Unreachable(format!("its socket: {error}")))?;
        let client = Client::builder()
            .unix_socket(socket.address())
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .pool_idle_timeout(None)
            .pool_max_idle_per_host(2)
            .build()?;
        Ok(self.line().insert(Arc::new(Line { client, _socket: socket })).clone())
    }

    fn line(&self) -> MutexGuard<'_, Option<Arc<Line>>> {
        self.line.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn in_time<T>(call: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    tokio::time::timeout(DEADLINE, call).await.unwrap_or(Err(Failure::Silent))
}

async fn accepted(response: Response) -> Result<Response, Failure> {
    if response.status().is_success() || response.status() == StatusCode::SWITCHING_PROTOCOLS {
        return Ok(response);
    }
    let Error { code, message, .. } = reply(response).await?;
    // A worker has no say in codes that would make the daemon act on something else.
    let code = match code {
        Code::InvalidRequest
        | Code::LimitExceeded
        | Code::StoreFailed
        | Code::UnknownMessage
        | Code::UpstreamUnavailable => code,
        _ => Code::WorkerUnavailable,
    };
    Err(Failure::Refused(code.error(wire::one_line(&message))))
}

async fn reply<T: DeserializeOwned>(mut response: Response) -> Result<T, Failure> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > REPLY_BYTES {
            return Err(Failure::Refused(unavailable("its reply is too large")));
        }
        body.extend_from_slice(&chunk);
    }
    serde_json::from_slice(&body)
        .map_err(|error| Failure::Refused(unavailable(format_args!("its reply is malformed: {error}"))))
}
