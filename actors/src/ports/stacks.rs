use std::sync::Arc;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Connection;
use crate::{
    model::{ContainerId, Lease, OutputStream, Result, User},
    settings::Profile,
};

/// One session's services, their network and their volumes.
///
/// Everything here may be repeated or dropped halfway. Calls that start or stop services never overlap,
/// even with one that a killed daemon left running.
#[async_trait]
pub trait Stack: Send + Sync {
    /// Makes the network, if the workspace names a Compose file or the stack is up. Otherwise it makes no
    /// call to the engine.
    async fn network(&self, site: &StackSite) -> Result<Option<StackNetwork>>;

    /// Reads and checks the workspace's files. It makes no call to the engine.
    async fn read(&self, site: &StackSite) -> Result<Reading>;

    async fn survey(&self, site: &StackSite) -> Result<Survey>;

    /// Keeps the services' containers, so that even their unnamed volumes stay.
    async fn stop(&self) -> Result<()>;

    /// Stops the services, and removes all but their named volumes. For a session that never had a stack
    /// it makes no call to the engine, unless `thorough`.
    async fn dismantle(&self, thorough: bool) -> Result<()>;

    async fn connect(&self, service: &str, port: u16) -> Result<Connection>;

    async fn logs(&self, request: LogRequest) -> Result<BoxStream<'static, Result<LogLine>>>;
}

/// A Compose file that has passed the check.
#[async_trait]
pub trait Project: Send + Sync {
    /// Changes whenever `up` would do something else.
    fn digest(&self) -> &str;

    /// Creates, replaces and removes only the containers that differ from it.
    async fn up(&self) -> Result<Launched>;
}

pub struct Launched {
    /// Not the project's own if a directory had to be made for a bind.
    pub digest: String,
    pub notices: Vec<String>,
    /// What Compose said, if it failed.
    pub failure: Option<String>,
}

#[derive(Debug, Clone)]
pub struct StackSite {
    pub lease: Lease,
    pub user: User,
    pub profile_name: String,
    pub profile: Profile,
    /// For each service.
    pub memory: u64,
    pub epoch: u64,
    pub is_up: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct StackNetwork {
    pub name: String,
    /// The names that its services go by.
    pub hosts: Vec<String>,
}

#[derive(Clone)]
pub enum Reading {
    /// The workspace names no Compose file.
    Unnamed,
    /// Whether it does can't be told, for this reason.
    Unknown(String),
    Refused(String),
    Ready(Arc<dyn Project>),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Survey {
    pub services: Vec<ServiceView>,
    /// How many of Berth's own containers, such as the relay, are running for it.
    pub supports: usize,
    /// The agent container, if it runs apart from the services' network.
    pub stranded: Option<ContainerId>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServiceView {
    pub name: String,
    pub state: ServiceState,
    /// Null unless it has exited.
    pub exit_code: Option<i32>,
    pub image: String,
    pub container: ContainerId,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ServiceState {
    Created,
    /// Its health check has not passed yet.
    Starting,
    /// It has no health check.
    Running,
    Healthy,
    Unhealthy,
    Restarting,
    Exited,
}

impl ServiceState {
    pub fn is_running(self) -> bool {
        !matches!(self, Self::Created | Self::Exited)
    }
}

impl Survey {
    pub fn size(&self) -> usize {
        self.services.len() + self.supports
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogRequest {
    /// Every service, if not given.
    pub service: Option<String>,
    /// How many of each service's last lines to begin with.
    pub tail: Option<u32>,
    pub after: Option<Timestamp>,
    pub follow: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LogLine {
    pub time: Timestamp,
    pub service: String,
    pub stream: OutputStream,
    pub text: String,
}
