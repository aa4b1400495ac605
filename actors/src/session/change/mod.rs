//! Every way in which a session's record can change, as a pure function that the store runs inside a
//! transaction. Applying a change twice, or late, does nothing more.

mod activity;
mod install;
mod phases;
mod previews;
mod stack;
mod standby;
mod turns;
mod workspace;

use std::sync::Arc;

use jiff::Timestamp;
pub use stack::StackChange;

use super::Accepted;
use crate::{
    model::{
        After, CommitId, Event, EventKind, Generation, LeaseState, Outcome, Packed, Phase, PostTurn,
        PostTurnStage, Result, RunningContainer, SessionRecord, Slot, StopCause,
    },
    protocol::WorkerEvent,
};

#[derive(Debug, Clone)]
pub enum Change {
    LeaseAcquired,
    /// Refused if a container has been started since that generation, when the workspace was checked.
    LeaseReleasing {
        generation: Generation,
    },
    LeaseReleased {
        at: Timestamp,
    },
    LeaseKept,
    LeasePacked(Packed),
    Exported {
        commit: CommitId,
    },
    Pushed {
        commit: CommitId,
    },
    /// This stage of what follows a turn was done or given up.
    PostTurn {
        done: PostTurn,
        event: Option<EventKind>,
        next: Option<PostTurnStage>,
    },
    ForgetConversation,
    OpenPreview(crate::model::Preview),
    RevokePreviews(Vec<crate::model::Endpoint>),
    Stack(StackChange),
    /// The record is from before the session's last container.
    Restored,
    Wake,
    /// Does nothing to one that was claimed.
    RetireStandby,
    Started {
        generation: Generation,
        container: RunningContainer,
    },
    /// A container from after the record, as when an old backup was restored.
    Adopt {
        generation: Generation,
        container: RunningContainer,
    },
    Events {
        generation: Generation,
        events: Arc<Vec<WorkerEvent>>,
    },
    Interrupt {
        turn: u64,
    },
    /// `most` turns are running already.
    AwaitSlot {
        turn: u64,
        most: usize,
    },
    GrantSlot {
        turn: u64,
    },
    /// The worker's events up to this one say whether it has begun an install.
    InstallExpected {
        generation: Generation,
        seq: u64,
    },
    InstallLost {
        generation: Generation,
    },
    /// The turn can never be delivered.
    Reject {
        turn: u64,
        reason: String,
    },
    Stop {
        generation: Generation,
        cause: StopCause,
        then: After,
    },
    Drained {
        generation: Generation,
        intact: bool,
    },
    Stopped {
        generation: Generation,
    },
    /// Ends an attempt to archive, whether or not it worked.
    ArchivingEnded,
    Unarchive,
    UnarchivingEnded {
        restored: bool,
    },
    RemovalRefused,
    /// Unlike the rest, these two are recorded again if they are repeated.
    Committed {
        commit: CommitId,
        summary: String,
    },
    Notice {
        text: String,
    },
    CrashLoop {
        reason: String,
    },
}

/// A record being changed, and the events that go with the change.
pub struct Draft {
    record: SessionRecord,
    events: Vec<Event>,
    /// Turns that only the worker knew of, whose keys must not start them again.
    learned: Vec<(String, Accepted)>,
    now: Timestamp,
}

impl Draft {
    pub fn new(record: SessionRecord, now: Timestamp) -> Self {
        Self { record, events: Vec::new(), learned: Vec::new(), now }
    }

    pub fn learned_turns(&self) -> &[(String, Accepted)] {
        &self.learned
    }

    pub fn differing_from(mut self, before: &SessionRecord) -> Option<(SessionRecord, Vec<Event>)> {
        if self.record == *before {
            return None;
        }
        self.record.revision += 1;
        self.record.updated_at = self.now;
        Some((self.record, self.events))
    }

    pub fn apply(&mut self, change: Change) -> Result<()> {
        let current = self.record.generation;
        match change {
            Change::LeaseAcquired => self.move_lease(LeaseState::Acquiring, LeaseState::Active),
            Change::LeaseReleasing { generation } => self.clear_lease_for_release(generation)?,
            Change::LeaseReleased { at } => {
                self.move_lease(LeaseState::Releasing, LeaseState::Released { at })
            }
            Change::LeaseKept => self.move_lease(LeaseState::Releasing, LeaseState::Active),
            Change::LeasePacked(packed) if self.record.phase == Phase::Archiving => {
                self.record.lease.packed = Some(packed)
            }
            Change::Exported { commit } => self.mark_saved(commit),
            Change::Pushed { commit } => self.pushed(commit),
            Change::PostTurn { done, event, next } => self.post_turn(done, event, next),
            Change::Stack(change) => self.change_stack(change),
            Change::Restored => self.restored(),
            Change::RetireStandby if self.record.is_standby() => self.retire_standby(),
            Change::ForgetConversation => self.record.conversation = None,
            Change::OpenPreview(preview) => self.open_preview(preview)?,
            Change::RevokePreviews(ended) => self.record.previews.retain(|it| !ended.contains(&it.endpoint)),
            Change::Committed { commit, summary } => {
                self.emit(EventKind::Committed { turn: None, commit, summary })
            }
            Change::ArchivingEnded if self.record.phase == Phase::Archiving => self.come_to_rest(),
            Change::Unarchive if self.record.phase == Phase::Archived => self.unarchive(),
            Change::UnarchivingEnded { restored } if self.record.phase == Phase::Unarchiving => {
                self.unarchiving_ended(restored)
            }
            Change::Wake if self.record.phase == Phase::Asleep => self.wake(),
            Change::Started { generation, container } if generation == current => self.started(container),
            Change::Started { generation, container } | Change::Adopt { generation, container }
                if generation > current =>
            {
                self.adopt(generation, container);
            }
            Change::Events { generation, events } if generation == current => self.record_events(&events),
            Change::InstallExpected { generation, seq }
                if generation == current
                    && matches!(self.record.phase, Phase::Starting | Phase::Awake { .. }) =>
            {
                self.record.install.expected = seq
            }
            Change::InstallLost { generation } if generation == current => {
                self.abandon_install("the record of its end was lost")
            }
            Change::Interrupt { turn } => self.interrupt(turn),
            Change::AwaitSlot { turn, most } => self.await_slot(turn, most),
            Change::GrantSlot { turn } => {
                self.slot_of(turn).into_iter().for_each(|slot| *slot = Slot::Granted)
            }
            Change::Reject { turn, reason } => {
                self.finish_where(
                    |pending| pending.number == turn && !pending.started,
                    Outcome::Failed,
                    None,
                    &reason,
                );
            }
            Change::Stop { generation, cause, then } if generation == current => self.stop(cause, then),
            Change::Drained { generation, intact } if generation == current => self.drained(intact),
            Change::Stopped { generation } if generation == current => self.stopped(),
            Change::RemovalRefused if matches!(self.record.phase, Phase::Removing { .. }) => {
                self.come_to_rest();
            }
            Change::Notice { text } => self.emit(EventKind::Notice { text }),
            Change::CrashLoop { reason } if self.record.crash_loop.is_none() => {
                self.emit(EventKind::Failed { reason: reason.clone() });
                self.record.crash_loop = Some(reason);
            }
            _ => {}
        }
        Ok(())
    }

    fn emit(&mut self, kind: EventKind) {
        self.emit_at(self.now, kind);
    }

    fn emit_at(&mut self, time: Timestamp, kind: EventKind) {
        self.record.last_seq += 1;
        self.events.push(Event { seq: self.record.last_seq, time, kind });
    }
}
