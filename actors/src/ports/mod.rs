//! What the actors need from the outside world.

mod caches;
mod database;
mod engine;
mod entrance;
mod gateways;
mod memory;
mod stacks;
mod storage;
mod worker;
mod workspaces;

use async_trait::async_trait;
pub use caches::{Cache, Cached, Caches, Gitlink, Hold};
pub use database::{Database, Page, Records, Transaction, Work};
pub use engine::{
    ChoreSite, Container, ContainerSpec, Engine, EngineEvent, EngineInfo, HostFiles, Liveness, Sighting,
};
pub use entrance::Entrance;
pub use gateways::{GatewaySighting, GatewaySurvey, Gateways};
pub use memory::{Holder, HostMemory, Sample, Weight};
pub use stacks::{
    Launched, LogLine, LogRequest, Project, Reading, ServiceState, ServiceView, Stack, StackNetwork,
    StackSite, Survey,
};
pub use storage::{Footprint, SessionFootprint, Space, Storage};
pub use worker::{Batch, Connection, Duplex, Feed, Worker};
pub use workspaces::{BorrowRequest, Directory, Found, Workspaces};

pub use crate::stack::StackPermit;
pub use crate::{container::ContainerPermit, gateway::GatewayPermit, lease::LeasePermit, repos::CachePermit};
use crate::{
    model::Result,
    protocol::Secrets,
    runtime::AddressBook,
    settings::{Profile, Settings},
};

/// The control socket. It and its connections outlive any one call of `serve`.
#[async_trait]
pub trait Gate: Send + Sync {
    /// Accepts connections until it is dropped or fails.
    async fn serve(&self, book: AddressBook) -> Result<()>;

    fn connections(&self) -> usize;
}

/// Takes the timings that metrics are made of.
pub trait Timings: Send + Sync {
    /// `warm` if a standby was ready.
    fn opened(&self, warm: bool, took: std::time::Duration);

    /// How old the first event of a batch was once it was stored.
    fn stored(&self, lag: std::time::Duration);
}

#[async_trait]
pub trait ConfigSource: Send + Sync {
    async fn load(&self) -> Result<Settings>;

    /// Checks the config as it is now, and the host that it is meant for.
    async fn examine(&self) -> Vec<crate::model::Finding>;
}

#[async_trait]
pub trait SecretSource: Send + Sync {
    /// All of the profile's `env_file`, and those of `names` that can be found, as they are now.
    async fn read(&self, profile: &Profile, names: &[String]) -> Result<Secrets>;
}

/// Runs the operator's own commands on the host.
#[async_trait]
pub trait Hooks: Send + Sync {
    /// Gives the last lines that it printed. Values reach it only through its environment. It runs to its
    /// end even if the caller gives up, and a later call for the same occasion gets that run's result.
    async fn run(
        &self,
        occasion: String,
        command: String,
        env: Vec<(&'static str, String)>,
    ) -> Result<String>;
}
