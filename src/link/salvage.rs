//! Reads the spool of a worker that is gone.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::PathBuf,
};

use berth_actors::{
    limits::{EVENT_BYTES, UNACKNOWLEDGED_SPOOL_BYTES},
    model::{Code, Result},
    ports::Batch,
    protocol::WorkerEvent,
};
use futures_util::stream::{self, BoxStream};
use rustix::fs::{FileType, OFlags};

use crate::wire::{self, BATCH_BYTES};

/// More than a real spool holds, so that a forged one can't keep its session from stopping.
const MOST_BYTES: u64 = 2 * UNACKNOWLEDGED_SPOOL_BYTES;

pub fn read(run_dir: PathBuf, after: u64) -> BoxStream<'static, Result<Batch>> {
    let salvage = Salvage { run_dir, after, segments: None, open: None, bytes: 0, reach: 0, damage: None };
    Box::pin(stream::try_unfold(salvage, |mut salvage| async {
        tokio::task::spawn_blocking(move || Ok(salvage.next_batch()?.map(|batch| (batch, salvage))))
            .await
            .map_err(|error| Code::Internal.error(error))?
    }))
}

/// Adds one line of a spool, given without its newline, if it is numbered above `after`. Gives its number.
pub fn add_line(batch: &mut Batch, line: &[u8], after: u64) -> serde_json::Result<u64> {
    let event: WorkerEvent = serde_json::from_slice(line)?;
    let seq = event.seq;
    if seq > after {
        batch.events.push(event);
        batch.bytes += line.len() as u64 + 1;
    }
    Ok(seq)
}

struct Salvage {
    run_dir: PathBuf,
    after: u64,
    /// Those not yet opened, once the directory has been listed.
    segments: Option<VecDeque<u64>>,
    open: Option<BufReader<File>>,
    bytes: u64,
    /// The last number that the spool is known to have got to.
    reach: u64,
    /// Reported last, because a later segment may still tell how the turn ended.
    damage: Option<io::Error>,
}

impl Salvage {
    fn next_batch(&mut self) -> Result<Option<Batch>> {
        let mut batch = Batch::default();
        let mut line = Vec::new();
        while batch.bytes < BATCH_BYTES as u64 {
            match self.advance(&mut batch, &mut line) {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => {
                    self.open = None;
                    self.damage.get_or_insert(error);
                }
            }
        }
        match &self.damage {
            _ if !batch.events.is_empty() => Ok(Some(batch)),
            None => Ok(None),
            Some(error) => Err(Code::WorkerUnavailable.error(format_args!(
                "the worker's spool is missing or damaged ({}), so some output may be lost",
                wire::one_line(&error.to_string())
            ))),
        }
    }

    /// Reads a line or opens a segment. False when nothing is left.
    fn advance(&mut self, batch: &mut Batch, line: &mut Vec<u8>) -> io::Result<bool> {
        let Some(segment) = &mut self.open else { return self.open_next() };
        line.clear();
        self.bytes += segment.take(EVENT_BYTES as u64 + 1).read_until(b'\n', line)? as u64;
        if self.bytes > MOST_BYTES {
            self.segments = Some(VecDeque::new());
            return Err(io::Error::other("it is too large"));
        }
        match line.strip_suffix(b"\n") {
            Some(line) => self.reach = add_line(batch, line, self.after)?,
            None if line.len() > EVENT_BYTES => return Err(io::Error::other("a line is too long")),
            // The end, perhaps in the middle of a write.
            None => self.open = None,
        }
        Ok(true)
    }

    fn open_next(&mut self) -> io::Result<bool> {
        let is_first = self.segments.is_none();
        let segments = self.segments.get_or_insert_default();
        if is_first {
            segments.extend(wire::segments(&self.run_dir)?);
            if segments.is_empty() {
                return Err(io::Error::other("it has no segments"));
            }
            while segments.get(1).is_some_and(|&next| next <= self.after.saturating_add(1)) {
                segments.pop_front();
            }
        }
        let Some(first_seq) = segments.pop_front() else {
            if self.reach < self.after {
                self.damage.get_or_insert_with(|| io::Error::other("it ends before what was already stored"));
            }
            return Ok(false);
        };
        self.reach = first_seq.saturating_sub(1);
        let path = wire::segment_path(&self.run_dir, first_seq);
        let file = wire::open_untrusted(&path, FileType::RegularFile, OFlags::RDONLY)?;
        self.open = Some(BufReader::with_capacity(64 << 10, file));
        Ok(true)
    }
}
