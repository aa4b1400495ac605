use std::sync::Arc;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use serde::Serialize;
use tokio::sync::watch;

use crate::{
    model::{ContainerId, Result},
    settings::Settings,
};

/// The installation's gateway containers, at most one for each build, and the files that steer them.
#[async_trait]
pub trait Gateways: Send + Sync {
    /// Stores the policies for gateways to read. Of calls that overlap, the last to write has the latest.
    async fn publish(&self, settings: watch::Receiver<Arc<Settings>>) -> Result<()>;

    /// Tells every gateway whether this build's should serve, or none. One that is not wanted exits by
    /// itself once it has no connections.
    async fn want(&self, wanted: bool) -> Result<()>;

    /// Yields whenever a gateway or one of its clients starts or dies, from the moment of this call on.
    fn changes(&self) -> BoxStream<'static, Result<()>>;

    async fn survey(&self) -> Result<GatewaySurvey>;

    /// Creates and starts the gateway of this build. It fails if one exists.
    async fn launch(&self) -> Result<()>;

    /// Leaves one that is running.
    async fn remove(&self, build: &str) -> Result<()>;
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct GatewaySurvey {
    pub gateways: Vec<GatewaySighting>,
    /// Whether any running container reaches the network through a gateway.
    pub has_clients: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct GatewaySighting {
    pub id: ContainerId,
    pub build: String,
    /// One that the engine is about to restart counts.
    pub running: bool,
}
