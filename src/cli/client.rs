//! Requests to the daemon, repeated through its restarts where that is safe.

use std::{cell::Cell, fs::File, marker::PhantomData, os::fd::AsRawFd, time::Duration};

use berth_actors::{
    model::{Code, Error, Progress, Remote, Result},
    runtime::{MessageHelp, Public},
    session::{SessionView, Show},
};
use bytes::Bytes;
use futures_util::TryFutureExt;
use http::{StatusCode, header};
use reqwest::{RequestBuilder, Response, Upgraded};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::io::ReaderStream;

use super::{
    console::Console,
    lines::Splitter,
    progress::Meter,
    reach::{Setback, Sockets},
    route::{self, ActorPath, Session},
};
use crate::wire;

const JSON_LINES: &str = "application/x-ndjson";
/// The daemon enforces each message's deadline, so this much more passes only if it is frozen.
const GRACE: Duration = Duration::from_secs(10);

pub struct Client {
    sockets: Sockets,
    console: Console,
    said_waiting: Cell<bool>,
}

/// A reply as the daemon wrote it.
pub struct Answer<T>(Box<RawValue>, PhantomData<T>);

#[derive(Deserialize)]
struct ReplyLine {
    progress: Option<Progress>,
    error: Option<Error>,
    #[serde(default, deserialize_with = "even_if_null")]
    reply: Option<Box<RawValue>>,
}

fn even_if_null<'de, D: serde::Deserializer<'de>>(json: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(json).map(Some)
}

/// When to make a request again.
#[derive(Clone, Copy, PartialEq)]
pub enum Retry {
    Never,
    /// Only if it is certain that the actor never saw it.
    IfUnseen,
    ForAMinute,
    ForEver,
}

/// The attempts at one request.
pub struct Attempts {
    retry: Retry,
    failing_since: Option<Instant>,
}

impl<T: DeserializeOwned> Answer<T> {
    pub fn json(&self) -> &str {
        self.0.get()
    }

    pub fn parse(&self) -> Result<T> {
        decode(self.json().as_bytes())
    }
}

pub fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| {
        Code::Internal.error(format_args!(
            "can't understand the daemon: {error}; if Berth was upgraded, restart the daemon"
        ))
    })
}

impl Retry {
    fn allows(self, setback: &Setback, failing_for: Duration) -> bool {
        let perhaps_seen = match setback {
            Setback::Unsent | Setback::Refused(Error { code: Code::ActorStopped, .. }) => false,
            Setback::Lost | Setback::Refused(Error { code: Code::ActorRestarted, .. }) => true,
            Setback::Refused(error) => return self == Self::ForEver && error.is_transient(),
        };
        let in_time = failing_for < Duration::from_secs(60);
        match self {
            Self::Never => false,
            Self::IfUnseen => in_time && !perhaps_seen,
            Self::ForAMinute => in_time,
            Self::ForEver => true,
        }
    }
}

impl Attempts {
    pub fn new(retry: Retry) -> Self {
        Self { retry, failing_since: None }
    }

    pub fn made_progress(&mut self) {
        self.failing_since = None;
    }

    /// Returns when it is time for the next attempt, or fails if there is to be none.
    pub async fn pause(&mut self, setback: Setback, client: &Client) -> Result<()> {
        let failing_for = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        if !self.retry.allows(&setback, failing_for) {
            return Err(setback.into());
        }
        let is_outage = matches!(setback, Setback::Unsent) || failing_for > Duration::from_secs(2);
        if is_outage && !client.said_waiting.replace(true) {
            client.console.note("waiting for the daemon to come back; sessions keep running without it");
        }
        sleep((failing_for / 4).clamp(Duration::from_millis(10), Duration::from_millis(500))).await;
        Ok(())
    }
}

impl Client {
    pub fn new(console: Console) -> Result<Self> {
        Ok(Self { sockets: Sockets::new()?, console, said_waiting: Cell::new(false) })
    }

    pub fn has_daemon(&self) -> Result<bool> {
        self.sockets.any_listens()
    }

    /// Sends a message that is safe to repeat.
    pub async fn send<M: Public>(&self, to: &ActorPath, message: &M) -> Result<M::Reply> {
        self.ask(to, message, Retry::ForAMinute).await?.parse()
    }

    pub async fn ask<M: Public>(
        &self,
        to: &ActorPath,
        message: &M,
        retry: Retry,
    ) -> Result<Answer<M::Reply>> {
        let json = serde_json::to_vec(message).map_err(|error| Code::InvalidRequest.error(error))?;
        let (url, json) = (to.message_url(M::NAME)?, Bytes::from(json));
        let attempt = async || {
            let reply = timeout(M::DEADLINE + GRACE, self.post(&url, json.clone())).await;
            reply
                .map_err(|_| Code::Timeout.error("the daemon doesn't reply; check its log, or restart it"))?
        };
        self.persist(retry, attempt).await
    }

    /// Sends any message, once.
    pub async fn ask_by_name(
        &self,
        to: &ActorPath,
        name: &str,
        json: Bytes,
    ) -> Result<Answer<serde_json::Value>> {
        Ok(self.post(&to.message_url(name)?, json).await?)
    }

    /// A name can pass to another session, so a command that makes several requests goes on by id.
    pub async fn look_up(&self, selector: &str) -> Result<SessionView> {
        self.send(Session::parse(selector)?.actor(), &Show {}).await
    }

    pub async fn messages(&self, of: &ActorPath) -> Result<Answer<Vec<MessageHelp>>> {
        let attempt = async || Ok(self.request(|http| http.get(of.url())).await?.bytes().await?);
        Ok(Answer(decode(&self.persist(Retry::ForAMinute, attempt).await?)?, PhantomData))
    }

    pub async fn events(&self, of: &Session, since: u64, follow: bool) -> Result<Response, Setback> {
        self.request(|http| http.get(of.events_url(since, follow)).header(header::ACCEPT, JSON_LINES)).await
    }

    /// One attempt at a response that has no end.
    pub async fn stream(&self, url: &str) -> Result<Response, Setback> {
        self.request(|http| http.get(url)).await
    }

    /// A response with bulk in its body, to a request that is safe to repeat.
    pub async fn download(&self, request: impl Fn(&reqwest::Client) -> RequestBuilder) -> Result<Response> {
        self.persist(Retry::ForAMinute, async || self.request(&request).await).await
    }

    /// Asking again is safe, because the command itself goes over the connection that this returns.
    pub async fn exec_connection(&self, to: &Session) -> Result<Upgraded> {
        self.persist(Retry::ForAMinute, async || self.upgrade_to_exec(to).await).await
    }

    /// For a terminal that was cut off. It waits for the daemon however long, and wakes nothing.
    pub async fn exec_connection_if_awake(&self, to: &Session) -> Result<Upgraded> {
        let url = to.actor().message_url(Show::NAME)?;
        let attempt = async || {
            let session = self.post::<SessionView>(&url, "{}".into()).await?.parse()?;
            if session.container.is_none() {
                return Ok(None);
            }
            self.upgrade_to_exec(to).await.map(Some)
        };
        (self.persist(Retry::ForEver, attempt).await?)
            .ok_or_else(|| Code::WorkerUnavailable.error("the terminal ended with its container"))
    }

    async fn upgrade_to_exec(&self, to: &Session) -> Result<Upgraded, Setback> {
        let request = |http: &reqwest::Client| {
            http.get(to.exec_url())
                .header(header::CONNECTION, "upgrade")
                .header(header::UPGRADE, wire::exec::PROTOCOL)
        };
        Ok(self.request(request).await?.upgrade().await?)
    }

    /// Gives the ticket of the bundle.
    pub async fn upload(&self, of: &Remote, bundle: &File) -> Result<String> {
        let request = |http: &reqwest::Client| {
            // Opened afresh, so that each attempt reads from the start.
            let file = tokio::fs::File::open(format!("/proc/self/fd/{}", bundle.as_raw_fd()));
            let bytes = file.map_ok(|file| ReaderStream::with_capacity(file, 256 << 10)).try_flatten_stream();
            http.post(route::upload_url(of.url())).body(reqwest::Body::wrap_stream(bytes))
        };
        decode(
            &self
                .persist(Retry::ForAMinute, async || Ok(self.request(request).await?.bytes().await?))
                .await?,
        )
    }

    async fn persist<T>(&self, retry: Retry, attempt: impl AsyncFn() -> Result<T, Setback>) -> Result<T> {
        let mut attempts = Attempts::new(retry);
        loop {
            match attempt().await {
                Ok(result) => return Ok(result),
                Err(setback) => attempts.pause(setback, self).await?,
            }
        }
    }

    async fn post<T>(&self, url: &str, json: Bytes) -> Result<Answer<T>, Setback> {
        let request = |http: &reqwest::Client| {
            let post = http.post(url).header(header::CONTENT_TYPE, "application/json");
            post.header(header::ACCEPT, JSON_LINES).body(json.clone())
        };
        let mut response = self.request(request).await?;
        let (mut splitter, mut meter) = (Splitter::default(), Meter::new(self.console));
        while let Some(chunk) = response.chunk().await? {
            for line in splitter.push(&chunk).iter() {
                match decode(line)? {
                    ReplyLine { reply: Some(reply), .. } => return Ok(Answer(reply, PhantomData)),
                    ReplyLine { error: Some(error), .. } => return Err(error.into()),
                    ReplyLine { progress: Some(progress), .. } => meter.show(&progress),
                    _ => {}
                }
            }
        }
        Err(Setback::Lost)
    }

    async fn request(
        &self,
        request: impl Fn(&reqwest::Client) -> RequestBuilder,
    ) -> Result<Response, Setback> {
        let response = self.sockets.send(request).await?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let error = serde_json::from_slice(&response.bytes().await?);
        Err(Setback::Refused(error.unwrap_or_else(|_| {
            Code::Internal.error(format_args!("the daemon answered {status}; check its log"))
        })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_may_have_taken_effect_is_repeated_only_if_that_is_safe() {
        let refused = |code: Code| Setback::Refused(code.error(""));
        let policies = [Retry::Never, Retry::IfUnseen, Retry::ForAMinute, Retry::ForEver];
        for (setback, seconds, expected) in [
            (Setback::Unsent, 0, [false, true, true, true]),
            (refused(Code::ActorStopped), 0, [false, true, true, true]),
            (Setback::Lost, 0, [false, false, true, true]),
            (refused(Code::ActorRestarted), 0, [false, false, true, true]),
            (Setback::Unsent, 61, [false, false, false, true]),
            (refused(Code::UnknownSession), 0, [false; 4]),
        ] {
            assert_eq!(policies.map(|retry| retry.allows(&setback, Duration::from_secs(seconds))), expected);
        }
    }
}
