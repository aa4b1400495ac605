use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Cursor, Outcome, SessionRecord};

/// What a session's record keeps of its installs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct InstallRecord {
    /// A digest of the image, the commands and the lock files, while the files are as an install that
    /// worked left them.
    pub marker: Option<String>,
    pub running: bool,
    /// The worker's last event when it was asked to install. Until that is stored, `running` may lag.
    pub expected: u64,
    pub last: Option<FinishedInstall>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FinishedInstall {
    pub outcome: Outcome,
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
}

impl FinishedInstall {
    pub const COMPLETED: Self = Self { outcome: Outcome::Completed, exit_code: Some(0), reason: None };

    pub fn interrupted(reason: impl Into<String>) -> Self {
        Self { outcome: Outcome::Interrupted, exit_code: None, reason: Some(reason.into()) }
    }

    pub fn worked(&self) -> bool {
        self.outcome == Outcome::Completed
    }
}

impl SessionRecord {
    pub fn is_installing(&self) -> bool {
        self.install.running || matches!(self.cursor, Cursor::At(stored) if stored < self.install.expected)
    }
}
