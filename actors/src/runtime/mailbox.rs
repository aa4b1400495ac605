//! Addresses that survive a restart.
//!
//! A ractor mailbox dies with its actor. So messages wait here instead, and ractor carries only the
//! bell that says there is one. A crash loses at most the message in hand, and its caller is told.

use std::{
    any::Any,
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use futures_util::{FutureExt, future::BoxFuture};
use ractor::ActorRef;
use tokio::sync::oneshot;

use super::{
    Actor, AnyActor, Context, Fault, Handler, Message, MessageHelp, Origin, Reply, Route, RunState,
    TraceKind, book::Node, shell::Bell, stall,
};
use crate::model::{Code, Error, Result};

pub(super) trait Letter<A: Actor>: Send {
    fn deliver<'a>(self: Box<Self>, actor: &'a mut A, cx: &'a mut Context<A>) -> BoxFuture<'a, Result<()>>;
    fn bounce(self: Box<Self>, _error: Error) {}
}

struct Request<M: Message> {
    message: M,
    reply: Reply<M::Reply>,
    /// For the result of a task: dead once the actor has lost interest in it.
    task: Option<Weak<()>>,
}

impl<A: Handler<M>, M: Message> Letter<A> for Request<M> {
    fn deliver<'a>(self: Box<Self>, actor: &'a mut A, cx: &'a mut Context<A>) -> BoxFuture<'a, Result<()>> {
        if self.task.is_some_and(|task| task.strong_count() == 0) {
            return async { Ok(()) }.boxed();
        }
        let (node, mut reply) = (cx.me.node(), self.reply);
        reply.traces.extend(node.taps.note_message(&node.path, &self.message, reply.sender.is_some()));
        actor.handle(self.message, reply, cx).boxed()
    }

    fn bounce(self: Box<Self>, error: Error) {
        self.reply.send(Err(error));
    }
}

/// Fails the actor from within.
pub(super) enum Trouble {
    Panic(Box<dyn Any + Send>),
    Hang,
    Error,
}

impl<A: Actor> Letter<A> for Trouble {
    fn deliver<'a>(self: Box<Self>, _: &'a mut A, _: &'a mut Context<A>) -> BoxFuture<'a, Result<()>> {
        match *self {
            Self::Panic(payload) => std::panic::resume_unwind(payload),
            Self::Hang => std::future::pending().boxed(),
            Self::Error => async { Err(Code::Internal.error("an injected error")) }.boxed(),
        }
    }
}

pub(super) struct Mailbox<A> {
    node: Node,
    /// Locked before the node's life, wherever both are held.
    queue: Mutex<VecDeque<Box<dyn Letter<A>>>>,
}

impl<A: Actor> Mailbox<A> {
    pub fn new(node: Node) -> Self {
        Self { node, queue: Mutex::default() }
    }

    fn queue(&self) -> MutexGuard<'_, VecDeque<Box<dyn Letter<A>>>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn push(&self, letter: Box<dyn Letter<A>>) {
        let mut queue = self.queue();
        let mut life = self.node.life();
        if life.state == RunState::Stopped {
            drop((life, queue));
            return letter.bounce(self.stopped());
        }
        queue.push_back(letter);
        life.waiting = queue.len();
        if let Some(bell) = &life.bell {
            // If this incarnation is dead, the next one rings for itself.
            let _ = bell.cast(Bell::Mail);
        }
    }

    pub fn pop(&self) -> Option<Box<dyn Letter<A>>> {
        let mut queue = self.queue();
        let letter = queue.pop_front();
        self.node.life().waiting = queue.len();
        letter
    }

    /// Hands the waiting messages to a new incarnation.
    pub fn attach(&self, bell: ActorRef<Bell>) {
        self.node.taps.note(&self.node.path, || TraceKind::Started);
        let mut life = self.node.life();
        for _ in 0..life.waiting {
            let _ = bell.cast(Bell::Mail);
        }
        life.incarnations += 1;
        life.bell = Some(bell);
    }

    fn stopped(&self) -> Error {
        let cause = self.node.life().last_failure.as_ref().map(|cause| format!(": {cause}"));
        Code::ActorStopped.error(format_args!("{} has stopped{}", self.node.path, cause.unwrap_or_default()))
    }
}

impl<A: Actor> AnyActor for Mailbox<A> {
    fn node(&self) -> &Node {
        &self.node
    }

    fn messages(&self) -> Vec<MessageHelp> {
        Route::<A>::list()
    }

    fn send(self: Arc<Self>, name: &str, json: &[u8], origin: Origin) -> BoxFuture<'static, Result<String>> {
        Route::dispatch(Addr(self), name, json, origin).unwrap_or_else(|error| async { Err(error) }.boxed())
    }

    fn inject(&self, fault: Fault) {
        match fault {
            Fault::Kill => self.node.kill(),
            Fault::Panic => self.push(Box::new(Trouble::Panic(Box::new("an injected panic")))),
            Fault::Hang => self.push(Box::new(Trouble::Hang)),
            Fault::Error => self.push(Box::new(Trouble::Error)),
            Fault::FailStart => {
                self.node.life().next_start_fails = true;
                self.node.kill();
            }
        }
    }

    fn close(&self) {
        let (letters, children) = {
            let mut queue = self.queue();
            let mut life = self.node.life();
            if std::mem::replace(&mut life.state, RunState::Stopped) != RunState::Stopped {
                self.node.taps.note(&self.node.path, || TraceKind::Stopped);
            }
            life.waiting = 0;
            (std::mem::take(&mut *queue), std::mem::take(&mut life.children))
        };
        self.node.leave_book();
        children.values().for_each(|child| child.close());
        letters.into_iter().for_each(|letter| letter.bounce(self.stopped()));
    }
}

/// Reaches whichever incarnation of an actor is running, or the next one.
pub struct Addr<A>(pub(super) Arc<Mailbox<A>>);

impl<A> Clone for Addr<A> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<A: Actor> Addr<A> {
    pub(super) fn downcast(actor: Arc<dyn AnyActor>) -> Option<Self> {
        (actor as Arc<dyn Any + Send + Sync>).downcast().ok().map(Self)
    }

    pub(super) fn node(&self) -> &Node {
        &self.0.node
    }

    pub fn path(&self) -> &str {
        &self.0.node.path
    }

    /// Sends a message whose reply goes to someone else.
    pub fn forward<M: Message>(&self, message: M, mut reply: Reply<M::Reply>)
    where
        A: Handler<M>,
    {
        reply.claims.push(self.node().claim.clone());
        self.0.push(Box::new(Request { message, reply, task: None }));
    }

    pub fn tell<M: Message>(&self, message: M)
    where
        A: Handler<M>,
    {
        self.forward(message, Reply::nobody());
    }

    pub(super) fn report<M: Message>(&self, message: M, task: Weak<()>)
    where
        A: Handler<M>,
    {
        self.0.push(Box::new(Request { message, reply: Reply::nobody(), task: Some(task) }));
    }

    /// The message is sent at once, so calls arrive in the order they were made, awaited or not.
    pub fn call<M: Message>(&self, message: M) -> impl Future<Output = Result<M::Reply>> + Send + use<A, M>
    where
        A: Handler<M>,
    {
        self.call_as(message, Origin::default())
    }

    pub fn call_as<M: Message>(
        &self,
        message: M,
        origin: Origin,
    ) -> impl Future<Output = Result<M::Reply>> + Send + use<A, M>
    where
        A: Handler<M>,
    {
        let (sender, receiver) = oneshot::channel();
        self.forward(message, Reply { sender: Some(sender), origin, claims: Vec::new(), traces: Vec::new() });
        let to = self.clone();
        async move {
            let path = to.path();
            match stall::excused(tokio::time::timeout(M::DEADLINE, receiver)).await {
                Ok(Ok(result)) => result,
                Ok(Err(_)) => Err(Code::ActorRestarted.error(format_args!(
                    "{path} restarted before it replied; check the result and try again"
                ))),
                Err(_) => {
                    Err(Code::Timeout.error(format_args!("{path} did not reply within {:?}", M::DEADLINE)))
                }
            }
        }
    }

    /// Rides through a restart, for a message that does no harm if it arrives twice.
    pub async fn insist<M: Message + Clone>(&self, message: M) -> Result<M::Reply>
    where
        A: Handler<M>,
    {
        // Few tries, in case this very message is what crashes the actor.
        for _ in 0..2 {
            match self.call(message.clone()).await {
                Err(error) if error.code == Code::ActorRestarted => {}
                result => return result,
            }
        }
        self.call(message).await
    }
}
