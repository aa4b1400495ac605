use std::collections::BTreeMap;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Records;
use crate::model::{Result, SessionId};

/// The disk that holds the state directory.
#[async_trait]
pub trait Storage: Send + Sync {
    async fn space(&self) -> Result<Space>;

    /// Walks the state directory, so it takes as long as `du`.
    async fn footprint(&self) -> Result<Footprint>;

    /// Of the repositories' and the dependencies' caches together.
    async fn cache_bytes(&self) -> Result<u64>;

    /// Removes the shared ones that no session needs, even if one wakes meanwhile, and gives their names.
    async fn prune_dependency_caches(&self, records: &dyn Records) -> Result<Vec<String>>;
}

/// In bytes.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Space {
    pub free: u64,
    pub size: u64,
}

/// In bytes of disk.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Footprint {
    pub sessions: BTreeMap<SessionId, SessionFootprint>,
    pub database: u64,
    pub repo_caches: u64,
    pub dependency_caches: u64,
    /// Whether some directory could not be read.
    pub incomplete: bool,
}

/// In bytes of disk. A borrowed directory is not counted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SessionFootprint {
    pub workspace: u64,
    /// With the spool, and a dependency cache that is its own.
    pub home: u64,
    pub archive: u64,
    /// Those of its services, which are on Docker's disk.
    pub volumes: u64,
}
