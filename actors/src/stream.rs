//! `/sessions/<id>/stream`: copies the worker's events into the transcript.
//!
//! The cursor lives in the record and moves in the same transaction as the events, so every connect
//! resumes from what is really stored. A closed stream says nothing about a turn.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, stream::BoxStream};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    clock,
    container::{OpenFeed, OpenSpool, Probe, Target},
    limits::MIB,
    model::{Code, Cursor, Error, Generation, Result, SessionRecord},
    ports::Batch,
    protocol::{WorkerEventKind, WorkerStatus},
    runtime::{Actor, Addr, Backoff, Context, Handler, PATIENT, Reply, Task, message},
    session::{Change, StreamProblem, machine},
    stack::{Review, machine::Zeal},
    world::Family,
};

/// Three of the worker's heartbeats.
const SILENCE_LIMIT: Duration = Duration::from_secs(45);
const RECONNECT: Backoff = Backoff { second: Duration::from_secs(1), ceiling: Duration::from_secs(10) };
/// A connection that lasted this long was sound, so its loss is retried at once.
const SOUND_AFTER: Duration = Duration::from_secs(1);

pub struct Stream {
    family: Family,
    following: Option<Following>,
    adoption: Vec<Reply<()>>,
}

struct Following {
    target: Target,
    link: Link,
    failures: usize,
    _pump: Task,
}

enum Link {
    Connecting,
    Open { since: Instant, worker: Box<WorkerStatus> },
    Broken(Error),
}

message! {
    pub Follow { target: Target } -> ()
}

message! {
    /// Stores what a worker that is gone left in its spool, if that is to be kept.
    pub Drain { generation: Generation, keep: bool } -> (), within PATIENT
}

message! {
    /// Answered once the first connect has succeeded or failed.
    #[derive(Clone)]
    pub AwaitConnect {} -> (), within Duration::from_secs(10)
}

message! { Opened { target: Target, worker: Box<WorkerStatus> } -> () }
message! { SpoolProbed { cause: Option<String> } -> () }
message! { Closed { error: Error } -> () }

impl Actor for Stream {
    const KIND: &'static str = "stream";
    type Args = Family;

    async fn start(family: Family, cx: &mut Context<Self>) -> Result<Self> {
        let record = family.load().await?;
        let mut stream = Self { family, following: None, adoption: Vec::new() };
        if let Some(target) = Target::of(&record) {
            stream.connect(target, 0, Link::Connecting, cx);
        }
        Ok(stream)
    }

    fn status(&self) -> Value {
        match self.following.as_ref().map(|following| (&following.link, following.failures)) {
            None => json!({ "link": "off" }),
            Some((Link::Connecting, _)) => json!({ "link": "connecting" }),
            Some((Link::Open { worker, .. }, _)) => json!({ "link": "open", "worker_at_connect": worker }),
            Some((Link::Broken(error), tries)) => {
                json!({ "link": "broken", "problem": error.message, "tries": tries })
            }
        }
    }
}

impl Stream {
    fn connect(&mut self, target: Target, failures: usize, link: Link, cx: &Context<Self>) {
        let (family, me, source) = (self.family.clone(), cx.me().clone(), target.clone());
        let pump = cx.task(async move {
            if failures > 1 {
                tokio::time::sleep(RECONNECT.delay(failures - 1)).await;
            }
            let Err(error) = pump(family, source, me).await;
            Closed { error }
        });
        self.following = Some(Following { target, link, failures, _pump: pump });
    }

    fn first_connect_ended(&mut self) {
        self.adoption.drain(..).for_each(|reply| reply.ok(()));
    }
}

async fn pump(family: Family, target: Target, me: Addr<Stream>) -> Result<std::convert::Infallible> {
    let (worker, feed) = family.container.insist(OpenFeed { target: target.clone() }).await?;
    let mut record = family.load().await?;
    let Cursor::At(after) = record.cursor else {
        return Err(Code::WorkerUnavailable.error("the container is gone"));
    };
    let mut batches = feed.follow(after);
    let mut spool_fails = worker.spool_error.is_some();
    me.tell(Opened { target: target.clone(), worker: Box::new(worker) });

    let mut unacknowledged = 0;
    loop {
        let batch = match tokio::time::timeout(SILENCE_LIMIT, batches.next()).await {
            Ok(Some(batch)) => batch?,
            Ok(None) => return Err(Code::WorkerUnavailable.error("the worker closed its event stream")),
            Err(_) => {
                return Err(Code::WorkerUnavailable
                    .error(format_args!("the worker was silent for {SILENCE_LIMIT:?}")));
            }
        };
        let (batch, broken) = with_what_is_ready(batch, &mut batches);
        unacknowledged += batch.bytes;
        let is_heartbeat = batch.events.is_empty();
        if !is_heartbeat {
            record = store(&family, target.generation, batch).await?;
        }
        // The worker frees its spool in segments, so it gains nothing from hearing of every batch.
        if let (Cursor::At(stored), MIB..) = (record.cursor, unacknowledged) {
            feed.acknowledge(stored).await?;
            unacknowledged = 0;
        }
        broken?;
        // A worker whose disk is full can't say so in an event, and looks like a quiet turn.
        if spool_fails || (is_heartbeat && machine::is_mid_turn(&record)) {
            let cause = family.container.insist(Probe { target: target.clone() }).await?.spool_error;
            spool_fails = cause.is_some();
            me.tell(SpoolProbed { cause });
        }
    }
}

/// Joins the batches that arrived during the last transaction, so that they share one sync.
fn with_what_is_ready(
    mut batch: Batch,
    batches: &mut BoxStream<'static, Result<Batch>>,
) -> (Batch, Result<()>) {
    while batch.bytes < MIB {
        match batches.next().now_or_never() {
            Some(Some(Ok(more))) if !more.events.is_empty() => {
                batch.events.extend(more.events);
                batch.bytes += more.bytes;
            }
            Some(Some(Err(error))) => return (batch, Err(error)),
            Some(None) => {
                return (batch, Err(Code::WorkerUnavailable.error("the worker closed its event stream")));
            }
            _ => break,
        }
    }
    (batch, Ok(()))
}

async fn store(family: &Family, generation: Generation, batch: Batch) -> Result<Arc<SessionRecord>> {
    if batch.events.iter().any(|event| matches!(event.kind, WorkerEventKind::FilesChanged { .. })) {
        family.stack.tell(Review { zeal: Zeal::Watch });
    }
    let oldest = batch.events.first().map(|event| event.time);
    let record = family.commit(Change::Events { generation, events: Arc::new(batch.events) }).await?;
    if let Some(lag) = oldest.and_then(|time| time.duration_until(clock::now()).try_into().ok()) {
        family.world.timings.stored(lag);
    }
    Ok(record)
}

async fn drain(family: Family, generation: Generation, keep: bool) -> Result<()> {
    if !keep {
        return family.commit(Change::Drained { generation, intact: true }).await.map(drop);
    }
    let Cursor::At(after) = family.load().await?.cursor else { return Ok(()) };
    let mut batches = family.container.call(OpenSpool { generation }).await?.salvage(after);
    let intact = loop {
        match batches.next().await {
            Some(Ok(batch)) => drop(store(&family, generation, batch).await?),
            Some(Err(error)) => {
                tracing::warn!(session = %family.id, cause = %error, "a spool was damaged");
                break false;
            }
            None => break true,
        }
    };
    family.commit(Change::Drained { generation, intact }).await.map(drop)
}

impl Handler<Follow> for Stream {
    async fn handle(
        &mut self,
        Follow { target }: Follow,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        if self.following.as_ref().is_none_or(|following| following.target != target) {
            self.connect(target, 0, Link::Connecting, cx);
        }
        Ok(())
    }
}

impl Handler<Drain> for Stream {
    async fn handle(
        &mut self,
        Drain { generation, keep }: Drain,
        reply: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.following.take_if(|following| following.target.generation <= generation);
        self.first_connect_ended();
        self.family.session.tell(StreamProblem { problem: None });
        cx.background(reply.send_when(drain(self.family.clone(), generation, keep)));
        Ok(())
    }
}

impl Handler<AwaitConnect> for Stream {
    async fn handle(&mut self, _: AwaitConnect, reply: Reply<()>, _: &mut Context<Self>) -> Result<()> {
        match &self.following {
            Some(Following { link: Link::Connecting, .. }) => self.adoption.push(reply),
            _ => reply.ok(()),
        }
        Ok(())
    }
}

impl Handler<Opened> for Stream {
    async fn handle(
        &mut self,
        Opened { target, worker }: Opened,
        _: Reply<()>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        if let Some(following) = self.following.as_mut().filter(|following| following.target == target) {
            self.family.session.tell(spool_problem(worker.spool_error.as_deref()));
            following.link = Link::Open { since: Instant::now(), worker };
            self.first_connect_ended();
        }
        Ok(())
    }
}

impl Handler<SpoolProbed> for Stream {
    async fn handle(
        &mut self,
        SpoolProbed { cause }: SpoolProbed,
        _: Reply<()>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        self.family.session.tell(spool_problem(cause.as_deref()));
        Ok(())
    }
}

fn spool_problem(cause: Option<&str>) -> StreamProblem {
    StreamProblem { problem: cause.map(|cause| format!("the worker can't write its spool: {cause}")) }
}

impl Handler<Closed> for Stream {
    async fn handle(&mut self, Closed { error }: Closed, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        if let Some(Following { target, link, failures, .. }) = self.following.take() {
            let was_sound = matches!(link, Link::Open { since, .. } if since.elapsed() >= SOUND_AFTER);
            self.family.session.tell(StreamProblem { problem: Some(error.message.clone()) });
            self.connect(target, if was_sound { 1 } else { failures + 1 }, Link::Broken(error), cx);
        }
        self.first_connect_ended();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reconnects_at_once_and_then_ever_more_slowly() {
        let delays: Vec<_> = (0..8).map(|tries| RECONNECT.delay(tries).as_secs()).collect();
        assert_eq!(delays, [0, 1, 2, 4, 8, 10, 10, 10]);
        assert_eq!(RECONNECT.delay(usize::MAX).as_secs(), 10);
    }
}
