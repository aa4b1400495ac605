use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    lease::LeaseView,
    model::{
        CommitId, FinishedTurn, Name, Ownership, PendingRequest, RunningContainer, SessionId, SessionRecord,
        SessionState, Usage,
    },
    settings::Host,
};

/// A session as clients see it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SessionView {
    pub id: SessionId,
    pub name: Option<Name>,
    pub state: SessionState,
    /// Why it failed, or what holds it up.
    pub problem: Option<String>,
    /// Whether it was found on disk or in Docker, ahead of what the database knew.
    pub recovered: bool,
    #[serde(default)]
    pub pinned: bool,
    pub agent: Option<String>,
    pub image: String,
    pub profile: String,
    pub container: Option<RunningContainer>,
    pub lease: LeaseView,
    /// The branch that a managed workspace is on.
    pub branch: Option<String>,
    /// The remote that it was cloned from, and the commit that it got.
    pub repo: Option<String>,
    pub base: Option<CommitId>,
    /// Prompts wait until this is false.
    #[serde(default)]
    pub installing: bool,
    pub last_install: Option<crate::model::FinishedInstall>,
    pub running_turn: Option<u64>,
    pub queued_turns: Vec<u64>,
    /// Since when the first of those has waited because `max_running_turns` are running.
    #[schemars(with = "Option<String>")]
    pub waiting_since: Option<Timestamp>,
    pub last_turn: Option<FinishedTurn>,
    pub usage: Usage,
    /// Permission requests that wait for `berth answer`.
    pub requests: Vec<PendingRequest>,
    pub last_seq: u64,
    #[schemars(with = "String")]
    pub created_at: Timestamp,
    #[schemars(with = "String")]
    pub updated_at: Timestamp,
}

impl SessionView {
    pub fn of(record: &SessionRecord, host: &Host) -> Self {
        let turns = |started| {
            record.pending.iter().filter(move |turn| turn.started == started).map(|turn| turn.number)
        };
        Self {
            id: record.id.clone(),
            name: record.name.clone(),
            state: record.state(),
            problem: record.failure().map(Into::into),
            recovered: record.recovered,
            pinned: record.pinned,
            agent: record.spec.agent.clone(),
            image: record.spec.image.clone(),
            profile: record.spec.profile.clone(),
            container: record.container().cloned(),
            lease: LeaseView::of(&record.lease, host),
            branch: (record.lease.ownership() == Ownership::Managed).then(|| record.id.branch()),
            repo: record.lease.remote().map(|remote| remote.url().into()),
            base: record.lease.base().cloned(),
            installing: record.is_installing(),
            last_install: record.install.last.clone(),
            running_turn: turns(true).next(),
            queued_turns: turns(false).collect(),
            waiting_since: record.turn_without_slot().and_then(|head| head.slot.awaited_since()),
            last_turn: record.last_turn,
            usage: record.usage,
            requests: record.requests.clone(),
            last_seq: record.last_seq,
            created_at: record.created_at,
            updated_at: record.updated_at,
        }
    }
}
