//! Finds changes by their times, for a session that can't have inotify.

use std::{
    io::PipeReader,
    path::Path,
    time::{Duration, Instant},
};

use berth_actors::protocol::WorkerEventKind;
use rustix::time::{ClockId, Timespec, clock_gettime};

use super::{
    file_clock,
    tree::{Tree, changed_at},
    wait,
};

/// How often the few files that define the services are looked at.
const TICK: Duration = Duration::from_secs(1);
/// The pause after a pass over the tree, in multiples of the processor time that it took.
const REST_WHILE_ACTIVE: u32 = 100;
const REST_WHILE_IDLE: u32 = 1000;
const ACTIVE_FOR: Duration = Duration::from_secs(60);
const RETRY_INOTIFY: Duration = Duration::from_secs(300);

/// Goes on until inotify is worth another try, and gives the time up to which it has reported. `None` if it is
/// time to stop.
pub fn run(
    root: &Path,
    mut since: Timespec,
    stop: &PipeReader,
    report: impl Fn(WorkerEventKind),
) -> Option<Timespec> {
    let began = Instant::now();
    let mut last_change = began;
    loop {
        let (now, spent) = (file_clock(), clock_gettime(ClockId::ThreadCPUTime));
        let (changes, main_files) = Tree::survey(root, since);
        let cost = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime) - spent).unwrap_or_default();
        since = now;
        if let Some(changes) = changes {
            report(changes);
            last_change = Instant::now();
            if began.elapsed() > RETRY_INOTIFY {
                return Some(since);
            }
        }
        let rest = if last_change.elapsed() < ACTIVE_FOR { REST_WHILE_ACTIVE } else { REST_WHILE_IDLE };
        let due = Instant::now() + cost * rest;
        loop {
            wait(stop, None, Some(TICK))?;
            let mut found = main_files.iter().filter_map(|file| rustix::fs::stat(root.join(file)).ok());
            if Instant::now() >= due || found.any(|stat| changed_at(&stat) >= since) {
                break;
            }
        }
    }
}
