//! What Berth keeps for a session beside its workspace: the home and the run directories.

use std::{
    fs::{DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, fchown},
    path::Path,
};

use berth_actors::model::{Generation, Result, SessionId, User};
use rustix::fs::{Mode, OFlags, fchmod, open};

use super::{entries_named, guard, removal};
use crate::layout::StateDir;

/// Makes a directory that the container's user can write, and any missing parents. It may be repeated.
pub fn make_container_dir(path: &Path, user: User, daemon_user: User) -> io::Result<()> {
    make_private_dir(path)?;
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let directory = File::from(open(path, flags, Mode::empty())?);
    if daemon_user.is_root() {
        fchown(&directory, Some(user.uid), Some(user.gid))?;
    } else if user.uid != daemon_user.uid {
        // Nobody else on the host can reach it, because its parents are private.
        fchmod(&directory, Mode::from_raw_mode(0o777))?;
    }
    Ok(())
}

pub(super) fn make_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Deletes the run directory of every generation up to this one, even after one has failed. Blocks.
pub fn remove_runs(state: &StateDir, id: &SessionId, up_to: Generation) -> Result<()> {
    let runs = state.runs(id);
    let mut outcome = Ok(());
    for (generation, entry) in entries_named::<Generation>(&runs)? {
        if generation <= up_to {
            outcome = outcome.and(remove_under(&runs, &entry.path()));
        }
    }
    outcome
}

/// Deletes the session's directory. The note goes last, so a failure leaves the rest identifiable.
pub(super) fn remove_all(state: &StateDir, id: &SessionId) -> Result<()> {
    let session = state.session(id);
    if session.is_dir() && !session.is_symlink() {
        remove_under(&session, &state.home(id))?;
        remove_under(&session, &state.runs(id))?;
        remove_under(&session, &state.own_dep_cache(id))?;
    }
    remove_under(&state.sessions(), &session)
}

pub(crate) fn remove_under(base: &Path, target: &Path) -> Result<()> {
    guard::session_dir(base, target)?.map_or(Ok(()), |target| Ok(removal::remove(&target)?))
}
