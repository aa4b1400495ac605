//! All that outlives a daemon, and the one way by which a daemon reaches it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{sync::mpsc::UnboundedSender, time::sleep};

use super::{
    EPOCH,
    audit::{Property, Violation},
    database::Tables,
    disk::Home,
    engine::FakeContainer,
    faults::{Flaw, Spells, Weather},
    users::Wishes,
    worker::Run,
};
use crate::{
    clock,
    model::{Code, Result, SessionId},
    ports::EngineEvent,
    runtime::AddressBook,
};

#[derive(Default)]
pub struct State {
    pub random: fastrand::Rng,
    pub weather: Weather,
    pub spells: Spells,
    pub flaw: Option<Flaw>,
    /// The paths of the actors that were made to hang.
    pub hung: Vec<String>,

    /// How many daemons have ended.
    pub daemon: u64,
    pub book: AddressBook,
    pub is_serving: bool,

    pub tables: Tables,
    pub containers: BTreeMap<SessionId, FakeContainer>,
    pub subscribers: Vec<UnboundedSender<EngineEvent>>,
    pub homes: BTreeMap<SessionId, Home>,
    /// Each workspace holds the keys of the turns that ran in it.
    pub workspaces: BTreeMap<SessionId, Vec<String>>,

    pub wishes: Wishes,
    /// What the agents really did, by key.
    pub runs: BTreeMap<String, Run>,
    pub history: Vec<String>,
    /// The kinds of thing that happened, to show that the runs are not idle.
    pub reached: BTreeSet<String>,
    pub violations: Vec<Violation>,
}

impl State {
    pub fn log(&mut self, what: impl Display) {
        self.history.push(format!("{:>7} {what}", clock::now().as_millisecond() - EPOCH.as_millisecond()));
    }

    pub fn reach(&mut self, what: impl Display) {
        self.reached.insert(what.to_string());
    }

    pub fn violate(&mut self, property: Property, what: impl Display) {
        self.log(format_args!("VIOLATION of {property:?}: {what}"));
        self.violations.push((property, what.to_string()));
    }

    pub fn end_daemon(&mut self) {
        self.daemon += 1;
        self.is_serving = false;
    }

    fn serve<T>(&mut self, port: Port, what: &str, effect: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let result = self.admit(port).and_then(|()| effect(self));
        match &result {
            Ok(_) => self.log(what),
            Err(error) => self.log(format_args!("{what}: {error}")),
        }
        result
    }
}

#[derive(Clone)]
pub struct World(Arc<Mutex<State>>);

impl World {
    pub fn new(state: State) -> Self {
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Port {
    Store,
    Disk,
    Engine,
    Worker,
}

/// One daemon's way to the world. Once that daemon has ended, nothing passes in either direction.
#[derive(Clone)]
pub struct Link {
    pub world: World,
    daemon: u64,
}

/// The same, for one session's container, directories or stack.
#[derive(Clone)]
pub struct Handle {
    pub link: Link,
    pub id: SessionId,
}

impl Link {
    pub fn new(world: &World) -> Self {
        Self { world: world.clone(), daemon: world.lock().daemon }
    }

    pub fn handle(&self, id: &SessionId) -> Arc<Handle> {
        Arc::new(Handle { link: self.clone(), id: id.clone() })
    }

    pub fn is_alive(&self) -> bool {
        self.world.lock().daemon == self.daemon
    }

    /// A call that takes effect at once, and so in order. Only its reply takes time.
    pub async fn ask<T>(
        &self,
        port: Port,
        what: String,
        effect: impl FnOnce(&mut State) -> Result<T>,
    ) -> Result<T> {
        self.risk_a_fault().await;
        let result = self.world.lock().serve(port, &what, effect);
        self.reply(port, result).await
    }

    /// A request that takes time to arrive, and takes effect even if its sender is gone by then.
    pub async fn send<T: Send + 'static>(
        &self,
        port: Port,
        what: String,
        effect: impl FnOnce(&mut State) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.risk_a_fault().await;
        let (world, delay) = (self.world.clone(), self.world.lock().delay());
        let arrival = tokio::spawn(async move {
            sleep(delay).await;
            world.lock().serve(port, &what, effect)
        });
        self.reply(port, arrival.await.expect("the fake world panicked")).await
    }

    pub async fn reply<T>(&self, port: Port, result: Result<T>) -> Result<T> {
        self.risk_a_fault().await;
        let delay = self.world.lock().delay();
        self.wait(delay).await;
        let code = match port {
            Port::Engine => Code::DockerUnavailable,
            Port::Worker => Code::WorkerUnavailable,
            // These are in the daemon's own process, where only an actor's death loses a reply.
            Port::Store | Port::Disk => return result,
        };
        if self.world.lock().loses_reply() { Err(code.error("the reply was lost")) } else { result }
    }

    async fn risk_a_fault(&self) {
        let has_struck = self.is_alive() && self.world.lock().strike();
        // A caller that was killed must not get any further.
        self.wait(Duration::from_millis(has_struck.into())).await;
    }

    async fn wait(&self, time: Duration) {
        if !time.is_zero() {
            sleep(time).await;
        }
        if !self.is_alive() {
            std::future::pending::<()>().await;
        }
    }
}
