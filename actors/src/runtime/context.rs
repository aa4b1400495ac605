//! What a running actor can do besides reply: own tasks, and supervise children.

use std::{future::Future, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::{Actor, Addr, AddressBook, Handler, Message, Policy, children::Children, mailbox::Trouble};
use crate::model::Result;

pub struct Context<A> {
    pub(super) me: Addr<A>,
    pub(super) children: Children,
    pub(super) finished: bool,
    background: JoinSet<()>,
}

/// Slow work whose result comes back as a message. Dropping this stops the work and discards its result,
/// even one that is already in the mailbox, so an actor never hears from work that it has replaced.
#[must_use]
pub struct Task {
    _work: AbortOnDropHandle<()>,
    _interest: Arc<()>,
}

impl<A: Actor> Context<A> {
    pub(super) fn new(me: Addr<A>, children: Children) -> Self {
        Self { me, children, finished: false, background: JoinSet::new() }
    }

    pub fn me(&self) -> &Addr<A> {
        &self.me
    }

    pub fn book(&self) -> &AddressBook {
        self.children.book()
    }

    pub fn task<M: Message>(&self, work: impl Future<Output = M> + Send + 'static) -> Task
    where
        A: Handler<M>,
    {
        let interest = Arc::new(());
        let (me, task) = (self.me.clone(), Arc::downgrade(&interest));
        let work = tokio::spawn(self.guarded(async move { me.report(work.await, task) }));
        Task { _work: AbortOnDropHandle::new(work), _interest: interest }
    }

    pub fn after<M: Message>(&self, delay: Duration, message: M) -> Task
    where
        A: Handler<M>,
    {
        self.task(tokio::time::sleep(delay).map(|()| message))
    }

    /// Runs work that has no result for the actor, until it ends or the actor does.
    pub fn background(&mut self, work: impl Future<Output = ()> + Send + 'static) {
        while self.background.try_join_next().is_some() {}
        let work = self.guarded(work);
        self.background.spawn(work);
    }

    /// A panic in a task is the actor's panic. Otherwise it would wait for that task for ever.
    fn guarded<F: Future<Output = ()> + Send>(&self, work: F) -> impl Future<Output = ()> + Send + use<A, F> {
        let me = self.me.clone();
        AssertUnwindSafe(work).catch_unwind().map(move |result| {
            if let Err(payload) = result {
                me.0.push(Box::new(Trouble::Panic(payload)));
            }
        })
    }

    /// The address of a child, which takes messages even before the child is started.
    pub fn child<C: Actor>(&self, name: &str) -> Addr<C> {
        self.children.address(name)
    }

    /// Starts a child unless it is running, and doesn't wait for it.
    pub async fn spawn<C: Actor>(&mut self, name: &str, policy: Policy, args: C::Args) -> Result<Addr<C>> {
        Ok(self.children.spawn(name, policy, args).await?.0)
    }

    /// Starts a child and waits until it runs. Children stop in the reverse of the order they started in.
    pub async fn start<C: Actor>(&mut self, name: &str, policy: Policy, args: C::Args) -> Result<Addr<C>> {
        let (child, started) = self.children.spawn(name, policy, args).await?;
        started.wait(child.path()).await?;
        Ok(child)
    }

    /// Ends a child and all below it for good, and doesn't wait for that.
    pub fn dismiss(&mut self, name: &str) {
        self.children.dismiss(name);
    }

    pub fn children_named(&self, prefix: &str) -> usize {
        self.children.count(prefix)
    }

    /// Whether every message to this actor and to its descendants has been answered.
    pub fn is_quiet(&self) -> bool {
        self.me.node().is_quiet()
    }

    /// Ends the actor once the current handler or start returns. Messages that still wait are refused with
    /// `ActorStopped`, so their senders know that it is safe to send them again.
    pub fn finish(&mut self) {
        self.finished = true;
    }
}
