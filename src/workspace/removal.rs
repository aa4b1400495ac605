//! The one place where Berth deletes a tree.
//!
//! Every step names a single entry of an open directory, so no path is ever resolved through the tree.
//! Only the current directory is open: the walk climbs through `..`, and checks that it arrives where it
//! came from.

use std::{
    ffi::{CStr, CString},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use berth_actors::model::{Code, Error};
use rustix::{
    fs::{AtFlags, Mode, OFlags, RawDir, ResolveFlags, Stat, chmod, fchmod, fstat, openat2, unlinkat},
    io::Errno,
};

use super::{guard::Removable, refused, unavailable};

#[derive(Debug)]
pub enum Failure {
    /// The tree holds files of another owner. Someone with more rights could finish under the same proof.
    Denied(Error),
    Other(Error),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let (Failure::Denied(error) | Failure::Other(error)) = failure;
        error
    }
}

pub fn remove(target: &Removable) -> Result<(), Failure> {
    let path = target.path();
    walk(target.parent(), target.name()).map_err(|errno| match errno {
        Errno::ACCESS | Errno::PERM => Failure::Denied(Code::PermissionDenied.error(format_args!(
            "can't remove {path:?}: it holds files that the daemon's user may not delete; delete them as \
             their owner or as root, and try again"
        ))),
        Errno::XDEV | Errno::BUSY => {
            Failure::Other(refused(path, "it holds a mount; unmount it and try again"))
        }
        Errno::LOOP | Errno::NOTDIR | Errno::STALE => Failure::Other(refused(
            path,
            "a directory in it was moved or replaced meanwhile; stop whatever does that and try again",
        )),
        Errno::NOTEMPTY => Failure::Other(Code::WorkspaceUnavailable.error(format_args!(
            "can't remove {path:?}: something is still writing to it; stop that and try again"
        ))),
        _ => Failure::Other(unavailable("remove", path, errno)),
    })
}

/// A directory on the way down, whose files are gone.
struct Level {
    name: CString,
    identity: (u64, u64),
    subdirectories: Vec<CString>,
}

fn walk(parent: BorrowedFd<'_>, root: &CStr) -> Result<(), Errno> {
    let mut buffer = vec![MaybeUninit::uninit(); 64 << 10];
    let Some((mut current, mut level)) = descend(parent, root.into(), &mut buffer)? else { return Ok(()) };
    let mut above = Vec::new();
    loop {
        if let Some(name) = level.subdirectories.pop() {
            if let Some((child, below)) = descend(current.as_fd(), name, &mut buffer)? {
                current = child;
                above.push(std::mem::replace(&mut level, below));
            }
        } else if let Some(outer) = above.pop() {
            current = open(current.as_fd(), c"..", OFlags::PATH)?;
            if identity(&fstat(&current)?) != outer.identity {
                return Err(Errno::STALE);
            }
            remove_empty(current.as_fd(), &level.name)?;
            level = outer;
        } else {
            return remove_empty(parent, root);
        }
    }
}

/// Enters a directory and unlinks all but its subdirectories. `None` means that it is gone.
fn descend(
    parent: BorrowedFd<'_>,
    name: CString,
    buffer: &mut [MaybeUninit<u8>],
) -> Result<Option<(OwnedFd, Level)>, Errno> {
    let (directory, stat) = match enter(parent, &name) {
        Ok(entered) => entered,
        Err(Errno::NOENT) => return Ok(None),
        // Docker leaves empty mount points of root's, which can be removed though not entered.
        Err(Errno::ACCESS | Errno::PERM) if remove_empty(parent, &name).is_ok() => return Ok(None),
        Err(errno) => return Err(errno),
    };
    let mut subdirectories = Vec::new();
    let mut entries = RawDir::new(&directory, buffer);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        match unlinkat(&directory, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(Errno::ISDIR) => subdirectories.push(name.into()),
            Err(errno) => return Err(errno),
        }
    }
    Ok(Some((directory, Level { name, identity: identity(&stat), subdirectories })))
}

/// Opens a directory, after giving its owner the rights that emptying it takes.
fn enter(parent: BorrowedFd<'_>, name: &CStr) -> Result<(OwnedFd, Stat), Errno> {
    let directory = match open(parent, name, OFlags::RDONLY) {
        Err(Errno::ACCESS) => {
            // A chmod by name would follow a link swapped in meanwhile; this one reaches only what is pinned.
            let pinned = open(parent, name, OFlags::PATH)?;
            chmod(format!("/proc/self/fd/{}", pinned.as_raw_fd()), Mode::RWXU)?;
            open(pinned.as_fd(), c".", OFlags::RDONLY)?
        }
        opened => opened?,
    };
    let stat = fstat(&directory)?;
    if !Mode::from_raw_mode(stat.st_mode).contains(Mode::RWXU) {
        fchmod(&directory, Mode::RWXU)?;
    }
    Ok((directory, stat))
}

fn open(parent: BorrowedFd<'_>, name: &CStr, access: OFlags) -> Result<OwnedFd, Errno> {
    let flags = access | OFlags::DIRECTORY | OFlags::CLOEXEC;
    openat2(parent, name, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV)
}

fn remove_empty(parent: BorrowedFd<'_>, name: &CStr) -> Result<(), Errno> {
    match unlinkat(parent, name, AtFlags::REMOVEDIR) {
        Err(Errno::NOENT) => Ok(()),
        other => other,
    }
}

fn identity(stat: &Stat) -> (u64, u64) {
    (stat.st_dev, stat.st_ino)
}
