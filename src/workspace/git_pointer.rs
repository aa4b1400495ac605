//! Follows a borrowed directory's `.git` without running git.
//!
//! An agent may have written that file in an earlier session, and whatever it leads to gets mounted. So a
//! directory outside counts only if that directory, which the agent could not write, points back.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use berth_actors::model::{Borrowed, Code, Error, Result, User};
use rustix::{
    fs::{Mode, OFlags, open},
    io::Errno,
};

use super::{
    if_present,
    survey::{check_form, unfit, unreadable},
};

const POINTER_BYTES: u64 = 8192;

pub fn describe(root: PathBuf, owner: User, writable_git: bool) -> Result<Borrowed> {
    let dot_git = root.join(".git");
    let metadata =
        if_present(fs::symlink_metadata(&dot_git)).map_err(|error| unreadable(&root, &dot_git, error))?;
    let outside_git = match &metadata {
        Some(metadata) if metadata.is_symlink() => {
            return Err(unfit(
                &root,
                "its .git is a symlink, which can't be mounted safely; move the git directory there, or use \
                 `git worktree add`",
            ));
        }
        Some(metadata) if !metadata.is_dir() => Checkout { root: &root, owner }.follow(writable_git)?,
        _ => None,
    };
    let outside_git = outside_git.into_iter().collect();
    Ok(Borrowed { root, owner, has_git: metadata.is_some(), outside_git, writable_git })
}

/// A directory whose `.git` is a file.
struct Checkout<'a> {
    root: &'a Path,
    owner: User,
}

impl Checkout<'_> {
    /// The one directory outside the root that git needs, if any.
    fn follow(&self, writable_git: bool) -> Result<Option<PathBuf>> {
        let dot_git = self.root.join(".git");
        let Some(pointer) = self.optional(&dot_git, read_pointer(&dot_git, "gitdir: "))? else {
            return Err(unfit(
                self.root,
                "its .git is neither a git directory nor a pointer to one; remove it",
            ));
        };
        let Some(git) = self.optional(&pointer, self.root.join(&pointer).canonicalize())? else {
            return Err(self.points_to(
                &pointer,
                "does not exist; run `git worktree repair` in the main checkout, or remove the file",
            ));
        };
        if git.starts_with(self.root) {
            let same_in_container = Path::new(".").join(git.strip_prefix(self.root).unwrap_or(&git));
            return if Path::new(".").join(&pointer) != same_in_container {
                Err(self.points_to(
                    &pointer,
                    &format!("a container can't reach; write {same_in_container:?} there"),
                ))
            } else if !writable_git {
                Err(self.points_to(
                    &pointer,
                    "can't be kept read-only there; let the session write to git, or use a linked worktree",
                ))
            } else {
                Ok(None)
            };
        }

        let common = self.repository_of(&git, &pointer)?;
        if pointer != git {
            return Err(self.points_to(
                &pointer,
                &format!(
                    "is relative or passes a symlink, so a container can't follow it; write {git:?} there"
                ),
            ));
        }
        check_form(&common)?;
        Ok(Some(common))
    }

    /// The repository that keeps `git` as its record of this linked worktree.
    fn repository_of(&self, git: &Path, pointer: &Path) -> Result<PathBuf> {
        let foreign = || {
            self.points_to(
                pointer,
                "is not its owner's record of this worktree; if you moved the worktree, run `git worktree \
                 repair` in it, and otherwise use a clone",
            )
        };
        if !self.owns_directory(git)? || !self.has_head(git)? {
            return Err(foreign());
        }
        let Some(back) = self.optional(git, read_pointer(&git.join("gitdir"), ""))? else {
            return Err(self.points_to(
                pointer,
                "a container can't use, as with any submodule or separate git directory; use the \
                 superproject's directory, or a clone",
            ));
        };
        if self.optional(git, git.join(back).canonicalize())? != Some(self.root.join(".git")) {
            return Err(foreign());
        }

        // A session that may write to git can rewrite `commondir`, so it only confirms what the layout says.
        let common = git.parent().filter(|parent| parent.ends_with("worktrees")).and_then(Path::parent);
        let common = common.ok_or_else(foreign)?;
        let named = self.optional(git, read_pointer(&git.join("commondir"), ""))?;
        let genuine = named.is_some_and(|named| named == Path::new("../..") || named == common)
            && self.owns_directory(common)?
            && self.has_head(common)?
            && common.join("objects").is_dir()
            && common.join("refs").is_dir();
        if genuine { Ok(common.into()) } else { Err(foreign()) }
    }

    fn owns_directory(&self, path: &Path) -> Result<bool> {
        let metadata = self.optional(path, fs::symlink_metadata(path))?;
        Ok(metadata.is_some_and(|metadata| metadata.is_dir() && metadata.uid() == self.owner.uid))
    }

    fn has_head(&self, git: &Path) -> Result<bool> {
        Ok(self.optional(git, fs::symlink_metadata(git.join("HEAD")))?.is_some())
    }

    /// Only a lack of permission is an error, because the caller's own survey may then stand in.
    fn optional<T>(&self, path: &Path, result: io::Result<T>) -> Result<Option<T>> {
        match result.map_err(|error| unreadable(self.root, path, error)) {
            Err(error) if error.code == Code::PermissionDenied => Err(error),
            other => Ok(other.ok()),
        }
    }

    fn points_to(&self, pointer: &Path, which: &str) -> Error {
        unfit(self.root, format_args!("its .git file points to {pointer:?}, which {which}"))
    }
}

/// The path in a small regular file, after `prefix`.
fn read_pointer(file: &Path, prefix: &str) -> io::Result<PathBuf> {
    let malformed = || io::Error::from(io::ErrorKind::InvalidData);
    if !fs::symlink_metadata(file)?.is_file() {
        return Err(malformed());
    }
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let opened = match open(file, flags | OFlags::NOATIME, Mode::empty()) {
        // Only the owner and root may leave the access time alone.
        Err(Errno::PERM) => open(file, flags, Mode::empty()),
        opened => opened,
    }?;
    let mut text = Vec::new();
    let complete = (File::from(opened).take(POINTER_BYTES).read_to_end(&mut text)? as u64) < POINTER_BYTES;
    let path =
        text.trim_ascii_end().strip_prefix(prefix.as_bytes()).filter(|path| complete && !path.is_empty());
    Ok(OsStr::from_bytes(path.ok_or_else(malformed)?).into())
}
