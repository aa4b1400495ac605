//! The session's files, for whichever operation has its turn.

use std::sync::Arc;

use crate::{
    chore::{Chore, Finished},
    container::DoChore,
    model::{Code, Error, LeaseState, RepoConfig, Result, SessionRecord},
    ports::Directory,
    session::{Change, machine},
    world::Family,
};

pub(super) struct Files {
    pub family: Family,
    pub directory: Arc<dyn Directory>,
}

pub(super) fn unexpected_report() -> Error {
    Code::WorkspaceUnavailable
        .error("the container's answer made no sense; put the session to sleep and try again")
}

impl Files {
    pub async fn acquire(&self) -> Result<()> {
        let record = self.family.load().await?;
        if record.lease.state == LeaseState::Acquiring {
            self.directory.acquire(&record).await?;
            self.family.commit(Change::LeaseAcquired).await?;
        }
        Ok(())
    }

    /// The generation comes second, because it is what says that the note is no longer owed.
    pub async fn renew_note(&self, record: &SessionRecord) -> Result<()> {
        self.directory.renew_note(record).await?;
        self.directory.note_generation(record.generation).await
    }

    /// The record, if its files are there.
    pub async fn present(&self) -> Result<Arc<SessionRecord>> {
        let record = self.family.load().await?;
        machine::admit_files(&record)?;
        if record.lease.state == LeaseState::Acquiring {
            return Err(Code::SessionBusy.error("the workspace is still being set up; try again in a moment"));
        }
        Ok(record)
    }

    pub async fn repo_config(&self) -> Result<RepoConfig> {
        self.directory.repo_config(&self.present().await?.lease).await
    }

    pub async fn chore(&self, record: &Arc<SessionRecord>, chore: Chore) -> Result<Finished> {
        self.family.container.call(DoChore { record: record.clone(), chore }).await
    }
}
