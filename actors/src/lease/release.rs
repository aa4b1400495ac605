//! Giving a directory up, with or without an archive of it.

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    ReleaseReport,
    files::{Files, unexpected_report},
};
use crate::{
    chore::{Chore, Report},
    clock,
    container::{DestroySession, Vacate},
    model::{Code, Lease, LeaseState, Ownership, Packed, Result, SessionRecord},
    session::Change,
    stack::Dismantle,
};

fn report(lease: &Lease, operations: Option<Vec<String>>, released_at: Timestamp) -> ReleaseReport {
    ReleaseReport {
        lease_id: lease.id().clone(),
        ownership: lease.ownership(),
        already_released: operations.is_none(),
        destructive_operations: operations.unwrap_or_default(),
        released_at,
    }
}

fn refuse_if_any(record: &SessionRecord, unsaved: &[String]) -> Result<()> {
    if unsaved.is_empty() {
        return Ok(());
    }
    let id = &record.id;
    let fix = match record.lease.packed {
        Some(_) => format!("bring it back with `berth unarchive {id}`"),
        None => format!(
            "take its branch with `berth export {id} --into REPO`, keep all of it with `berth archive {id}`"
        ),
    };
    Err(Code::UnsavedWork.error(format_args!(
        "session {id} has unsaved work ({}); {fix}, or pass --discard",
        unsaved.join(", ")
    )))
}

impl Files {
    pub(super) async fn unsaved(&self, record: &Arc<SessionRecord>) -> Result<Vec<String>> {
        let lease = &record.lease;
        // No container has ever run a thing in the workspace of a session that never opened.
        if lease.ownership() == Ownership::Borrowed || !record.opened {
            return Ok(Vec::new());
        }
        if !self.directory.has_root(lease).await? {
            let has_archive = self.directory.has_archive().await?;
            return Ok(has_archive
                .then(|| "an archive that the database did not know".into())
                .into_iter()
                .collect());
        }
        let saved = lease.saved.iter().chain(lease.base()).cloned().collect();
        match self.chore(record, Chore::FindUnsaved { saved }).await?.report {
            Report::Unsaved { findings } => Ok(findings),
            _ => Err(unexpected_report()),
        }
    }

    pub async fn list_unsaved(&self) -> Result<Vec<String>> {
        self.unsaved(&self.present().await?).await
    }

    pub async fn check_saved(&self) -> Result<()> {
        let record = self.present().await?;
        refuse_if_any(&record, &self.unsaved(&record).await?)
    }

    pub async fn release(&self, discard: bool) -> Result<ReleaseReport> {
        let record = self.family.load().await?;
        let lease = &record.lease;
        match lease.state {
            LeaseState::Released { at } => return Ok(report(lease, None, at)),
            LeaseState::Active if !discard && lease.packed.is_none() => {
                refuse_if_any(&record, &self.unsaved(&record).await?)?
            }
            _ => {}
        }
        let cleared = self.family.commit(Change::LeaseReleasing { generation: record.generation }).await?;
        let removal = async {
            self.family.stack.insist(Dismantle {}).await?;
            self.family.container.call(DestroySession {}).await?;
            self.whoever_owns_it(&cleared, || self.directory.release(&cleared.lease)).await
        };
        match removal.await {
            Ok(operations) => {
                let at = clock::now();
                self.family.commit(Change::LeaseReleased { at }).await?;
                Ok(report(lease, Some(operations), at))
            }
            // An earlier attempt may have removed half of it, so it is not handed back for a mere outage.
            Err(error) if error.is_transient() && lease.state == LeaseState::Releasing => Err(error),
            Err(error) => self.family.commit(Change::LeaseKept).await.and(Err(error)),
        }
    }

    pub async fn release_and_forget(&self, discard: bool) -> Result<ReleaseReport> {
        let record = self.family.load().await?;
        if let Some(packed) = record.lease.packed.as_ref().filter(|_| !discard) {
            refuse_if_any(&record, &packed.unsaved)?;
        }
        let report = self.release(discard).await?;
        self.whoever_owns_it(&record, || self.directory.forget()).await?;
        Ok(report)
    }

    /// Until the archive is recorded, the workspace is whole. From then on, the archive is.
    pub async fn pack_and_release(&self) -> Result<ReleaseReport> {
        let record = self.family.load().await?;
        if record.lease.packed.is_none() {
            let is_packed_already = record.lease.ownership() == Ownership::Managed
                && !self.directory.has_root(&record.lease).await?
                && self.directory.has_archive().await?;
            let packed = self.pack(&record, is_packed_already).await;
            if packed.is_err() && !is_packed_already {
                // The session may go on from here, and must not leave an archive that looks current, not
                // even one from an earlier attempt.
                self.directory.remove_archive().await?;
            }
            self.family.commit(Change::LeasePacked(packed?)).await?;
        } else {
            self.family.stack.insist(Dismantle {}).await?;
            if !self.directory.has_archive().await? && self.has_managed_root(&record).await? {
                // The database was restored from when there was an archive, and the root is now the only copy.
                self.chore(&record, Chore::Pack).await?;
            }
        }
        let report = self.release(false).await?;
        self.whoever_owns_it(&record, || self.directory.remove_home()).await?;
        Ok(report)
    }

    async fn pack(&self, record: &Arc<SessionRecord>, is_packed_already: bool) -> Result<Packed> {
        self.family.stack.insist(Dismantle {}).await?;
        self.family.container.call(Vacate {}).await?;
        let unsaved = match self.unsaved(record).await {
            Err(error) if !error.is_transient() => vec![format!("work that could not be checked: {error}")],
            unsaved => unsaved?,
        };
        if !is_packed_already {
            self.chore(record, Chore::Pack).await?;
        }
        Ok(Packed { unsaved })
    }

    /// The archive goes only once the files are back, so a crash leaves one or the other.
    pub async fn restore(&self) -> Result<()> {
        let record = self.family.load().await?;
        if self.directory.has_archive().await? {
            // A helper of an earlier attempt may still be unpacking.
            self.family.container.call(DestroySession {}).await?;
            self.whoever_owns_it(&record, || self.directory.prepare_unpack(&record)).await?;
            self.chore(&record, Chore::Unpack).await?;
            return self.directory.remove_archive().await;
        }
        if record.lease.ownership() == Ownership::Borrowed || self.has_managed_root(&record).await? {
            return Ok(());
        }
        Err(Code::WorkspaceUnavailable
            .error("the session's archive is missing; put it back from a backup, or remove the session"))
    }

    async fn has_managed_root(&self, record: &SessionRecord) -> Result<bool> {
        Ok(record.lease.ownership() == Ownership::Managed && self.directory.has_root(&record.lease).await?)
    }

    /// Files that another user made are handed to the daemon by a helper, and then go the ordinary way.
    async fn whoever_owns_it<T, F: Future<Output = Result<T>>>(
        &self,
        record: &Arc<SessionRecord>,
        removal: impl Fn() -> F,
    ) -> Result<T> {
        match removal().await {
            Err(error) if error.code == Code::PermissionDenied => {
                self.chore(record, Chore::HandOver { owner: self.family.world.host.daemon_user }).await?;
                removal().await
            }
            result => result,
        }
    }
}
