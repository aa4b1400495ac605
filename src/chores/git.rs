//! Runs git so that neither the image's environment nor the repository's config changes what a command means.

use std::{
    ffi::{OsStr, OsString},
    io::{self, Write},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    thread,
};

use anyhow::{Result, bail, ensure};
use berth_actors::model::CommitId;

/// Every tip that the clone came with.
pub const ORIGINAL_TIPS: &str = "--glob=refs/berth/origin/*";

/// In the form that `git -c` hands to its children, which unlike `GIT_CONFIG_COUNT` every version reads.
const OVERRIDES: &str = "'core.hooksPath=/dev/null' 'core.fsmonitor=' 'core.untrackedCache=false' \
    'core.splitIndex=false' 'core.ignoreStat=false' 'core.safecrlf=false' 'core.quotePath=false' \
    'color.ui=false' 'color.status=false' 'status.branch=false' 'status.showUntrackedFiles=normal' \
    'i18n.commitEncoding=UTF-8' 'safe.directory=*'";
const ENVIRONMENT: [(&str, &str); 6] = [
    ("GIT_CONFIG_PARAMETERS", OVERRIDES),
    ("GIT_NO_LAZY_FETCH", "1"),
    ("GIT_NO_REPLACE_OBJECTS", "1"),
    ("GIT_REF_PARANOIA", "1"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("LC_ALL", "C"),
];
/// All other `GIT_` variables are dropped.
const INHERITED: [&str; 4] = ["GIT_AUTHOR_", "GIT_COMMITTER_", "GIT_CONFIG_", "GIT_EXEC_PATH"];

#[derive(Debug, thiserror::Error)]
#[error("git is not installed")]
pub struct NoGit;

#[derive(Clone)]
pub struct Repository {
    pub root: PathBuf,
    pub git_dir: PathBuf,
    redirections: Vec<(&'static str, PathBuf)>,
}

impl Repository {
    pub fn open(root: &Path) -> Result<Self> {
        let mut repository = Self::at(root, root.join(".git"));
        ensure!(repository.git_dir.exists(), "the workspace is not a git repository: run `git init` in it");
        if !repository.git_dir.is_dir() {
            repository.git_dir = repository.git(["rev-parse", "--absolute-git-dir"]).path()?;
        }
        Ok(repository)
    }

    pub fn at(root: &Path, git_dir: PathBuf) -> Self {
        Self { root: root.into(), git_dir, redirections: Vec::new() }
    }

    /// The same repository, with one of its files or directories kept elsewhere.
    pub fn redirect(&self, variable: &'static str, path: PathBuf) -> Self {
        let mut redirected = self.clone();
        redirected.redirections.push((variable, path));
        redirected
    }

    pub fn git(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Git {
        let mut command = Command::new("git");
        for (name, _) in std::env::vars_os() {
            let starts = |prefix: &str| name.as_bytes().starts_with(prefix.as_bytes());
            if starts("GIT_") && !INHERITED.into_iter().any(starts) {
                command.env_remove(name);
            }
        }
        command.envs(ENVIRONMENT).envs(self.redirections.iter().cloned());
        command.env("GIT_DIR", &self.git_dir).env("GIT_WORK_TREE", &self.root).current_dir(&self.root);
        command.args(["--no-pager", "--no-optional-locks"]).args(arguments);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Git { command, input: Vec::new() }
    }

    /// Where git keeps one of its files.
    pub fn path_of(&self, name: &str) -> Result<PathBuf> {
        Ok(self.root.join(self.git(["rev-parse", "--git-path", name]).path()?))
    }

    pub fn resolve(&self, name: &str) -> Result<Option<CommitId>> {
        let id = self.git(["rev-parse", "--quiet", "--verify", name]).text_if_any()?;
        Ok(id.map(|id| id.parse()).transpose()?)
    }

    /// What to compare against: a commit, or else the empty tree.
    pub fn base(&self, commit: Option<&CommitId>) -> Result<String> {
        commit.map_or_else(
            || self.git(["hash-object", "-t", "tree", "--stdin"]).text(),
            |id| Ok(id.to_string()),
        )
    }

    /// Lines for `--stdin` that leave out these commits and their ancestors. Unknown ones are dropped.
    pub fn excluding(&self, commits: &[CommitId]) -> Result<String> {
        if commits.is_empty() {
            return Ok(String::new());
        }
        let lines: String = commits.iter().map(|id| format!("{id}\n")).collect();
        let known = self.git(["rev-list", "--no-walk", "--ignore-missing", "--stdin"]).input(lines).text()?;
        Ok(known.lines().map(|id| format!("^{id}\n")).collect())
    }
}

pub struct Git {
    pub command: Command,
    input: Vec<u8>,
}

impl Git {
    pub fn input(mut self, input: impl Into<Vec<u8>>) -> Self {
        self.input = input.into();
        self.command.stdin(Stdio::piped());
        self
    }

    pub fn with(mut self, change: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        change(&mut self.command);
        self
    }

    /// Whatever its exit code.
    pub fn attempt(&mut self) -> Result<Output> {
        let mut child = match self.command.spawn() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => bail!(NoGit),
            spawned => spawned?,
        };
        thread::scope(|scope| {
            if let Some(mut stdin) = child.stdin.take() {
                let input = &self.input;
                // If git stops reading, its exit code says why.
                scope.spawn(move || stdin.write_all(input));
            }
            Ok(child.wait_with_output()?)
        })
    }

    pub fn run(mut self) -> Result<Output> {
        let output = self.attempt()?;
        self.check(output)
    }

    pub fn text(self) -> Result<String> {
        Ok(trimmed(&self.run()?))
    }

    /// For commands that exit with 1 when there is nothing to print.
    pub fn text_if_any(mut self) -> Result<Option<String>> {
        let output = self.attempt()?;
        if output.status.code() == Some(1) {
            return Ok(None);
        }
        Ok(Some(trimmed(&self.check(output)?)))
    }

    fn path(self) -> Result<PathBuf> {
        let mut line = self.run()?.stdout;
        line.pop();
        Ok(OsString::from_vec(line).into())
    }

    fn check(&self, output: Output) -> Result<Output> {
        if output.status.success() {
            return Ok(output);
        }
        let verb = self.command.get_args().find(|word| !word.as_bytes().starts_with(b"-"));
        let stderr = String::from_utf8_lossy(&output.stderr);
        let reason =
            stderr.lines().find_map(|line| line.strip_prefix("error: ").or(line.strip_prefix("fatal: ")));
        bail!(
            "git {} failed: {}; put that right in the session, and try again",
            verb.unwrap_or_default().display(),
            reason.map_or_else(|| output.status.to_string(), str::to_owned)
        )
    }
}

fn trimmed(output: &Output) -> String {
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// The entries of what `-z` prints.
pub fn records(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split(|&byte| byte == 0).filter(|record| !record.is_empty())
}

pub fn as_path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}
