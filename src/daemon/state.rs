//! Takes a state directory for this daemon, and makes it ready.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io::{self, BufRead, BufReader, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use berth_actors::model::{Code, Result, hex};
use sha2::{Digest, Sha256};

use crate::layout::StateDir;

/// Still the running binary after an upgrade has replaced the file that it came from.
const THIS_BINARY: &str = "/proc/self/exe";

pub(super) struct Installation {
    pub state: StateDir,
    /// The `berth.install` label of its containers.
    pub id: String,
    pub build: String,
    pub worker_binary: PathBuf,
    pub lock: File,
}

impl Installation {
    pub fn claim(path: &Path) -> Result<Self> {
        let unusable = |error: io::Error| {
            Code::InvalidConfig.error(format_args!(
                "can't use {path:?} for Berth's state: {error}; fix that, or set BERTH_HOME to another directory"
            ))
        };
        let state = StateDir::new(make_private(path).and_then(|()| path.canonicalize()).map_err(unusable)?);
        if state.path().to_str().is_none() {
            return Err(unusable(io::Error::other("Docker can't mount a path that is not UTF-8")));
        }
        let lock = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(state.path().join("lock"))
            .map_err(unusable)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return Err(unusable(error)),
            Err(TryLockError::WouldBlock) => {
                return Err(Code::DaemonRunning.error(format_args!(
                    "a daemon is already running on {path:?}; use it, or end it with `berth stop`"
                )));
            }
        }
        let prepare = || {
            [state.workspaces(), state.sessions(), state.repos(), state.binaries()]
                .iter()
                .try_for_each(|path| make_private(path))?;
            let build = digest_of(Path::new(THIS_BINARY))?;
            let (id, worker_binary) = (identify(&state)?, install_worker(&state, &build)?);
            Ok(Self { state: state.clone(), id, build, worker_binary, lock })
        };
        prepare().map_err(unusable)
    }
}

fn make_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn short_hex(hash: Sha256) -> String {
    hex(&hash.finalize()[..8])
}

fn digest_of(path: &Path) -> io::Result<String> {
    let (mut file, mut hash) = (BufReader::with_capacity(64 << 10, File::open(path)?), Sha256::new());
    while let block @ [_, ..] = file.fill_buf()? {
        hash.update(block);
        let length = block.len();
        file.consume(length);
    }
    Ok(short_hex(hash))
}

/// The seed is kept apart from the database, so that the id survives its loss. The path goes in too, so
/// that a copy of the directory never takes the original's containers for its own.
pub fn identify(state: &StateDir) -> io::Result<String> {
    let path = state.path().join("seed");
    if !path.try_exists()? {
        let mut draft = tempfile::NamedTempFile::new_in(state.path())?;
        writeln!(draft, "{:032x}", fastrand::u128(..))?;
        draft.as_file().sync_all()?;
        draft.persist(&path)?;
    }
    Ok(short_hex(
        Sha256::new().chain_update(fs::read(path)?).chain_update(state.path().as_os_str().as_bytes()),
    ))
}

/// A running container keeps its own copy even once that is deleted here, because its mount holds the file.
fn install_worker(state: &StateDir, build: &str) -> io::Result<PathBuf> {
    let path = state.binaries().join(format!("berth-{build}"));
    for other in fs::read_dir(state.binaries())? {
        let other = other?.path();
        if other != path || digest_of(&other)? != build {
            fs::remove_file(other)?;
        }
    }
    if !path.try_exists()? {
        fs::copy(THIS_BINARY, &path)?;
    }
    fs::set_permissions(&path, Permissions::from_mode(0o555))?;
    if state.current_binary().read_link().ok().as_ref() != Some(&path) {
        let draft = state.binaries().join("draft");
        std::os::unix::fs::symlink(&path, &draft)?;
        fs::rename(draft, state.current_binary())?;
    }
    Ok(path)
}
