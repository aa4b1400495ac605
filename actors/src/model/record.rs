//! What is stored about a session. These types are the database's format: a new field needs a default,
//! and any other change needs a migration.

use std::{collections::VecDeque, fmt};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    ContainerId, Error, Generation, ImageId, Lease, Name, Outcome, PendingRequest, SessionId, Usage, User,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SessionRecord {
    pub id: SessionId,
    pub name: Option<Name>,
    /// Lets a client repeat `open` without getting a second session.
    pub open_key: Option<String>,
    pub spec: SessionSpec,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    /// Rises with every change, so that an old copy never replaces a newer one.
    pub revision: u64,
    /// Whether it was ever ready. Until then a failure removes it.
    pub opened: bool,
    /// Whether it was found on disk or in Docker, ahead of what the database knew.
    pub recovered: bool,
    /// Set for as long as it is the pool's. Nothing sets it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub standby: Option<super::Standby>,
    pub phase: Phase,
    pub lease: Lease,
    pub generation: Generation,
    pub cursor: Cursor,
    /// Turns that have not finished, in the order they run.
    pub pending: VecDeque<PendingTurn>,
    pub turns: u64,
    pub last_turn: Option<FinishedTurn>,
    /// What is still owed for turns that ran, oldest first.
    #[serde(default)]
    pub post_turns: VecDeque<PostTurn>,
    /// What the agent resumes from.
    pub conversation: Option<String>,
    #[serde(default)]
    pub previews: Vec<super::Preview>,
    #[serde(default)]
    pub usage: Usage,
    #[serde(default)]
    pub requests: Vec<PendingRequest>,
    #[serde(default)]
    pub install: super::InstallRecord,
    #[serde(default)]
    pub stack: super::StackRecord,
    pub last_seq: u64,
    /// Kept awake, whatever memory or idle time calls for.
    #[serde(default)]
    pub pinned: bool,
    /// When it last got a container or finished a turn.
    #[serde(default)]
    pub active_at: Option<Timestamp>,
    /// When its containers recently died.
    pub deaths: Vec<Timestamp>,
    /// Why its actors used up their restart budget. Its container is left as it was.
    pub crash_loop: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SessionSpec {
    /// Without one, the session takes commands but no prompts.
    pub agent: Option<String>,
    pub image: String,
    pub profile: String,
    pub user: User,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "is", rename_all = "snake_case")]
pub enum Phase {
    Starting,
    Awake { container: RunningContainer },
    Stopping { container: Option<RunningContainer>, cause: StopCause, then: After },
    Asleep,
    Failed { reason: String },
    Archiving,
    Archived,
    Unarchiving,
    Removing { discard: bool },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RunningContainer {
    pub id: ContainerId,
    pub image: ImageId,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "is", rename_all = "snake_case")]
pub enum StopCause {
    /// Berth chose to stop the container.
    Asked {
        reason: String,
    },
    Died {
        exit: Exit,
    },
    StartFailed {
        error: Error,
    },
}

/// Where a session goes once its container is gone.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "is", rename_all = "snake_case")]
pub enum After {
    Sleep,
    /// Sleep, and drop the queue so that nothing wakes it.
    Halt,
    Start,
    Archive,
    Fail {
        reason: String,
    },
    Remove {
        discard: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "is", rename_all = "snake_case")]
pub enum Exit {
    Code {
        code: i32,
        out_of_memory: bool,
    },
    /// The engine no longer knows the container.
    Vanished,
}

/// How much of the current container's events the transcript holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cursor {
    /// Everything up to this number of the worker's.
    At(u64),
    /// All there will ever be.
    Drained,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PendingTurn {
    pub number: u64,
    pub key: String,
    /// The event that holds its prompt. A turn that the agent began by itself has none.
    pub prompt_seq: Option<u64>,
    pub started: bool,
    pub interrupt_asked: bool,
    #[serde(default)]
    pub slot: Slot,
}

/// Where a prompt stands with `max_running_turns`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "is", rename_all = "snake_case")]
pub enum Slot {
    #[default]
    Unasked,
    Awaited {
        since: Timestamp,
    },
    Granted,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct PostTurn {
    pub finished: FinishedTurn,
    pub prompt_seq: Option<u64>,
    pub stage: PostTurnStage,
}

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PostTurnStage {
    Commit,
    Push,
    Command,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FinishedTurn {
    pub turn: u64,
    pub outcome: Outcome,
    pub exit_code: Option<i32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SessionState {
    Starting,
    Idle,
    Busy,
    Asleep,
    Failed,
    Archived,
}

impl SessionRecord {
    pub fn new(id: SessionId, spec: SessionSpec, lease: Lease, now: Timestamp) -> Self {
        Self {
            id,
            name: None,
            open_key: None,
            spec,
            created_at: now,
            updated_at: now,
            revision: 0,
            opened: false,
            recovered: false,
            standby: None,
            phase: Phase::Starting,
            lease,
            generation: 1,
            cursor: Cursor::At(0),
            pending: VecDeque::new(),
            turns: 0,
            last_turn: None,
            post_turns: VecDeque::new(),
            conversation: None,
            previews: Vec::new(),
            usage: Usage::default(),
            requests: Vec::new(),
            install: super::InstallRecord::default(),
            stack: super::StackRecord::default(),
            last_seq: 0,
            pinned: false,
            active_at: None,
            deaths: Vec::new(),
            crash_loop: None,
        }
    }

    pub fn state(&self) -> SessionState {
        let has_prompts = !self.pending.is_empty();
        let has_work = has_prompts || !self.post_turns.is_empty() || self.is_installing();
        match &self.phase {
            _ if self.crash_loop.is_some() => SessionState::Failed,
            Phase::Starting | Phase::Stopping { then: After::Start, .. } => SessionState::Starting,
            Phase::Stopping { container: None, .. } if self.lease.packed.is_some() => SessionState::Archived,
            Phase::Stopping { container: None, .. } if self.opened => SessionState::Asleep,
            Phase::Stopping { container: None, .. } => SessionState::Starting,
            // A session is asleep only once its container is gone and its last turn is recorded.
            Phase::Awake { .. } | Phase::Stopping { .. } if has_work => SessionState::Busy,
            Phase::Awake { .. } | Phase::Stopping { .. } => SessionState::Idle,
            Phase::Asleep if has_prompts => SessionState::Starting,
            Phase::Asleep | Phase::Archiving | Phase::Removing { .. } => SessionState::Asleep,
            Phase::Archived | Phase::Unarchiving => SessionState::Archived,
            Phase::Failed { .. } => SessionState::Failed,
        }
    }

    pub fn container(&self) -> Option<&RunningContainer> {
        match &self.phase {
            Phase::Awake { container } => Some(container),
            Phase::Stopping { container, .. } => container.as_ref(),
            _ => None,
        }
    }

    /// The prompt that is next to run, unless it already has a slot.
    pub fn turn_without_slot(&self) -> Option<&PendingTurn> {
        self.pending
            .front()
            .filter(|head| !head.started && !head.interrupt_asked && head.slot != Slot::Granted)
    }

    /// A failed session's record no longer follows its turn, so it would hold its slot for ever.
    pub fn holds_slot(&self) -> bool {
        self.failure().is_none() && self.pending.iter().any(|turn| turn.started || turn.slot == Slot::Granted)
    }

    pub fn is_standby(&self) -> bool {
        self.standby.is_some()
    }

    pub fn failure(&self) -> Option<&str> {
        match &self.phase {
            Phase::Failed { reason } => Some(reason),
            _ => self.crash_loop.as_deref(),
        }
    }

    /// Pinned, and yet asleep.
    pub fn is_owed_a_container(&self) -> bool {
        self.pinned && self.phase == Phase::Asleep && self.lease.state == super::LeaseState::Active
    }

    /// Whether it has a container or unfinished business, and so needs actors at boot.
    pub fn is_live(&self) -> bool {
        !self.phase.is_at_rest()
            || !self.pending.is_empty()
            || !self.post_turns.is_empty()
            || self.stack.state == super::StackState::Stopping
            || self.lease.state == super::LeaseState::Releasing
            || self.is_owed_a_container()
    }
}

impl Slot {
    pub fn awaited_since(self) -> Option<Timestamp> {
        match self {
            Self::Awaited { since } => Some(since),
            Self::Unasked | Self::Granted => None,
        }
    }
}

impl Phase {
    /// Whether it stays so until someone asks for something.
    pub fn is_at_rest(&self) -> bool {
        matches!(self, Self::Asleep | Self::Failed { .. } | Self::Archived)
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code { code, out_of_memory: true } => {
                write!(formatter, "the container ran out of memory and exited with code {code}")
            }
            Self::Code { code, .. } => write!(formatter, "the container exited with code {code}"),
            Self::Vanished => formatter.write_str("the container is gone from Docker"),
        }
    }
}

impl fmt::Display for StopCause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Asked { reason } => formatter.write_str(reason),
            Self::Died { exit } => exit.fmt(formatter),
            Self::StartFailed { error } => error.fmt(formatter),
        }
    }
}
