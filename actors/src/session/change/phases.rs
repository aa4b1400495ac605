//! A container's coming and going.

use jiff::SignedDuration;

use super::Draft;
use crate::model::{
    After, Code, Cursor, EventKind, Exit, GapReason, Generation, LeaseState, Outcome, Phase, Result,
    RunningContainer, StopCause,
};
use crate::session::machine::{self, REVIVE_AFTER};

const DEATH_LIMIT: usize = 3;
const DEATH_WINDOW: SignedDuration = SignedDuration::from_mins(5);

impl Draft {
    pub(super) fn wake(&mut self) {
        let lease = &self.record.lease;
        if matches!(lease.state, LeaseState::Acquiring | LeaseState::Active) && lease.packed.is_none() {
            self.record.phase = Phase::Starting;
            self.record.generation += 1;
            self.record.cursor = Cursor::At(0);
        }
    }

    pub fn pin(&mut self, pinned: bool) -> Result<()> {
        if self.record.is_standby() {
            return Err(Code::InvalidRequest.error("a standby can't be pinned; `berth new` claims one"));
        }
        if pinned {
            machine::admit_use(&self.record)?;
        }
        self.record.pinned = pinned;
        Ok(())
    }

    pub(super) fn started(&mut self, container: RunningContainer) {
        if self.record.phase == Phase::Starting {
            self.emit(EventKind::ContainerStarted { container: container.id.clone() });
            self.record.phase = Phase::Awake { container };
            self.record.opened = true;
            self.record.active_at = Some(self.now);
        }
    }

    pub(super) fn restored(&mut self) {
        // What the old record had pending may have run since, and must not run again unasked.
        let reason = "the database was restored from before this turn ended";
        self.finish_where(|_| true, Outcome::Interrupted, None, reason);
        self.move_lease(LeaseState::Acquiring, LeaseState::Active);
        self.abandon_install("the database was restored from before it ended");
        // Another install may have changed the files since.
        self.record.install.marker = None;
        self.record.recovered = true;
        self.record.standby = None;
        self.record.opened = true;
    }

    pub(super) fn adopt(&mut self, generation: Generation, container: RunningContainer) {
        self.restored();
        self.emit(EventKind::Notice { text: "recovered a container that the database did not know".into() });
        // Whatever the old record says, the container shows that the workspace is in use.
        self.record.lease.state = LeaseState::Active;
        self.record.lease.packed = None;
        self.record.generation = generation;
        self.record.cursor = Cursor::At(0);
        self.record.phase = Phase::Starting;
        self.started(container);
    }

    pub(super) fn stop(&mut self, cause: StopCause, mut then: After) {
        // The pool makes a new one instead of waking an old one.
        if self.record.is_standby() {
            then = After::Remove { discard: true };
        }
        let asked = matches!(cause, StopCause::Asked { .. });
        match (&mut self.record.phase, &then) {
            (Phase::Removing { discard }, After::Remove { discard: now })
            | (Phase::Stopping { then: After::Remove { discard }, .. }, After::Remove { discard: now }) => {
                *discard |= now;
                return;
            }
            (Phase::Removing { .. } | Phase::Stopping { then: After::Remove { .. }, .. }, _) => return,
            (Phase::Archiving | Phase::Unarchiving, _) | (Phase::Archived, After::Start) => return,
            (Phase::Stopping { then: earlier, .. }, _) if asked && then != After::Sleep => {
                *earlier = then;
                return;
            }
            // Berth's own stop is no death, and a session at rest has nothing to put to sleep.
            (Phase::Stopping { .. }, _) | (Phase::Archived, After::Halt) => return,
            (phase, _) if phase.is_at_rest() && (!asked || then == After::Sleep) => return,
            _ => {}
        }
        if let StopCause::Died { exit } = &cause {
            self.record.deaths.retain(|&death| self.now.duration_since(death) < DEATH_WINDOW);
            self.record.deaths.push(self.now);
            let limit = if self.record.pinned { REVIVE_AFTER.len() + 1 } else { DEATH_LIMIT };
            if self.record.deaths.len() >= limit {
                then = After::Fail {
                    reason: format!("its container died {limit} times in 5 minutes; the last time, {exit}"),
                };
            }
        }
        let container = self.record.container().cloned();
        if container.is_none() {
            self.record.cursor = Cursor::Drained;
        }
        self.record.phase = Phase::Stopping { container, cause, then };
    }

    pub(super) fn drained(&mut self, intact: bool) {
        if self.record.cursor == Cursor::Drained || !matches!(self.record.phase, Phase::Stopping { .. }) {
            return;
        }
        self.record.cursor = Cursor::Drained;
        if !intact {
            self.emit(EventKind::Gap { reason: GapReason::Lost });
            // This is also how a restored backup looks, whose whole queue may have run since.
            let reason = "its container was lost along with the record of whether it began";
            self.finish_where(|pending| !pending.started, Outcome::Interrupted, None, reason);
        }
    }

    pub(super) fn stopped(&mut self) {
        let Phase::Stopping { container, cause, then } = self.record.phase.clone() else { return };
        let reason = cause.to_string();
        self.withdraw_requests();
        self.abandon_install(&reason);
        let exit_code = match cause {
            StopCause::Died { exit: Exit::Code { code, .. } } => Some(code),
            _ => None,
        };
        self.finish_where(
            |pending| pending.started || pending.interrupt_asked,
            Outcome::Interrupted,
            exit_code,
            &reason,
        );
        self.record.phase = if self.record.lease.packed.is_some() { Phase::Archived } else { Phase::Asleep };
        if container.is_some() && !matches!(then, After::Fail { .. }) {
            self.emit(EventKind::Asleep { reason: reason.clone() });
        }
        self.record.pinned &= !matches!(then, After::Halt | After::Archive);
        match then {
            After::Sleep => {}
            After::Halt => {
                self.finish_where(|_| true, Outcome::Interrupted, None, &reason);
                self.change_stack(super::StackChange::Stop { reason });
            }
            After::Archive => {
                self.record.post_turns.clear();
                self.record.crash_loop = None;
                self.record.phase = Phase::Archiving;
            }
            After::Start => {
                self.record.deaths.clear();
                self.record.crash_loop = None;
                self.wake();
            }
            After::Fail { reason } => {
                self.finish_where(|_| true, Outcome::Failed, None, &reason);
                self.emit(EventKind::Failed { reason: reason.clone() });
                self.record.phase = Phase::Failed { reason };
            }
            After::Remove { discard } => {
                self.finish_where(|_| true, Outcome::Interrupted, None, &reason);
                self.record.post_turns.clear();
                self.record.phase = Phase::Removing { discard };
            }
        }
    }
}
