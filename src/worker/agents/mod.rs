//! Turns, one at a time, and the processes that run them.
//!
//! Only the current process can begin or end a turn. Any other, such as an earlier script whose children
//! still hold its pipes, can only add output under its own turn's number.

mod driver;
mod family;
mod process;
mod shell;
mod stream_json;

use std::{
    cell::RefCell,
    collections::VecDeque,
    rc::{Rc, Weak},
    time::Duration,
};

use berth_actors::{
    limits::{KEY_BYTES, PROMPT_BYTES},
    model::{Code, GapReason, Outcome, OutputStream, Result},
    protocol::{Admission, InterruptTurn, KillAgent, RunToken, StartTurn, WorkerEventKind, WorkerStatus},
};
use tokio::{
    process::Child,
    task::{spawn_local, yield_now},
    time::{Instant, sleep},
};

use self::{
    driver::Report,
    family::{Family, Mark},
    process::Process,
};
use super::{
    spawn::{self, Spawner},
    spool::Spool,
};
use crate::wire::one_line;

const REMEMBERED_KEYS: usize = 1024;
/// An agent looks idle for a moment between the end of a background task and the turn that it prompts.
const WAKE_WINDOW: Duration = Duration::from_secs(1);

pub struct Agents {
    spawner: Rc<Spawner>,
    grace: Duration,
    state: RefCell<State>,
}

struct State {
    spool: Rc<Spool>,
    keys: VecDeque<String>,
    turn: Option<Turn>,
    current: Option<Current>,
    /// Every process that may still write.
    writers: Vec<Weak<Process>>,
    last_token: Option<RunToken>,
    last_mark: Mark,
}

struct Turn {
    key: String,
    self_woken: bool,
    first_seq: u64,
    mark: Mark,
    interrupted: bool,
}

struct Current {
    process: Rc<Process>,
    background_tasks: u32,
    may_wake_until: Option<Instant>,
}

struct Ending {
    outcome: Outcome,
    exit_code: i32,
    reason: Option<String>,
}

impl Ending {
    const COMPLETED: Self = Self { outcome: Outcome::Completed, exit_code: 0, reason: None };
    const INTERRUPTED: Self = Self { outcome: Outcome::Interrupted, exit_code: 130, reason: None };

    fn failed(exit_code: i32, reason: Option<String>) -> Self {
        Self { outcome: Outcome::Failed, exit_code, reason }
    }

    fn of_turn(self, key: String) -> WorkerEventKind {
        let Self { outcome, exit_code, reason } = self;
        WorkerEventKind::TurnFinished { key, outcome, exit_code: Some(exit_code), reason }
    }
}

impl Agents {
    pub fn new(spool: Rc<Spool>, spawner: Rc<Spawner>, grace: Duration) -> Rc<Self> {
        let state = State {
            spool,
            keys: VecDeque::new(),
            turn: None,
            current: None,
            writers: Vec::new(),
            last_token: None,
            last_mark: Mark::for_new_worker(),
        };
        Rc::new(Self { spawner, grace, state: RefCell::new(state) })
    }

    pub fn status(&self) -> WorkerStatus {
        let state = self.state.borrow();
        let (turn, current) = (state.turn.as_ref(), state.current.as_ref());
        WorkerStatus {
            process_running: Some(current.is_some()),
            run_token: state.last_token,
            started_with: current.map(|current| current.process.started_with.clone()),
            turn_active: Some(turn.is_some()),
            turn_key: turn.map(|turn| turn.key.clone()),
            turn_first_seq: turn.map(|turn| turn.first_seq),
            self_wake_active: Some(turn.is_some_and(|turn| turn.self_woken) || state.may_wake()),
            background_tasks: Some(current.map_or(0, |current| current.background_tasks)),
            ..WorkerStatus::default()
        }
    }

    pub fn start(self: &Rc<Self>, request: StartTurn) -> Result<Admission> {
        check_size("key", &request.key, KEY_BYTES)?;
        check_size("prompt", &request.prompt, PROMPT_BYTES)?;
        let state = &mut *self.state.borrow_mut();
        if state.keys.contains(&request.key) {
            return Ok(Admission::Known);
        }
        // It may have begun a turn that we have not read yet. Nothing awaits from here to its replacement.
        state.catch_up();
        let launch = process::digest(&request.agent);
        let outdated = state.current.as_ref().filter(|current| current.process.started_with != launch);
        if state.turn.is_some() || state.may_wake() || outdated.is_some_and(|old| old.background_tasks > 0) {
            return Ok(Admission::Busy);
        }
        let outdated = outdated.is_some();

        let started = WorkerEventKind::TurnStarted { key: request.key.clone(), turn: Some(request.turn) };
        let first_seq = state.spool.record_durably(started).map_err(|error| {
            Code::StoreFailed.error(format_args!(
                "the worker can't record the turn: {error}; make room on the disk of Berth's state directory"
            ))
        })?;
        // Syncing takes a while, but a self-woken turn needs a task to end, and an outdated process has none.
        if outdated && let Some(old) = state.current.take() {
            old.process.kill_group();
        }
        let mark = state.begin(request.key.clone(), Some(request.turn), first_seq);
        if state.current.is_none() {
            self.launch(state, &request, mark);
        }
        if let Some(current) = &state.current {
            current.process.prompt(&request.prompt);
        }
        Ok(Admission::Started)
    }

    fn launch(self: &Rc<Self>, state: &mut State, request: &StartTurn, mark: Mark) {
        let token = state.last_token.unwrap_or(0) + 1;
        match Process::start(&self.spawner, request, token, mark) {
            Ok((process, child)) => {
                let process = Rc::new(process);
                state.last_token = Some(token);
                state.writers.retain(|writer| writer.strong_count() > 0);
                state.writers.push(Rc::downgrade(&process));
                spawn_local(self.clone().attend(process.clone(), child));
                state.current = Some(Current { process, background_tasks: 0, may_wake_until: None });
            }
            Err(failure) => state.finish(Ending::failed(failure.code, Some(one_line(&failure.reason)))),
        }
    }

    async fn attend(self: Rc<Self>, process: Rc<Process>, mut child: Child) {
        let relay = async |stream| {
            let pipe = if stream == OutputStream::Stdout { &process.stdout } else { &process.stderr };
            loop {
                let open = pipe.filled().await.is_some();
                self.state.borrow_mut().read(&process, stream, false);
                if !open {
                    break;
                }
                yield_now().await;
            }
        };
        let exit = async {
            let code = spawn::exit_code(child.wait().await);
            process.pid.set(None);
            self.state.borrow_mut().exited(&process, code);
        };
        tokio::join!(relay(OutputStream::Stdout), relay(OutputStream::Stderr), exit);
    }

    pub fn interrupt(self: &Rc<Self>, InterruptTurn { key }: InterruptTurn) -> Result<()> {
        check_size("key", &key, KEY_BYTES)?;
        let state = &mut *self.state.borrow_mut();
        state.catch_up();
        if let (Some(turn), Some(current)) = (&mut state.turn, &state.current)
            && turn.key == key
        {
            if !std::mem::replace(&mut turn.interrupted, true) {
                let process = current.process.clone();
                if process.is_resident() {
                    process.ask_to_stop();
                } else {
                    Family::Turn(turn.mark, process.pid.get()).terminate();
                }
                spawn_local(self.clone().enforce_interrupt(process, turn.mark));
            }
        } else if !state.keys.contains(&key) {
            state.remember(key.clone());
            state.spool.record(Ending::INTERRUPTED.of_turn(key));
        }
        Ok(())
    }

    /// Ends the turn once all its processes have gone, or kills them when their time is up.
    async fn enforce_interrupt(self: Rc<Self>, process: Rc<Process>, mark: Mark) {
        let deadline = Instant::now() + self.grace;
        loop {
            // Nothing tells us when a process that is not our child exits.
            sleep(Duration::from_millis(10)).await;
            let state = &mut *self.state.borrow_mut();
            if state.turn.as_ref().is_none_or(|turn| turn.mark != mark) {
                return;
            }
            let family = Family::Turn(mark, process.pid.get());
            if Instant::now() >= deadline || (process.pid.get().is_none() && family.is_gone()) {
                family.kill();
                return state.dismiss(Ending::INTERRUPTED);
            }
        }
    }

    pub fn kill(&self, KillAgent { run_token }: KillAgent) {
        let state = &mut *self.state.borrow_mut();
        if run_token.is_none() || run_token == state.last_token {
            state.kill_all();
            let reason = Some("the agent was killed".into());
            state.dismiss(Ending { exit_code: 137, reason, ..Ending::INTERRUPTED });
        }
    }

    /// Leaves the turn unfinished: the daemon knows why the container stops, and records that.
    pub fn shut_down(&self) {
        let state = &mut *self.state.borrow_mut();
        state.kill_all();
        (state.turn, state.current) = (None, None);
        for process in std::mem::take(&mut state.writers).iter().filter_map(Weak::upgrade) {
            state.drain(&process, true);
        }
    }
}

impl State {
    fn may_wake(&self) -> bool {
        let until = self.current.as_ref().and_then(|current| current.may_wake_until);
        until.is_some_and(|until| Instant::now() < until)
    }

    fn is_current(&self, process: &Process) -> bool {
        self.current.as_ref().is_some_and(|current| current.process.token == process.token)
    }

    fn remember(&mut self, key: String) {
        if self.keys.len() == REMEMBERED_KEYS {
            self.keys.pop_front();
        }
        self.keys.push_back(key);
    }

    fn begin(&mut self, key: String, number: Option<u64>, first_seq: u64) -> Mark {
        let mark = self.last_mark.next();
        self.last_mark = mark;
        self.remember(key.clone());
        self.turn = Some(Turn { key, self_woken: number.is_none(), first_seq, mark, interrupted: false });
        if let Some(current) = &mut self.current {
            current.may_wake_until = None;
            current.process.enter_turn(number, mark);
        }
        mark
    }

    fn finish(&mut self, ending: Ending) {
        if let Some(turn) = self.turn.take() {
            self.spool.record(ending.of_turn(turn.key));
        }
    }

    /// Gives up the current process, which is dead or dying, and ends its turn after its last output.
    fn dismiss(&mut self, ending: Ending) {
        if let Some(current) = self.current.take() {
            self.drain(&current.process, false);
        }
        self.finish(ending);
    }

    fn kill_all(&self) {
        if let Some(current) = &self.current {
            current.process.kill_group();
        }
        if self.last_token.is_some() {
            Family::AllTurns(self.last_mark).kill();
        }
    }

    fn exited(&mut self, process: &Process, code: i32) {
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

    fn catch_up(&mut self) {
        if let Some(process) = self.current.as_ref().map(|current| current.process.clone()) {
            self.drain(&process, false);
        }
    }

    fn drain(&mut self, process: &Process, is_last: bool) {
        self.read(process, OutputStream::Stdout, is_last);
        self.read(process, OutputStream::Stderr, is_last);
    }

    fn read(&mut self, process: &Process, stream: OutputStream, is_last: bool) {
        match stream {
            OutputStream::Stdout => {
                process.take_stdout(is_last).into_iter().for_each(|report| self.apply(process, report));
            }
            OutputStream::Stderr => {
                self.spool.record_output(process.turn.get(), stream, &process.take_stderr(is_last));
            }
        }
    }

    fn apply(&mut self, process: &Process, report: Report) {
        match report {
            Report::Output(text) => self.spool.record_output(process.turn.get(), OutputStream::Stdout, &text),
            Report::TooLarge => {
                self.spool.record(WorkerEventKind::Gap { reason: GapReason::EventTooLarge });
            }
            _ if !self.is_current(process) => {}
            Report::Working if self.turn.is_some() => {}
            Report::Working => {
                let key = format!("self-woken-{:032x}", fastrand::u128(..));
                let first_seq =
                    self.spool.record(WorkerEventKind::TurnStarted { key: key.clone(), turn: None });
                self.begin(key, None, first_seq);
            }
            Report::Finished { failure } => {
                self.read(process, OutputStream::Stderr, false);
                let ending = match (&self.turn, failure) {
                    (Some(turn), _) if turn.interrupted => {
                        match process.pid.get() {
                            Some(leader) => Family::Strays(turn.mark, leader).kill(),
                            None => Family::Turn(turn.mark, None).kill(),
                        }
                        Ending::INTERRUPTED
                    }
                    (_, None) => Ending::COMPLETED,
                    (_, reason) => Ending::failed(1, reason),
                };
                self.finish(ending);
            }
            Report::BackgroundTasks(count) => {
                if let Some(current) = &mut self.current
                    && count < std::mem::replace(&mut current.background_tasks, count)
                    && self.turn.is_none()
                {
                    current.may_wake_until = Some(Instant::now() + WAKE_WINDOW);
                }
            }
        }
    }
}

fn check_size(what: &str, text: &str, limit: usize) -> Result<()> {
    if text.len() > limit {
        return Err(Code::LimitExceeded.error(format_args!("the {what} is over {limit} bytes: shorten it")));
    }
    Ok(())
}
