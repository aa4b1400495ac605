//! The supervisor: starts an actor's children, restarts each by its own policy, and stops them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use ractor::{ActorCell, ActorId, ActorRef};
use tokio::{sync::oneshot, time::Instant};

use super::{
    Actor, Addr, AddressBook, AnyActor, Policy, RunState,
    policy::{Ending, History, Verdict},
    shell::{self, Bell, Launch},
    stall,
};
use crate::model::{Code, Result};

/// How long a child may take to finish its current message when asked to stop.
const STOP_GRACE: Duration = Duration::from_secs(2);

type Launcher = Box<dyn Fn(ActorCell) -> BoxFuture<'static, Result<ActorCell>> + Send + Sync>;

pub(super) struct Children {
    book: AddressBook,
    parent: Arc<dyn AnyActor>,
    bell: ActorRef<Bell>,
    by_name: HashMap<String, Child>,
    names: HashMap<ActorId, String>,
    started: u64,
}

struct Child {
    actor: Arc<dyn AnyActor>,
    cell: ActorCell,
    order: u64,
    policy: Policy,
    history: History,
    relaunch: Launcher,
}

/// Resolves when a child's first start has ended.
pub(super) struct Started(pub Option<oneshot::Receiver<Result<()>>>);

impl Started {
    pub async fn wait(self, path: &str) -> Result<()> {
        let Some(started) = self.0 else { return Ok(()) };
        let died = |_| Err(Code::ActorRestarted.error(format_args!("{path} died while it was starting")));
        stall::excused(started).await.unwrap_or_else(died)
    }
}

impl Children {
    pub fn new(book: AddressBook, parent: Arc<dyn AnyActor>, bell: ActorRef<Bell>) -> Self {
        Self { book, parent, bell, by_name: HashMap::new(), names: HashMap::new(), started: 0 }
    }

    pub fn book(&self) -> &AddressBook {
        &self.book
    }

    pub fn count(&self, prefix: &str) -> usize {
        let is_open = |child: &Child| !child.actor.node().is_closed();
        self.by_name.iter().filter(|(name, child)| name.starts_with(prefix) && is_open(child)).count()
    }

    /// The mailbox that the parent's last incarnation left at this name, or a new one.
    pub fn address<C: Actor>(&self, name: &str) -> Addr<C> {
        let parent = self.parent.node();
        let mut life = parent.life();
        let open = life.children.get(name).filter(|child| !child.node().is_closed());
        open.cloned().and_then(Addr::downcast).unwrap_or_else(|| {
            let child = self.book.open::<C>(format!("{}/{name}", parent.path.trim_end_matches('/')));
            life.children.insert(name.into(), child.0.clone());
            child
        })
    }

    pub async fn spawn<C: Actor>(
        &mut self,
        name: &str,
        policy: Policy,
        args: C::Args,
    ) -> Result<(Addr<C>, Started)> {
        let addr = self.address::<C>(name);
        if self.by_name.get(name).is_some_and(|child| std::ptr::eq(child.actor.node(), addr.node())) {
            return Ok((addr, Started(None)));
        }
        if let mut life = addr.node().life()
            && life.incarnations > 0
        {
            life.state = RunState::Restarting;
            life.last_failure = Some("its parent restarted".into());
        }

        let launch = Launch { addr: addr.clone(), book: self.book.clone(), restart: policy.restart, args };
        let (report, started) = oneshot::channel();
        let (cell, _) = shell::spawn(launch.clone(), Some(report), Some(self.bell.get_cell())).await?;
        let relaunch: Launcher = Box::new(move |parent| {
            shell::spawn(launch.clone(), None, Some(parent)).map(|spawned| Ok(spawned?.0)).boxed()
        });

        self.started += 1;
        self.names.insert(cell.get_id(), name.into());
        let actor = addr.0.clone();
        let child = Child { actor, cell, order: self.started, policy, history: History::default(), relaunch };
        if let Some(finished) = self.by_name.insert(name.into(), child) {
            self.names.remove(&finished.cell.get_id());
        }
        Ok((addr, Started(Some(started))))
    }

    /// Closes the mailboxes of children that the last incarnation had and this one didn't start.
    pub fn close_unwanted(&self) {
        let mut life = self.parent.node().life();
        let unwanted: Vec<_> =
            life.children.extract_if(.., |name, _| !self.by_name.contains_key(name)).collect();
        drop(life);
        unwanted.iter().for_each(|(_, child)| child.close());
    }

    /// Applies the child's policy. Returns its name if it has used up its budget.
    pub async fn exited(&mut self, id: ActorId, failure: Option<&str>) -> Result<Option<String>> {
        let Some(name) = self.names.remove(&id) else { return Ok(None) };
        let Some(child) = self.by_name.get_mut(&name) else { return Ok(None) };
        let node = child.actor.node();
        let ending = {
            let mut life = node.life();
            let ending = match (failure, life.state) {
                (None, _) | (_, RunState::Stopped) => Ending::Finished,
                (_, RunState::Running) => Ending::Failed,
                _ => Ending::FailedToStart,
            };
            if ending != Ending::Finished {
                life.state = RunState::Restarting;
                life.last_failure = failure.map(Into::into);
            }
            ending
        };
        let verdict = child.history.judge(child.policy, ending, Instant::now());
        if let Some(failure) = failure {
            node.taps.note(&node.path, || super::TraceKind::Failed { cause: failure.into() });
            tracing::warn!(actor = node.path, failure, ?verdict, "an actor failed");
        }

        match verdict {
            Verdict::RestartAfter(Duration::ZERO) => self.restart(&name).await?,
            Verdict::RestartAfter(delay) => drop(self.bell.send_after(delay, move || Bell::Restart(name))),
            Verdict::Forget => self.forget(&name),
            Verdict::GiveUp => {
                self.forget(&name);
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    pub async fn restart(&mut self, name: &str) -> Result<()> {
        if let Some(child) = self.by_name.get_mut(name) {
            self.book.count_restart(child.actor.node());
            child.cell = (child.relaunch)(self.bell.get_cell()).await?;
            self.names.insert(child.cell.get_id(), name.into());
        }
        Ok(())
    }

    fn forget(&mut self, name: &str) {
        if let Some(child) = self.by_name.remove(name) {
            child.actor.close();
            self.parent.node().life().children.remove(name);
        }
    }

    pub fn dismiss(&mut self, name: &str) {
        if let Some(child) = self.by_name.get(name) {
            self.names.remove(&child.cell.get_id());
            child.actor.node().kill();
            self.forget(name);
        }
    }

    pub async fn stop_all(&mut self) {
        let mut children: Vec<_> = self.by_name.drain().map(|(_, child)| child).collect();
        children.sort_by_key(|child| std::cmp::Reverse(child.order));
        for child in children {
            if child.cell.stop_and_wait(None, Some(STOP_GRACE)).await.is_err() {
                child.actor.node().kill();
            }
            child.actor.close();
        }
    }
}
