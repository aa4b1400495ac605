//! The one way in which git is run.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    path::Path,
    time::Duration,
};

use async_trait::async_trait;
use berth_actors::model::{Code, ProgressSink, Remote, Result, User};

#[async_trait]
pub trait Git: Send + Sync {
    /// Dropping the future kills git and everything that it started.
    async fn run(&self, call: Call) -> Result<Output>;
}

#[derive(Default)]
pub struct Call {
    pub arguments: Vec<OsString>,
    /// Whether git sees the user's config and environment, and so their credentials.
    pub host_config: bool,
    pub input: Input,
    /// Takes stdout, which is otherwise returned.
    pub output: Option<File>,
    /// How long git may be silent before it is killed.
    pub patience: Option<Duration>,
    /// What is being done, and who wants to know how far it has come.
    pub progress: Option<(String, ProgressSink)>,
    /// Whom the files that git makes belong to, if not to this process's user. Only root can ask for this.
    pub user: Option<User>,
}

#[derive(Default)]
pub enum Input {
    #[default]
    Nothing,
    Text(String),
    File(File),
}

pub struct Output {
    pub success: bool,
    pub stdout: String,
    /// What git had to say besides progress, as one line that is safe to show.
    pub complaint: String,
}

impl Call {
    pub fn new(arguments: &[&str]) -> Self {
        Self::default().args(arguments)
    }

    pub fn at(git_dir: &Path, arguments: &[&str]) -> Self {
        Self::new(&["--git-dir"]).arg(git_dir).args(arguments)
    }

    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.arguments.push(argument.as_ref().into());
        self
    }

    pub fn args(self, arguments: &[&str]) -> Self {
        arguments.iter().fold(self, Self::arg)
    }

    /// A command that talks to a remote, with the user's credentials but none of their hooks.
    pub fn online(git_dir: &Path, patience: Duration) -> Self {
        let call = Self::at(git_dir, &["-c", "core.hooksPath=/dev/null", "-c", "protocol.ext.allow=never"]);
        Self { host_config: true, patience: Some(patience), ..call }
    }

    pub fn input(self, input: Input) -> Self {
        Self { input, ..self }
    }

    pub fn reporting(self, activity: String, progress: &ProgressSink) -> Self {
        Self { progress: Some((activity, progress.clone())), ..self }
    }
}

impl Output {
    /// The stdout of a command that needs no remote.
    pub fn or_fail(self, to: &str) -> Result<String> {
        if self.success {
            return Ok(self.stdout);
        }
        Err(Code::WorkspaceUnavailable.error(format_args!("git can't {to}: {}", self.complaint)))
    }

    pub fn or_unreachable(self, remote: &Remote) -> Result<String> {
        if self.success {
            return Ok(self.stdout);
        }
        let said = |words: &[&str]| words.iter().any(|word| self.complaint.contains(word));
        let fix = if said(&["Host key verification failed"]) {
            "connect once with ssh as the daemon's user, to accept the host's key"
        } else if said(&["terminal prompts disabled", "Authentication failed"]) {
            "Berth never prompts, so give the daemon's user a git credential helper that knows the password"
        } else if said(&["Permission denied ("]) {
            "Berth never prompts, so give the daemon's user a key with no passphrase, or an ssh agent"
        } else {
            "check that `git ls-remote` reaches it as the daemon's user"
        };
        Err(Code::RemoteUnavailable.error(format_args!("can't reach {remote}: {}; {fix}", self.complaint)))
    }
}
