use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;

use super::LeasePermit;
use crate::model::{Borrowed, Generation, Lease, RepoConfig, Result, SessionId, SessionRecord, User};

/// The directories that sessions work in. Nothing here changes the disk.
#[async_trait]
pub trait Workspaces: Send + Sync {
    /// Checks that the caller may lend this directory.
    async fn survey(&self, request: BorrowRequest) -> Result<Borrowed>;

    /// Whether nothing on disk has this id. Checked before the intent is stored, so that an existing
    /// directory is never claimed as managed.
    async fn is_unused(&self, id: &SessionId) -> Result<bool>;

    /// Every session that has a directory on disk, other than the given ones.
    async fn unrecorded(&self, recorded: Vec<SessionId>) -> Result<Vec<Found>>;

    /// What [`Directory::note_generation`] last wrote.
    async fn last_generation(&self, id: &SessionId) -> Result<Option<Generation>>;

    /// What [`Directory::acquire`] or [`Directory::renew_note`] last wrote, if that can be read.
    async fn note(&self, id: &SessionId) -> Result<Option<SessionRecord>>;

    fn directory(&self, permit: LeasePermit) -> Arc<dyn Directory>;
}

/// One session's workspace and home. Everything here may be repeated after a crash, and calls for one
/// session never overlap, even if a caller gave up on an earlier one.
///
/// A removal that fails only for files of another owner is `PermissionDenied`, which
/// [`Chore::HandOver`](crate::chore::Chore::HandOver) cures.
#[async_trait]
pub trait Directory: Send + Sync {
    /// Makes the home, a note of the record for recovery, and a managed root. Only for a lease that is
    /// still `Acquiring`. The note is written last, and once it exists this changes nothing.
    async fn acquire(&self, record: &SessionRecord) -> Result<()>;

    /// Removes a managed root, and returns the destructive operations that this took. A borrowed root is
    /// left alone.
    async fn release(&self, lease: &Lease) -> Result<Vec<String>>;

    /// Notes, outside the database, how far the session has got. That is how a restored backup is known.
    async fn note_generation(&self, generation: Generation) -> Result<()>;

    /// Replaces the note that [`Self::acquire`] made.
    async fn renew_note(&self, record: &SessionRecord) -> Result<()>;

    /// Removes the home and all else that Berth keeps for the session, apart from the root.
    async fn forget(&self) -> Result<()>;

    /// An archive that exists is whole.
    async fn has_archive(&self) -> Result<bool>;

    /// Whether anything is in the place of the lease's root.
    async fn has_root(&self, lease: &Lease) -> Result<bool>;

    /// Reads the workspace's `berth.toml`, as a hostile file.
    async fn repo_config(&self, lease: &Lease) -> Result<RepoConfig>;

    /// Also removes a package cache that is the session's own.
    async fn remove_home(&self) -> Result<()>;

    /// Replaces the home and a managed root, which may be half restored, by empty ones. It refuses if there
    /// is no archive, or if the lease is `Released`.
    async fn prepare_unpack(&self, record: &SessionRecord) -> Result<()>;

    async fn remove_archive(&self) -> Result<()>;
}

#[derive(Debug, Clone, PartialEq)]
pub struct BorrowRequest {
    pub path: PathBuf,
    pub caller: User,
    pub writable_git: bool,
    /// The caller's own survey, used only if the daemon may not look at the directory. A false one gains
    /// nothing: the container runs as the caller, and the worker refuses mounts of another owner.
    pub seen_by_caller: Option<Borrowed>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Found {
    pub id: SessionId,
    /// The record as it was when the lease was acquired, if that note can be read.
    pub note: Option<SessionRecord>,
    /// The owner of its managed root, if it has one.
    pub root_owner: Option<User>,
    pub has_archive: bool,
}
