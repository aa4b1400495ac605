//! The parts of the workspace that services mount. Everything here blocks, and follows no link.
//!
//! A directory is shown through a pin. Docker has nothing like that for a single file, so a service gets a
//! read-only copy of one, which is kept up to date in place.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Read},
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{MetadataExt, PermissionsExt},
        },
    },
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use berth_actors::{
    limits::MIB,
    model::{Code, Error, Result, User, hex},
    ports::StackSite,
};
use rustix::{
    fs::{AtFlags, Gid, Mode, OFlags, Uid, chownat, mkdirat},
    io::Errno,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::DockerStack;
use crate::{compose::open_without_links, stack_support::Inode};

pub const COPIES: &str = "files";
const LAST_SOURCES: &str = "sources.json";
const FILE_BYTES: u64 = 256 * MIB;

/// Keeps a copy whose caller has gone from mixing with a later one.
static COPYING: Mutex<()> = Mutex::new(());

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Source {
    Directory(Inode),
    File,
    Missing,
}

/// By their paths in the workspace.
pub type Sources = BTreeMap<PathBuf, Source>;

pub struct Binds {
    workspace: PathBuf,
    copies: PathBuf,
    /// Who gets the directories that Berth makes. It makes none in a borrowed workspace.
    maker: Option<User>,
}

fn unmountable(path: &Path, reason: impl std::fmt::Display) -> Error {
    Code::InvalidConfig.error(format_args!("can't mount {:?}: {reason}", Path::new(".").join(path)))
}

impl Binds {
    pub fn new(stack: &DockerStack, site: &StackSite) -> Self {
        let maker = site.lease.borrowed().is_none().then_some(site.user);
        Self { workspace: stack.workspace(site), copies: stack.path(COPIES), maker }
    }

    pub fn open(&self, path: &Path) -> Result<Option<File>> {
        let opened = match self.workspace.strip_prefix("/") {
            // Another session may be able to replace a borrowed directory itself.
            Ok(root) if self.maker.is_none() => {
                open_without_links("/".as_ref(), &root.join(path), OFlags::PATH)
            }
            _ => open_without_links(&self.workspace, path, OFlags::PATH),
        };
        match opened {
            Ok(found) => Ok(Some(found.into())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(unmountable(path, error)),
        }
    }

    /// What is at each path now, after bringing the copies up to date. A path that has vanished stays what
    /// it last was, since it may be gone only for the moment that a build or a checkout takes.
    pub fn examine<'a>(&self, paths: impl Iterator<Item = &'a Path>) -> Result<(Sources, Vec<File>)> {
        let last = fs::read(self.copies.join(LAST_SOURCES)).unwrap_or_default();
        let last: Sources = serde_json::from_slice(&last).unwrap_or_default();
        let (mut sources, mut held) = (Sources::new(), Vec::new());
        for path in paths {
            let source = match self.open(path)? {
                Some(file) => {
                    self.classify(path, held.push_mut(file)).map_err(|error| unmountable(path, error))?
                }
                None => last.get(path).copied().unwrap_or(Source::Missing),
            };
            if source == Source::Missing {
                self.maker(path)?;
            }
            sources.insert(path.into(), source);
        }
        Ok((sources, held))
    }

    pub fn remember(&self, sources: &Sources) -> io::Result<()> {
        fs::create_dir_all(&self.copies)?;
        fs::write(self.copies.join(LAST_SOURCES), serde_json::to_vec(sources)?)
    }

    fn classify(&self, path: &Path, pinned: &File) -> io::Result<Source> {
        let found = pinned.metadata()?;
        if found.is_dir() {
            return Ok(Source::Directory(Inode::of(&found)));
        }
        if !found.is_file() {
            return Err(io::Error::other("it is neither a directory nor a plain file"));
        }
        if found.len() > FILE_BYTES {
            return Err(io::Error::other("a single file may have 256 MiB at most; mount its directory"));
        }
        let _alone = COPYING.lock().unwrap_or_else(PoisonError::into_inner);
        let (place, mode) = (self.copy_of(path), if found.mode() & 0o100 == 0 { 0o644 } else { 0o755 });
        let stamp = |it: &fs::Metadata| (it.len(), it.mtime(), it.mtime_nsec());
        if !place.metadata().is_ok_and(|copy| stamp(&copy) == stamp(&found) && copy.mode() & 0o777 == mode) {
            fs::create_dir_all(&self.copies)?;
            let mut copy = File::options().write(true).create(true).truncate(false).open(place)?;
            let original = File::open(format!("/proc/self/fd/{}", pinned.as_raw_fd()))?;
            let length = io::copy(&mut original.take(FILE_BYTES), &mut copy)?;
            copy.set_len(length)?;
            copy.set_permissions(Permissions::from_mode(mode))?;
            copy.set_modified(found.modified()?)?;
        }
        Ok(Source::File)
    }

    pub fn copy_of(&self, path: &Path) -> PathBuf {
        let digest = Sha256::digest(path.as_os_str().as_bytes());
        self.copies.join(hex(&digest))
    }

    /// Fails if Berth may not make this directory.
    pub fn maker(&self, path: &Path) -> Result<User> {
        self.maker.ok_or_else(|| {
            unmountable(path, "it does not exist, and Berth creates nothing in your own directory; create it")
        })
    }

    /// Docker would make it too, but for root.
    pub fn make_directory(&self, path: &Path) -> Result<()> {
        if self.open(path)?.is_some() {
            return Ok(());
        }
        let User { uid, gid } = self.maker(path)?;
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(unmountable(path, "the workspace is gone"));
        };
        self.make_directory(parent)?;
        let parent = self.open(parent)?.ok_or_else(|| unmountable(parent, "it has just been removed"))?;
        let (uid, gid) = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
        match mkdirat(&parent, name, Mode::from_raw_mode(0o755)) {
            Err(Errno::EXIST) => Ok(()),
            made => made.and_then(|()| chownat(&parent, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)),
        }
        .map_err(|error| unmountable(path, error))
    }
}
