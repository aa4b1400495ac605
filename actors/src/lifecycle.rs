//! The few facts that a front end needs about every session at once, drawn from each change to a record.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;

use crate::model::{Activity, Event, EventKind, Name, Outcome, SessionId, SessionRecord, SessionState};

/// It has no prompt, output or tool input, so it is always small.
#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
pub struct LifecycleEvent {
    pub session: SessionId,
    pub name: Option<Name>,
    /// After the change that this was part of.
    pub state: SessionState,
    /// How far the session's transcript had come.
    pub seq: u64,
    #[schemars(with = "String")]
    pub time: Timestamp,
    #[serde(flatten)]
    pub kind: LifecycleKind,
}

#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum LifecycleKind {
    Opened,
    StateChanged { from: SessionState },
    PromptQueued { turn: u64 },
    TurnStarted { turn: u64 },
    TurnFinished { turn: u64, outcome: Outcome, exit_code: Option<i32> },
    PermissionRequested { turn: u64, id: String },
    Removed,
}

impl LifecycleEvent {
    fn new(record: &SessionRecord, seq: u64, time: Timestamp, kind: LifecycleKind) -> Self {
        Self { session: record.id.clone(), name: record.name.clone(), state: record.state(), seq, time, kind }
    }

    pub fn removed(record: &SessionRecord, now: Timestamp) -> Option<Self> {
        is_listed(record).then(|| Self::new(record, record.last_seq, now, LifecycleKind::Removed))
    }

    pub fn saved(before: Option<&SessionRecord>, after: &SessionRecord) -> Option<Self> {
        let kind = match before.filter(|before| is_listed(before)).map(SessionRecord::state) {
            None => LifecycleKind::Opened,
            Some(from) if from != after.state() => LifecycleKind::StateChanged { from },
            Some(_) => return None,
        };
        is_listed(after).then(|| Self::new(after, after.last_seq, after.updated_at, kind))
    }

    pub fn appended(record: &SessionRecord, event: &Event) -> Option<Self> {
        let kind = match event.kind {
            EventKind::PromptQueued { turn, .. } => LifecycleKind::PromptQueued { turn },
            EventKind::TurnStarted { turn, .. } => LifecycleKind::TurnStarted { turn },
            EventKind::TurnFinished { turn, outcome, exit_code, .. } => {
                LifecycleKind::TurnFinished { turn, outcome, exit_code }
            }
            EventKind::Activity { turn, activity: Activity::PermissionRequested { ref id, .. } } => {
                LifecycleKind::PermissionRequested { turn, id: id.clone() }
            }
            _ => return None,
        };
        Some(Self::new(record, event.seq, event.time, kind))
    }
}

fn is_listed(record: &SessionRecord) -> bool {
    !record.is_standby()
}
