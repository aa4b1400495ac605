//! Paths and files in a workspace, which a container can change at any moment.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    path::{Component, Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags, ResolveFlags, open, openat2},
    io::Errno,
};

use crate::{layout::inside, workspace::read_beneath};

const FILE_BYTES: u64 = 256 << 10;

/// An empty path is the workspace itself.
pub fn open_without_links(workspace: &Path, relative: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let root = open(workspace, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    open_in(root, &Path::new(".").join(relative), flags)
}

pub fn open_in(directory: impl AsFd, relative: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    openat2(directory, relative, flags | OFlags::CLOEXEC, Mode::empty(), resolve).map_err(|errno| match errno
    {
        Errno::LOOP => io::Error::other("it is, or lies behind, a symbolic link; name the real path"),
        errno => errno.into(),
    })
}

pub fn read(workspace: &Path, relative: &Path) -> io::Result<Vec<u8>> {
    read_beneath(workspace, relative, FILE_BYTES)?.ok_or_else(|| Errno::NOENT.into())
}

/// Where a path that is written in `directory` leads, unless that is outside the workspace. An absolute
/// path is taken as the agent sees it.
pub fn resolve(directory: &Path, written: &Path) -> Option<PathBuf> {
    let (mut resolved, rest) = match written.strip_prefix(inside::WORKSPACE) {
        Ok(rest) => (PathBuf::new(), rest),
        Err(_) if written.as_os_str().as_encoded_bytes().starts_with(b"~") => return None,
        Err(_) => (directory.to_owned(), written),
    };
    for part in rest.components() {
        match part {
            Component::Normal(name) => resolved.push(name),
            Component::CurDir => {}
            Component::ParentDir if resolved.pop() => {}
            _ => return None,
        }
    }
    Some(resolved)
}
