//! One run of an agent's program.

use std::{
    cell::{Cell, RefCell, RefMut},
    process::Stdio,
};

use berth_actors::{
    model::{Activity, OutputStream, hex},
    protocol::{AgentLaunch, RunToken, Secrets, StartTurn},
};
use rustix::process::{Pid, Signal};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio::{
    io::AsyncWriteExt,
    process::{Child, ChildStdin},
    sync::mpsc,
    task::spawn_local,
};

use super::{
    driver::{self, Driver, Outbox, Report},
    family::Mark,
    framing::{Frame, Lines, Text},
    shell,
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
    secrets: Secrets,
    resident: Option<Resident>,
    stdout_text: RefCell<Text>,
    stderr_text: RefCell<Text>,
    held_stdout: RefCell<String>,
    held_stderr: RefCell<String>,
}

/// What a process has that outlives its turn, and reports the turn's end itself.
struct Resident {
    driver: RefCell<Box<dyn Driver>>,
    lines: RefCell<Lines>,
    stdin: mpsc::UnboundedSender<Value>,
}

impl Process {
    /// Also gives what the driver had to report.
    pub fn start(
        spawner: &Spawner,
        turn: &StartTurn,
        token: RunToken,
        mark: Mark,
    ) -> Result<(Self, Child, Vec<Report>), NotStarted> {
        let (mut driver, mut opening) = (driver::new(turn.agent.driver), Outbox::default());
        let mut command = match &mut driver {
            Some(driver) => driver.start(turn, &mut opening)?,
            None => shell::command(&turn.prompt)?,
        };
        if driver.is_some() {
            command.stdin(Stdio::piped());
        }
        command.envs(&turn.agent.env).envs(turn.secrets.iter().map(|(name, value)| (name, value.expose())));
        mark.put_on_child(&mut command);
        let Spawned { mut child, pid, stdout, stderr } =
            spawner.spawn(command, None).map_err(NotStarted::of_agent)?;
        let resident = driver.zip(child.stdin.take()).map(|(driver, stdin)| Resident {
            driver: RefCell::new(driver),
            lines: RefCell::default(),
            stdin: write_lines(stdin),
        });
        let process = Self {
            token,
            started_with: digest(&turn.agent),
            turn: Cell::new(Some(turn.turn)),
            stdout,
            stderr,
            pid: Cell::new(Some(pid)),
            secrets: turn.secrets.clone(),
            resident,
            stdout_text: RefCell::default(),
            stderr_text: RefCell::default(),
            held_stdout: RefCell::default(),
            held_stderr: RefCell::default(),
        };
        let reports = process.drive(|_, out| *out = opening);
        Ok((process, child, reports))
    }

    pub fn is_resident(&self) -> bool {
        self.resident.is_some()
    }

    pub fn was_started_as(&self, turn: &StartTurn) -> bool {
        self.started_with == digest(&turn.agent) && self.secrets == turn.secrets
    }

    /// The end of its output that is not recorded yet.
    pub fn held(&self, stream: OutputStream) -> RefMut<'_, String> {
        if stream == OutputStream::Stdout { &self.held_stdout } else { &self.held_stderr }.borrow_mut()
    }

    /// Attributes what it writes and starts from now on to a new turn.
    pub fn enter_turn(&self, number: Option<u64>, mark: Mark) {
        self.turn.set(number);
        if let Some(pid) = self.pid.get() {
            mark.put_on(pid);
        }
    }

    /// Tells the driver something, if there is one, and sends what it has to say to the agent.
    pub fn drive(&self, tell: impl FnOnce(&mut dyn Driver, &mut Outbox)) -> Vec<Report> {
        let Some(resident) = &self.resident else { return Vec::new() };
        let mut out = Outbox::default();
        tell(&mut **resident.driver.borrow_mut(), &mut out);
        for message in out.messages {
            // If it no longer reads, its exit or an interrupt ends the turn.
            let _ = resident.stdin.send(message);
        }
        out.reports
    }

    pub fn is_shaking_hands(&self) -> bool {
        self.resident.as_ref().is_some_and(|resident| resident.driver.borrow().is_shaking_hands())
    }

    pub fn kill_group(&self) {
        if let Some(leader) = self.pid.get() {
            let _ = rustix::process::kill_process_group(leader, Signal::KILL);
        }
    }

    pub fn take_stdout(&self, is_last: bool) -> Vec<Report> {
        let (bytes, is_last) = (self.stdout.take(), is_last || self.stdout.is_spent());
        let Some(resident) = &self.resident else {
            return vec![Report::Output(self.stdout_text.borrow_mut().decode(&bytes, is_last))];
        };
        let frames = resident.lines.borrow_mut().split(&bytes, is_last);
        frames.into_iter().flat_map(|frame| self.interpret(frame)).collect()
    }

    fn interpret(&self, frame: Frame) -> Vec<Report> {
        let Frame::Line(line) = frame else { return vec![Report::TooLarge] };
        let line = String::from_utf8_lossy(&line);
        match serde_json::from_str(&line) {
            Ok(mut payload @ Value::Object(_)) => {
                let mut reports = self.drive(|driver, out| {
                    driver.receive(&payload, out);
                    driver.redact(&mut payload);
                });
                // The message that begins a turn belongs to it.
                let place = usize::from(reports.first() == Some(&Report::Working));
                reports.insert(place, Report::Activity(Activity::Raw { payload }));
                reports
            }
            _ if line.trim().is_empty() => Vec::new(),
            // Such as a wrapper's complaint, which the user needs to see.
            _ => vec![Report::Output(line.into_owned())],
        }
    }

    pub fn take_stderr(&self, is_last: bool) -> String {
        self.stderr_text.borrow_mut().decode(&self.stderr.take(), is_last || self.stderr.is_spent())
    }
}

fn write_lines(mut stdin: ChildStdin) -> mpsc::UnboundedSender<Value> {
    let (sender, mut messages) = mpsc::unbounded_channel::<Value>();
    spawn_local(async move {
        while let Some(message) = messages.recv().await
            && stdin.write_all(format!("{message}\n").as_bytes()).await.is_ok()
        {}
    });
    sender
}

fn digest(launch: &AgentLaunch) -> String {
    let json = serde_json::to_vec(launch).expect("a launch is plain data");
    hex(&Sha256::digest(json))
}
