//! The directories that a helper container is given. Everything here blocks.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use berth_actors::model::{Code, Lease, LeaseState, Ownership, Result, SessionId, User};

use super::{entries_named, guard, session_dirs, unavailable};
use crate::layout::{ARCHIVE_FILE, StateDir};

const SCRATCH_PREFIX: &str = "helper-";

/// Directories that root may work on, each with its name in an archive. Only the guard's word puts one
/// here, so it is never borrowed, never a link, and holds no mount.
pub struct Parts(Vec<(&'static str, PathBuf)>);

impl Parts {
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        self.0.iter().map(|(name, path)| (*name, path.as_path()))
    }

    pub fn to_pack(state: &StateDir, id: &SessionId, lease: &Lease) -> Result<Self> {
        let (parts, archive) = (Self::archived(state, id, lease)?, state.archive(id));
        let intact =
            parts.is_whole(lease) && matches!(lease.state, LeaseState::Acquiring | LeaseState::Active);
        if parts.0.is_empty() || (!intact && archive.join(ARCHIVE_FILE).exists()) {
            return Err(Code::WorkspaceUnavailable.error(format_args!(
                "can't pack session {id}: its files are gone or partly removed; unarchive or remove it"
            )));
        }
        // The archive is durable only if its directory is.
        session_dirs::make_private_dir(&archive)
            .and_then(|()| File::open(state.session(id))?.sync_all())
            .map_err(|error| unavailable("create", &archive, error))?;
        Ok(parts)
    }

    pub fn to_unpack(state: &StateDir, id: &SessionId, lease: &Lease) -> Result<Self> {
        let parts = Self::archived(state, id, lease)?;
        if !parts.is_whole(lease) || !state.archive(id).join(ARCHIVE_FILE).exists() {
            return Err(Code::WorkspaceUnavailable.error(format_args!(
                "can't unpack session {id}: its archive or its directories are missing; try again"
            )));
        }
        Ok(parts)
    }

    pub fn to_hand_over(state: &StateDir, id: &SessionId, lease: &Lease) -> Result<Self> {
        let mut parts = Self(Vec::new());
        if !lease.is_released() {
            parts.add_root(state, id, lease)?;
        }
        parts.add("home", guard::session_dir(&state.sessions(), &state.home(id))?);
        parts.add("run", guard::session_dir(&state.sessions(), &state.runs(id))?);
        parts.add("dep-cache", guard::session_dir(&state.sessions(), &state.own_dep_cache(id))?);
        Ok(parts)
    }

    fn archived(state: &StateDir, id: &SessionId, lease: &Lease) -> Result<Self> {
        let mut parts = Self(Vec::new());
        parts.add_root(state, id, lease)?;
        parts.add("home", guard::session_dir(&state.sessions(), &state.home(id))?);
        Ok(parts)
    }

    fn add_root(&mut self, state: &StateDir, id: &SessionId, lease: &Lease) -> Result<()> {
        if lease.ownership() == Ownership::Managed {
            let base = state.workspaces();
            self.add("workspace", guard::lease_root(id, lease, &base, &lease.root(&base))?);
        }
        Ok(())
    }

    fn add(&mut self, name: &'static str, cleared: Option<guard::Removable>) {
        self.0.extend(cleared.map(|cleared| (name, cleared.path().to_owned())));
    }

    fn is_whole(&self, lease: &Lease) -> bool {
        self.0.len() == if lease.ownership() == Ownership::Managed { 2 } else { 1 }
    }
}

/// Makes a directory that no container has seen, so the daemon may safely write to it.
pub fn make_scratch(
    state: &StateDir,
    id: &SessionId,
    key: &str,
    user: User,
    daemon_user: User,
) -> Result<PathBuf> {
    let path = state.runs(id).join(format!("{SCRATCH_PREFIX}{key}"));
    session_dirs::make_container_dir(&path, user, daemon_user)
        .map_err(|error| unavailable("create", &path, error))?;
    Ok(path)
}

/// The sessions that have a scratch directory.
pub fn with_scratch(state: &StateDir) -> Result<Vec<SessionId>> {
    let has_scratch = |id: &SessionId| {
        let entries = entries_named::<String>(&state.runs(id));
        entries.is_ok_and(|entries| entries.iter().any(|(name, _)| name.starts_with(SCRATCH_PREFIX)))
    };
    Ok(entries_named(&state.sessions())?.into_iter().map(|(id, _)| id).filter(has_scratch).collect())
}

/// Deletes the scratch directory of every helper that the session has had, even after one has failed.
pub fn remove_scratch(state: &StateDir, id: &SessionId) -> Result<()> {
    let runs = state.runs(id);
    let mut outcome = Ok(());
    for (name, entry) in entries_named::<String>(&runs)? {
        if name.starts_with(SCRATCH_PREFIX) {
            outcome = outcome.and(session_dirs::remove_under(&runs, &entry.path()));
        }
    }
    outcome
}
