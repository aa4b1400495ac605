//! Lets a client watch an actor's messages. While nobody does, each message costs one read of a flag.
//!
//! A trace belongs to a path, so it outlives a restart and even the actors of a session that sleeps.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::{sync::Notify, time::Instant};

use super::Message;
use crate::{clock, model::Code};

/// What a reader may fall behind by, before a gap stands in for the rest.
pub const BACKLOG: usize = 4096;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TraceEntry {
    pub time: Timestamp,
    pub path: String,
    #[serde(flatten)]
    pub kind: TraceKind,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum TraceKind {
    /// Always the first.
    Tracing,
    /// The actor has taken it from its mailbox.
    Message {
        id: u64,
        name: String,
        fields: Map<String, Value>,
    },
    /// Only where a caller waits. An error's text is left out, since it may quote the message.
    Reply {
        id: u64,
        name: String,
        micros: u64,
        error: Option<Code>,
    },
    /// The actor died with the message in hand, or the caller gave up.
    Unanswered {
        id: u64,
        name: String,
        micros: u64,
    },
    Started,
    Failed {
        cause: String,
    },
    Stopped,
    Gap {
        dropped: u64,
    },
}

/// Every trace on one tree.
#[derive(Default)]
pub(super) struct Taps {
    any: AtomicBool,
    all: Mutex<Vec<Arc<Tap>>>,
    messages: AtomicU64,
}

struct Tap {
    path: String,
    recursive: bool,
    backlog: Mutex<VecDeque<TraceEntry>>,
    news: Notify,
}

/// Tracing ends when this is dropped.
pub struct Trace {
    tap: Arc<Tap>,
    taps: Arc<Taps>,
}

/// A traced message whose caller still waits.
pub(super) struct Awaited {
    taps: Arc<Taps>,
    path: String,
    id: u64,
    name: &'static str,
    since: Instant,
    answer: Option<Option<Code>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Taps {
    pub fn open(self: &Arc<Self>, path: &str, recursive: bool) -> Trace {
        let tap =
            Arc::new(Tap { path: path.into(), recursive, backlog: Mutex::default(), news: Notify::new() });
        tap.push(TraceEntry { time: clock::now(), path: path.into(), kind: TraceKind::Tracing });
        let mut all = lock(&self.all);
        all.push(tap.clone());
        self.any.store(true, Relaxed);
        Trace { tap, taps: self.clone() }
    }

    /// Calls `kind` only if someone traces this path.
    pub fn note(&self, path: &str, kind: impl FnOnce() -> TraceKind) {
        if !self.any.load(Relaxed) {
            return;
        }
        let all = lock(&self.all);
        let mut taps = all.iter().filter(|tap| tap.covers(path)).peekable();
        if taps.peek().is_some() {
            let entry = TraceEntry { time: clock::now(), path: path.into(), kind: kind() };
            taps.for_each(|tap| tap.push(entry.clone()));
        }
    }

    pub fn note_message<M: Message>(
        self: &Arc<Self>,
        path: &str,
        message: &M,
        has_caller: bool,
    ) -> Option<Awaited> {
        let mut awaited = None;
        self.note(path, || {
            let id = self.messages.fetch_add(1, Relaxed) + 1;
            let name = std::any::type_name::<M>().rsplit("::").next().unwrap_or_default();
            let (taps, since) = (self.clone(), Instant::now());
            awaited = has_caller.then(|| Awaited { taps, path: path.into(), id, name, since, answer: None });
            TraceKind::Message { id, name: name.into(), fields: message.shown() }
        });
        awaited
    }
}

impl Tap {
    fn covers(&self, path: &str) -> bool {
        let below =
            || path.strip_prefix(self.path.trim_end_matches('/')).is_some_and(|it| it.starts_with('/'));
        path == self.path || (self.recursive && below())
    }

    fn push(&self, entry: TraceEntry) {
        let mut backlog = lock(&self.backlog);
        let is_full = backlog.len() >= BACKLOG;
        match backlog.back_mut() {
            Some(TraceEntry { kind: TraceKind::Gap { dropped }, .. }) => *dropped += 1,
            _ if is_full => backlog.push_back(TraceEntry { kind: TraceKind::Gap { dropped: 1 }, ..entry }),
            _ => backlog.push_back(entry),
        }
        self.news.notify_one();
    }
}

impl Trace {
    /// All that has happened since the last call, once there is anything.
    pub async fn next(&self) -> VecDeque<TraceEntry> {
        loop {
            let entries = std::mem::take(&mut *lock(&self.tap.backlog));
            if !entries.is_empty() {
                return entries;
            }
            self.tap.news.notified().await;
        }
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let mut all = lock(&self.taps.all);
        all.retain(|tap| !Arc::ptr_eq(tap, &self.tap));
        self.taps.any.store(!all.is_empty(), Relaxed);
    }
}

impl Awaited {
    pub fn answered(mut self, error: Option<Code>) {
        self.answer = Some(error);
    }
}

impl Drop for Awaited {
    fn drop(&mut self) {
        let (id, name, micros) = (self.id, self.name.into(), self.since.elapsed().as_micros() as u64);
        self.taps.note(&self.path, || match self.answer {
            Some(error) => TraceKind::Reply { id, name, micros, error },
            None => TraceKind::Unanswered { id, name, micros },
        });
    }
}
