//! The queue of turns, and what the worker reports of them.

use jiff::Timestamp;

use super::Draft;
use crate::{
    limits,
    model::{
        Cursor, EventKind, FinishedTurn, GapReason, Outcome, PendingTurn, PostTurn, PostTurnStage, Result,
        Slot,
    },
    protocol::{THIS_SESSION, WorkerEvent, WorkerEventKind},
    session::{Accepted, machine},
};

pub(super) const REASON_CHARACTERS: usize = 2000;

impl Draft {
    pub fn enqueue(&mut self, key: &str, text: &str) -> Result<Accepted> {
        machine::admit_prompt(&self.record)?;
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
            slot: Slot::Unasked,
        });
        Ok(Accepted { turn, seq })
    }

    pub(super) fn await_slot(&mut self, turn: u64, most: usize) {
        let since = self.now;
        if let Some(slot) = self.slot_of(turn).filter(|slot| **slot == Slot::Unasked) {
            *slot = Slot::Awaited { since };
            let text =
                format!("turn {turn} waits for another turn to end, because max_running_turns is {most}");
            self.emit(EventKind::Notice { text });
        }
    }

    pub(super) fn slot_of(&mut self, turn: u64) -> Option<&mut Slot> {
        self.record.pending.iter_mut().find(|pending| pending.number == turn).map(|pending| &mut pending.slot)
    }

    pub(super) fn record_events(&mut self, events: &[WorkerEvent]) {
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
                self.emit_at(
                    time,
                    EventKind::Output { turn: self.owner(*turn), stream: *stream, text: text.clone() },
                );
            }
            WorkerEventKind::Activity { turn, activity } => {
                self.record_activity(time, self.owner(*turn), activity)
            }
            WorkerEventKind::TurnFinished { key, outcome, exit_code, reason } => {
                if let Some(index) = self.record.pending.iter().position(|pending| pending.key == *key) {
                    let path = format!("/sessions/{}", self.record.id);
                    let reason = reason.as_ref().map(|reason| reason.replacen(THIS_SESSION, &path, 1));
                    let reason =
                        reason.as_ref().map(|reason| reason.chars().take(REASON_CHARACTERS).collect());
                    self.finish(time, index, *outcome, *exit_code, reason);
                }
            }
            WorkerEventKind::Gap { reason } => self.emit_at(time, EventKind::Gap { reason: *reason }),
            WorkerEventKind::NetworkRefused { destination, reason } => self.emit_at(
                time,
                EventKind::NetworkRefused { destination: destination.clone(), reason: reason.clone() },
            ),
            WorkerEventKind::Notice { text } => self.emit_at(time, EventKind::Notice { text: text.clone() }),
            WorkerEventKind::FilesChanged { paths, truncated } => {
                self.emit_at(time, EventKind::FilesChanged { paths: paths.clone(), truncated: *truncated })
            }
            WorkerEventKind::InstallStarted { commands } => self.install_started(time, commands),
            WorkerEventKind::InstallOutput { stream, text } => {
                self.emit_at(time, EventKind::InstallOutput { stream: *stream, text: text.clone() })
            }
            WorkerEventKind::InstallFinished { end, marker } => {
                self.install_finished(time, end.clone(), marker.as_deref())
            }
            WorkerEventKind::Unknown => {}
        }
    }

    /// The turn that output belongs to.
    fn owner(&self, claimed: Option<u64>) -> u64 {
        let running = self.record.pending.front().filter(|head| head.started).map(|head| head.number);
        let ended = self.record.last_turn.map(|last| last.turn);
        // After a restore, the worker's numbers need not be the record's.
        let claimed = claimed.filter(|&turn| turn <= self.record.turns && !self.record.recovered);
        claimed.or(running).or(ended).unwrap_or_default()
    }

    pub(super) fn post_turn(
        &mut self,
        done: PostTurn,
        event: Option<EventKind>,
        next: Option<PostTurnStage>,
    ) {
        if self.record.post_turns.pop_front_if(|owed| *owed == done).is_some() {
            event.into_iter().for_each(|event| self.emit(event));
            next.into_iter().for_each(|stage| self.record.post_turns.push_front(PostTurn { stage, ..done }));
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
            if !self_woken {
                self.learned.push((key.into(), Accepted { turn: number, seq: self.record.last_seq }));
            }
            PendingTurn {
                number,
                key: key.into(),
                prompt_seq: None,
                started: false,
                interrupt_asked: false,
                slot: Slot::Unasked,
            }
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
        if let Some(PendingTurn { number: turn, prompt_seq, started, .. }) = self.record.pending.remove(index)
        {
            let finished = FinishedTurn { turn, outcome, exit_code };
            // Only an agent that begins turns faster than they can be committed meets the bound.
            if started && self.record.post_turns.len() < limits::QUEUED_PROMPTS {
                self.record.post_turns.push_back(PostTurn {
                    finished,
                    prompt_seq,
                    stage: PostTurnStage::Commit,
                });
            }
            self.record.last_turn = Some(finished);
            self.record.active_at = Some(self.now);
            self.emit_at(time, EventKind::TurnFinished { turn, outcome, exit_code, reason });
        }
    }

    pub(super) fn finish_where(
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

    pub(super) fn interrupt(&mut self, turn: u64) {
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
}
