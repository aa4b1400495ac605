use std::sync::Arc;

use tokio::sync::watch;

use crate::{
    container,
    enforcer::Enforcer,
    engine::EngineActor,
    lease,
    model::{Result, SessionId, SessionRecord},
    ports::{Hooks, Records, SecretSource, Workspaces},
    protocol::Secret,
    repos::Repos,
    runtime::Addr,
    session::Change,
    settings::{Host, Profile, Settings},
    store::{Commit, Load, Store},
};

/// What every actor below `/sessions` may use.
pub struct World {
    pub store: Addr<Store>,
    pub engine: Addr<EngineActor>,
    pub repos: Addr<Repos>,
    pub pool: Addr<crate::pool::Pool>,
    pub enforcer: Addr<Enforcer>,
    pub turns: Addr<crate::turns::Turns>,
    pub storage: Arc<dyn crate::ports::Storage>,
    pub timings: Arc<dyn crate::ports::Timings>,
    pub records: Arc<dyn Records>,
    pub workspaces: Arc<dyn Workspaces>,
    pub hooks: Arc<dyn Hooks>,
    pub secrets: Arc<dyn SecretSource>,
    pub containers: container::Access,
    pub stacks: crate::stack::Access,
    pub settings: watch::Receiver<Arc<Settings>>,
    pub host: Host,
}

impl World {
    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    /// Runs one of the operator's commands, and gives what it had to say, such as a pull request's address.
    pub async fn run_hook(
        &self,
        name: &str,
        command: &str,
        record: &SessionRecord,
        mut variables: Vec<(&'static str, String)>,
    ) -> Option<String> {
        // Its first variable says which turn or commit it is for.
        let (lease, occasion) = (&record.lease, format!("{} {:?}", record.id, variables.first()));
        variables.extend([
            ("BERTH_SESSION", record.id.to_string()),
            ("BERTH_SESSION_NAME", record.name.as_ref().map(ToString::to_string).unwrap_or_default()),
            ("BERTH_BRANCH", if lease.borrowed().is_some() { String::new() } else { record.id.branch() }),
            ("BERTH_REMOTE", lease.remote().map(|remote| remote.url().into()).unwrap_or_default()),
            ("BERTH_BASE", lease.base().map(ToString::to_string).unwrap_or_default()),
        ]);
        let mut notice = match self.hooks.run(occasion, command.into(), variables).await {
            Ok(said) if said.is_empty() => return None,
            Ok(said) => format!("{name}: {said}"),
            Err(error) => format!("{name} failed: {error}"),
        };
        // It has the daemon's environment, and what it prints is stored.
        let settings = self.settings();
        let names: Vec<_> = settings.agents.values().flat_map(|agent| agent.secrets.clone()).collect();
        let keys = self.secrets.read(&Profile::default(), &names).await.unwrap_or_default();
        for key in keys.values().map(Secret::expose).filter(|key| !key.is_empty()) {
            notice = notice.replace(key, "***");
        }
        Some(notice)
    }

    /// One that nothing on disk has.
    pub async fn unused_id(&self) -> Result<SessionId> {
        loop {
            let id = SessionId::from_random(fastrand::u64(..));
            if self.workspaces.is_unused(&id).await? {
                return Ok(id);
            }
        }
    }

    /// Through the store, so that it sees every change that an earlier incarnation sent.
    pub async fn load(&self, id: &SessionId) -> Result<Arc<SessionRecord>> {
        self.store.insist(Load { id: id.clone() }).await
    }

    pub async fn commit(&self, id: &SessionId, change: Change) -> Result<Arc<SessionRecord>> {
        self.store.insist(Commit { id: id.clone(), change }).await
    }
}

/// What the actors of one session know of each other.
#[derive(Clone)]
pub struct Family {
    pub world: Arc<World>,
    pub id: SessionId,
    pub session: Addr<crate::session::Session>,
    pub lease: Addr<lease::LeaseActor>,
    pub container: Addr<container::ContainerActor>,
    pub stream: Addr<crate::stream::Stream>,
    pub stack: Addr<crate::stack::StackActor>,
}

impl Family {
    /// Reads the record and shows it to the session, which may have missed the latest change if the
    /// actor that made it crashed.
    pub async fn load(&self) -> Result<Arc<SessionRecord>> {
        Ok(self.announce(self.world.load(&self.id).await?))
    }

    pub async fn commit(&self, change: Change) -> Result<Arc<SessionRecord>> {
        Ok(self.announce(self.world.commit(&self.id, change).await?))
    }

    fn announce(&self, record: Arc<SessionRecord>) -> Arc<SessionRecord> {
        self.session.tell(crate::session::Stored { record: record.clone() });
        record
    }
}
