//! Gives directories a new owner, who can then delete what is in them.
//!
//! Files keep theirs, since one may be a hard link to something elsewhere.

use std::{
    ffi::{CStr, CString},
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, fchown},
    path::Path,
};

use anyhow::{Context, Result};
use berth_actors::model::User;
use rustix::{
    fs::{Dir, FileType, Mode, OFlags, ResolveFlags, openat2},
    io::Errno,
};

/// Hands over every directory in `parts`, each of which may be a mount, and those below them.
pub fn hand_over(parts: &Path, owner: User) -> Result<()> {
    let all = || fs::read_dir(parts)?.try_for_each(|part| walk(File::open(part?.path())?, owner));
    all().context("can't take over the session's files, so delete them as root")
}

struct Level {
    inode: u64,
    unvisited: Vec<CString>,
}

/// Only the current directory is open, so no tree is too deep.
fn walk(mut current: File, owner: User) -> io::Result<()> {
    let mut levels = vec![take(&current, owner)?];
    while let Some(level) = levels.last_mut() {
        if let Some(name) = level.unvisited.pop() {
            match open(&current, &name) {
                Ok(child) => {
                    levels.push(take(&child, owner)?);
                    current = child;
                }
                Err(Errno::NOTDIR | Errno::LOOP | Errno::XDEV | Errno::NOENT) => {}
                Err(errno) => return Err(errno.into()),
            }
            continue;
        }
        levels.pop();
        if let Some(outer) = levels.last() {
            current = open(&current, c"..")?;
            if current.metadata()?.ino() != outer.inode {
                return Err(io::Error::other("a directory was moved meanwhile"));
            }
        }
    }
    Ok(())
}

fn take(directory: &File, owner: User) -> io::Result<Level> {
    fchown(directory, Some(owner.uid), Some(owner.gid))?;
    let mut unvisited = Vec::new();
    for entry in Dir::read_from(directory)? {
        let entry = entry?;
        let name = entry.file_name();
        if matches!(entry.file_type(), FileType::Directory | FileType::Unknown)
            && name != c"."
            && name != c".."
        {
            unvisited.push(name.into());
        }
    }
    Ok(Level { inode: directory.metadata()?.ino(), unvisited })
}

fn open(parent: &File, name: &CStr) -> Result<File, Errno> {
    let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    openat2(parent, name, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), resolve).map(File::from)
}
