//! Reports changes in the workspace.
//!
//! It has a thread of its own, because a large tree, a slow disk or a costly ignore file must delay nothing else.

mod changes;
mod poll;
mod rules;
#[cfg(test)]
mod tests;
mod tree;

use std::{
    io::{self, PipeReader},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    rc::Rc,
    time::{Duration, Instant},
};

use berth_actors::protocol::WorkerEventKind;
use rustix::{
    event::{PollFd, PollFlags, Timespec},
    fs::inotify::{self, CreateFlags},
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
/// The kernel's limit is shared by everything that the user runs.
const DIRECTORIES: usize = 20_000;
/// A user often has only 128 inotify instances. These many are left for their editor and development servers.
const SPARE_INSTANCES: usize = 32;

/// The worker calls this once, before it listens. Whatever changes from then on is reported.
pub fn start(root: PathBuf, spool: Rc<Spool>) -> io::Result<()> {
    let since = file_clock();
    let (events, mut reported) = mpsc::channel(1);
    let (stop, running) = io::pipe()?;
    std::thread::Builder::new().name("watch".into()).spawn(move || {
        run(&root, since, &stop, || if_plentiful(instance), |event| drop(events.blocking_send(event)));
    })?;
    spawn_local(async move {
        let _running = running;
        while let Some(event) = reported.recv().await {
            spool.record_if_room(event);
        }
    });
    Ok(())
}

/// The time that a file would be stamped with now.
fn file_clock() -> Timespec {
    clock_gettime(ClockId::RealtimeCoarse)
}

fn instance() -> Option<OwnedFd> {
    inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()
}

/// The kernel tells how many are left only by refusing one.
fn if_plentiful<T>(take: impl Fn() -> Option<T>) -> Option<T> {
    (0..=SPARE_INSTANCES).map(|_| take()).collect::<Option<Vec<T>>>()?.into_iter().next()
}

/// Returns when the other end of `stop` is closed.
fn run(
    root: &Path,
    mut since: Timespec,
    stop: &PipeReader,
    inotify: impl Fn() -> Option<OwnedFd>,
    report: impl Fn(WorkerEventKind),
) -> Option<()> {
    loop {
        let tree = inotify().map(|inotify| Tree::open(root, DIRECTORIES, since, Some(inotify)));
        if let Some(tree) = tree.filter(|tree| !tree.is_starved) {
            since = follow(tree, stop, &report)?;
        }
        since = poll::run(root, since, stop, &report)?;
    }
}

/// Goes on until the user runs out of watches, and gives the time up to which it has reported. `None` if it is
/// time to stop.
fn follow(mut tree: Tree, stop: &PipeReader, report: impl Fn(WorkerEventKind)) -> Option<Timespec> {
    let mut burst = Some((Instant::now(), Instant::now()));
    while !tree.is_starved {
        let due = burst.map(|(first, last)| (first + LONGEST_WAIT).min(last + QUIET));
        if due.is_some_and(|due| due <= Instant::now()) {
            tree.settle().for_each(&report);
            burst = None;
            continue;
        }
        let left = due.map(|due| due.saturating_duration_since(Instant::now()));
        match wait(stop, tree.inotify.as_ref(), left.or(tree.rules.are_compiled().then_some(KEEP_RULES)))? {
            true => {
                if tree.read_events() {
                    let now = Instant::now();
                    burst = Some((burst.map_or(now, |(first, _)| first), now));
                }
                std::thread::sleep(PAUSE);
            }
            false if burst.is_none() => tree.rules.forget(),
            false => {}
        }
    }
    let now = file_clock();
    tree.read_events();
    tree.settle().for_each(&report);
    Some(now)
}

/// Whether there are events to read. `None` if it is time to stop.
fn wait(stop: &PipeReader, inotify: Option<&OwnedFd>, limit: Option<Duration>) -> Option<bool> {
    let mut sources = vec![PollFd::new(stop, PollFlags::IN)];
    sources.extend(inotify.map(|inotify| PollFd::new(inotify, PollFlags::IN)));
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    let ready = rustix::event::poll(&mut sources, limit.as_ref()).is_ok_and(|count| count > 0);
    sources[0].revents().is_empty().then_some(ready)
}
