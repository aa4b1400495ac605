//! A private copy of the index, so that nothing the agent's git relies on is locked or half written.

use std::{
    ffi::OsString,
    fs::File,
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{
    git::{Repository, as_path, records},
    installed,
};

/// The repository, with a copy of its index at `path`, which must not exist.
pub fn with_private_index(repository: &Repository, path: PathBuf) -> Result<Repository> {
    copy(&repository.git_dir.join("index"), &path).context("can't copy git's index")?;
    Ok(repository.redirect("GIT_INDEX_FILE", path))
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let mut index = match File::open(from) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        opened => opened?,
    };
    let mut copy = File::create_new(to)?;
    io::copy(&mut index, &mut copy)?;
    // Git tells by the index's own time which files may have changed in the instant that it was written.
    copy.set_modified(index.metadata()?.modified()?)
}

/// Stages every unignored change, apart from an install's, and from embedded repositories with no commit,
/// which git refuses.
pub fn stage_all(repository: &Repository) -> Result<()> {
    let exclusion = |path: &Path| OsString::from_iter([":(exclude,literal)".as_ref(), path.as_os_str()]);
    let installed = installed::untouched(repository)?;
    let add = || {
        repository
            .git(["add", "--all", "--", "."])
            .with(|git| git.args(installed.iter().map(|path| exclusion(path))))
    };
    let Err(error) = add().run() else { return Ok(()) };
    let untracked = repository.git(["ls-files", "-z", "--others", "--exclude-standard"]).run()?.stdout;
    let mut exclusions = Vec::new();
    for embedded in records(&untracked).filter_map(|name| name.strip_suffix(b"/")).map(as_path) {
        let head = Repository::open(&repository.root.join(embedded)).and_then(|inner| inner.resolve("HEAD"));
        if !matches!(head, Ok(Some(_))) {
            exclusions.push(exclusion(embedded));
        }
    }
    if exclusions.is_empty() {
        return Err(error);
    }
    add().with(|git| git.args(exclusions)).run().map(drop)
}
