//! Seeing the work, committing it, and getting it out.

use std::sync::Arc;

use tokio::sync::OwnedMutexGuard;

use super::{
    Delivered, InspectReport, LeaseView,
    files::{Files, unexpected_report},
};
use crate::{
    chore::{Artifact, Chore, DiffBase, Finished, Report},
    model::{Code, CommitId, Error, Ownership, Remote, Result, SessionRecord},
    repos,
    runtime::Origin,
    session::{Change, machine},
    settings::Profile,
};

impl Files {
    pub async fn inspect(&self) -> Result<InspectReport> {
        let record = self.present().await?;
        let Report::Inspected { inspection } = self.chore(&record, Chore::Inspect).await?.report else {
            return Err(unexpected_report());
        };
        Ok(InspectReport { inspection, unsaved: self.unsaved(&record).await? })
    }

    pub async fn diff(&self, stat: bool) -> Result<Option<Artifact>> {
        let record = self.present().await?;
        let base = match record.lease.ownership() {
            Ownership::Borrowed => DiffBase::Head,
            Ownership::Managed => record.lease.base().cloned().map_or(DiffBase::Nothing, DiffBase::Commit),
        };
        Ok(self.chore(&record, Chore::Diff { base, stat }).await?.artifact)
    }

    pub async fn commit(&self, message: String, turn: Option<u64>) -> Result<Option<(CommitId, String)>> {
        let (record, settings) = (self.managed().await?, self.family.world.settings());
        let identity = settings.profile(&record.spec.profile).map(Profile::git_identity).unwrap_or_default();
        match self.chore(&record, Chore::Commit { message, turn, identity }).await?.report {
            Report::Committed { commit, summary } => Ok(Some((commit, summary))),
            Report::Done => Ok(None),
            _ => Err(unexpected_report()),
        }
    }

    pub async fn export(&self, have: Vec<CommitId>) -> Result<(Delivered, Option<Artifact>)> {
        let record = self.managed().await?;
        let left_out = self.commit_leftovers(&record).await?;
        let (commit, bundle) = self.bundle(&record, have).await?;
        Ok((Delivered { branch: record.id.branch(), commit, left_out }, bundle))
    }

    pub async fn commit_and_push(files: OwnedMutexGuard<Self>, origin: Origin) -> Result<Delivered> {
        let record = files.managed().await?;
        let remote = remote_of(&record)?;
        let left_out = files.commit_leftovers(&record).await?;
        let (commit, bundle) =
            files.bundle(&record, record.lease.base().cloned().into_iter().collect()).await?;
        let commit = files.push(&record, remote, commit, bundle, origin).await?;
        record_push(files, &record, &commit).await?;
        Ok(Delivered { branch: record.id.branch(), commit, left_out })
    }

    pub async fn push_new_commits(files: OwnedMutexGuard<Self>) -> Result<()> {
        let record = files.managed().await?;
        let (remote, lease) = (remote_of(&record)?, &record.lease);
        let (commit, bundle) = files.bundle(&record, lease.base().cloned().into_iter().collect()).await?;
        if Some(&commit) == lease.pushed.as_ref().or(lease.base()) {
            return Ok(());
        }
        let commit = files.push(&record, remote, commit, bundle, Origin::default()).await?;
        record_push(files, &record, &commit).await
    }

    async fn managed(&self) -> Result<Arc<SessionRecord>> {
        let record = self.present().await?;
        match record.lease.ownership() {
            Ownership::Managed => Ok(record),
            Ownership::Borrowed => Err(already_there(&LeaseView::of(&record.lease, &self.family.world.host))),
        }
    }

    /// Commits what commands changed since the last turn. If it can't, it says why.
    async fn commit_leftovers(&self, record: &SessionRecord) -> Result<Option<String>> {
        if machine::is_mid_turn(record) {
            return Ok(Some("a turn is running".into()));
        }
        if record.is_installing() {
            return Ok(Some("an install is running".into()));
        }
        match self.commit("Changes made outside a turn".into(), None).await {
            Ok(Some((commit, summary))) => {
                self.family.commit(Change::Committed { commit, summary }).await.map(|_| None)
            }
            Ok(None) => Ok(None),
            Err(error) if error.is_transient() => Err(error),
            Err(error) => Ok(Some(error.message)),
        }
    }

    async fn bundle(
        &self,
        record: &Arc<SessionRecord>,
        have: Vec<CommitId>,
    ) -> Result<(CommitId, Option<Artifact>)> {
        match self.chore(record, Chore::Bundle { branch: record.id.branch(), have }).await? {
            Finished { report: Report::Bundled { commit }, artifact } => Ok((commit, artifact)),
            _ => Err(unexpected_report()),
        }
    }

    async fn push(
        &self,
        record: &Arc<SessionRecord>,
        remote: &Remote,
        mut commit: CommitId,
        bundle: Option<Artifact>,
        origin: Origin,
    ) -> Result<CommitId> {
        let send = |commit, bundle| {
            let push = repos::Push { remote: remote.clone(), branch: record.id.branch(), commit, bundle };
            self.family.world.repos.call_as(push, origin.clone())
        };
        match send(commit.clone(), bundle).await {
            // The cache has lost the commit that the session began from.
            Err(error) if error.code == Code::UnknownRef => {
                let (head, whole) = self.bundle(record, Vec::new()).await?;
                send(head.clone(), whole).await?;
                commit = head;
            }
            result => result?,
        }
        Ok(commit)
    }
}

/// The operator's command runs before the push is recorded, so a crash can repeat it but never skip it.
async fn record_push(files: OwnedMutexGuard<Files>, record: &SessionRecord, commit: &CommitId) -> Result<()> {
    let family = files.family.clone();
    // The command may well ask for this session's diff.
    drop(files);
    let (settings, earlier) = (family.world.settings(), record.lease.pushed.as_ref());
    let command = settings.profile(&record.spec.profile).ok().and_then(|profile| profile.after_push.as_ref());
    let variables =
        vec![("BERTH_COMMIT", commit.to_string()), ("BERTH_FIRST_PUSH", earlier.is_none().to_string())];
    let notice = match command.filter(|_| earlier != Some(commit)) {
        Some(command) => family.world.run_hook("after_push", command, record, variables).await,
        None => None,
    };
    family.commit(Change::Pushed { commit: commit.clone() }).await?;
    if let Some(text) = notice {
        family.commit(Change::Notice { text }).await?;
    }
    Ok(())
}

/// The refusal to commit, export or push the work in a borrowed directory.
pub fn already_there(LeaseView { id, root, .. }: &LeaseView) -> Error {
    Code::InvalidRequest
        .error(format_args!("session {id} works in your own directory {root:?}; its work is already there"))
}

fn remote_of(record: &SessionRecord) -> Result<&Remote> {
    let id = &record.id;
    record.lease.remote().ok_or_else(|| {
        Code::InvalidRequest.error(format_args!(
            "session {id} was opened without --repo, so it has no remote; use `berth export {id} --into REPO`"
        ))
    })
}
