use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;

use super::CachePermit;
use crate::{
    chore::Artifact,
    model::{CommitId, GitRef, ProgressSink, Remote, Result, User},
};

/// The bare caches of remotes. Nothing here changes one.
#[async_trait]
pub trait Caches: Send + Sync {
    /// Checks a local remote. It comes back lent if the daemon doesn't read it for this caller, and
    /// otherwise with its symlinks resolved.
    async fn locate(&self, remote: Remote, caller: User) -> Result<Remote>;

    async fn list(&self) -> Result<Vec<Cached>>;

    /// An empty file with no name, for a bundle on its way in.
    async fn blank_bundle(&self) -> Result<Artifact>;

    fn cache(&self, permit: CachePermit) -> Arc<dyn Cache>;
}

/// Keeps a cache from being removed, until it is dropped.
pub type Hold = Box<dyn Send + Sync>;

/// One remote's cache. Calls may overlap, and any of them may be cut short at any point.
#[async_trait]
pub trait Cache: Send + Sync {
    async fn hold(&self) -> Hold;

    /// Makes the branches, the tags and `HEAD` those of the remote, or of the bundle that stands in for it.
    async fn fetch(&self, bundle: Option<Artifact>, progress: ProgressSink) -> Result<()>;

    /// With no reference, the commit of `HEAD`, or `None` if there are no commits. If `online`, a full id
    /// or a ref that no fetch brings is asked of the remote.
    async fn resolve(
        &self,
        reference: Option<&GitRef>,
        online: bool,
        progress: ProgressSink,
    ) -> Result<Option<CommitId>>;

    async fn submodules(&self, commit: &CommitId) -> Result<Vec<Gitlink>>;

    /// A digest of its branches and tags.
    async fn stamp_refs(&self) -> Result<u64>;

    async fn mark_used(&self) -> Result<()>;

    /// Never forces, and adds nothing of the bundle to the cache.
    async fn push(
        &self,
        branch: &GitRef,
        commit: &CommitId,
        bundle: Option<Artifact>,
        progress: ProgressSink,
    ) -> Result<()>;

    /// Removes it unless it is held or was used since then, and says whether it did.
    async fn remove_if_unused(&self, since: Timestamp) -> Result<bool>;
}

#[derive(Debug, Clone, PartialEq)]
pub struct Cached {
    pub remote: Remote,
    pub last_used: Option<Timestamp>,
}

/// A submodule as a commit declares it.
#[derive(Debug, Clone, PartialEq)]
pub struct Gitlink {
    pub name: String,
    /// Only plain components, none of them `.git`.
    pub path: String,
    pub url: String,
    pub commit: CommitId,
}

impl Gitlink {
    /// Where a local repository has this submodule, if it has checked it out. That copy is preferred to
    /// the URL: it needs no network, and has the commits that were never pushed.
    pub fn beside(&self, parent: &Remote) -> Option<Remote> {
        Remote::parse(parent.path()?.join(&self.path).to_str()?).ok()
    }
}
