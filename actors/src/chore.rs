//! Work on a session's files that must happen inside a container, because the agent could have written
//! anything there, git's config and hooks included.
//!
//! A chore is done by the daemon's own build, so these types may change freely between builds.

use std::{collections::BTreeMap, os::fd::OwnedFd};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{CommitId, User};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "chore", rename_all = "snake_case")]
pub enum Chore {
    /// Commits every unignored change. With a `turn`, a repeat reports the first commit and makes no other.
    /// A merge or rebase in progress is an error.
    Commit {
        message: String,
        turn: Option<u64>,
        /// Git's variables for the author and the committer, where the profile sets them.
        identity: BTreeMap<String, String>,
    },
    /// A patch from `base` to the files as they are, untracked ones included. It changes nothing.
    Diff {
        base: DiffBase,
        stat: bool,
    },
    /// `HEAD` as a bundle that holds one branch. The receiver already has the commits in `have`.
    Bundle {
        branch: String,
        have: Vec<CommitId>,
    },
    /// Looks for work that is neither in the commits of `saved` nor came with the clone.
    FindUnsaved {
        saved: Vec<CommitId>,
    },
    Inspect,
    /// Writes the session's archive, which appears whole or not at all: its home, and a managed workspace.
    Pack,
    /// Fills the empty home and managed workspace from the archive, and syncs them.
    Unpack,
    /// Hands each directory of the home, the run directories and a managed workspace to `owner`, so that
    /// the daemon's one removal site can delete what another user made.
    HandOver {
        owner: User,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DiffBase {
    Nothing,
    Commit(CommitId),
    /// Or nothing, if the repository has no commits.
    Head,
}

/// What came of a chore. It is from a container, so it is untrusted, and bounded in size.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "report", rename_all = "snake_case")]
pub enum Report {
    /// For `Diff`, `Pack`, `Unpack` and `HandOver`, and for a `Commit` with nothing to commit.
    Done,
    /// `summary` is like "2 files changed, 5 insertions(+)".
    Committed {
        commit: CommitId,
        summary: String,
    },
    /// There is no artifact if the receiver has all of it already.
    Bundled {
        commit: CommitId,
    },
    /// A short phrase for each kind of unsaved work, such as "2 commits" or "a stash".
    Unsaved {
        findings: Vec<String>,
    },
    Inspected {
        inspection: Inspection,
    },
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Inspection {
    /// Null if there is no commit, or no repository.
    pub head: Option<CommitId>,
    /// The lines of `git status --short`.
    pub status: Vec<String>,
    /// The files that git tracks.
    pub files: Vec<String>,
    /// Whether `status` or `files` was cut short.
    pub truncated: bool,
}

/// A chore's bulk output: an open regular file with no name, at its start. Actors only pass it on.
#[derive(Debug)]
pub struct Artifact(pub OwnedFd);

#[derive(Debug)]
pub struct Finished {
    pub report: Report,
    pub artifact: Option<Artifact>,
}
