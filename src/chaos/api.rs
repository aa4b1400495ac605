//! The control socket as any front end sees it. Nothing is repeated here, so each setback is on record.

use std::path::PathBuf;

use berth_actors::{
    model::{Code, Error, Event, Result, SessionId},
    runtime::Public,
};
use http::header;
use reqwest::{Client, RequestBuilder, Response};
use serde::de::DeserializeOwned;

const API: &str = "http://berth/v1";

pub struct Api(Client);

impl Api {
    pub fn new(socket: PathBuf) -> reqwest::Result<Self> {
        // An idle connection would count among the daemon's descriptors.
        Client::builder().unix_socket(socket).no_proxy().pool_max_idle_per_host(0).build().map(Self)
    }

    pub async fn ask<M: Public>(&self, path: &str, message: &M) -> Result<M::Reply> {
        let url = format!("{API}/actors{}/{}", path.trim_end_matches('/'), M::NAME);
        let json = serde_json::json!(message).to_string();
        decode(&send(self.0.post(url).body(json)).await?.bytes().await.map_err(lost)?)
    }

    /// Adds the events that follow those `seen`, until there are `enough` or the stream ends.
    pub async fn read_on(
        &self,
        session: &SessionId,
        follow: bool,
        seen: &mut Vec<Event>,
        enough: impl Fn(&[Event]) -> bool,
    ) -> Result<()> {
        let since = seen.last().map_or(0, |event| event.seq);
        let url = format!("{API}/sessions/{session}/events?since={since}&follow={follow}");
        let mut response = send(self.0.get(url).header(header::ACCEPT, "application/x-ndjson")).await?;
        let mut unread = Vec::new();
        while !enough(seen)
            && let Some(chunk) = response.chunk().await.map_err(lost)?
        {
            unread.extend_from_slice(&chunk);
            let whole = memchr::memrchr(b'\n', &unread).map_or(0, |end| end + 1);
            for line in unread[..whole].split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
                seen.push(decode(line)?);
            }
            unread.drain(..whole);
        }
        Ok(())
    }
}

async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await.map_err(lost)?;
    if response.status().is_success() {
        return Ok(response);
    }
    Err(decode(&response.bytes().await.map_err(lost)?)?)
}

fn lost(error: reqwest::Error) -> Error {
    Code::DaemonUnavailable.error(format_args!("no reply: {}", anyhow::Error::new(error).root_cause()))
}

fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| {
        Code::Internal.error(format_args!("{error} in the reply {:.200?}", String::from_utf8_lossy(json)))
    })
}
