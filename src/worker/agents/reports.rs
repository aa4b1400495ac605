//! Acts on what a process writes.

use std::time::Duration;

use berth_actors::{
    model::{Activity, OutputStream},
    protocol::WorkerEventKind,
};
use tokio::time::Instant;

use super::{
    driver::{Driver, Outbox, Report},
    family::Family,
    process::Process,
    state::{Ending, State},
};

/// An agent looks idle for a moment between the end of a background task and the turn that it prompts.
const WAKE_WINDOW: Duration = Duration::from_secs(1);

impl State {
    /// Tells the current process's driver something.
    pub fn drive(&mut self, tell: impl FnOnce(&mut dyn Driver, &mut Outbox)) {
        if let Some(process) = self.current.as_ref().map(|current| current.process.clone()) {
            self.apply_all(&process, process.drive(tell));
        }
    }

    pub fn catch_up(&mut self) {
        if let Some(process) = self.current.as_ref().map(|current| current.process.clone()) {
            self.drain(&process, false);
        }
    }

    pub fn drain(&mut self, process: &Process, is_last: bool) {
        self.read(process, OutputStream::Stdout, is_last);
        self.read(process, OutputStream::Stderr, is_last);
    }

    pub fn read(&mut self, process: &Process, stream: OutputStream, is_last: bool) {
        match stream {
            OutputStream::Stdout => self.apply_all(process, process.take_stdout(is_last)),
            OutputStream::Stderr => self.recorder.output(process, stream, process.take_stderr(is_last)),
        }
        let pipe = if stream == OutputStream::Stdout { &process.stdout } else { &process.stderr };
        if !process.held(stream).is_empty() && (is_last || pipe.is_spent()) {
            self.recorder.release(process, stream);
        }
    }

    pub fn apply_all(&mut self, process: &Process, reports: Vec<Report>) {
        reports.into_iter().for_each(|report| self.apply(process, report));
        // Only now, because a cost often comes together with the end of its turn.
        if let Some(reason) = self.overspent() {
            self.interrupt(Some(reason));
        }
    }

    fn apply(&mut self, process: &Process, report: Report) {
        match report {
            Report::Output(text) => self.recorder.output(process, OutputStream::Stdout, text),
            Report::Notice(text) => self.recorder.notice(text),
            Report::TooLarge => self.recorder.too_large(),
            Report::Activity(activity) => self.note(process, activity),
            _ if !self.is_current(process) => {}
            Report::Asks { handle, tool, input } => self.ask(process.turn.get(), handle, tool, input),
            Report::Retracts { handle } => self.retract(&handle),
            Report::Working if self.turn.is_some() => {}
            Report::Working => {
                let key = format!("self-woken-{:032x}", fastrand::u128(..));
                let started = WorkerEventKind::TurnStarted { key: key.clone(), turn: None };
                self.begin(key, None, self.recorder.spool.record(started));
            }
            Report::Finished { failure } => self.finished(process, failure),
            Report::Broken { reason } => {
                process.kill_group();
                self.dismiss(Ending::failed(1, Some(reason)));
            }
            Report::BackgroundTasks(count) => {
                if let Some(current) = &mut self.current
                    && count < std::mem::replace(&mut current.background_tasks, count)
                {
                    match self.turn {
                        Some(_) => current.task_ended_in_turn = true,
                        None => current.may_wake_until = Some(Instant::now() + WAKE_WINDOW),
                    }
                }
            }
        }
    }

    fn note(&mut self, process: &Process, activity: Activity) {
        let is_current = self.is_current(process);
        match (&activity, &mut self.current) {
            (Activity::Usage(usage), _) => {
                self.bounds.cost = self.bounds.cost.map(|left| left - usage.cost.unwrap_or(0.0).max(0.0));
            }
            (Activity::Conversation { .. }, Some(current)) if is_current => current.has_conversation = true,
            (Activity::Conversation { .. }, _) => return,
            _ => {}
        }
        self.recorder.activity(process.turn.get(), activity);
    }

    fn finished(&mut self, process: &Process, failure: Option<String>) {
        self.read(process, OutputStream::Stderr, false);
        let ending = match (&self.turn, failure, self.overspent()) {
            (Some(turn), ..) if turn.interrupted => {
                match process.pid.get() {
                    Some(leader) => Family::Strays(turn.mark, leader).kill(),
                    None => Family::Turn(turn.mark, None).kill(),
                }
                Ending::INTERRUPTED
            }
            (_, None, _) => Ending::COMPLETED,
            // An agent that was told its budget stops by itself.
            (_, _, reason @ Some(_)) => Ending { reason, ..Ending::INTERRUPTED },
            (_, reason, None) => Ending::failed(1, reason),
        };
        // Only a background task can still be waiting for an answer.
        if self.current.as_ref().is_some_and(|current| current.background_tasks == 0) {
            self.withdraw_requests();
        }
        if let Some(current) = &mut self.current
            && std::mem::take(&mut current.task_ended_in_turn)
        {
            current.may_wake_until = Some(Instant::now() + WAKE_WINDOW);
        }
        // It may be stuck, and the next prompt would wait on the same handshake.
        if process.is_shaking_hands() {
            process.kill_group();
            self.take_current();
        }
        self.finish(ending);
    }
}
