//! A session, driven through the CLI.

use std::{fs, path::PathBuf};

use super::{Berth, Finished, Process, Transcript, Value, eventually, eventually_some, json, string, unique};

pub struct Session<'a> {
    pub berth: &'a Berth,
    pub id: String,
}

/// Blocks a script until the test opens it. It displays as the shell command that waits.
pub struct Gate {
    workspace: PathBuf,
    name: String,
}

impl Session<'_> {
    /// The path of its actor, or with a suffix such as "/stream", of a child.
    pub fn path(&self, suffix: &str) -> String {
        format!("/sessions/{}{suffix}", self.id)
    }

    #[track_caller]
    pub fn show(&self) -> Value {
        self.berth.json(&["show", &self.id])
    }

    #[track_caller]
    pub fn state(&self) -> String {
        string(&self.show()["state"])
    }

    #[track_caller]
    pub fn await_state(&self, state: &str) {
        eventually(&format!("the session is {state}"), || self.state() == state);
    }

    /// The id of its container, which it must have.
    #[track_caller]
    pub fn container(&self) -> String {
        string(&self.show()["container"]["id"])
    }

    #[track_caller]
    pub fn workspace(&self) -> PathBuf {
        string(&self.show()["lease"]["root"]).into()
    }

    /// Its container's `berth.install` label.
    #[track_caller]
    pub fn install(&self) -> String {
        string(&super::docker::inspect(&self.container())["Config"]["Labels"]["berth.install"])
    }

    /// The paths of its viewers' actors.
    #[track_caller]
    pub fn viewers(&self) -> Vec<String> {
        self.berth
            .actor_paths()
            .into_iter()
            .filter(|path| path.starts_with(&self.path("/viewers/")))
            .collect()
    }

    /// Where the worker of that generation, counted from 1, has its socket and spool.
    pub fn run_dir(&self, generation: u64) -> PathBuf {
        self.berth.home.join(format!("sessions/{}/run/{generation}", self.id))
    }

    /// Runs a turn to its end.
    #[track_caller]
    pub fn prompt(&self, script: &str) -> Finished {
        self.follow(script).finish()
    }

    /// Starts `berth prompt`, and leaves it following the turn.
    #[track_caller]
    pub fn follow(&self, script: &str) -> Process {
        self.berth.spawn(&["prompt", &self.id, script])
    }

    /// Queues a turn that nobody watches, and gives its number.
    #[track_caller]
    pub fn queue(&self, script: &str) -> u64 {
        self.berth.send(&self.path(""), "prompt", json!({"text": script}))["turn"].as_u64().unwrap()
    }

    /// `berth exec` of a shell script.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Finished {
        self.berth.cli(&["exec", &self.id, "--", "sh", "-c", script])
    }

    /// The worker's own report.
    #[track_caller]
    pub fn probe(&self) -> Value {
        self.berth.send(&self.path("/container"), "probe", json!({}))
    }

    /// The whole transcript, checked to be numbered from 1 with no hole or repeat.
    #[track_caller]
    pub fn transcript(&self) -> Transcript {
        let transcript = Transcript(self.berth.cli_json(&["events", &self.id]).ok().json_lines());
        transcript.assert_numbered_from(1);
        transcript
    }

    #[track_caller]
    pub fn await_transcript(&self, what: &str, holds: impl Fn(&Transcript) -> bool) -> Transcript {
        eventually_some(what, || Some(self.transcript()).filter(&holds))
    }

    #[track_caller]
    pub fn await_output(&self, turn: u64, text: &str) -> Transcript {
        self.await_transcript(&format!("turn {turn} prints {text:?}"), |so_far| {
            so_far.stdout(turn).contains(text)
        })
    }

    #[track_caller]
    pub fn await_turn(&self, turn: u64) -> Transcript {
        self.await_transcript(&format!("turn {turn} finishes"), |so_far| {
            !so_far.of_turn("turn_finished", turn).is_empty()
        })
    }

    /// It keeps working while the daemon is down.
    #[track_caller]
    pub fn gate(&self) -> Gate {
        Gate { workspace: self.workspace(), name: unique(".gate") }
    }
}

impl Gate {
    pub fn open(&self) {
        fs::write(self.workspace.join(&self.name), "").unwrap();
    }

    /// Waits until a script has come to the gate.
    #[track_caller]
    pub fn await_arrival(&self) {
        let mark = self.workspace.join(format!("{}.reached", self.name));
        eventually("a script reaches the gate", || mark.exists());
    }
}

impl std::fmt::Display for Gate {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let file = format!("/workspace/{}", self.name);
        write!(formatter, ": >{file}.reached; until [ -e {file} ]; do sleep 0.05; done")
    }
}
