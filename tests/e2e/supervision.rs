//! Faults in actors, in the middle of a turn.

use std::{fs, thread};

use berth_actors::catalog;

use crate::support::{source::Source, *};

/// A turn that counts aloud until it is told to stop, with a follower.
struct Counting<'a> {
    session: Session<'a>,
    container: String,
    follower: Process,
}

impl<'a> Counting<'a> {
    fn begin(berth: &'a Berth) -> Self {
        let session = berth.open();
        let script = "n=0; until [ -e stop ]; do n=$((n + 1)); echo $n; sleep 0.05; done; echo $n >total";
        let counting = Self { container: session.container(), follower: session.follow(script), session };
        counting.await_more();
        counting
    }

    fn await_more(&self) {
        let so_far = self.follower.stdout().len();
        eventually("output flows", || self.follower.stdout().len() > so_far);
    }

    fn assert_unharmed(self) {
        let workspace = self.session.workspace();
        fs::write(workspace.join("stop"), "").unwrap();
        let followed = self.follower.finish().ok().stdout;
        let total = fs::read_to_string(workspace.join("total")).unwrap().trim().parse().unwrap();
        assert_eq!(followed, numbers(1..=total));
        self.session.transcript().assert_completed(1, &followed);
        assert_eq!(self.session.berth.containers(), [self.container]);
        assert_eq!(self.session.prompt("echo next").text(), "next");
    }
}

struct Fault {
    name: &'static str,
    /// As the tree records it.
    cause: &'static str,
    restarts: u64,
}

const KILL: Fault = Fault { name: "kill", cause: "killed", restarts: 1 };
const PANIC: Fault = Fault { name: "panic", cause: "panicked: an injected panic", restarts: 1 };
const ERROR: Fault = Fault { name: "error", cause: "an injected error", restarts: 1 };
const HANG: Fault = Fault { name: "hang", cause: "hung for", restarts: 1 };
const FAILED_START: Fault = Fault { name: "fail-start", cause: "an injected failure to start", restarts: 2 };

/// These are never restarted, so a start can't fail for them.
const MORTAL: [&str; 2] = ["root", "viewer"];

/// The row of the one actor of this kind, once it runs.
#[track_caller]
fn running(berth: &Berth, kind: &str) -> Value {
    eventually_some(&format!("an actor of the kind {kind} runs"), || {
        berth.tree().into_iter().find(|actor| actor["kind"] == kind && actor["state"] == "running")
    })
}

#[track_caller]
fn await_recovery(berth: &Berth, fault: &Fault, before: &Value) {
    let (path, kind) = (string(&before["path"]), string(&before["kind"]));
    if MORTAL.contains(&kind.as_str()) {
        let cause = if fault.restarts > 1 { KILL.cause } else { fault.cause };
        let subject = if path == "/" { "the root actor failed" } else { &path };
        eventually(&format!("the log tells of {path}"), || {
            berth.log().lines().any(|line| line.contains(subject) && line.contains(cause))
        });
        if path == "/" {
            assert_eq!(berth.await_exit(), Some(1));
            berth.serve();
        }
        return;
    }
    let after = eventually_some(&format!("{path} restarts"), || {
        berth
            .actor(&path)
            .filter(|actor| actor["state"] == "running" && actor["restarts"] != before["restarts"])
    });
    assert_eq!(after["restarts"], before["restarts"].as_u64().unwrap() + fault.restarts, "{after}");
    assert!(string(&after["last_failure"]).contains(fault.cause), "{after}");
}

/// Takes its kinds from the catalog, so a new kind of actor is either covered or fails here for not running.
fn fault_actors_in_mid_turn(fault: &Fault, is_chosen: fn(&str) -> bool) {
    let (berth, kinds) = (Berth::start(), catalog::all());
    let counting = Counting::begin(&berth);
    let source = Source::new(&berth, "project");
    let fetch = || berth.send("/repos", "fetch", json!({"repo": source.path}));
    fetch();
    for actor in berth.tree() {
        assert!(kinds.iter().any(|entry| actor["kind"] == entry.kind), "the catalog lacks {actor}");
    }

    // Actors at one depth don't restart each other, so they are struck together and share the wait for a hang.
    let depth = |path: &str| path.trim_end_matches('/').matches('/').count().min(3);
    for level in (0..=3).rev() {
        let wave = kinds.iter().filter(|entry| depth(entry.path) == level && is_chosen(entry.kind));
        let targets: Vec<_> = wave.map(|entry| running(&berth, entry.kind)).collect();
        for target in &targets {
            berth.cli(&["chaos", fault.name, &string(&target["path"])]).ok();
        }
        targets.iter().for_each(|target| await_recovery(&berth, fault, target));
        counting.await_more();
        fetch();
    }
    counting.assert_unharmed();
}

#[test]
fn killing_any_actor_leaves_a_turn_whole() {
    fault_actors_in_mid_turn(&KILL, |_| true);
}

#[test]
fn a_panic_in_any_actor_leaves_a_turn_whole() {
    fault_actors_in_mid_turn(&PANIC, |_| true);
}

#[test]
fn an_error_in_any_actor_leaves_a_turn_whole() {
    fault_actors_in_mid_turn(&ERROR, |_| true);
}

#[test]
fn a_failed_start_of_any_actor_leaves_a_turn_whole() {
    fault_actors_in_mid_turn(&FAILED_START, |_| true);
}

#[test]
fn a_hang_in_any_actor_is_found_and_leaves_a_turn_whole() {
    // A hang in `/sessions` takes as long to find as all the others, so it gets a daemon of its own.
    thread::scope(|scope| {
        scope.spawn(|| fault_actors_in_mid_turn(&HANG, |kind| kind == "sessions"));
        fault_actors_in_mid_turn(&HANG, |kind| kind != "sessions");
    });
}

#[test]
fn a_spent_restart_budget_fails_the_daemon_and_spares_the_turn() {
    let berth = Berth::start();
    let counting = Counting::begin(&berth);
    eventually("the daemon gives up", || {
        berth.try_post("/v1/actors/chaos", r#"{"path": "/engine", "fault": "kill"}"#).is_none()
    });
    assert_eq!(berth.await_exit(), Some(1));
    assert!(berth.log().lines().last().unwrap().contains("engine keeps failing"));
    berth.serve();
    counting.assert_unharmed();
}

#[test]
fn a_session_that_keeps_crashing_fails_alone_until_it_is_restarted() {
    let berth = Berth::start();
    let (crasher, neighbour) = (berth.open(), berth.open());
    let gate = neighbour.gate();
    let follower = neighbour.follow(&format!("{gate}; echo through"));
    eventually("the session fails", || {
        berth.cli(&["chaos", "kill", &crasher.path("")]);
        crasher.state() == "failed"
    });
    assert!(docker::is_running(&crasher.container()));
    for path in ["/sessions", &neighbour.path("")] {
        assert_eq!(berth.actor(path).unwrap()["restarts"], 0);
    }
    gate.open();
    assert_eq!(follower.finish().text(), "through");
    berth.cli(&["restart", &crasher.id]).ok();
    assert_eq!(crasher.prompt("echo back").text(), "back");
}

#[test]
fn faults_need_the_configs_leave() {
    let berth = Berth::setup().no_config().start();
    berth.cli(&["chaos", "kill", "/store"]).refuses(1, &["chaos = true"]);
    assert_eq!(berth.actor("/store").unwrap()["restarts"], 0);
}
