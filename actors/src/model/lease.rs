use std::path::{Path, PathBuf};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Checkout, CommitId, Remote, SessionId};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    pub const ROOT: Self = Self { uid: 0, gid: 0 };
    /// Runs managed sessions when the daemon is root. By convention no person has this id.
    pub const UNPRIVILEGED: Self = Self { uid: 65532, gid: 65532 };

    pub fn is_root(self) -> bool {
        self.uid == 0
    }

    /// This user, unless it is root.
    pub fn unprivileged(self) -> Self {
        if self.is_root() { Self::UNPRIVILEGED } else { self }
    }
}

/// A session's hold on its directory. The source is private and has no setter, so nothing can turn a
/// borrowed lease into a managed one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    id: SessionId,
    source: LeaseSource,
    pub state: LeaseState,
    /// The latest commits that were exported or pushed.
    #[serde(default)]
    pub saved: Vec<super::CommitId>,
    pub pushed: Option<super::CommitId>,
    /// Set while an archive holds the whole workspace.
    pub packed: Option<Packed>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Packed {
    /// The work that only the archive holds.
    pub unsaved: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum LeaseSource {
    /// A new repository with no commits.
    Empty,
    /// A clone from the cache.
    Repo(Checkout),
    Borrowed(Borrowed),
}

/// What was found out about an existing directory before it was borrowed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Borrowed {
    /// Absolute, with no symlink in it.
    pub root: PathBuf,
    pub owner: User,
    /// Whether `root/.git` exists, as a directory or as a file that points to one.
    pub has_git: bool,
    /// Git directories outside `root` that its `.git` file leads to, as in a linked worktree.
    pub outside_git: Vec<PathBuf>,
    /// Whether the user let the session write to the git directory.
    pub writable_git: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "is", rename_all = "snake_case")]
pub enum LeaseState {
    /// Recorded, but no container has seen the directory, which may be half made.
    Acquiring,
    Active,
    /// Cleared for removal, which may be half done.
    Releasing,
    Released {
        at: Timestamp,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Ownership {
    Managed,
    Borrowed,
}

impl Lease {
    pub fn new(id: SessionId, source: LeaseSource) -> Self {
        Self { id, source, state: LeaseState::Acquiring, saved: Vec::new(), pushed: None, packed: None }
    }

    pub fn id(&self) -> &SessionId {
        &self.id
    }

    pub fn source(&self) -> &LeaseSource {
        &self.source
    }

    pub fn borrowed(&self) -> Option<&Borrowed> {
        match &self.source {
            LeaseSource::Borrowed(borrowed) => Some(borrowed),
            _ => None,
        }
    }

    pub fn checkout(&self) -> Option<&Checkout> {
        match &self.source {
            LeaseSource::Repo(checkout) => Some(checkout),
            _ => None,
        }
    }

    pub fn remote(&self) -> Option<&Remote> {
        self.checkout().map(|checkout| &checkout.remote)
    }

    /// The commit that the session's branch started from.
    pub fn base(&self) -> Option<&CommitId> {
        self.checkout()?.commit.as_ref()
    }

    pub fn ownership(&self) -> Ownership {
        if self.borrowed().is_some() { Ownership::Borrowed } else { Ownership::Managed }
    }

    /// A managed root is derived, never stored, so a state directory can be restored anywhere.
    pub fn root(&self, base: &Path) -> PathBuf {
        self.borrowed().map_or_else(|| base.join(self.id.as_str()), |borrowed| borrowed.root.clone())
    }

    pub fn is_released(&self) -> bool {
        matches!(self.state, LeaseState::Released { .. })
    }
}
