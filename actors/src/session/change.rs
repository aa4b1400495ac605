//! Every way in which a session's record can change, as a pure function that the store runs inside a
//! transaction. Applying a change twice, or late, does nothing more.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::Accepted;
use crate::{
    limits,
    model::{
        After, Code, Cursor, Event, EventKind, Exit, FinishedTurn, GapReason, Generation, LeaseState,
        Outcome, PendingTurn, Phase, Result, RunningContainer, SessionRecord, StopCause,
    },
    protocol::{WorkerEvent, WorkerEventKind},
};

const DEATH_LIMIT: usize = 3;
const DEATH_WINDOW: SignedDuration = SignedDuration::from_mins(5);

#[derive(Debug, Clone)]
pub enum Change {
    LeaseAcquired,
    /// Refused while a container could have the directory mounted.
    LeaseReleasing,
    LeaseReleased {
        at: Timestamp,
    },
    LeaseKept,
    Wake,
    Started {
        generation: Generation,
        container: RunningContainer,
    },
    /// A container from after the record, as when an old backup was restored.
    Adopt {
        generation: Generation,
        container: RunningContainer,
    },
    Events {
        generation: Generation,
        events: Arc<Vec<WorkerEvent>>,
    },
    Interrupt {
        turn: u64,
    },
    /// The turn can never be delivered.
    Reject {
        turn: u64,
        reason: String,
    },
    Stop {
        generation: Generation,
        cause: StopCause,
        then: After,
    },
    Drained {
        generation: Generation,
        intact: bool,
    },
    Stopped {
        generation: Generation,
    },
    RemovalRefused,
    Notice {
        text: String,
    },
    CrashLoop {
        reason: String,
    },
}

/// A record being changed, and the events that go with the change.
pub struct Draft {
    record: SessionRecord,
    events: Vec<Event>,
    now: Timestamp,
}

impl Draft {
    pub fn new(record: SessionRecord, now: Timestamp) -> Self {
        Self { record, events: Vec::new(), now }
    }

    pub fn differing_from(mut self, before: &SessionRecord) -> Option<(SessionRecord, Vec<Event>)> {
        if self.record == *before {
            return None;
        }
        self.record.revision += 1;
        self.record.updated_at = self.now;
        Some((self.record, self.events))
    }

    pub fn enqueue(&mut self, key: &str, text: &str) -> Result<Accepted> {
        super::machine::admit_prompt(&self.record)?;
        self.record.turns += 1;
        let turn = self.record.turns;
        self.emit(EventKind::PromptQueued { turn, text: text.into() });
        let seq = self.record.last_seq;
        let (key, prompt_seq) = (key.into(), Some(seq));
        self.record.pending.push_back(PendingTurn {
            number: turn,
            key,
            prompt_seq,
            started: false,
            interrupt_asked: false,
        });
        Ok(Accepted { turn, seq })
    }

    pub fn apply(&mut self, change: Change) -> Result<()> {
        let current = self.record.generation;
        match change {
            Change::LeaseAcquired => self.move_lease(LeaseState::Acquiring, LeaseState::Active),
            Change::LeaseReleasing => self.clear_lease_for_release()?,
            Change::LeaseReleased { at } => {
                self.move_lease(LeaseState::Releasing, LeaseState::Released { at })
            }
            Change::LeaseKept => self.move_lease(LeaseState::Releasing, LeaseState::Active),
            Change::Wake if self.record.phase == Phase::Asleep => self.wake(),
            Change::Started { generation, container } if generation == current => self.started(container),
            Change::Started { generation, container } | Change::Adopt { generation, container }
                if generation > current =>
            {
                self.adopt(generation, container);
            }
            Change::Events { generation, events } if generation == current => self.record_events(&events),
            Change::Interrupt { turn } => self.interrupt(turn),
            Change::Reject { turn, reason } => {
                self.finish_where(
                    |pending| pending.number == turn && !pending.started,
                    Outcome::Failed,
                    None,
                    &reason,
                );
            }
            Change::Stop { generation, cause, then } if generation == current => self.stop(cause, then),
            Change::Drained { generation, intact } if generation == current => self.drained(intact),
            Change::Stopped { generation } if generation == current => self.stopped(),
            Change::RemovalRefused if matches!(self.record.phase, Phase::Removing { .. }) => {
                self.record.phase = Phase::Asleep;
            }
            Change::Notice { text } => self.emit(EventKind::Notice { text }),
            Change::CrashLoop { reason } if self.record.crash_loop.is_none() => {
                self.emit(EventKind::Failed { reason: reason.clone() });
                self.record.crash_loop = Some(reason);
            }
            _ => {}
        }
        Ok(())
    }

    fn emit(&mut self, kind: EventKind) {
        self.emit_at(self.now, kind);
    }

    fn emit_at(&mut self, time: Timestamp, kind: EventKind) {
        self.record.last_seq += 1;
        self.events.push(Event { seq: self.record.last_seq, time, kind });
    }

    fn move_lease(&mut self, from: LeaseState, to: LeaseState) {
        if self.record.lease.state == from {
            self.record.lease.state = to;
        }
    }

    fn clear_lease_for_release(&mut self) -> Result<()> {
        if !matches!(self.record.phase, Phase::Asleep | Phase::Failed { .. } | Phase::Removing { .. }) {
            return Err(
                Code::SessionBusy.error(format_args!("session {} still has a container", self.record.id))
            );
        }
        if !self.record.lease.is_released() {
            self.record.lease.state = LeaseState::Releasing;
        }
        Ok(())
    }

    fn wake(&mut self) {
        if matches!(self.record.lease.state, LeaseState::Acquiring | LeaseState::Active) {
            self.record.phase = Phase::Starting;
            self.record.generation += 1;
            self.record.cursor = Cursor::At(0);
        }
    }

    fn started(&mut self, container: RunningContainer) {
        if self.record.phase == Phase::Starting {
            self.emit(EventKind::ContainerStarted { container: container.id.clone() });
            self.record.phase = Phase::Awake { container };
            self.record.opened = true;
        }
    }

    fn adopt(&mut self, generation: Generation, container: RunningContainer) {
        // What the old record had pending may have run since, and must not run again unasked.
        let reason = "the database was restored from before this turn ended";
        self.finish_where(|_| true, Outcome::Interrupted, None, reason);
        self.emit(EventKind::Notice { text: "recovered a container that the database did not know".into() });
        self.record.recovered = true;
        self.record.generation = generation;
        self.record.cursor = Cursor::At(0);
        self.record.phase = Phase::Starting;
        self.started(container);
    }

    fn record_events(&mut self, events: &[WorkerEvent]) {
        let Cursor::At(mut cursor) = self.record.cursor else { return };
        for event in events {
            if event.seq <= cursor {
                continue;
            }
            if event.seq - cursor > 1 {
                self.emit_at(event.time, EventKind::Gap { reason: GapReason::Lost });
            }
            cursor = event.seq;
            self.record_event(event.time, &event.kind);
        }
        self.record.cursor = Cursor::At(cursor);
    }

    /// The worker is untrusted, so each event is checked against the turns that are pending.
    fn record_event(&mut self, time: Timestamp, event: &WorkerEventKind) {
        match event {
            WorkerEventKind::TurnStarted { key, turn } => self.turn_started(time, key, turn.is_none()),
            WorkerEventKind::Output { turn, stream, text } => {
                let running = self.record.pending.front().filter(|head| head.started).map(|head| head.number);
                let ended = self.record.last_turn.map(|last| last.turn);
                // After a restore, the worker's numbers need not be the record's.
                let claimed = turn.filter(|&turn| turn <= self.record.turns && !self.record.recovered);
                let turn = claimed.or(running).or(ended).unwrap_or_default();
                self.emit_at(time, EventKind::Output { turn, stream: *stream, text: text.clone() });
            }
            WorkerEventKind::TurnFinished { key, outcome, exit_code, reason } => {
                if let Some(index) = self.record.pending.iter().position(|pending| pending.key == *key) {
                    self.finish(time, index, *outcome, *exit_code, reason.clone());
                }
            }
            WorkerEventKind::Gap { reason } => self.emit_at(time, EventKind::Gap { reason: *reason }),
            WorkerEventKind::Notice { text } => self.emit_at(time, EventKind::Notice { text: text.clone() }),
            WorkerEventKind::Unknown => {}
        }
    }

    fn turn_started(&mut self, time: Timestamp, key: &str, self_woken: bool) {
        let known = self.record.pending.iter().position(|pending| pending.key == key);
        if known.is_some_and(|index| self.record.pending[index].started) || key.len() > limits::KEY_BYTES {
            return;
        }
        let mut turn = known.and_then(|index| self.record.pending.remove(index)).unwrap_or_else(|| {
            self.record.turns += 1;
            let number = self.record.turns;
            PendingTurn { number, key: key.into(), prompt_seq: None, started: false, interrupt_asked: false }
        });
        self.finish_where(
            |pending| pending.started,
            Outcome::Interrupted,
            None,
            "the record of its end was lost",
        );
        turn.started = true;
        self.emit_at(time, EventKind::TurnStarted { turn: turn.number, self_woken });
        self.record.pending.push_front(turn);
    }

    fn finish(
        &mut self,
        time: Timestamp,
        index: usize,
        outcome: Outcome,
        exit_code: Option<i32>,
        reason: Option<String>,
    ) {
        if let Some(PendingTurn { number: turn, .. }) = self.record.pending.remove(index) {
            self.record.last_turn = Some(FinishedTurn { turn, outcome, exit_code });
            self.emit_at(time, EventKind::TurnFinished { turn, outcome, exit_code, reason });
        }
    }

    fn finish_where(
        &mut self,
        which: impl Fn(&PendingTurn) -> bool,
        outcome: Outcome,
        exit_code: Option<i32>,
        reason: &str,
    ) {
        while let Some(index) = self.record.pending.iter().position(&which) {
            self.finish(self.now, index, outcome, exit_code, Some(reason.into()));
        }
    }

    /// The one prompt that may have reached the worker without the record showing it yet.
    fn in_transit(&self) -> Option<u64> {
        self.record.container()?;
        let first_prompt = self.record.pending.iter().find(|pending| pending.prompt_seq.is_some());
        first_prompt.filter(|pending| !pending.started).map(|pending| pending.number)
    }

    fn interrupt(&mut self, turn: u64) {
        let in_transit = self.in_transit();
        match self.record.pending.iter_mut().find(|pending| pending.number == turn) {
            Some(pending) if pending.started || in_transit == Some(turn) => pending.interrupt_asked = true,
            _ => self.finish_where(
                |pending| pending.number == turn,
                Outcome::Interrupted,
                None,
                "it was taken off the queue",
            ),
        }
    }

    fn stop(&mut self, cause: StopCause, mut then: After) {
        let asked = matches!(cause, StopCause::Asked { .. });
        match (&mut self.record.phase, &then) {
            (Phase::Removing { discard }, After::Remove { discard: now })
            | (Phase::Stopping { then: After::Remove { discard }, .. }, After::Remove { discard: now }) => {
                *discard |= now;
                return;
            }
            (Phase::Removing { .. } | Phase::Stopping { then: After::Remove { .. }, .. }, _) => return,
            (Phase::Stopping { then: earlier, .. }, After::Start | After::Remove { .. }) if asked => {
                *earlier = then;
                return;
            }
            // Berth's own stop is no death, and a session at rest has nothing to put to sleep.
            (Phase::Stopping { .. }, _) | (Phase::Asleep | Phase::Failed { .. }, After::Sleep) => return,
            (Phase::Asleep | Phase::Failed { .. }, _) if !asked => return,
            _ => {}
        }
        if let StopCause::Died { exit } = &cause {
            self.record.deaths.retain(|&death| self.now.duration_since(death) < DEATH_WINDOW);
            self.record.deaths.push(self.now);
            if self.record.deaths.len() >= DEATH_LIMIT {
                then = After::Fail {
                    reason: format!(
                        "its container died {DEATH_LIMIT} times in 5 minutes; the last time, {exit}"
                    ),
                };
            }
        }
        let container = self.record.container().cloned();
        if container.is_none() {
            self.record.cursor = Cursor::Drained;
        }
        self.record.phase = Phase::Stopping { container, cause, then };
    }

    fn drained(&mut self, intact: bool) {
        if self.record.cursor == Cursor::Drained || !matches!(self.record.phase, Phase::Stopping { .. }) {
            return;
        }
        self.record.cursor = Cursor::Drained;
        if !intact {
            self.emit(EventKind::Gap { reason: GapReason::Lost });
            // This is also how a restored backup looks, whose whole queue may have run since.
            let reason = "its container was lost along with the record of whether it began";
            self.finish_where(|pending| !pending.started, Outcome::Interrupted, None, reason);
        }
    }

    fn stopped(&mut self) {
        let Phase::Stopping { container, cause, then } = self.record.phase.clone() else { return };
        let reason = cause.to_string();
        let exit_code = match cause {
            StopCause::Died { exit: Exit::Code { code, .. } } => Some(code),
            _ => None,
        };
        self.finish_where(
            |pending| pending.started || pending.interrupt_asked,
            Outcome::Interrupted,
            exit_code,
            &reason,
        );
        self.record.phase = Phase::Asleep;
        if container.is_some() && !matches!(then, After::Fail { .. }) {
            self.emit(EventKind::Asleep { reason: reason.clone() });
        }
        match then {
            After::Sleep => {}
            After::Start => {
                self.record.deaths.clear();
                self.record.crash_loop = None;
                self.wake();
            }
            After::Fail { reason } => {
                self.finish_where(|_| true, Outcome::Failed, None, &reason);
                self.emit(EventKind::Failed { reason: reason.clone() });
                self.record.phase = Phase::Failed { reason };
            }
            After::Remove { discard } => {
                self.finish_where(|_| true, Outcome::Interrupted, None, &reason);
                self.record.phase = Phase::Removing { discard };
            }
        }
    }
}
