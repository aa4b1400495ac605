//! What every end-to-end test stands on.

mod berth;
pub mod docker;
mod http;
pub mod model;
mod pool;
mod process;
pub mod programs;
mod proxy;
mod pty;
mod recovery;
mod session;
mod small_disk;
pub mod source;
pub mod stack;
mod transcript;

use std::{
    thread,
    time::{Duration, Instant},
};

pub use ::berth::chaos::{SCRIPTED_AGENT, proxy::Hold};
pub use berth::{BINARY, Berth, Setup};
pub use http::{Frame, Response};
pub use process::{Finished, Process};
pub use proxy::Proxy;
pub use pty::Pty;
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use session::{Gate, Session};
pub use small_disk::SmallDisk;
pub use transcript::Transcript;

/// Only a failing test waits this long, so it is generous enough for a loaded machine.
pub const DEADLINE: Duration = Duration::from_secs(90);

/// Waits for a condition. `what` completes "gave up waiting until ...".
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    eventually_some(what, || holds().then_some(()));
}

#[track_caller]
pub fn eventually_some<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    let Some(found) = poll(DEADLINE, look) else { panic!("gave up waiting until {what}") };
    found
}

fn poll<T>(deadline: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let found = look();
        if found.is_some() || start.elapsed() > deadline {
            return found;
        }
        thread::sleep((start.elapsed() / 5).clamp(Duration::from_millis(2), Duration::from_millis(200)));
    }
}

#[track_caller]
pub fn snapshot(path: &std::path::Path) -> std::collections::BTreeMap<std::path::PathBuf, String> {
    ::berth::chaos::snapshot(path).unwrap()
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The text of a JSON string.
#[track_caller]
pub fn string(value: &Value) -> String {
    let Some(text) = value.as_str() else { panic!("expected a string, found {value}") };
    text.to_owned()
}

/// What `seq FIRST LAST` prints.
pub fn numbers(range: std::ops::RangeInclusive<u32>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

/// A name that no other test, in this run or another, has.
pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:012x}", fastrand::u64(..1 << 48))
}

/// A figure of a process's status, such as "VmHWM", in bytes.
pub fn memory_of(field: &str, pid: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kibibytes = status.split_once(&format!("{field}:")).unwrap().1.split_whitespace().next().unwrap();
    kibibytes.parse::<u64>().unwrap() << 10
}
