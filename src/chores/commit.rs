//! Commits a turn's work, and may be killed at any point.
//!
//! The commit is built on a private index. Then two atomic steps publish it, and each leaves a state that
//! git finds ordinary: a rename stages everything, and `update-ref` moves the branch.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use berth_actors::{
    chore::Report,
    model::{CommitId, SessionId},
};

use super::{
    git::{ORIGINAL_TIPS, Repository},
    staging,
};

const PRIVATE_INDEX: &str = "berth-index";
/// Names the ref that is being moved, for as long as git may hold locks on our behalf.
pub const JOURNAL: &str = "berth-moving";
/// How long a running git gets to let go of a lock.
const PATIENCE: Duration = Duration::from_secs(1);
const ATTEMPTS: usize = 3;
const IN_PROGRESS: [(&str, &str); 7] = [
    ("rebase-apply/applying", "`git am`"),
    ("rebase-apply", "a rebase"),
    ("rebase-merge", "a rebase"),
    ("MERGE_HEAD", "a merge"),
    ("CHERRY_PICK_HEAD", "a cherry-pick"),
    ("REVERT_HEAD", "a revert"),
    ("sequencer", "a cherry-pick or revert"),
];
const FALLBACK_IDENTITY: [(&str, [&str; 2], &str); 2] = [
    ("user.name", ["GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME"], "Berth"),
    ("user.email", ["GIT_AUTHOR_EMAIL", "GIT_COMMITTER_EMAIL"], "berth@localhost"),
];

type Identity = BTreeMap<String, String>;

/// The session is named too, because the history may hold other sessions' turns.
pub struct Turn<'a> {
    pub session: &'a SessionId,
    pub number: u64,
}

impl Turn<'_> {
    fn trailers(&self) -> String {
        format!("Berth-Session: {}\nBerth-Turn: {}\n", self.session, self.number)
    }
}

pub fn commit(
    repository: &Repository,
    message: &str,
    turn: Option<Turn>,
    identity: &Identity,
) -> Result<Report> {
    // The kernel frees this lock however its holder dies, and it holds across containers.
    let lock = File::open(&repository.git_dir).context("can't open the git directory")?;
    lock.lock().context("can't lock the git directory")?;
    clear_own_locks(repository)?;
    super::installed::forget_touched(repository)?;

    let mut message = format!("{}\n", message.replace('\0', "").trim());
    if let Some(turn) = turn {
        if let Some(report) = earlier(repository, &turn)? {
            return Ok(report);
        }
        message = format!("{message}\n{}", turn.trailers());
    }
    for _ in 0..ATTEMPTS {
        let attempt = attempt(repository, &message, identity, &lock);
        remove(&repository.git_dir.join(PRIVATE_INDEX))?;
        if let Some(report) = attempt? {
            return Ok(report);
        }
    }
    bail!("another git command keeps changing the index: let it finish, and try again")
}

fn earlier(repository: &Repository, turn: &Turn) -> Result<Option<Report>> {
    let grep = format!("--grep=Berth-Turn: {}", turn.number);
    let search = ["rev-list", "--format=%B%x00", "--fixed-strings", &grep, "--ignore-missing"];
    let among = ["HEAD", "--branches", "--not", ORIGINAL_TIPS, "--"];
    let found = repository.git(search.into_iter().chain(among)).text()?;
    let entry = found.split('\0').find(|entry| entry.ends_with(&turn.trailers()));
    let Some(id) = entry.and_then(|entry| entry.split_whitespace().nth(1)) else { return Ok(None) };
    let summary = summary(repository, &["--root", "--no-commit-id", id])?;
    Ok(Some(Report::Committed { commit: id.parse()?, summary }))
}

/// `None` means that another git command got in between, and nothing was changed.
fn attempt(
    repository: &Repository,
    message: &str,
    identity: &Identity,
    lock: &File,
) -> Result<Option<Report>> {
    let git_dir = &repository.git_dir;
    if let Some((_, what)) = IN_PROGRESS.iter().find(|(marker, _)| git_dir.join(marker).exists()) {
        bail!("{what} is in progress: finish or abort it, and the next commit takes the work");
    }
    // A conflict from `git stash pop` has no marker file.
    let conflicts = repository.git(["ls-files", "--unmerged"]).run()?.stdout;
    ensure!(
        conflicts.is_empty(),
        "some files have conflicts: resolve and `git add` them, and the next commit takes the work"
    );
    let (index, index_lock) = (git_dir.join("index"), git_dir.join("index.lock"));
    ensure!(
        vanishes(&index_lock),
        "git's index is locked: if no git command is running, delete {index_lock:?}"
    );

    let version = || fs::metadata(&index).ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()));
    let (seen, parent) = (version(), repository.resolve("HEAD")?);
    let private = staging::with_private_index(repository, git_dir.join(PRIVATE_INDEX))?;
    staging::stage_all(&private)?;
    let tree = private.git(["write-tree"]).text()?;
    let summary = summary(repository, &[&repository.base(parent.as_ref())?, &tree])?;
    if summary.is_empty() {
        return Ok(Some(Report::Done));
    }
    let commit = write_commit(repository, &tree, parent.as_ref(), message, identity)?;

    if index_lock.exists() || version() != seen {
        return Ok(None);
    }
    fs::rename(git_dir.join(PRIVATE_INDEX), &index).context("can't replace git's index")?;
    move_head(repository, parent.as_ref(), &commit, lock)?;
    Ok(Some(Report::Committed { commit, summary }))
}

fn summary(repository: &Repository, compared: &[&str]) -> Result<String> {
    repository
        .git(["diff-tree", "-r", "-M", "--shortstat", "--ignore-submodules=none"].iter().chain(compared))
        .text()
}

fn write_commit(
    repository: &Repository,
    tree: &str,
    parent: Option<&CommitId>,
    message: &str,
    identity: &Identity,
) -> Result<CommitId> {
    let configured =
        repository.git(["config", "--get-regexp", r"^user\.(name|email)$", "."]).text_if_any()?;
    let mut git = repository.git(["commit-tree", "--no-gpg-sign", tree]).input(message);
    git.command.args(parent.into_iter().flat_map(|parent| ["-p", parent.as_str()]));
    for (key, variables, fallback) in FALLBACK_IDENTITY {
        if !configured.iter().flat_map(|lines| lines.lines()).any(|line| line.starts_with(key)) {
            let unset = variables.into_iter().filter(|variable| std::env::var_os(variable).is_none());
            git.command.envs(unset.map(|variable| (variable, fallback)));
        }
    }
    git.command.envs(identity);
    Ok(git.text()?.parse()?)
}

fn move_head(repository: &Repository, from: Option<&CommitId>, to: &CommitId, lock: &File) -> Result<()> {
    let journal = repository.git_dir.join(JOURNAL);
    let branch = repository.git(["symbolic-ref", "--quiet", "HEAD"]).text_if_any()?;
    if branch.is_none() {
        // The next checkout would leave it reachable from nothing, and so uncounted as unsaved work.
        repository.git(["update-ref", &format!("refs/berth/detached/{to}"), to.as_str()]).run()?;
    }
    fs::write(&journal, branch.unwrap_or_default()).context("can't write to the git directory")?;
    let from = from.map_or("", CommitId::as_str);
    let mut git = repository.git(["update-ref", "-m", "commit: by Berth", "HEAD", to.as_str(), from]);
    // In a group of its own it outlives a kill of ours, and as its stdin our lock stays held until it ends.
    git.command.process_group(0).stdin(lock.try_clone()?);
    let moved = git.run();
    remove(&journal)?;
    moved.map(drop)
}

/// Clears up after an attempt that was killed.
fn clear_own_locks(repository: &Repository) -> Result<()> {
    let git_dir = &repository.git_dir;
    remove(&git_dir.join(PRIVATE_INDEX))?;
    remove(&git_dir.join(PRIVATE_INDEX).with_extension("lock"))?;
    let journal = git_dir.join(JOURNAL);
    let Ok(branch) = fs::read_to_string(&journal) else { return Ok(()) };
    for name in ["HEAD", &branch].into_iter().filter(|name| !name.is_empty()) {
        let lock = repository.path_of(&format!("{name}.lock"))?;
        if !vanishes(&lock) {
            remove(&lock)?;
        }
    }
    remove(&journal)
}

fn vanishes(lock: &Path) -> bool {
    let give_up = Instant::now() + PATIENCE;
    while lock.exists() && Instant::now() < give_up {
        thread::sleep(Duration::from_millis(10));
    }
    !lock.exists()
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("can't change {path:?}")),
    }
}
