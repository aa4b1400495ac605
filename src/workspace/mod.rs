//! The directories that sessions work in, and the only code that deletes any of them.

mod beneath;
mod dep_caches;
mod empty_repository;
mod git_pointer;
mod guard;
mod helper_dirs;
mod local;
pub(crate) mod mounts;
mod removal;
mod session_dirs;
mod storage;
mod survey;
#[cfg(test)]
mod tests;

pub use beneath::{open_beneath, read_beneath};
pub use dep_caches::make_dep_cache;
pub(crate) use empty_repository::DEFAULT_IDENTITY;
pub use helper_dirs::{Parts, make_scratch, remove_scratch, with_scratch};
pub use local::LocalWorkspaces;
pub(crate) use local::blocking;
pub(crate) use session_dirs::remove_under;
pub use session_dirs::{make_container_dir, remove_runs};
pub use storage::LocalStorage;
pub use survey::survey;

use std::{io, path::Path};

use berth_actors::model::{Code, Error};

fn unavailable(verb: &str, path: &Path, cause: impl Into<io::Error>) -> Error {
    Code::WorkspaceUnavailable.error(format_args!(
        "can't {verb} {path:?}: {}; check its permissions and the free space on its disk",
        cause.into()
    ))
}

fn refused(path: &Path, reason: impl std::fmt::Display) -> Error {
    Code::WorkspaceOwnershipViolation.error(format_args!("refusing to remove {path:?}: {reason}"))
}

/// Turns "not found" into `None`.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// The entries of a directory whose names parse as `T`. An absent directory has none.
fn entries_named<T: std::str::FromStr>(directory: &Path) -> Result<Vec<(T, std::fs::DirEntry)>, Error> {
    let list = || -> io::Result<_> {
        let mut named = Vec::new();
        for entry in if_present(std::fs::read_dir(directory))?.into_iter().flatten() {
            let entry = entry?;
            if let Some(name) = entry.file_name().to_str().and_then(|name| name.parse().ok()) {
                named.push((name, entry));
            }
        }
        Ok(named)
    };
    list().map_err(|error| unavailable("list", directory, error))
}
