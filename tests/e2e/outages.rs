//! Docker is cut off, slow, or loses its replies.

use std::time::Duration;

use crate::support::*;

fn behind_a_proxy() -> (Proxy, Berth) {
    let proxy = Proxy::start();
    let berth = Berth::setup().docker_host(proxy.host()).start();
    (proxy, berth)
}

#[track_caller]
fn await_docker(berth: &Berth, state: &str) {
    eventually(&format!("Docker is {state}"), || berth.status("/engine")["docker"] == state);
}

#[track_caller]
fn assert_no_actor_restarted(berth: &Berth) {
    for actor in berth.tree() {
        assert_eq!(actor["restarts"], 0, "{actor}");
    }
}

#[test]
fn turns_go_on_through_outages_which_cost_no_restarts() {
    let (proxy, berth) = behind_a_proxy();
    let session = berth.open();
    let (container, gate) = (session.container(), session.gate());
    let follower = session.follow(&format!("seq 1 100; {gate}; seq 101 200"));
    gate.await_arrival();
    for _ in 0..12 {
        proxy.cut();
        await_docker(&berth, "down");
        proxy.restore();
        berth.send("/engine", "check", json!({}));
    }
    proxy.cut();
    await_docker(&berth, "down");

    gate.open();
    assert_eq!(follower.finish().ok().stdout, numbers(1..=200));
    assert_eq!(session.prompt("echo turn").text(), "turn");
    assert_eq!(session.sh("echo command").text(), "command");
    let id = session.id.as_str();
    for command in [&["new"][..], &["sleep", id], &["restart", id], &["rm", id, "--discard"]] {
        berth.cli(command).refuses(1, &["Docker is not running", "start it"]);
    }

    proxy.restore();
    await_docker(&berth, "up");
    assert_eq!((berth.sessions().len(), session.container()), (1, container));
    assert_no_actor_restarted(&berth);
}

#[test]
fn a_daemon_that_boots_without_docker_adopts_turns_and_keeps_prompts_for_later() {
    let (proxy, berth) = behind_a_proxy();
    let (busy, asleep) = (berth.open(), berth.open());
    berth.cli(&["sleep", &asleep.id]).ok();
    let gate = busy.gate();
    let follower = busy.follow(&format!("{gate}; echo adopted"));
    gate.await_arrival();
    berth.kill();
    proxy.cut();
    berth.serve();

    gate.open();
    assert_eq!(follower.finish().text(), "adopted");
    asleep.queue("echo woke");
    eventually("the wait is explained", || asleep.show()["problem"].to_string().contains("Docker"));
    assert_eq!(asleep.state(), "starting");
    proxy.restore();
    asleep.await_turn(1).assert_completed(1, "woke\n");
    assert_eq!(asleep.show()["problem"], Value::Null);
    assert_no_actor_restarted(&berth);
}

#[test]
fn when_docker_comes_back_without_its_containers_sessions_sleep_and_wake_with_their_files() {
    let (proxy, berth) = behind_a_proxy();
    let (busy, idle, prompted) = (berth.open(), berth.open(), berth.open());
    busy.queue("echo kept >file; echo started; sleep 600");
    busy.await_output(1, "started");
    idle.prompt("echo kept >file").ok();
    proxy.cut();
    for container in berth.containers() {
        docker::text(&["rm", "--force", &container]);
    }
    prompted.queue("echo once");
    proxy.restore();

    for session in [&busy, &idle] {
        session.await_state("asleep");
        assert_eq!(session.prompt("cat file").text(), "kept");
    }
    let transcript = busy.transcript();
    assert_eq!(transcript.stdout(1), "started\n");
    assert_eq!(transcript.finish(1)["outcome"], "interrupted");
    assert!(string(&transcript.finish(1)["reason"]).contains("gone from Docker"));
    prompted.await_turn(1).assert_completed(1, "once\n");
    assert_no_actor_restarted(&berth);
}

#[test]
fn a_lost_reply_at_any_step_leaves_one_container_or_none() {
    let (proxy, berth) = behind_a_proxy();
    proxy.lose_reply("POST", "/containers/create");
    proxy.lose_reply("POST", "/start");
    let session = berth.open();
    assert_eq!(berth.containers(), [session.container()]);
    assert_eq!(proxy.count("POST", "/containers/create"), 1);

    for (method, path) in [("POST", "/stop"), ("DELETE", "/containers/")] {
        assert_eq!(session.prompt("echo alive").text(), "alive");
        proxy.lose_reply(method, path);
        berth.cli(&["sleep", &session.id]).ok();
        assert_eq!(berth.containers(), [""; 0]);
    }
    assert_no_actor_restarted(&berth);
}

#[test]
fn a_slow_or_stuck_docker_holds_up_only_what_needs_it() {
    let (proxy, berth) = behind_a_proxy();
    proxy.delay(Duration::from_millis(200));
    let session = berth.open();
    proxy.heal();

    let stuck = ["GET", "POST", "DELETE"].map(|method| proxy.hold(method, "/"));
    let opening = berth.spawn(&["new"]);
    eventually("the new session is starting", || berth.sessions().len() == 2);
    assert_eq!(session.prompt("echo alive").text(), "alive");
    berth.send("/", "ping", json!({}));
    drop(stuck);
    assert_eq!(berth.session(&opening.finish().text()).state(), "idle");
    assert_no_actor_restarted(&berth);
}
