//! Decides whether a directory may be removed. Nothing else can make the proof that removal needs.

use std::{
    ffi::{CStr, CString},
    fs,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use berth_actors::model::{Lease, Ownership, Result, SessionId};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use super::{if_present, mounts, refused, unavailable};

/// Proof that one directory may be removed. It holds the parent open, so that a later change to the path
/// can't aim the removal elsewhere.
#[derive(Debug)]
pub struct Removable {
    parent: OwnedFd,
    name: CString,
    path: PathBuf,
}

impl Removable {
    pub fn parent(&self) -> BorrowedFd<'_> {
        self.parent.as_fd()
    }

    pub fn name(&self) -> &CStr {
        &self.name
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// Clears the root of a session's managed lease. `None` means that it is already gone.
pub fn lease_root(
    session: &SessionId,
    lease: &Lease,
    base: &Path,
    target: &Path,
) -> Result<Option<Removable>> {
    if lease.id() != session {
        return Err(refused(target, format_args!("session {session} does not hold its lease")));
    }
    if lease.ownership() != Ownership::Managed {
        return Err(refused(target, "it is only borrowed"));
    }
    if lease.is_released() {
        return Err(refused(target, "its lease was already released"));
    }
    if target != lease.root(base) {
        return Err(refused(target, "it is not the root of the lease"));
    }
    session_dir(base, target)
}

/// Clears a directory that Berth made for a session under `base`. `None` means that it is already gone.
pub fn session_dir(base: &Path, target: &Path) -> Result<Option<Removable>> {
    let unreadable = |error| unavailable("examine", target, error);
    let Some(metadata) = if_present(fs::symlink_metadata(target)).map_err(unreadable)? else {
        return Ok(None);
    };
    if !metadata.is_dir() {
        return Err(refused(
            target,
            "a link or file has replaced the directory; move that away and try again",
        ));
    }
    let path = target.canonicalize().map_err(unreadable)?;
    let (parent, name) = place(&base.canonicalize().map_err(unreadable)?, &path)?;

    let table = Path::new(mounts::TABLE);
    let mounts = mounts::read(table).map_err(|error| unavailable("read", table, error))?;
    if let Some(mount) = mounts.iter().find(|mount| mount.point.starts_with(&path)) {
        let point = &mount.point;
        return Err(refused(target, format_args!("{point:?} is a mount; unmount it and try again")));
    }

    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let parent = openat2(CWD, parent, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
        .map_err(|errno| unavailable("open", parent, errno))?;
    Ok(Some(Removable { parent, name, path }))
}

/// Splits a resolved target into its parent and name, if it lies where a removal may happen.
fn place<'a>(base: &Path, target: &'a Path) -> Result<(&'a Path, CString)> {
    let refuse = |what| refused(target, format_args!("it is {what}; check Berth's state directory"));
    let (Some(parent), Some(name)) = (target.parent(), target.file_name()) else {
        return Err(refuse("the root of the filesystem"));
    };
    if parent.parent().is_none() {
        return Err(refuse("a top-level directory"));
    }
    if target == base {
        return Err(refuse("the base itself"));
    }
    if !target.starts_with(base) {
        return Err(refuse(&format!("outside {base:?}")));
    }
    Ok((parent, CString::new(name.as_bytes()).map_err(|_| refuse("not a file name"))?))
}

#[cfg(test)]
mod tests {
    use berth_actors::model::Code;

    use super::*;

    fn refusal(base: &str, target: &str) -> String {
        let error = place(Path::new(base), Path::new(target)).unwrap_err();
        assert_eq!(error.code, Code::WorkspaceOwnershipViolation);
        error.message
    }

    #[test]
    fn the_filesystem_root_is_refused() {
        assert!(refusal("/", "/").contains("root of the filesystem"));
    }

    #[test]
    fn a_target_must_be_deeper_than_one_level() {
        assert!(refusal("/", "/a").contains("top-level"));
        assert_eq!(place(Path::new("/a"), Path::new("/a/b")), Ok((Path::new("/a"), c"b".into())));
    }

    #[test]
    fn the_base_itself_is_refused() {
        assert!(refusal("/a/b", "/a/b").contains("the base itself"));
    }

    #[test]
    fn inside_is_judged_by_path_segments() {
        assert!(refusal("/a/b", "/a/bc").contains("outside"));
        assert!(refusal("/a/b", "/a/bc/d").contains("outside"));
    }
}
