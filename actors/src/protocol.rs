//! What the daemon and a worker say to each other.
//!
//! A new daemon must adopt an old worker's turn. So within one version nothing is renamed or removed,
//! every new field is optional, and unknown fields and event types are ignored.

mod install;

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::install::{InstallPlan, InstallSite};
use crate::model::{Activity, Decision, FinishedInstall, GapReason, Outcome, OutputStream};

pub const VERSION: u32 = 1;

/// A worker doesn't know its session. In a turn's reason, the daemon puts the session's path for this.
pub const THIS_SESSION: &str = "/sessions/ID";

/// Names one agent process. It rises with each process that a worker starts.
pub type RunToken = u64;

/// Each field is optional, because a worker of another build may not send it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WorkerStatus {
    pub protocol: Option<u32>,
    pub build: Option<String>,
    /// A resident process runs between turns, so this says nothing about a turn.
    pub process_running: Option<bool>,
    pub run_token: Option<RunToken>,
    /// A digest of the [`AgentLaunch`] that the running process came from.
    pub started_with: Option<String>,
    pub turn_active: Option<bool>,
    pub turn_key: Option<String>,
    pub turn_first_seq: Option<u64>,
    /// The agent began a turn by itself, or is about to because a background task just ended.
    pub self_wake_active: Option<bool>,
    pub background_tasks: Option<u32>,
    /// A worker that doesn't send this makes no requests.
    pub pending_requests: Option<u32>,
    pub execs: Option<u32>,
    pub terminal_alive: Option<bool>,
    /// A client is connected to one, or was cut off a moment ago and may be back.
    pub terminal_attached: Option<bool>,
    pub install_running: Option<bool>,
    /// In this container.
    pub last_install: Option<FinishedInstall>,
    /// Whether the workspace has a `berth.toml`.
    pub has_repo_config: Option<bool>,
    pub last_seq: Option<u64>,
    /// Why the spool can't be written at the moment.
    pub spool_error: Option<String>,
}

impl WorkerStatus {
    /// What keeps the worker busy. Idle is a positive report: silence on any point counts as busy.
    pub fn busy_with(&self) -> Option<&'static str> {
        let none = |count: Option<u32>| count == Some(0);
        [
            (self.build.is_some(), "an unknown build"),
            (self.turn_active == Some(false), "a turn"),
            (self.self_wake_active == Some(false), "a turn that the agent began by itself"),
            (none(self.background_tasks), "background tasks"),
            (self.pending_requests.unwrap_or(0) == 0, "a permission request"),
            (none(self.execs), "a command"),
            (self.terminal_alive == Some(false), "a terminal"),
            (self.install_running == Some(false), "an install"),
        ]
        .into_iter()
        .find_map(|(idle, activity)| (!idle).then_some(activity))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Driver {
    /// The prompt is a shell script, run by a process of its own.
    Shell,
    /// A resident process that speaks Claude Code's stream-json on stdin and stdout. Its command is complete.
    StreamJson,
    /// Claude Code itself. The worker adds the arguments for stream-json, permissions and resuming.
    Claude,
    /// Codex. The worker adds `app-server`, and its own settings.
    Codex,
    /// A resident process that speaks the Agent Client Protocol. Its command is complete.
    Acp,
}

/// How to start an agent. A resident process is kept for as long as this stays the same.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AgentLaunch {
    pub driver: Driver,
    /// Empty for the shell driver.
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub permissions: Permissions,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Permissions {
    /// The container is the boundary, so inside it the agent uses its tools freely.
    #[default]
    Allow,
    Ask,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StartTurn {
    /// The worker remembers it, so a repeat never starts a second turn.
    pub key: String,
    pub turn: u64,
    pub prompt: String,
    pub agent: AgentLaunch,
    /// The conversation that a new process must resume. If it can't, the turn fails.
    pub resume: Option<String>,
    #[serde(default)]
    pub bounds: TurnBounds,
    /// More of the agent's environment. A resident process that was started with others is replaced.
    #[serde(default)]
    pub secrets: Secrets,
    /// If an install is due, the worker begins that instead, and is busy until it ends.
    pub install: Option<InstallPlan>,
}

/// By the name of the variable.
pub type Secrets = BTreeMap<String, Secret>;

/// A value that goes to a worker and nowhere else. It can't be displayed.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn new(value: impl Into<String>) -> Self {
        Self(value.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("<secret>")
    }
}

/// The worker enforces these, so they hold while the daemon is down. They also bind the turns that the
/// agent begins by itself, until the next prompt.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct TurnBounds {
    pub timeout: Option<std::time::Duration>,
    /// What is left of the session's `max_cost`, in US dollars.
    pub cost: Option<f64>,
}

/// Settles a permission request. One that is no longer pending is no error.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AnswerRequest {
    pub id: String,
    pub decision: Decision,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Admission {
    /// Its `turn_started` is on disk, and a `turn_finished` will follow even if the agent can't start.
    Started,
    /// This key was started or interrupted before.
    Known,
    /// An install or another turn is active, or about to be. Ask again later.
    Busy,
}

/// Ends the turn with this key, and no other. If the worker has not seen the key, it records the turn as
/// interrupted and will never start it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InterruptTurn {
    pub key: String,
}

/// Kills the agent's process and everything that it started.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KillAgent {
    /// When given, nothing happens unless it names the latest process.
    pub run_token: Option<RunToken>,
}

/// Where a tunnel leads, as seen from the container that serves it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Upstream {
    /// A name or an address. Without one, the container's own loopback.
    pub host: Option<String>,
    pub port: u16,
}

/// One line of a worker's spool. `seq` starts at 1 in each container and rises by 1.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WorkerEvent {
    pub seq: u64,
    pub time: Timestamp,
    #[serde(flatten)]
    pub kind: WorkerEventKind,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum WorkerEventKind {
    /// A turn that the agent began by itself has a key that the worker made up, and no number.
    TurnStarted {
        key: String,
        turn: Option<u64>,
    },
    /// `turn` may be a finished one, if a process that it left behind is still writing.
    Output {
        turn: Option<u64>,
        stream: OutputStream,
        text: String,
    },
    TurnFinished {
        key: String,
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
    /// Only an install that worked has a marker.
    InstallFinished {
        end: FinishedInstall,
        marker: Option<String>,
    },
    Activity {
        turn: Option<u64>,
        activity: Activity,
    },
    #[serde(other)]
    Unknown,
}

/// A command to run beside the agent, with no shell in between.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ExecCommand {
    pub argv: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Relative to `/workspace`, which is the default.
    pub workdir: Option<String>,
}

/// Everything that a command wrote, up to [`crate::limits::EXEC_REPLY_BYTES`] of each stream.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ExecOutput {
    /// 128 plus the signal if one ended it, 126 if it can't be run, and 127 if it doesn't exist.
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
    pub truncated: bool,
}

#[cfg(test)]
mod version_1;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_worker_is_idle_only_if_it_reports_so_on_every_point() {
        let idle = json!({
            "build": "b", "turn_active": false, "self_wake_active": false, "background_tasks": 0,
            "execs": 0, "terminal_alive": false, "install_running": false,
        });
        let busy_with = |report| serde_json::from_value::<WorkerStatus>(report).unwrap().busy_with();
        let mut resident = idle.clone();
        resident["process_running"] = json!(true);
        assert_eq!(busy_with(resident), None);

        for (field, value) in idle.as_object().unwrap() {
            let mut report = idle.clone();
            report.as_object_mut().unwrap().remove(field);
            assert!(busy_with(report.clone()).is_some(), "without {field}");
            if !value.is_string() {
                report[field] = if value.is_boolean() { json!(true) } else { json!(1) };
                assert!(busy_with(report).is_some(), "with {field}");
            }
        }
    }
}
