use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Activity, CommitId, ContainerId};

/// One line of a session's transcript.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    pub seq: u64,
    #[schemars(with = "String")]
    pub time: Timestamp,
    #[serde(flatten)]
    pub kind: EventKind,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum EventKind {
    PromptQueued {
        turn: u64,
        text: String,
    },
    TurnStarted {
        turn: u64,
        self_woken: bool,
    },
    Output {
        turn: u64,
        stream: OutputStream,
        text: String,
    },
    TurnFinished {
        turn: u64,
        outcome: Outcome,
        exit_code: Option<i32>,
        reason: Option<String>,
    },
    Gap {
        reason: GapReason,
    },
    NetworkRefused {
        destination: String,
        reason: String,
    },
    Notice {
        text: String,
    },
    /// Paths in the workspace, relative to it. A directory stands for everything in it. If `truncated`, any
    /// other path may have changed too.
    FilesChanged {
        paths: Vec<String>,
        truncated: bool,
    },
    InstallStarted {
        commands: Vec<String>,
    },
    InstallOutput {
        stream: OutputStream,
        text: String,
    },
    InstallFinished(super::FinishedInstall),
    /// `turn` is null for a commit that an export or a push made.
    Committed {
        turn: Option<u64>,
        commit: CommitId,
        summary: String,
    },
    Pushed {
        branch: String,
        commit: CommitId,
    },
    Archived,
    Unarchived,
    ContainerStarted {
        container: ContainerId,
    },
    Asleep {
        reason: String,
    },
    Failed {
        reason: String,
    },
    /// Its `type` is the activity's. A type that only a newer build knows reads as an unknown activity.
    #[serde(untagged)]
    Activity {
        #[serde(default)]
        turn: u64,
        #[serde(flatten)]
        activity: Activity,
    },
}

impl EventKind {
    /// Whether a full transcript may give this event up.
    pub fn is_expendable(&self) -> bool {
        match self {
            Self::Activity { activity, .. } => activity.is_expendable(),
            Self::FilesChanged { .. } => true,
            Self::InstallOutput { .. } => true,
            _ => matches!(
                self,
                Self::Output { .. } | Self::Gap { .. } | Self::Notice { .. } | Self::NetworkRefused { .. }
            ),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OutputStream {
    Stdout,
    Stderr,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Completed,
    Failed,
    Interrupted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum GapReason {
    /// The agent wrote more than the spool holds before the daemon could store it.
    SpoolFull,
    /// The worker could not write its spool, and its memory buffer ran out.
    DiskFull,
    EventTooLarge,
    /// The transcript reached its limit and gave up its oldest output.
    TranscriptFull,
    /// The spool was damaged or removed, or was acknowledged to a database that is no longer there.
    #[serde(other)]
    Lost,
}
