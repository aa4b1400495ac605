//! Crash points: where a debug build's daemon dies on request, before and after a write or an effect.
//!
//! It dies at the first point that the list doesn't have, and adds it. So daemon after daemon gets one point
//! further. A release build has none of this.

use std::{
    env,
    fmt::Display,
    fs::{self, File},
    io::Write,
    path::PathBuf,
    sync::{LazyLock, Mutex},
};

use berth_actors::model::{Cursor, SessionRecord};
use rustix::process::{Signal, getpid, kill_process};
use serde::Serialize;

pub const LIST_VARIABLE: &str = "BERTH_CRASH_LIST";

static LIST: LazyLock<Option<Mutex<PathBuf>>> = LazyLock::new(|| {
    env::var_os(LIST_VARIABLE).map(PathBuf::from).filter(|list| list.exists()).map(Mutex::new)
});

/// A write or an effect that is under way.
#[must_use]
pub struct Point(Option<String>);

pub fn is_armed() -> bool {
    cfg!(debug_assertions) && LIST.is_some()
}

fn die_unless_listed(moment: &str, effect: &str) {
    let Some(Ok(list)) = LIST.as_ref().map(Mutex::lock) else { return };
    let point = format!("{moment} {effect}");
    if fs::read_to_string(&*list).is_ok_and(|listed| listed.lines().all(|line| line != point))
        && let Ok(mut file) = File::options().append(true).open(&*list)
        && file.write_all(format!("{point}\n").as_bytes()).is_ok()
    {
        let _ = kill_process(getpid(), Signal::KILL);
    }
}

impl Point {
    pub fn before(effect: impl FnOnce() -> Option<String>) -> Self {
        Self(is_armed().then(effect).flatten().inspect(|effect| die_unless_listed("before", effect)))
    }

    pub fn after(self) {
        self.0.iter().filter(|_| is_armed()).for_each(|effect| die_unless_listed("after", effect));
    }
}

pub fn around<T>(effect: impl Display, work: impl FnOnce() -> T) -> T {
    let point = Point::before(|| Some(effect.to_string()));
    let result = work();
    point.after();
    result
}

/// Names a request to Docker, unless it only reads.
pub fn of_docker(task: &str) -> Option<String> {
    let reads = ["list ", "inspect ", "read ", "tell "].iter().any(|verb| task.starts_with(verb));
    (!reads).then(|| format!("docker: {task}"))
}

pub fn of_git(arguments: &[std::ffi::OsString]) -> Option<String> {
    let writes = ["init", "fetch", "read-tree", "pack-refs", "repack", "push"];
    arguments
        .iter()
        .find_map(|word| writes.iter().find(|verb| word == *verb))
        .map(|verb| format!("git: {verb}"))
}

/// The name of an enum's variant, from the field that serde tags it with.
pub fn variant(value: &impl Serialize, tag: &str) -> String {
    serde_json::json!(value)[tag].as_str().unwrap_or_default().into()
}

/// Names a transaction by the weightiest thing that it changes.
pub fn of_record(old: Option<&SessionRecord>, new: &SessionRecord) -> String {
    let store = if new.is_standby() { "store, of a standby" } else { "store" };
    let Some(old) = old else { return format!("{store}: create") };
    let count = |record: &SessionRecord| {
        let asked = record.pending.iter().filter(|turn| turn.interrupt_asked).count();
        (record.pending.len(), record.pending.iter().filter(|turn| turn.started).count(), asked)
    };
    let ((queued, started, asked), (now_queued, now_started, now_asked)) = (count(old), count(new));
    let (phase, new_phase) = (variant(&old.phase, "is"), variant(&new.phase, "is"));
    let then = serde_json::json!(new.phase)["then"]["is"].as_str().map(|then| format!(", then {then}"));
    let changes = [
        (old.is_standby() != new.is_standby(), "claim".into()),
        (phase != new_phase, format!("{phase} to {new_phase}{}", then.unwrap_or_default())),
        (old.lease.state != new.lease.state, format!("lease {}", variant(&new.lease.state, "is"))),
        (old.lease.packed != new.lease.packed, "packed".into()),
        (old.cursor != new.cursor && new.cursor == Cursor::Drained, "drained".into()),
        (now_queued < queued, "turn finished".into()),
        (now_started > started, "turn started".into()),
        (now_queued > queued, "prompt".into()),
        (now_asked > asked, "interrupt".into()),
        (old.post_turns != new.post_turns, "post-turn step".into()),
        (old.cursor != new.cursor, "output".into()),
    ];
    let change = changes.into_iter().find_map(|(differs, name)| differs.then_some(name));
    format!("{store}: {}", change.as_deref().unwrap_or("anything else"))
}
