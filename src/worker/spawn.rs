//! Starting the workload's processes, for agents and commands alike.

use std::{
    fs::File,
    io,
    os::unix::{fs::FileExt, process::ExitStatusExt},
    path::PathBuf,
    process::ExitStatus,
};

use rustix::process::Pid;
use tokio::process::{Child, Command};

use super::pipe::Pipe;

pub struct Spawner {
    pub workspace: PathBuf,
    pub oom_score: Option<OomScore>,
}

/// The leader of a new process group.
pub struct Spawned {
    pub child: Child,
    pub pid: Pid,
    pub stdout: Pipe,
    pub stderr: Pipe,
}

/// Why a program did not start, with the code that a shell would give.
pub struct NotStarted {
    pub code: i32,
    pub reason: String,
}

impl NotStarted {
    pub fn because(reason: impl Into<String>) -> Self {
        Self { code: 126, reason: reason.into() }
    }

    /// Adds the fix for an agent's program that is missing.
    pub fn of_agent(mut self) -> Self {
        if self.code == 127 {
            self.reason += ": install it on the host, on the daemon's PATH, and `berth restart` the session; \
                            or use an image that has it, or set the agent's `command` in the config";
        }
        self
    }
}

pub fn command(argv: &[String]) -> Result<Command, NotStarted> {
    let (program, arguments) =
        argv.split_first().ok_or_else(|| NotStarted::because("the command is empty"))?;
    let mut command = Command::new(program);
    command.args(arguments);
    Ok(command)
}

impl Spawner {
    pub fn spawn(&self, mut command: Command, workdir: Option<&str>) -> Result<Spawned, NotStarted> {
        let pipe =
            || Pipe::open().map_err(|error| NotStarted::because(format!("can't make a pipe: {error}")));
        let ((stdout, their_stdout), (stderr, their_stderr)) = (pipe()?, pipe()?);
        let child =
            self.launch(command.stdout(their_stdout).stderr(their_stderr).process_group(0), workdir)?;
        let pid = child.id().and_then(|id| Pid::from_raw(id as i32)).expect("a new child has a pid");
        Ok(Spawned { child, pid, stdout, stderr })
    }

    /// For a command whose input and output are arranged already.
    pub fn launch(&self, command: &mut Command, workdir: Option<&str>) -> Result<Child, NotStarted> {
        let workdir = workdir.map_or_else(|| self.workspace.clone(), |dir| self.workspace.join(dir));
        command.current_dir(&workdir);
        let started = match &self.oom_score {
            Some(score) => score.while_highest(|| command.spawn()),
            None => command.spawn(),
        };
        started.map_err(|error| {
            if !workdir.is_dir() {
                return NotStarted::because(format!("the working directory {workdir:?} does not exist"));
            }
            let program = command.as_std().get_program();
            match error.kind() {
                io::ErrorKind::NotFound => {
                    NotStarted { code: 127, reason: format!("{program:?} was not found in the container") }
                }
                _ => NotStarted::because(format!("can't run {program:?}: {error}")),
            }
        })
    }
}

pub fn exit_code(status: io::Result<ExitStatus>) -> i32 {
    status.ok().and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal))).unwrap_or(125)
}

/// The worker's own `oom_score_adj`. A child inherits the raised score from its first instruction, so
/// nothing that it forks can miss it, and the kernel picks the workload before the worker.
pub struct OomScore {
    file: File,
    usual: String,
}

impl OomScore {
    pub fn open() -> io::Result<Self> {
        let file = File::options().read(true).write(true).open("/proc/self/oom_score_adj")?;
        Ok(Self { usual: io::read_to_string(&file)?, file })
    }

    fn while_highest<T>(&self, action: impl FnOnce() -> T) -> T {
        // A kernel that refuses costs only the preference, which is no reason to refuse the work.
        let _ = self.file.write_at(b"1000", 0);
        let result = action();
        let _ = self.file.write_at(self.usual.as_bytes(), 0);
        result
    }
}
