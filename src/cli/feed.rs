//! A session's events, each once and in order, however often the connection is cut.

use std::time::Duration;

use berth_actors::model::{Event, EventKind, Result};
use reqwest::Response;
use serde::Deserialize;
use tokio::time::timeout;

use super::{
    client::{Attempts, Client, Retry, decode},
    lines::{Lines, Splitter},
    reach::Setback,
    route::Session,
};

/// Three missed heartbeats.
const SILENCE: Duration = Duration::from_secs(45);

pub struct Feed<'a> {
    client: &'a Client,
    session: Session,
    since: u64,
    follow: bool,
    body: Option<(Response, Splitter)>,
    attempts: Attempts,
}

#[derive(Deserialize)]
struct Numbered {
    seq: u64,
}

impl<'a> Feed<'a> {
    pub fn new(client: &'a Client, session: Session, since: u64, follow: bool) -> Self {
        let attempts = Attempts::new(if follow { Retry::ForEver } else { Retry::ForAMinute });
        Self { client, session, since, follow, body: None, attempts }
    }

    /// The events that have arrived, one a line. A feed that follows has no end.
    pub async fn next(&mut self) -> Result<Option<Lines>> {
        loop {
            let setback = match timeout(SILENCE, self.read()).await {
                Ok(Ok(None)) if self.follow => Setback::Lost,
                Ok(Ok(lines)) => return Ok(lines),
                Ok(Err(setback)) => setback,
                Err(_) => Setback::Lost,
            };
            self.body = None;
            self.attempts.pause(setback, self.client).await?;
        }
    }

    /// Reads on until an event is the `wanted` one.
    pub async fn skip_to(mut self, wanted: impl Fn(&EventKind) -> bool) -> Result<()> {
        while let Some(lines) = self.next().await? {
            for line in lines.iter() {
                if wanted(&decode::<Event>(line)?.kind) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    async fn read(&mut self) -> Result<Option<Lines>, Setback> {
        let (response, splitter) = match &mut self.body {
            Some(body) => body,
            none => {
                let response = self.client.events(&self.session, self.since, self.follow).await?;
                none.insert((response, Splitter::default()))
            }
        };
        let Some(chunk) = response.chunk().await? else { return Ok(None) };
        self.attempts.made_progress();
        let lines = splitter.push(&chunk);
        if let Some(last) = lines.last() {
            self.since = decode::<Numbered>(last)?.seq;
        }
        Ok(Some(lines))
    }
}
