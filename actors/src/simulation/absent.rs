//! The parts of the world that the simulation leaves empty: repositories, stacks, the gateway and listeners.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::sync::watch;

use crate::{
    chore::Artifact,
    model::{Finding, Remote, Result, User},
    ports::*,
    previews::Passage,
    protocol::{Secret, Secrets},
    runtime::AddressBook,
    settings::{Profile, Settings},
};

pub struct Absent;

/// The run that gets here fails.
#[track_caller]
pub fn not_simulated() -> ! {
    panic!("the fake world lacks this")
}

#[async_trait]
impl Stack for Absent {
    async fn network(&self, _: &StackSite) -> Result<Option<StackNetwork>> {
        Ok(None)
    }

    async fn read(&self, _: &StackSite) -> Result<Reading> {
        Ok(Reading::Unnamed)
    }

    async fn survey(&self, _: &StackSite) -> Result<Survey> {
        Ok(Survey::default())
    }

    async fn stop(&self) -> Result<()> {
        Ok(())
    }

    async fn dismantle(&self, _: bool) -> Result<()> {
        Ok(())
    }

    async fn connect(&self, _: &str, _: u16) -> Result<Connection> {
        not_simulated()
    }

    async fn logs(&self, _: LogRequest) -> Result<BoxStream<'static, Result<LogLine>>> {
        not_simulated()
    }
}

#[async_trait]
impl Gateways for Absent {
    async fn publish(&self, _: watch::Receiver<Arc<Settings>>) -> Result<()> {
        Ok(())
    }

    async fn want(&self, _: bool) -> Result<()> {
        Ok(())
    }

    fn changes(&self) -> BoxStream<'static, Result<()>> {
        stream::pending().boxed()
    }

    async fn survey(&self) -> Result<GatewaySurvey> {
        Ok(GatewaySurvey::default())
    }

    async fn launch(&self) -> Result<()> {
        not_simulated()
    }

    async fn remove(&self, _: &str) -> Result<()> {
        not_simulated()
    }
}

#[async_trait]
impl Caches for Absent {
    async fn locate(&self, _: Remote, _: User) -> Result<Remote> {
        not_simulated()
    }

    async fn list(&self) -> Result<Vec<Cached>> {
        Ok(Vec::new())
    }

    async fn blank_bundle(&self) -> Result<Artifact> {
        not_simulated()
    }

    fn cache(&self, _: CachePermit) -> Arc<dyn Cache> {
        not_simulated()
    }
}

#[async_trait]
impl Storage for Absent {
    async fn space(&self) -> Result<Space> {
        Ok(Space { free: u64::MAX, size: u64::MAX })
    }

    async fn footprint(&self) -> Result<Footprint> {
        not_simulated()
    }

    async fn cache_bytes(&self) -> Result<u64> {
        not_simulated()
    }

    async fn prune_dependency_caches(&self, _: &dyn Records) -> Result<Vec<String>> {
        not_simulated()
    }
}

#[async_trait]
impl Entrance for Absent {
    fn listen(&self, _: SocketAddr, _: &AddressBook) -> Result<()> {
        not_simulated()
    }

    fn route(&self, _: HashMap<String, Passage>) {}

    async fn remembered_port(&self) -> Option<u16> {
        None
    }

    async fn remember_port(&self, _: u16) -> Result<()> {
        not_simulated()
    }

    fn new_token(&self) -> Result<Secret> {
        not_simulated()
    }

    fn connections(&self) -> usize {
        0
    }
}

#[async_trait]
impl Gate for Absent {
    async fn serve(&self, _: AddressBook) -> Result<()> {
        std::future::pending().await
    }

    fn connections(&self) -> usize {
        0
    }
}

impl Timings for Absent {
    fn opened(&self, _: bool, _: Duration) {}

    fn stored(&self, _: Duration) {}
}

#[async_trait]
impl ConfigSource for Absent {
    async fn examine(&self) -> Vec<Finding> {
        not_simulated()
    }

    async fn load(&self) -> Result<Settings> {
        not_simulated()
    }
}

#[async_trait]
impl SecretSource for Absent {
    async fn read(&self, _: &Profile, _: &[String]) -> Result<Secrets> {
        Ok(Secrets::new())
    }
}

#[async_trait]
impl Hooks for Absent {
    async fn run(&self, _: String, _: String, _: Vec<(&'static str, String)>) -> Result<String> {
        not_simulated()
    }
}
