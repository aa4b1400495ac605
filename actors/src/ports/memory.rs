use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{ContainerId, SessionId};

/// Memory in use at one moment, in bytes. Page cache that the kernel can drop is left out of every figure.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sample {
    pub host: HostMemory,
    /// Each running container of this installation.
    pub containers: Vec<Weight>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HostMemory {
    pub total: u64,
    pub used: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Weight {
    pub container: ContainerId,
    pub holder: Holder,
    /// Null if it could not be measured.
    pub bytes: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "role", content = "session", rename_all = "snake_case")]
pub enum Holder {
    Agent(SessionId),
    Stack(SessionId),
    /// The gateway or a helper container, which is counted but never reclaimed.
    Berth,
}
