//! Reports changes in the workspace.
//!
//! It has a thread of its own, because a large tree, a slow disk or a costly ignore file must delay nothing else.

mod changes;
mod rules;
#[cfg(test)]
mod tests;
mod tree;

use std::{
    io::{self, PipeReader},
    path::{Path, PathBuf},
    rc::Rc,
    time::{Duration, Instant},
};

use berth_actors::protocol::WorkerEventKind;
use rustix::{
    event::{PollFd, PollFlags, Timespec},
    time::{ClockId, clock_gettime},
};
use tokio::{sync::mpsc, task::spawn_local};

use self::tree::Tree;
use super::spool::Spool;

/// Changes are reported once there has been none for this long, or the first is `LONGEST_WAIT` old.
const QUIET: Duration = Duration::from_millis(200);
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// Lets the kernel merge the events of a file that is written in many small pieces.
const PAUSE: Duration = Duration::from_millis(10);
/// Compiled ignore files are large, so an idle worker keeps none.
const KEEP_RULES: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(30);
/// The kernel's limit is shared by everything that the user runs.
const DIRECTORIES: usize = 20_000;

/// The worker calls this once, before it listens. Whatever changes from then on is reported.
pub fn start(root: PathBuf, spool: Rc<Spool>) -> io::Result<()> {
    // This is the clock that stamps files.
    let since = clock_gettime(ClockId::RealtimeCoarse);
    let (events, mut reported) = mpsc::channel(1);
    let (stop, running) = io::pipe()?;
    std::thread::Builder::new().name("watch".into()).spawn(move || {
        run(&root, since, &stop, |event| drop(events.blocking_send(event)));
    })?;
    spawn_local(async move {
        let _running = running;
        while let Some(event) = reported.recv().await {
            spool.record_if_room(event);
        }
    });
    Ok(())
}

/// Returns when the other end of `stop` is closed.
fn run(root: &Path, since: Timespec, stop: &PipeReader, report: impl Fn(WorkerEventKind)) {
    let mut opened = Tree::open(root, DIRECTORIES, since);
    if let Err(error) = &opened {
        let text = format!(
            "file changes are not reported for now: {error}; the host's fs.inotify.max_user_instances may be \
             too low"
        );
        report(WorkerEventKind::Notice { text });
    }
    let mut tree = loop {
        match opened {
            Ok(tree) => break tree,
            Err(_) if wait(stop, None, Some(RETRY)).is_none() => return,
            Err(_) => opened = Tree::open(root, DIRECTORIES, since),
        }
    };
    let mut burst = Some((Instant::now(), Instant::now()));
    loop {
        let due = burst.map(|(first, last)| (first + LONGEST_WAIT).min(last + QUIET));
        if due.is_some_and(|due| due <= Instant::now()) {
            tree.settle().for_each(&report);
            burst = None;
            continue;
        }
        let left = due.map(|due| due.saturating_duration_since(Instant::now()));
        match wait(stop, Some(&tree), left.or(tree.rules.are_compiled().then_some(KEEP_RULES))) {
            None => return,
            Some(true) => {
                if tree.read_events() {
                    let now = Instant::now();
                    burst = Some((burst.map_or(now, |(first, _)| first), now));
                }
                std::thread::sleep(PAUSE);
            }
            Some(false) if burst.is_none() => tree.rules.forget(),
            Some(false) => {}
        }
    }
}

/// Whether the tree has events to read. `None` if it is time to stop.
fn wait(stop: &PipeReader, tree: Option<&Tree>, limit: Option<Duration>) -> Option<bool> {
    let mut sources = vec![PollFd::new(stop, PollFlags::IN)];
    sources.extend(tree.map(|tree| PollFd::new(&tree.inotify, PollFlags::IN)));
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    let ready = rustix::event::poll(&mut sources, limit.as_ref()).is_ok_and(|count| count > 0);
    sources[0].revents().is_empty().then_some(ready)
}
