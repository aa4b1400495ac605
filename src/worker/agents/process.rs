//! One run of an agent's program.

use std::cell::{Cell, RefCell};

use berth_actors::protocol::{AgentLaunch, RunToken, StartTurn};
use rustix::process::{Pid, Signal};
use sha2::{Digest, Sha256};
use tokio::{io::AsyncWriteExt, process::Child, sync::mpsc, task::spawn_local};

use super::{
    driver::{self, Driver, Report, Text},
    family::Mark,
};
use crate::worker::{
    pipe::Pipe,
    spawn::{NotStarted, Spawned, Spawner},
};

/// It lasts until its pipes close, which may be long after the program has exited.
pub struct Process {
    pub token: RunToken,
    pub started_with: String,
    /// The turn that its output belongs to.
    pub turn: Cell<Option<u64>>,
    pub stdout: Pipe,
    pub stderr: Pipe,
    /// The leader of its group, until that has exited and the number may be reused.
    pub pid: Cell<Option<Pid>>,
    driver: RefCell<Box<dyn Driver>>,
    stderr_text: RefCell<Text>,
    stdin: Option<mpsc::UnboundedSender<Vec<u8>>>,
}

impl Process {
    pub fn start(
        spawner: &Spawner,
        turn: &StartTurn,
        token: RunToken,
        mark: Mark,
    ) -> Result<(Self, Child), NotStarted> {
        let driver = driver::new(turn.agent.driver);
        let mut command = driver.command(turn)?;
        mark.put_on_child(command.envs(&turn.agent.env));
        let Spawned { mut child, pid, stdout, stderr } = spawner.spawn(command, None)?;
        let stdin = child.stdin.take().map(|mut stdin| {
            let (sender, mut messages) = mpsc::unbounded_channel::<Vec<u8>>();
            spawn_local(async move {
                while let Some(message) = messages.recv().await
                    && stdin.write_all(&message).await.is_ok()
                {}
            });
            sender
        });
        let process = Self {
            token,
            started_with: digest(&turn.agent),
            turn: Cell::new(Some(turn.turn)),
            stdout,
            stderr,
            pid: Cell::new(Some(pid)),
            driver: RefCell::new(driver),
            stderr_text: RefCell::default(),
            stdin,
        };
        Ok((process, child))
    }

    pub fn is_resident(&self) -> bool {
        self.stdin.is_some()
    }

    /// Attributes what it writes and starts from now on to a new turn.
    pub fn enter_turn(&self, number: Option<u64>, mark: Mark) {
        self.turn.set(number);
        if let Some(pid) = self.pid.get() {
            mark.put_on(pid);
        }
    }

    pub fn prompt(&self, text: &str) {
        self.send(self.driver.borrow().prompt(text));
    }

    pub fn ask_to_stop(&self) {
        self.send(self.driver.borrow().interrupt());
    }

    fn send(&self, message: Vec<u8>) {
        if let Some(stdin) = &self.stdin {
            // If it no longer reads, its exit or an interrupt ends the turn.
            let _ = stdin.send(message);
        }
    }

    pub fn kill_group(&self) {
        if let Some(leader) = self.pid.get() {
            let _ = rustix::process::kill_process_group(leader, Signal::KILL);
        }
    }

    pub fn take_stdout(&self, is_last: bool) -> Vec<Report> {
        self.driver.borrow_mut().read_stdout(&self.stdout.take(), is_last || self.stdout.is_spent())
    }

    pub fn take_stderr(&self, is_last: bool) -> String {
        self.stderr_text.borrow_mut().decode(&self.stderr.take(), is_last || self.stderr.is_spent())
    }
}

pub fn digest(launch: &AgentLaunch) -> String {
    let json = serde_json::to_vec(launch).expect("a launch is plain data");
    Sha256::digest(json).iter().map(|byte| format!("{byte:02x}")).collect()
}
