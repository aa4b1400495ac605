//! Finds out whether an existing directory can be borrowed, changing nothing in it.

use std::{
    fmt::Display,
    fs::{self, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use berth_actors::{
    model::{Borrowed, Code, Error, Result, User},
    ports::BorrowRequest,
};

use super::git_pointer;
use crate::layout::{StateDir, inside};

/// Describes a directory as this process sees it. `PermissionDenied` means that it may not look.
pub fn survey(path: &Path, writable_git: bool) -> Result<Borrowed> {
    let (root, owner) = locate(path)?;
    git_pointer::describe(root, owner, writable_git)
}

/// The daemon's survey, which also decides whether the caller may lend the directory.
pub(super) fn for_caller(state: &StateDir, request: BorrowRequest) -> Result<Borrowed> {
    let BorrowRequest { path, caller, writable_git, seen_by_caller } = request;
    let seen = match locate(&path) {
        Ok((root, owner)) => {
            // Before anything in it is read, and perhaps quoted, with the daemon's rights.
            check_root(state, &root, owner, caller)?;
            git_pointer::describe(root, owner, writable_git)
        }
        Err(error) => Err(error),
    };
    let mut borrowed = match (seen, seen_by_caller) {
        (Err(error), Some(seen)) if error.code == Code::PermissionDenied => {
            check_root(state, &seen.root, seen.owner, caller)?;
            Borrowed { writable_git, ..seen }
        }
        (seen, _) => seen?,
    };
    for git in &borrowed.outside_git {
        check_mountable(state, git)?;
        if git.starts_with(inside::WORKSPACE) {
            // Its mount point would be made inside the borrowed directory.
            return Err(unfit(
                &borrowed.root,
                format_args!(
                    "its repository {git:?} would hide part of the workspace; use the main checkout"
                ),
            ));
        }
    }
    if !caller.is_root() {
        // The only group that the caller is known to have.
        borrowed.owner.gid = caller.gid;
    }
    Ok(borrowed)
}

fn locate(path: &Path) -> Result<(PathBuf, User)> {
    if !path.is_absolute() {
        return Err(unfit(path, "the path is relative; give an absolute one"));
    }
    let root = path.canonicalize().map_err(|error| unreadable(path, path, error))?;
    let metadata = fs::metadata(&root).map_err(|error| unreadable(path, path, error))?;
    if !metadata.is_dir() {
        return Err(unfit(path, "it is a file; name the directory that holds it"));
    }
    check_form(&root)?;
    Ok((root, owner(&metadata)))
}

fn check_root(state: &StateDir, root: &Path, owner: User, caller: User) -> Result<()> {
    check_mountable(state, root)?;
    if caller.is_root() || owner.uid == caller.uid {
        return Ok(());
    }
    Err(Code::PermissionDenied.error(format_args!(
        "can't work in {root:?}: it belongs to uid {} and you are uid {}; use a directory of your own",
        owner.uid, caller.uid
    )))
}

fn check_mountable(state: &StateDir, path: &Path) -> Result<()> {
    check_form(path)?;
    let state = state.path();
    if path.starts_with(state) || state.starts_with(path) {
        return Err(unfit(
            path,
            format_args!("it overlaps Berth's state in {state:?}; use another directory, or move BERTH_HOME"),
        ));
    }
    Ok(())
}

pub(super) fn check_form(path: &Path) -> Result<()> {
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return Err(unfit(path, "give an absolute path with no \"..\" in it"));
    }
    if path.parent().is_none() {
        return Err(unfit(path, "it is the whole filesystem; name a project's directory"));
    }
    if path.to_str().is_none() {
        return Err(unfit(path, "Docker can mount only paths that are UTF-8; rename it"));
    }
    Ok(())
}

pub(super) fn owner(metadata: &Metadata) -> User {
    User { uid: metadata.uid(), gid: metadata.gid() }
}

pub(super) fn unfit(root: &Path, reason: impl Display) -> Error {
    Code::InvalidRequest.error(format_args!("can't work in {root:?}: {reason}"))
}

pub(super) fn unreadable(root: &Path, path: &Path, error: io::Error) -> Error {
    let it = if path == root { "it".into() } else { format!("{path:?}") };
    match error.kind() {
        io::ErrorKind::NotFound => {
            unfit(root, format_args!("{it} does not exist; check the path, or create it"))
        }
        io::ErrorKind::PermissionDenied => Error {
            code: Code::PermissionDenied,
            ..unfit(root, format_args!("{it} may not be read; check its permissions and its parents'"))
        },
        _ => unfit(root, format_args!("{it} can't be read: {error}; check the path")),
    }
}
