//! Numbers events and keeps them on disk until the daemon has stored them.
//!
//! The first segment is made at start and the last is never removed, so a missing spool means damage.
//! Writing never blocks the agent: output that has no room is dropped behind a `gap`.

mod segment;
#[cfg(test)]
mod tests;

use std::{
    cell::RefCell,
    collections::VecDeque,
    convert::Infallible,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use berth_actors::{
    limits::{MIB, UNACKNOWLEDGED_SPOOL_BYTES},
    model::{GapReason, OutputStream},
    protocol::{WorkerEvent, WorkerEventKind},
};
use tokio::sync::{Notify, watch};

use self::segment::Segment;
use crate::wire;

/// Even if every byte takes six in JSON, a line fits in a batch.
const TEXT_BYTES: usize = wire::BATCH_BYTES / 8;
const REMEMBERED_EVENTS: usize = 512;
const RETRY: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub segment: u64,
    pub unacknowledged: u64,
    /// Of events that wait in memory while the disk refuses them.
    pub unwritten: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { segment: 4 * MIB, unacknowledged: UNACKNOWLEDGED_SPOOL_BYTES, unwritten: 8 << 20 }
    }
}

pub struct Spool {
    log: RefCell<Log>,
    written: watch::Sender<()>,
    failed: Notify,
}

struct Log {
    run_dir: PathBuf,
    limits: Limits,
    sealed: VecDeque<Segment>,
    current: Segment,
    next_seq: u64,
    acknowledged: u64,
    /// The lines from `current.end_seq` up to `next_seq`.
    unwritten: Vec<u8>,
    error: Option<String>,
    /// Whether a gap already stands for the output that is being dropped.
    dropping: bool,
    /// Recent starts and ends of turns, for a daemon whose database went back in time.
    remembered: VecDeque<(u64, Vec<u8>)>,
}

/// A reader's place in the spool.
pub struct Cursor {
    seq: u64,
    /// The segment and offset of the next line, if known.
    place: Option<(u64, u64)>,
}

impl Cursor {
    pub fn after(seq: u64) -> Self {
        Self { seq, place: None }
    }

    pub fn seq(&self) -> u64 {
        self.seq
    }
}

impl Spool {
    pub fn create(run_dir: &Path, limits: Limits) -> io::Result<Self> {
        // A second worker would reuse sequence numbers, and would not know which turns have run.
        for first_seq in wire::segments(run_dir)? {
            if first_seq != 1 || wire::segment_path(run_dir, first_seq).metadata()?.len() > 0 {
                return Err(io::Error::other("this container has run before; use `berth restart` instead"));
            }
        }
        let log = Log {
            run_dir: run_dir.into(),
            limits,
            sealed: VecDeque::new(),
            current: Segment::create(run_dir, 1)?,
            next_seq: 1,
            acknowledged: 0,
            unwritten: Vec::new(),
            error: None,
            dropping: false,
            remembered: VecDeque::new(),
        };
        Ok(Self { log: RefCell::new(log), written: watch::Sender::new(()), failed: Notify::new() })
    }

    pub fn last_seq(&self) -> u64 {
        self.log.borrow().next_seq - 1
    }

    pub fn error(&self) -> Option<String> {
        self.log.borrow().error.clone()
    }

    /// Changes whenever there may be more to read.
    pub fn watch(&self) -> watch::Receiver<()> {
        self.written.subscribe()
    }

    /// Records an event whatever the limits, and returns its number.
    pub fn record(&self, kind: WorkerEventKind) -> u64 {
        let mut log = self.log.borrow_mut();
        let line = log.encode(kind.clone());
        log.unwritten.extend_from_slice(&line);
        let seq = log.admit(&kind, line);
        drop(log);
        self.flush_unless_failing();
        seq
    }

    /// Puts an event on disk for good, or else leaves no trace of it.
    pub fn record_durably(&self, kind: WorkerEventKind) -> io::Result<u64> {
        self.flush();
        let mut log = self.log.borrow_mut();
        if let Some(error) = &log.error {
            return Err(io::Error::other(error.clone()));
        }
        let (line, end_seq) = (log.encode(kind.clone()), log.next_seq + 1);
        log.current.append(&line, end_seq, true)?;
        self.written.send_replace(());
        Ok(log.admit(&kind, line))
    }

    pub fn record_output(&self, turn: Option<u64>, stream: OutputStream, text: &str) {
        self.record_text(text, |text| WorkerEventKind::Output { turn, stream, text });
    }

    /// Records text, if there is room, as events that each fit in a batch.
    pub fn record_text(&self, mut text: &str, event: impl Fn(String) -> WorkerEventKind) {
        while !text.is_empty() {
            let piece;
            (piece, text) = text.split_at(text.floor_char_boundary(TEXT_BYTES));
            self.log.borrow_mut().offer(|| event(piece.into()));
            self.flush_unless_failing();
        }
    }

    /// Records an event that, like output, is dropped behind a gap when there is no room.
    pub fn record_if_room(&self, kind: WorkerEventKind) {
        self.log.borrow_mut().offer(|| kind);
        self.flush_unless_failing();
    }

    /// Once a write has failed, the next waits for the timer or for freed space.
    fn flush_unless_failing(&self) {
        let log = self.log.borrow();
        if log.error.is_none() && !log.unwritten.is_empty() {
            drop(log);
            self.flush();
        }
    }

    /// Writes what waits in memory, to a new segment if the current one is full or was tampered with.
    pub fn flush(&self) {
        let mut log = self.log.borrow_mut();
        let end_seq = log.current.end_seq;
        log.error = log.write().err().map(|error| error.to_string());
        if log.error.is_some() {
            self.failed.notify_one();
        } else if log.current.end_seq > end_seq {
            self.written.send_replace(());
        }
    }

    pub async fn retry_failed_writes(&self) -> Infallible {
        loop {
            self.failed.notified().await;
            tokio::time::sleep(RETRY).await;
            self.flush();
        }
    }

    pub fn acknowledge(&self, seq: u64) {
        let mut log = self.log.borrow_mut();
        let acknowledged = log.acknowledged.max(seq.min(log.current.end_seq - 1));
        log.acknowledged = acknowledged;
        while let Some(segment) = log.sealed.pop_front_if(|segment| segment.end_seq <= acknowledged + 1) {
            segment.remove();
        }
    }

    /// The next batch of lines, if any are on disk.
    pub fn read(&self, cursor: &mut Cursor) -> Option<Vec<u8>> {
        let log = self.log.borrow();
        loop {
            let next = cursor.seq.checked_add(1)?;
            let segment = log.segments().find(|segment| segment.end_seq > next)?;
            let mut lost_until = segment.first_seq;
            if segment.first_seq <= next {
                let offset = match cursor.place {
                    Some((first_seq, offset)) if first_seq == segment.first_seq => Some(offset),
                    _ => segment.offset_of(next),
                };
                if let Some(offset) = offset
                    && let Some(lines) = segment.read(offset)
                {
                    let count = memchr::memchr_iter(b'\n', &lines).count() as u64;
                    cursor.seq = (cursor.seq + count).min(segment.end_seq - 1);
                    cursor.place = Some((segment.first_seq, offset + lines.len() as u64));
                    return Some(lines);
                }
                lost_until = segment.end_seq;
            }
            *cursor = Cursor::after(lost_until - 1);
            let remembered = log.remembered.iter().filter(|(seq, _)| (next..lost_until).contains(seq));
            let lines: Vec<u8> = remembered.flat_map(|(_, line)| line).copied().collect();
            if !lines.is_empty() {
                return Some(lines);
            }
        }
    }
}

impl Log {
    fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.sealed.iter().chain([&self.current])
    }

    fn encode(&self, kind: WorkerEventKind) -> Vec<u8> {
        let event = WorkerEvent { seq: self.next_seq, time: jiff::Timestamp::now(), kind };
        let mut line = serde_json::to_vec(&event).expect("an event is plain data");
        line.push(b'\n');
        line
    }

    /// Uses up the number in an encoded line.
    fn admit(&mut self, kind: &WorkerEventKind, line: Vec<u8>) -> u64 {
        let seq = self.next_seq;
        self.next_seq += 1;
        if let WorkerEventKind::TurnStarted { .. } = kind {
            // Someone who follows only this turn must see a gap too.
            self.dropping = false;
        }
        if let WorkerEventKind::TurnStarted { .. } | WorkerEventKind::TurnFinished { .. } = kind {
            if self.remembered.len() == REMEMBERED_EVENTS {
                self.remembered.pop_front();
            }
            self.remembered.push_back((seq, line));
        }
        seq
    }

    /// Queues output if there is room, or else a gap if this is the first to be dropped.
    fn offer(&mut self, output: impl FnOnce() -> WorkerEventKind) {
        let shortage = self.shortage();
        let kind = match (shortage, std::mem::replace(&mut self.dropping, shortage.is_some())) {
            (None, _) => output(),
            (Some(reason), false) => WorkerEventKind::Gap { reason },
            (Some(_), true) => return,
        };
        let line = self.encode(kind);
        self.unwritten.extend_from_slice(&line);
        self.next_seq += 1;
    }

    fn shortage(&self) -> Option<GapReason> {
        let unacknowledged = self.segments().filter(|segment| segment.end_seq > self.acknowledged + 1);
        let bytes: u64 = unacknowledged.map(|segment| segment.bytes).sum();
        // Resuming at half the limit gives a few long gaps instead of countless short ones.
        if bytes >= self.limits.unacknowledged / if self.dropping { 2 } else { 1 } {
            return Some(GapReason::SpoolFull);
        }
        (self.unwritten.len() >= self.limits.unwritten).then_some(GapReason::DiskFull)
    }

    fn write(&mut self) -> io::Result<()> {
        if self.current.bytes >= self.limits.segment || !self.current.is_intact() {
            let next = Segment::create(&self.run_dir, self.current.end_seq)?;
            let previous = std::mem::replace(&mut self.current, next);
            // An empty one had the same name, so it is gone already.
            if previous.bytes > 0 {
                self.sealed.push_back(previous);
            }
        }
        self.current.append(&self.unwritten, self.next_seq, false)?;
        self.unwritten = Vec::new();
        Ok(())
    }
}
