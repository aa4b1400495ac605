//! The lease, the work that has left it, and its archive.

use super::Draft;
use crate::model::{Code, CommitId, EventKind, Generation, LeaseState, Phase, Result};

/// Forgetting an old one can only make saved work look unsaved.
const SAVED_COMMITS: usize = 32;

impl Draft {
    pub(super) fn move_lease(&mut self, from: LeaseState, to: LeaseState) {
        if self.record.lease.state == from {
            self.record.lease.state = to;
        }
    }

    pub(super) fn clear_lease_for_release(&mut self, checked: Generation) -> Result<()> {
        let record = &mut self.record;
        let is_vacant =
            record.phase.is_at_rest() || matches!(record.phase, Phase::Archiving | Phase::Removing { .. });
        if !is_vacant || record.generation != checked || !record.pending.is_empty() {
            return Err(Code::SessionBusy
                .error(format_args!("session {} is in use; try again once it is idle", record.id)));
        }
        if !record.lease.is_released() {
            record.lease.state = LeaseState::Releasing;
            record.post_turns.clear();
        }
        Ok(())
    }

    pub(super) fn mark_saved(&mut self, commit: CommitId) {
        let saved = &mut self.record.lease.saved;
        saved.retain(|earlier| *earlier != commit);
        saved.insert(0, commit);
        saved.truncate(SAVED_COMMITS);
    }

    pub(super) fn pushed(&mut self, commit: CommitId) {
        if self.record.lease.pushed.replace(commit.clone()).as_ref() != Some(&commit) {
            self.emit(EventKind::Pushed { branch: self.record.id.branch(), commit: commit.clone() });
            self.mark_saved(commit);
        }
    }

    /// Once it is packed, the workspace may be partly gone, so only the archive counts.
    pub(super) fn come_to_rest(&mut self) {
        let is_packed = self.record.lease.packed.is_some();
        if is_packed && self.record.phase == Phase::Archiving {
            self.emit(EventKind::Archived);
        }
        self.record.phase = if is_packed { Phase::Archived } else { Phase::Asleep };
    }

    pub(super) fn unarchive(&mut self) {
        self.record.phase = Phase::Unarchiving;
        self.record.lease.state = LeaseState::Active;
    }

    /// After a failure, archiving again clears away what was half restored.
    pub(super) fn unarchiving_ended(&mut self, restored: bool) {
        self.record.phase = if restored { Phase::Asleep } else { Phase::Archiving };
        if restored {
            self.record.lease.packed = None;
            self.emit(EventKind::Unarchived);
        }
    }
}
