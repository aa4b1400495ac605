//! What the record keeps of an install.

use jiff::Timestamp;

use super::{Draft, turns::REASON_CHARACTERS};
use crate::{
    limits,
    model::{EventKind, FinishedInstall},
};

impl Draft {
    /// Whatever becomes of this install, the files are no longer as the last one left them.
    pub(super) fn install_started(&mut self, time: Timestamp, commands: &[String]) {
        self.record.install.running = true;
        self.record.install.marker = None;
        self.emit_at(time, EventKind::InstallStarted { commands: commands.into() });
    }

    pub(super) fn install_finished(
        &mut self,
        time: Timestamp,
        mut end: FinishedInstall,
        marker: Option<&str>,
    ) {
        end.reason = end.reason.map(|reason| reason.chars().take(REASON_CHARACTERS).collect());
        let install = &mut self.record.install;
        install.running = false;
        install.marker =
            marker.filter(|marker| end.worked() && marker.len() <= limits::KEY_BYTES).map(Into::into);
        install.last = Some(end.clone());
        self.emit_at(time, EventKind::InstallFinished(end));
    }

    /// For an install whose worker will never report its end.
    pub(super) fn abandon_install(&mut self, reason: &str) {
        self.record.install.expected = 0;
        if self.record.install.running {
            self.install_finished(self.now, FinishedInstall::interrupted(reason), None);
        }
    }
}
