//! Turns, one at a time, and the processes that run them.
//!
//! Only the current process can begin or end a turn. Any other, such as an earlier script whose children
//! still hold its pipes, can only add output under its own turn's number.

mod acp;
mod claude;
mod codex;
mod driver;
pub(super) mod family;
pub(super) mod framing;
mod json_rpc;
pub(super) mod mask;
mod process;
mod recorder;
mod reports;
mod requests;
pub(super) mod shell;
mod state;
mod stream_json;

use std::{
    cell::RefCell,
    rc::{Rc, Weak},
    time::Duration,
};

use berth_actors::{
    limits::{KEY_BYTES, PROMPT_BYTES},
    model::{Code, OutputStream, Result},
    protocol::{
        Admission, AnswerRequest, InterruptTurn, KillAgent, Secret, StartTurn, WorkerEventKind, WorkerStatus,
    },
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
    state::{Current, Ending, State},
};
use super::{
    spawn::{self, Spawner},
    spool::Spool,
};

/// Enough for an interpreter's first start on a busy host.
const HANDSHAKE_WITHIN: Duration = Duration::from_secs(120);

pub struct Agents {
    spawner: Rc<Spawner>,
    grace: Duration,
    state: RefCell<State>,
}

impl Agents {
    pub fn new(spool: Rc<Spool>, spawner: Rc<Spawner>, grace: Duration) -> Rc<Self> {
        Rc::new_cyclic(|agents| Self {
            spawner,
            grace,
            state: RefCell::new(State::new(agents.clone(), spool)),
        })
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
            pending_requests: Some(state.requests.count() as u32),
            ..WorkerStatus::default()
        }
    }

    pub fn knows(&self, key: &String) -> bool {
        self.state.borrow().keys.contains(key)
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
        let outdated = state.current.as_ref().filter(|current| !current.suits(&request));
        if state.turn.is_some() || state.may_wake() || outdated.is_some_and(|old| old.background_tasks > 0) {
            return Ok(Admission::Busy);
        }
        let outdated = outdated.is_some();

        let started = WorkerEventKind::TurnStarted { key: request.key.clone(), turn: Some(request.turn) };
        let first_seq = state.recorder.spool.record_durably(started).map_err(|error| {
            Code::StoreFailed.error(format_args!(
                "the worker can't record the turn: {error}; make room on the disk of Berth's state directory"
            ))
        })?;
        // Syncing takes a while, but a self-woken turn needs a task to end, and an outdated process has none.
        if outdated && let Some(old) = state.take_current() {
            old.kill_group();
        }
        state.recorder.masks.learn(&request.secrets);
        state.recorder.masks.learn(
            &request.agent.env.iter().map(|(name, value)| (name.clone(), Secret::new(value))).collect(),
        );
        state.bounds = request.bounds;
        let mark = state.begin(request.key.clone(), Some(request.turn), first_seq);
        if state.current.is_none() {
            self.launch(state, &request, mark);
        }
        state.drive(|driver, out| driver.prompt(&request.prompt, out));
        Ok(Admission::Started)
    }

    fn launch(self: &Rc<Self>, state: &mut State, request: &StartTurn, mark: Mark) {
        let token = state.last_token.unwrap_or(0) + 1;
        match Process::start(&self.spawner, request, token, mark) {
            Ok((process, child, reports)) => {
                let process = Rc::new(process);
                state.last_token = Some(token);
                state.writers.retain(|writer| writer.strong_count() > 0);
                state.writers.push(Rc::downgrade(&process));
                spawn_local(self.clone().attend(process.clone(), child));
                if process.is_shaking_hands() {
                    spawn_local(self.clone().await_handshake(Rc::downgrade(&process)));
                }
                state.current = Some(Current::new(process.clone(), request));
                state.apply_all(&process, reports);
            }
            Err(failure) => state.finish(Ending::failed(failure.code, Some(failure.reason))),
        }
    }

    async fn await_handshake(self: Rc<Self>, process: Weak<Process>) {
        sleep(HANDSHAKE_WITHIN).await;
        if let Some(process) = process.upgrade().filter(|process| process.is_shaking_hands()) {
            let reason = format!(
                "the agent did not answer within {HANDSHAKE_WITHIN:?}; check that its command suits its driver"
            );
            self.state.borrow_mut().apply_all(&process, vec![Report::Broken { reason }]);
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

    pub fn interrupt(&self, InterruptTurn { key }: InterruptTurn) -> Result<()> {
        check_size("key", &key, KEY_BYTES)?;
        let state = &mut *self.state.borrow_mut();
        state.catch_up();
        if state.turn.as_ref().is_some_and(|turn| turn.key == key) {
            state.interrupt(None);
        } else if !state.keys.contains(&key) {
            state.remember(key.clone());
            state.recorder.spool.record(Ending::INTERRUPTED.of_turn(key));
        }
        Ok(())
    }

    pub fn answer(&self, AnswerRequest { id, decision }: AnswerRequest) {
        let state = &mut *self.state.borrow_mut();
        state.catch_up();
        state.answer(&id, decision);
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

fn check_size(what: &str, text: &str, limit: usize) -> Result<()> {
    if text.len() > limit {
        return Err(Code::LimitExceeded.error(format_args!("the {what} is over {limit} bytes: shorten it")));
    }
    Ok(())
}
