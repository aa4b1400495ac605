//! Faults in actors, in the middle of a turn.

use std::fs;

use crate::support::*;

/// A turn that counts aloud until it is told to stop, with a follower.
struct Counting<'a> {
    session: Session<'a>,
    container: String,
    follower: Process,
}

impl<'a> Counting<'a> {
    fn begin(berth: &'a Berth) -> Self {
        let session = berth.open();
        let script = "n=0; until [ -e stop ]; do n=$((n + 1)); echo $n; sleep 0.02; done; echo $n >total";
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

#[track_caller]
fn inject(berth: &Berth, fault: &str, path: &str) -> Value {
    let find = || berth.actor(path).filter(|actor| actor["state"] == "running");
    let before = eventually_some(&format!("{path} runs"), find)["restarts"].as_u64().unwrap();
    berth.cli(&["chaos", fault, path]).ok();
    eventually_some(&format!("{path} restarts"), || find().filter(|actor| actor["restarts"] == before + 1))
}

fn fault_every_actor_in_mid_turn(fault: &str) {
    let berth = Berth::start();
    let counting = Counting::begin(&berth);

    let viewer = counting.session.viewers().remove(0);
    berth.cli_json(&["chaos", fault, &viewer]).ok();
    eventually("the viewer is gone", || berth.actor(&viewer).is_none());
    counting.await_more();

    let own = ["/stack", "/stream", "/container", "/lease", ""].map(|child| counting.session.path(child));
    for path in own.iter().map(String::as_str).chain(["/sessions", "/api", "/engine", "/store"]) {
        let actor = inject(&berth, fault, path);
        assert!(string(&actor["last_failure"]).contains(fault), "{actor}");
        counting.await_more();
    }
    counting.assert_unharmed();
}

#[test]
fn killing_any_actor_leaves_a_turn_whole() {
    fault_every_actor_in_mid_turn("kill");
}

#[test]
fn a_panic_in_any_actor_leaves_a_turn_whole() {
    fault_every_actor_in_mid_turn("panic");
}

#[test]
fn a_hung_actor_is_found_and_restarted() {
    let berth = Berth::start();
    let counting = Counting::begin(&berth);
    let actor = inject(&berth, "hang", &counting.session.path(""));
    assert!(string(&actor["last_failure"]).contains("hung"), "{actor}");
    counting.assert_unharmed();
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
