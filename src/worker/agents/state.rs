//! How a turn begins and ends.

use std::{
    collections::VecDeque,
    rc::{Rc, Weak},
    time::Duration,
};

use berth_actors::{
    model::{Outcome, OutputStream},
    protocol::{RunToken, StartTurn, TurnBounds, WorkerEventKind},
};
use tokio::{
    task::spawn_local,
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Agents,
    family::{Family, Mark},
    process::Process,
    recorder::Recorder,
    requests::Requests,
};
use crate::worker::spool::Spool;

const REMEMBERED_KEYS: usize = 1024;

pub struct State {
    agents: Weak<Agents>,
    pub recorder: Recorder,
    pub requests: Requests,
    /// From the last prompt. Its cost falls as the agent spends.
    pub bounds: TurnBounds,
    pub keys: VecDeque<String>,
    pub turn: Option<Turn>,
    pub current: Option<Current>,
    /// Every process that may still write.
    pub writers: Vec<Weak<Process>>,
    pub last_token: Option<RunToken>,
    pub last_mark: Mark,
}

pub struct Turn {
    pub key: String,
    pub self_woken: bool,
    pub first_seq: u64,
    pub mark: Mark,
    pub interrupted: bool,
    /// The bound that it was interrupted for.
    pub overstepped: Option<String>,
    _timeout: Option<AbortOnDropHandle<()>>,
}

pub struct Current {
    pub process: Rc<Process>,
    pub background_tasks: u32,
    pub may_wake_until: Option<Instant>,
    /// The agent may answer that with a turn of its own as soon as this one ends.
    pub task_ended_in_turn: bool,
    pub has_conversation: bool,
}

pub struct Ending {
    pub outcome: Outcome,
    pub exit_code: i32,
    pub reason: Option<String>,
}

impl Ending {
    pub const COMPLETED: Self = Self { outcome: Outcome::Completed, exit_code: 0, reason: None };
    pub const INTERRUPTED: Self = Self { outcome: Outcome::Interrupted, exit_code: 130, reason: None };

    pub fn failed(exit_code: i32, reason: Option<String>) -> Self {
        Self { outcome: Outcome::Failed, exit_code, reason }
    }

    pub fn of_turn(self, key: String) -> WorkerEventKind {
        let Self { outcome, exit_code, reason } = self;
        WorkerEventKind::TurnFinished { key, outcome, exit_code: Some(exit_code), reason }
    }
}

impl Current {
    pub fn new(process: Rc<Process>, first: &StartTurn) -> Self {
        Self {
            process,
            background_tasks: 0,
            may_wake_until: None,
            task_ended_in_turn: false,
            has_conversation: first.resume.is_some(),
        }
    }

    /// Not if the settings or a key have changed, or the session has forgotten its conversation.
    pub fn suits(&self, turn: &StartTurn) -> bool {
        self.process.was_started_as(turn) && (turn.resume.is_some() || !self.has_conversation)
    }
}

impl State {
    pub fn new(agents: Weak<Agents>, spool: Rc<Spool>) -> Self {
        Self {
            agents,
            recorder: Recorder { spool, masks: Default::default() },
            requests: Requests::default(),
            bounds: TurnBounds::default(),
            keys: VecDeque::new(),
            turn: None,
            current: None,
            writers: Vec::new(),
            last_token: None,
            last_mark: Mark::for_new_worker(),
        }
    }

    pub fn may_wake(&self) -> bool {
        let until = self.current.as_ref().and_then(|current| current.may_wake_until);
        until.is_some_and(|until| Instant::now() < until)
    }

    pub fn is_current(&self, process: &Process) -> bool {
        self.current.as_ref().is_some_and(|current| current.process.token == process.token)
    }

    pub fn remember(&mut self, key: String) {
        if self.keys.len() == REMEMBERED_KEYS {
            self.keys.pop_front();
        }
        self.keys.push_back(key);
    }

    pub fn begin(&mut self, key: String, number: Option<u64>, first_seq: u64) -> Mark {
        let mark = self.last_mark.next();
        self.last_mark = mark;
        self.remember(key.clone());
        self.turn = Some(Turn {
            key,
            self_woken: number.is_none(),
            first_seq,
            mark,
            interrupted: false,
            overstepped: None,
            _timeout: self.bounds.timeout.map(|timeout| self.interrupt_after(timeout)),
        });
        if let Some(current) = &mut self.current {
            current.may_wake_until = None;
            current.process.enter_turn(number, mark);
        }
        mark
    }

    fn interrupt_after(&self, timeout: Duration) -> AbortOnDropHandle<()> {
        let agents = self.agents.clone();
        AbortOnDropHandle::new(spawn_local(async move {
            sleep(timeout).await;
            let timeout = humantime::format_duration(timeout);
            let reason =
                format!("it ran for its profile's turn_timeout of {timeout}; raise that, or ask for less");
            if let Some(agents) = agents.upgrade() {
                agents.state.borrow_mut().interrupt(Some(reason));
            }
        }))
    }

    /// Why the agent must stop, if it has spent all that it may.
    pub fn overspent(&self) -> Option<String> {
        (self.bounds.cost? <= 0.0)
            .then(|| "the session reached its profile's max_cost; raise that, or open a new session".into())
    }

    pub fn interrupt(&mut self, overstepped: Option<String>) {
        let (Some(turn), Some(current)) = (&mut self.turn, &self.current) else { return };
        if std::mem::replace(&mut turn.interrupted, true) {
            return;
        }
        turn.overstepped = overstepped;
        let (process, mark) = (current.process.clone(), turn.mark);
        if process.is_resident() {
            self.drive(|driver, out| driver.interrupt(out));
            self.withdraw_requests();
        } else {
            Family::Turn(mark, process.pid.get()).terminate();
        }
        if let Some(agents) = self.agents.upgrade() {
            spawn_local(agents.enforce_interrupt(process, mark));
        }
    }

    pub fn finish(&mut self, ending: Ending) {
        let Some(turn) = self.turn.take() else { return };
        if let Some(current) = &self.current {
            self.release_output(&current.process);
        }
        let reason = ending.reason.or(turn.overstepped).map(|reason| self.recorder.line(reason));
        self.recorder.spool.record(Ending { reason, ..ending }.of_turn(turn.key));
    }

    fn release_output(&self, process: &Process) {
        self.recorder.release(process, OutputStream::Stdout);
        self.recorder.release(process, OutputStream::Stderr);
    }

    /// Nobody is left to answer to, so its requests go with it.
    pub fn take_current(&mut self) -> Option<Rc<Process>> {
        let process = self.current.take()?.process;
        self.withdraw_requests();
        Some(process)
    }

    /// Gives up the current process, which is dead or dying, and ends its turn after its last output.
    pub fn dismiss(&mut self, ending: Ending) {
        if let Some(process) = self.take_current() {
            self.drain(&process, false);
            self.release_output(&process);
        }
        self.finish(ending);
    }

    pub fn kill_all(&self) {
        if let Some(current) = &self.current {
            current.process.kill_group();
        }
        if self.last_token.is_some() {
            Family::AllTurns(self.last_mark).kill();
        }
    }

    pub fn exited(&mut self, process: &Process, code: i32) {
        self.drain(process, false);
        // An interrupted turn ends only when the rest of its processes have gone too.
        if !self.is_current(process) || self.turn.as_ref().is_some_and(|turn| turn.interrupted) {
            return;
        }
        self.dismiss(match (process.is_resident(), code) {
            (false, 0) => Ending::COMPLETED,
            (false, _) => Ending::failed(code, None),
            (true, _) => {
                let reason = format!("the agent exited with code {code} before it finished the turn");
                Ending::failed(code.max(1), Some(reason))
            }
        });
    }
}
