//! Looks for work that would be lost with the workspace. What can't be checked counts as unsaved.

use std::{
    collections::{BTreeSet, HashSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use berth_actors::model::CommitId;

use super::{
    git::{NoGit, ORIGINAL_TIPS, Repository, as_path, records},
    installed, staging,
};

pub fn find(workspace: &Path, saved: &[CommitId], temporary: &Path) -> Result<Vec<String>> {
    let workspace = &workspace.canonicalize()?;
    let mut search = Search { workspace, saved, temporary, seen: HashSet::new(), findings: Vec::new() };
    search.visit(workspace, Search::repository)?;
    Ok(search.findings)
}

struct Search<'a> {
    workspace: &'a Path,
    saved: &'a [CommitId],
    temporary: &'a Path,
    /// Working trees and git directories, since there can be several ways to one.
    seen: HashSet<PathBuf>,
    findings: Vec<String>,
}

impl Search<'_> {
    fn visit(&mut self, place: &Path, check: fn(&mut Self, &Path) -> Result<()>) -> Result<()> {
        if !self.is_new(place) {
            return Ok(());
        }
        match check(self, place) {
            Err(error) if error.is::<NoGit>() => return Err(error),
            Err(_) => self.note("files that git can't check", place),
            Ok(()) => {}
        }
        Ok(())
    }

    fn is_new(&mut self, place: &Path) -> bool {
        self.seen.insert(place.canonicalize().unwrap_or_else(|_| place.into()))
    }

    fn note(&mut self, what: &str, place: &Path) {
        let place = place.strip_prefix(self.workspace).unwrap_or(place);
        self.findings.push(if place == Path::new("") { what.into() } else { format!("{what} in {place:?}") });
    }

    fn count(&mut self, count: usize, noun: &str, place: &Path) {
        if count > 0 {
            self.note(&format!("{count} {noun}{}", if count == 1 { "" } else { "s" }), place);
        }
    }

    fn repository(&mut self, root: &Path) -> Result<()> {
        if !root.join(".git").exists() {
            if fs::read_dir(root)?.next().is_some() {
                self.note("files with no repository", root);
            }
            return Ok(());
        }
        let repository = Repository::open(root)?;
        self.is_new(&repository.git_dir);
        self.history(&repository, root)?;
        self.linked_worktrees(&repository)?;
        self.files(&repository)?;
        self.modules(&repository.git_dir.join("modules"))
    }

    fn history(&mut self, repository: &Repository, place: &Path) -> Result<()> {
        let arguments =
            ["rev-list", "--count", "--exclude=refs/stash", "--all", "--stdin", "--not", ORIGINAL_TIPS];
        let commits = repository.git(arguments).input(repository.excluding(self.saved)?).text()?;
        self.count(commits.parse()?, "commit", place);
        if repository.resolve("refs/stash")?.is_some() {
            self.note("a stash", place);
        }
        Ok(())
    }

    /// Their commits were counted with the repository's.
    fn linked_worktrees(&mut self, repository: &Repository) -> Result<()> {
        for entry in subdirectories(&repository.git_dir.join("worktrees"))? {
            let mut root = entry.join(as_path(fs::read(entry.join("gitdir"))?.trim_ascii_end()));
            root.pop();
            if root.exists() {
                self.visit(&root, |search, root| search.files(&Repository::open(root)?))?;
            } else if !root.starts_with(self.workspace) {
                // It may be somewhere that a helper container doesn't see.
                self.note("a linked worktree", &root);
            }
        }
        Ok(())
    }

    /// A submodule's repository outlives its checkout. Its name may have slashes in it.
    fn modules(&mut self, directory: &Path) -> Result<()> {
        for git_dir in subdirectories(directory)? {
            if git_dir.join("HEAD").exists() {
                self.visit(&git_dir, |search, git_dir| {
                    search.history(&Repository::at(git_dir, git_dir.into()), git_dir)?;
                    search.modules(&git_dir.join("modules"))
                })?;
            } else {
                self.modules(&git_dir)?;
            }
        }
        Ok(())
    }

    fn files(&mut self, repository: &Repository) -> Result<()> {
        let root = &repository.root;
        let temporary = tempfile::tempdir_in(self.temporary)?;
        let private = staging::with_private_index(repository, temporary.path().join("index"))?;
        let listing = private.git(["ls-files", "-z", "-v", "--stage"]).run()?.stdout;
        let tracked: Vec<_> = records(&listing).filter_map(Tracked::parse).collect();

        // What a sparse checkout leaves out is not a change.
        let hidden = tracked.iter().filter(|file| file.is_hidden(root));
        let hidden: Vec<u8> = hidden.flat_map(|file| [file.name, b"\0"]).flatten().copied().collect();
        if !hidden.is_empty() {
            for flag in ["--no-assume-unchanged", "--no-skip-worktree"] {
                private.git(["update-index", flag, "-z", "--stdin"]).input(&*hidden).run()?;
            }
        }
        let all = ["--untracked-files=all", "--ignore-submodules=dirty", "--no-renames"];
        let status = private.git(["status", "--porcelain", "-z"].into_iter().chain(all)).run()?;
        let installed = installed::untouched(&private)?;
        let is_installed = |record: &[u8]| matches!(record, [b' ' | b'?', _, b' ', path @ ..] if installed.contains(as_path(path)));
        self.count(
            records(&status.stdout).filter(|record| !is_installed(record)).count(),
            "uncommitted change",
            root,
        );
        if String::from_utf8_lossy(&status.stderr).lines().any(is_unreadable) {
            self.note("files that git can't read", root);
        }

        // Git doesn't notice a repository that was made in a directory which it already tracks.
        let directories: BTreeSet<_> =
            tracked.iter().flat_map(|file| as_path(file.name).ancestors().skip(1)).collect();
        let embedded =
            directories.into_iter().map(|name| root.join(name)).filter(|path| path.join(".git").exists());
        let submodules =
            tracked.iter().filter(|file| file.is_gitlink).map(|file| root.join(as_path(file.name)));
        submodules
            .filter(|path| path.is_dir())
            .chain(embedded)
            .try_for_each(|path| self.visit(&path, Self::repository))
    }
}

/// Git only warns of these. A config file that is out of reach has an absolute path, and hides no work.
fn is_unreadable(warning: &str) -> bool {
    warning.ends_with("Permission denied") && !warning.contains("unable to access '/")
        || warning.contains("could not open directory")
}

/// One line of `ls-files -v --stage`.
struct Tracked<'a> {
    tag: u8,
    is_gitlink: bool,
    name: &'a [u8],
}

impl<'a> Tracked<'a> {
    fn parse(record: &'a [u8]) -> Option<Self> {
        let name = &record[memchr::memchr(b'\t', record)? + 1..];
        Some(Self { tag: record[0], is_gitlink: record.get(2..8)? == b"160000", name })
    }

    fn is_hidden(&self, root: &Path) -> bool {
        match self.tag {
            b'S' | b's' => root.join(as_path(self.name)).symlink_metadata().is_ok(),
            tag => tag.is_ascii_lowercase(),
        }
    }
}

fn subdirectories(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    if directory.exists() {
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            found.extend(entry.file_type()?.is_dir().then(|| entry.path()));
        }
    }
    Ok(found)
}
