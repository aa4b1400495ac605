//! The address book, and the side of an actor that doesn't depend on its type.

use std::{
    any::Any,
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use dashmap::DashMap;
use futures_util::future::BoxFuture;
use ractor::ActorRef;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Actor, Addr, MessageHelp, Origin,
    mailbox::Mailbox,
    shell::Bell,
    trace::{Taps, Trace},
};
use crate::model::Result;

type Entries = DashMap<String, Arc<dyn AnyActor>>;
/// By kind. Unlike an actor's own count, these outlast it.
type Restarts = DashMap<&'static str, u64>;

/// Maps a path to a mailbox, and keeps what must outlast the actor at a path.
#[derive(Clone, Default)]
pub struct AddressBook {
    entries: Arc<Entries>,
    taps: Arc<Taps>,
    restarts: Arc<Restarts>,
}

/// An actor of any kind.
pub trait AnyActor: Any + Send + Sync {
    fn node(&self) -> &Node;
    fn messages(&self) -> Vec<MessageHelp>;
    /// Sends the message called `name`, and gives its reply as JSON.
    fn send(self: Arc<Self>, name: &str, json: &[u8], origin: Origin) -> BoxFuture<'static, Result<String>>;
    fn inject(&self, fault: Fault);
    /// Refuses all waiting and future messages, here and below, and leaves the book.
    fn close(&self);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    Kill,
    Panic,
    Hang,
    /// A handler returns an error.
    Error,
    /// A kill, after which the first start fails.
    FailStart,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Starting,
    Running,
    Restarting,
    Stopped,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Vitals {
    pub path: String,
    pub kind: String,
    pub state: RunState,
    /// Since the actor first started, whatever the cause.
    pub restarts: u64,
    /// Messages that wait for it.
    pub mailbox: usize,
    pub last_failure: Option<String>,
}

/// A place in the tree, which outlives each incarnation of the actor there.
pub struct Node {
    pub(super) path: String,
    kind: &'static str,
    book: Weak<Entries>,
    pub(super) taps: Arc<Taps>,
    /// Held by the running incarnation, so that two never overlap.
    pub(super) turn: Arc<tokio::sync::Mutex<()>>,
    /// Cloned into the reply of every message that is not yet answered.
    pub(super) claim: Arc<()>,
    life: Mutex<Life>,
}

pub(super) struct Life {
    pub state: RunState,
    pub incarnations: u64,
    pub waiting: usize,
    pub last_failure: Option<String>,
    pub next_start_fails: bool,
    pub bell: Option<ActorRef<Bell>>,
    pub children: BTreeMap<String, Arc<dyn AnyActor>>,
}

impl Node {
    pub(super) fn life(&self) -> MutexGuard<'_, Life> {
        self.life.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn vitals(&self) -> Vitals {
        let life = self.life();
        Vitals {
            path: self.path.clone(),
            kind: self.kind.into(),
            state: life.state,
            restarts: life.incarnations.saturating_sub(1),
            mailbox: life.waiting,
            last_failure: life.last_failure.clone(),
        }
    }

    /// Follows this path, and if `recursive` every path below it, whichever actors come and go there.
    pub fn trace(&self, recursive: bool) -> Trace {
        self.taps.open(&self.path, recursive)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.life().state == RunState::Stopped
    }

    /// Whether every message to this actor and to those below it has been answered.
    pub(super) fn is_quiet(&self) -> bool {
        Arc::strong_count(&self.claim) == 1
            && self.life().children.values().all(|child| child.node().is_quiet())
    }

    pub(super) fn kill(&self) {
        self.incarnations().iter().for_each(|bell| bell.kill());
    }

    /// ractor would end them too, but in an order that differs from run to run.
    pub(super) fn kill_descendants(&self) {
        self.descendants().iter().for_each(|bell| bell.kill());
    }

    /// Its own and all below it, each parent before its children.
    fn incarnations(&self) -> Vec<ActorRef<Bell>> {
        let own = self.life().bell.clone();
        own.into_iter().chain(self.descendants()).collect()
    }

    fn descendants(&self) -> Vec<ActorRef<Bell>> {
        let children: Vec<_> = self.life().children.values().cloned().collect();
        children.iter().flat_map(|child| child.node().incarnations()).collect()
    }

    pub(super) fn leave_book(&self) {
        if let Some(book) = self.book.upgrade() {
            book.remove_if(&self.path, |_, entry| std::ptr::eq(entry.node(), self));
        }
    }
}

impl AddressBook {
    pub(super) fn open<A: Actor>(&self, path: String) -> Addr<A> {
        let life = Life {
            state: RunState::Starting,
            incarnations: 0,
            waiting: 0,
            last_failure: None,
            next_start_fails: false,
            bell: None,
            children: BTreeMap::new(),
        };
        let mailbox = Arc::new(Mailbox::new(Node {
            path: path.clone(),
            kind: A::KIND,
            book: Arc::downgrade(&self.entries),
            taps: self.taps.clone(),
            turn: Arc::default(),
            claim: Arc::default(),
            life: Mutex::new(life),
        }));
        self.entries.insert(path, mailbox.clone());
        Addr(mailbox)
    }

    pub fn get(&self, path: &str) -> Option<Arc<dyn AnyActor>> {
        self.entries.get(path).map(|entry| entry.clone())
    }

    pub fn find<A: Actor>(&self, path: &str) -> Option<Addr<A>> {
        Addr::downcast(self.get(path)?)
    }

    pub(super) fn count_restart(&self, node: &Node) {
        *self.restarts.entry(node.kind).or_default() += 1;
    }

    pub fn restarts(&self, kind: &str) -> u64 {
        self.restarts.get(kind).map_or(0, |count| *count)
    }

    /// Every actor, each parent before its children.
    pub fn tree(&self) -> Vec<Vitals> {
        let actors: Vec<_> = self.entries.iter().map(|entry| entry.clone()).collect();
        let mut tree: Vec<_> = actors.iter().map(|actor| actor.node().vitals()).collect();
        tree.sort_by(|left, right| left.path.split('/').cmp(right.path.split('/')));
        tree
    }
}
