//! What a session does next, and what it refuses: pure functions of its record.
//!
//! ```text
//!  open ──► Starting ──ready──► Awake ──sleep, restart, archive, rm, death──► Stopping
//!            ▲  ▲ └──────────────────start failed───────────────────────────►   │
//!            │  └────────────────────────restart────────────────────────────────┤
//!            └──prompt, exec── Asleep ◄─────────────sleep, death────────────────┤
//!                                ▲     Failed ◄─────third death, start failed───┤
//!                          Unarchiving ◄── Archived ◄── Archiving ◄───archive───┤
//!                                   gone ◄── Removing ◄─────rm, open failed─────┘
//! ```

use jiff::{SignedDuration, Timestamp};

use super::Change;
use crate::{
    container::Target,
    limits,
    model::{After, Code, Error, Generation, LeaseState, Phase, PostTurn, Result, SessionRecord, Slot},
};

/// How long a pinned session waits after each of its container's deaths. One more, and it has failed.
pub const REVIVE_AFTER: [SignedDuration; 3] =
    [SignedDuration::from_secs(1), SignedDuration::from_secs(10), SignedDuration::from_secs(30)];

/// One piece of slow work. A step that is repeated after a crash does no harm.
#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    Wake,
    /// Wakes a pinned session, but not before this time.
    Revive(Timestamp),
    Start(Generation),
    WatchInstall(Target),
    /// Ends when the turn's slot is no longer this.
    AwaitSlot {
        turn: u64,
        slot: Slot,
    },
    Deliver {
        target: Target,
        turn: u64,
    },
    Interrupt {
        target: Target,
        key: String,
    },
    PostTurn(PostTurn),
    TearDown(Generation),
    Archive,
    Unarchive,
    FinishRelease,
    Remove {
        discard: bool,
    },
}

/// What the actor knows beyond the record. Losing it costs only a repeated step.
#[derive(Debug, Default)]
pub struct Memory {
    /// Whether a request waits for a container.
    pub wanted: bool,
    /// Whether `max_running_turns` is set.
    pub turns_are_bounded: bool,
    /// The last step that worked. Its effect reaches the record only later, through the stream.
    pub done: Option<Step>,
}

pub fn next_step(record: &SessionRecord, memory: &Memory) -> Option<Step> {
    let can_reach_files = record.phase.is_at_rest() || matches!(record.phase, Phase::Awake { .. });
    if let Some(owed) = owed_now(record).filter(|_| can_reach_files) {
        return Some(Step::PostTurn(owed));
    }
    // A sleeping session stays asleep while it waits, unless a command needs its container.
    let may_wait =
        matches!(record.phase, Phase::Awake { .. }) || record.phase == Phase::Asleep && !memory.wanted;
    if let Some(head) = record.turn_without_slot().filter(|_| may_wait)
        && (memory.turns_are_bounded || head.slot != Slot::Unasked)
    {
        return Some(Step::AwaitSlot { turn: head.number, slot: head.slot });
    }
    let step = match &record.phase {
        Phase::Starting => Step::Start(record.generation),
        Phase::Awake { .. }
            if record.is_installing() && !record.pending.front().is_some_and(|head| head.interrupt_asked) =>
        {
            Step::WatchInstall(Target::of(record)?)
        }
        Phase::Awake { .. } => {
            let (target, head) = (Target::of(record)?, record.pending.front()?);
            match (head.interrupt_asked, head.started) {
                (true, _) => Step::Interrupt { target, key: head.key.clone() },
                (false, false) => Step::Deliver { target, turn: head.number },
                (false, true) => return None,
            }
        }
        Phase::Stopping { .. } => Step::TearDown(record.generation),
        Phase::Archiving => Step::Archive,
        Phase::Unarchiving => Step::Unarchive,
        Phase::Removing { discard } => Step::Remove { discard: *discard },
        _ if record.lease.state == LeaseState::Releasing => Step::FinishRelease,
        Phase::Asleep if (memory.wanted || !record.pending.is_empty()) && !record.lease.is_released() => {
            Step::Wake
        }
        _ if record.is_owed_a_container() => Step::Revive(revival_time(record)),
        Phase::Asleep | Phase::Failed { .. } | Phase::Archived => return None,
    };
    let told_the_worker = matches!(step, Step::Deliver { .. } | Step::Interrupt { .. });
    (!told_the_worker || memory.done.as_ref() != Some(&step)).then_some(step)
}

fn revival_time(record: &SessionRecord) -> Timestamp {
    let last_death = record.deaths.iter().zip(REVIVE_AFTER).next_back();
    last_death.map_or(Timestamp::UNIX_EPOCH, |(&death, delay)| death + delay)
}

/// Nothing is committed under a running turn, as when the agent began one by itself straight away.
pub fn owed_now(record: &SessionRecord) -> Option<PostTurn> {
    record.post_turns.front().copied().filter(|_| !is_mid_turn(record))
}

/// Whether the session has been further than its record says, as after a backup was restored.
pub fn is_behind(record: &SessionRecord, last_generation: Generation) -> bool {
    last_generation > record.generation
        || (last_generation == record.generation && record.phase == Phase::Starting)
}

pub fn is_mid_turn(record: &SessionRecord) -> bool {
    record.pending.front().is_some_and(|head| head.started)
}

#[derive(Debug)]
pub enum Response {
    Retry,
    /// The intent stands, but nobody should wait for it.
    RetryAndTell,
    GiveUp(Change),
}

pub fn respond(record: &SessionRecord, step: &Step, error: &Error, earlier_failures: usize) -> Response {
    // The workspace may be gone already, and then there is no session to go back to.
    let is_half_removed = matches!(step, Step::Remove { .. }) && record.lease.state == LeaseState::Releasing;
    // A helper container that dies every time must not hold the session for ever.
    let helper_failed = error.code == Code::DockerFailed
        && !is_half_removed
        && matches!(step, Step::Archive | Step::Unarchive | Step::Remove { discard: false });
    let is_final = !error.is_transient() || (helper_failed && earlier_failures >= 2);
    match (step, error.code) {
        (_, Code::ActorRestarted | Code::ActorStopped) => Response::Retry,
        (Step::PostTurn(_), Code::StoreFailed) => Response::RetryAndTell,
        (Step::AwaitSlot { .. }, _) => Response::Retry,
        (Step::Deliver { .. } | Step::Interrupt { .. } | Step::PostTurn(_), _) => Response::Retry,
        (Step::Remove { .. }, _) if is_final => Response::GiveUp(Change::RemovalRefused),
        (Step::Archive, _) if is_final => Response::GiveUp(Change::ArchivingEnded),
        (Step::Unarchive, _) if is_final => Response::GiveUp(Change::UnarchivingEnded { restored: false }),
        (Step::Wake | Step::Revive(_) | Step::Start(_), _) => Response::RetryAndTell,
        // The first retry comes at once, and the failure may have been only a lost reply.
        _ if earlier_failures == 0 || helper_failed => Response::Retry,
        _ => Response::RetryAndTell,
    }
}

/// Where a session goes when its container can't be started. `None` means try again later.
pub fn after_failed_start(record: &SessionRecord, error: &Error) -> Option<After> {
    let holds_nothing = !record.opened && record.turns == 0;
    match error.code {
        Code::ActorRestarted | Code::ActorStopped => None,
        _ if holds_nothing => Some(After::Remove { discard: true }),
        Code::DockerUnavailable | Code::StoreFailed => None,
        _ => Some(After::Fail { reason: error.message.clone() }),
    }
}

/// Whether the session's files are there to be used.
pub fn admit_files(record: &SessionRecord) -> Result<()> {
    let id = &record.id;
    let is_archived = record.lease.packed.is_some();
    match &record.phase {
        Phase::Removing { .. } | Phase::Stopping { then: After::Remove { .. }, .. } => {
            Err(Code::UnknownSession.error(format_args!("session {id} is being removed")))
        }
        phase
            if is_archived
                || matches!(phase, Phase::Archiving | Phase::Stopping { then: After::Archive, .. }) =>
        {
            Err(Code::SessionArchived
                .error(format_args!("session {id} is archived; bring it back with `berth unarchive {id}`")))
        }
        _ if matches!(record.lease.state, LeaseState::Releasing | LeaseState::Released { .. }) => {
            Err(Code::WorkspaceUnavailable.error(format_args!(
                "session {id} has released its workspace; remove it with `berth rm {id}`"
            )))
        }
        _ => Ok(()),
    }
}

/// Whether the session can have a container, now or after a wake.
pub fn admit_use(record: &SessionRecord) -> Result<()> {
    admit_files(record)?;
    let id = &record.id;
    match (&record.phase, record.failure()) {
        (Phase::Stopping { then: After::Start, .. }, _) | (_, None) => Ok(()),
        (_, Some(reason)) => Err(Code::SessionFailed.error(format_args!(
            "session {id} has failed: {reason}; fix that, and run `berth restart {id}`"
        ))),
    }
}

pub fn admit_prompt(record: &SessionRecord) -> Result<()> {
    admit_use(record)?;
    let id = &record.id;
    if record.spec.agent.is_none() {
        return Err(Code::InvalidRequest.error(format_args!(
            "session {id} has no agent; open one with --agent, or run commands with `berth exec`"
        )));
    }
    if record.pending.iter().filter(|pending| !pending.started).count() >= limits::QUEUED_PROMPTS {
        return Err(Code::LimitExceeded.error(format_args!(
            "session {id} has {} prompts queued, which is the limit; wait for one to start",
            limits::QUEUED_PROMPTS
        )));
    }
    Ok(())
}

/// What the record shows the session to be busy with.
pub fn busy_with(record: &SessionRecord) -> Option<&'static str> {
    match record.pending.front() {
        Some(head) if head.started => Some("a turn"),
        _ if record.is_installing() => Some("an install"),
        Some(_) => Some("a queued prompt"),
        None => None,
    }
}
