//! What is stored about a session's services.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StackRecord {
    pub state: StackState,
    /// Whether a container of the session was ever made on a network for services.
    pub has_network: bool,
    /// Counts restarts. Every container of an earlier epoch is replaced.
    pub epoch: u64,
    /// How the last `up` ended. There is none while one is under way.
    pub applied: Option<Applied>,
    /// Why the Compose file, as it is now, can't be used.
    pub refusal: Option<String>,
    /// The services whose trouble the transcript has told of since the last `up`.
    pub ailing: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StackState {
    #[default]
    Down,
    Up,
    Stopping,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    /// Of all that Compose was given.
    pub digest: String,
    /// How many containers that left.
    pub size: usize,
    pub failure: Option<String>,
}

impl StackRecord {
    /// Whether any of its containers may be running.
    pub fn is_up(&self) -> bool {
        self.state != StackState::Down
    }

    pub fn failure(&self) -> Option<&str> {
        self.applied.as_ref()?.failure.as_deref()
    }
}
