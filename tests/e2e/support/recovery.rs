//! What the tests of restarts and upgrades share.

use std::{fs, process::Command};

use super::{Berth, Process, Session, Value, eventually, json};

impl Berth {
    #[track_caller]
    pub fn open_scripted(&self) -> Session<'_> {
        self.open_with(&["--agent", "scripted"])
    }

    /// Makes later daemons another build, by a copy of the binary with one more byte.
    pub fn upgrade(&mut self) {
        let upgraded = self.dir("upgrade").join("berth");
        // A file that this process had open for writing could be busy in a fork made by another test.
        let script = r#"cp "$0" "$1" && echo >>"$1""#;
        Process::spawn(Command::new("sh").args(["-c", script]).arg(&self.binary).arg(&upgraded))
            .finish()
            .ok();
        self.binary = upgraded;
    }

    #[track_caller]
    pub fn status(&self, path: &str) -> Value {
        self.send(path, "status", json!({}))["detail"].take()
    }
}

impl Session<'_> {
    /// Waits, with no help from a daemon, until a worker has spooled so many events of this type.
    #[track_caller]
    pub fn await_spooled(&self, generation: u64, kind: &str, count: usize) {
        let spool = self.run_dir(generation).join(format!("spool-{:020}.jsonl", 1));
        eventually(&format!("the worker spools {count} of {kind}"), || {
            fs::read_to_string(&spool).unwrap().matches(&format!(r#""type":"{kind}""#)).count() >= count
        });
    }
}
