use std::path::{Path, PathBuf};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    chore::{Artifact, Inspection},
    model::{CommitId, Generation, Lease, Ownership, RepoConfig, SessionId},
    runtime::{Done, PATIENT, message, public_message},
    settings::Host,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LeaseView {
    pub id: SessionId,
    pub ownership: Ownership,
    pub root: PathBuf,
    pub released: bool,
    /// Whether the session is kept from writing `.git` in the root.
    #[serde(default)]
    pub read_only_git: bool,
}

impl LeaseView {
    pub fn of(lease: &Lease, host: &Host) -> Self {
        Self {
            id: lease.id().clone(),
            ownership: lease.ownership(),
            root: lease.root(&host.lease_base),
            released: lease.is_released(),
            read_only_git: lease
                .borrowed()
                .is_some_and(|borrowed| borrowed.has_git && !borrowed.writable_git),
        }
    }

    /// Whether the session could write at this path.
    pub fn exposes(&self, path: &Path) -> bool {
        path.starts_with(&self.root) && !(self.read_only_git && path.starts_with(self.root.join(".git")))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReleaseReport {
    pub lease_id: SessionId,
    pub ownership: Ownership,
    pub already_released: bool,
    /// Always empty for a borrowed lease.
    pub destructive_operations: Vec<String>,
    #[schemars(with = "String")]
    pub released_at: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct InspectReport {
    #[serde(flatten)]
    pub inspection: Inspection,
    /// What a release would lose. Always empty for a borrowed lease.
    pub unsaved: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Delivered {
    pub branch: String,
    pub commit: CommitId,
    /// Why uncommitted changes, if there are any, are not in that commit.
    pub left_out: Option<String>,
}

public_message! {
    /// Say where the directory is and who owns it.
    "describe" Describe {} -> LeaseView
}

public_message! {
    /// Report the workspace's commit, status, tracked files and unsaved work. It wakes nothing.
    "inspect" Inspect {} -> InspectReport, within PATIENT
}

public_message! {
    /// List the work that only this session has. It wakes nothing.
    "unsaved" ListUnsaved {} -> Vec<String>, within PATIENT
}

public_message! {
    /// Commit what is uncommitted, and push the session's branch to the remote it came from. It never forces.
    "push" Push {} -> Delivered, within PATIENT
}

public_message! {
    /// Record that a commit is safe elsewhere, so that it no longer counts as unsaved. `berth export` sends this.
    "mark_exported" MarkExported {
        #[schemars(example = &"5f1c0de5a1b2c3d4e5f60718293a4b5c6d7e8f90")]
        commit: CommitId,
    } -> Done
}

public_message! {
    /// Put the session to sleep and give up its directory for good, keeping its transcript. A managed
    /// directory is deleted, and a borrowed one is left as it is.
    "release" Release {
        /// Go ahead even if the workspace holds unsaved work.
        #[serde(default)]
        discard: bool,
    } -> ReleaseReport, within PATIENT
}

message! {
    /// A patch of all that the session has changed.
    pub Diff { stat: bool } -> Option<Artifact>, within PATIENT
}

message! {
    /// Commits what is uncommitted, and bundles the branch. There is no bundle if `have` covers it.
    pub Export { have: Vec<CommitId> } -> (Delivered, Option<Artifact>), within PATIENT
}

message! {
    #[derive(Clone)]
    pub(crate) NoteGeneration { generation: Generation } -> ()
}

message! {
    /// The workspace's `berth.toml` as it is now. It wakes nothing.
    #[derive(Clone)]
    pub ReadRepoConfig {} -> RepoConfig, within PATIENT
}

message! { pub(crate) RenewNote { record: std::sync::Arc<crate::model::SessionRecord> } -> () }
message! { pub(crate) Acquire {} -> (), within PATIENT }

message! {
    /// Gives the commit and its summary, if there was anything to commit.
    pub(crate) CommitTurn { turn: u64, message: String } -> Option<(CommitId, String)>, within PATIENT
}

message! {
    /// Pushes only if there is a commit that the remote has not had.
    pub(crate) PushCommits {} -> (), within PATIENT
}

message! {
    /// Fails with `UnsavedWork` if a release would.
    pub(crate) CheckSaved {} -> (), within PATIENT
}

message! {
    /// For a session that has no container.
    pub(crate) ReleaseVacant { discard: bool } -> ReleaseReport, within PATIENT
}

message! {
    /// Also removes the home, any archive and the rest.
    pub(crate) ReleaseAndForget { discard: bool } -> ReleaseReport, within PATIENT
}

message! { pub(crate) PackAndRelease {} -> ReleaseReport, within PATIENT }
message! { pub(crate) Restore {} -> (), within PATIENT }
