//! Opening and waking sessions, and the queue of prompts.

use crate::support::*;

const CREATE: &str = "/containers/create";

fn behind_proxy() -> (Proxy, Berth) {
    let proxy = Proxy::start();
    let berth = Berth::setup().docker_host(proxy.host()).start();
    (proxy, berth)
}

#[test]
fn concurrent_asks_get_one_session_and_one_container() {
    let (proxy, berth) = behind_proxy();
    let open = ["send", "/sessions", "open", r#"{"key": "same"}"#];
    let ids = [(); 6].map(|()| berth.spawn(&open)).map(|opener| string(&opener.finish().json()["id"]));
    assert!(ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    assert_eq!(proxy.count("POST", CREATE), 1);

    let session = berth.session(&ids[0]);
    berth.cli(&["sleep", &session.id]).ok();
    eventually("the sleeper has no actors", || berth.actor(&session.path("")).is_none());
    let wakers = [(); 6].map(|()| berth.spawn(&["send", &session.path(""), "wake"]));
    for container in wakers.map(|waker| string(&waker.finish().json()["container"]["id"])) {
        assert_eq!(berth.containers(), [container]);
    }
    assert_eq!(proxy.count("POST", &format!("{CREATE}?name=berth-{}-{}", session.install(), session.id)), 2);
}

#[test]
fn a_running_container_is_reconnected_and_a_stopped_or_absent_one_is_made_anew() {
    let berth = Berth::start();
    let session = berth.open();
    for (docker_command, is_kept) in [(&["top"][..], true), (&["kill"], false), (&["rm", "--force"], false)] {
        let before = session.container();
        berth.stop();
        docker::text(&[docker_command, &[&before]].concat());
        berth.serve();
        assert_eq!(session.prompt("echo here").text(), "here");
        assert_eq!(session.container() == before, is_kept, "after docker {docker_command:?}");
        assert_eq!(berth.containers(), [session.container()]);
    }
}

#[test]
fn a_container_that_never_gets_ready_is_replaced_after_half_a_minute() {
    let (proxy, berth) = behind_proxy();
    proxy.fail("POST", "/start", 1, 304, "already started");
    let begun = std::time::Instant::now();
    let opener = berth.spawn(&["new", "--agent", "shell"]);
    let stuck = eventually_some("a container exists", || berth.containers().pop());

    let session = berth.session(&opener.finish().text());
    assert!(begun.elapsed().as_secs() >= 30, "it was given only {:?}", begun.elapsed());
    assert_ne!(session.container(), stuck);
    assert_eq!(berth.containers(), [session.container()]);
}

#[test]
fn a_container_whose_creation_was_never_confirmed_is_adopted() {
    let (proxy, berth) = behind_proxy();
    proxy.lose_reply("POST", CREATE);
    let session = berth.open();
    assert_eq!((proxy.count("POST", CREATE), proxy.count("DELETE", "/containers/")), (1, 0));
    assert_eq!(berth.containers(), [session.container()]);
    assert_eq!(session.prompt("echo adopted").text(), "adopted");
}

#[test]
fn a_waking_session_answers_at_once_and_runs_its_prompts_in_order() {
    let (proxy, berth) = behind_proxy();
    let session = berth.open();
    berth.cli(&["sleep", &session.id]).ok();

    let hold = proxy.hold("POST", "/start");
    let turns = [1, 2, 3].map(|number| session.queue(&format!("echo {number} >>order; cat order")));
    let shown = session.show();
    assert_eq!((&shown["state"], &shown["container"]), (&json!("starting"), &Value::Null));
    assert_eq!(shown["queued_turns"], json!(turns));
    drop(hold);
    session.await_turn(3).assert_completed(3, &numbers(1..=3));
}

#[test]
fn an_acknowledged_prompt_survives_a_kill_and_its_key_never_runs_it_again() {
    let (proxy, berth) = behind_proxy();
    let session = berth.open();
    berth.cli(&["sleep", &session.id]).ok();
    let prompt = ["prompt", &session.id, "--key", "once", "echo ran >>count; cat count"];
    let detached = [&prompt[..], &["--detach"]].concat();

    let hold = proxy.hold("GET", "/json");
    assert_eq!([(); 4].map(|()| berth.spawn(&detached)).map(|racer| racer.finish().text()), ["1"; 4]);
    berth.kill();
    drop(hold);
    berth.serve();
    session.await_turn(1).assert_completed(1, "ran\n");

    berth.cli(&["restart", &session.id]).ok();
    assert_eq!(berth.text(&prompt), "ran");
    assert_eq!(session.sh("cat count").text(), "ran");
    assert_eq!(session.transcript().of_type("turn_started").len(), 1);
}

#[test]
fn a_kill_meant_for_an_older_process_spares_the_current_one() {
    let berth = Berth::start();
    let session = berth.open();
    let begin = |gate: &Gate| {
        session.queue(&format!("{gate}; echo through"));
        gate.await_arrival();
        session.probe()["run_token"].take()
    };
    let kill = |token| berth.send(&session.path("/container"), "kill_agent", json!({"run_token": token}));

    let old = begin(&session.gate());
    kill(&old);
    assert_ne!(session.await_turn(1).finish(1)["outcome"], "completed");

    let gate = session.gate();
    assert_ne!(begin(&gate), old);
    kill(&old);
    berth.cli(&["interrupt", &session.id, "--turn", "1"]).ok();
    gate.open();
    session.await_turn(2).assert_completed(2, "through\n");
}

#[test]
fn ending_a_turn_takes_its_sub_processes_and_keeps_the_container() {
    let berth = Berth::start();
    let session = berth.open();
    let container = session.container();
    let sleepers =
        || docker::text(&["top", &container]).lines().filter(|row| row.ends_with("sleep 4321")).count();
    for (actor, message) in [("", "interrupt"), ("/container", "kill_agent")] {
        let turn = session.queue("sleep 4321 & (setsid sleep 4321 &); sleep 4321");
        eventually("all three run", || sleepers() == 3);
        berth.send(&session.path(actor), message, json!({}));
        session.await_turn(turn);
        eventually("none is left", || sleepers() == 0);
    }
    assert_eq!(session.container(), container);
}

#[test]
fn a_prompt_may_be_eight_mebibytes_and_no_more() {
    let berth = Berth::start();
    let session = berth.open();
    let script = |size: usize| format!("#{}\necho end", "x".repeat(size - "#\necho end".len()));
    let prompt = |size| berth.cli_with_input(&["prompt", &session.id, "-"], script(size));

    prompt((8 << 20) + 1).refuses(125, &["8 MiB"]);
    let too_large = json!({"text": script((8 << 20) + 1)}).to_string();
    let refusal = berth.post(&format!("/v1/actors{}", session.path("/prompt")), &too_large).json();
    assert_eq!(refusal["code"], "limit_exceeded");
    assert_eq!(session.transcript().of_type("prompt_queued").len(), 0);
    assert_eq!(prompt(8 << 20).text(), "end");
}

#[test]
fn fifty_prompts_may_wait_and_the_next_is_refused() {
    let berth = Berth::start();
    let session = berth.open();
    let gate = session.gate();
    session.queue(&gate.to_string());
    session.await_transcript("the first turn starts", |so_far| !so_far.of_type("turn_started").is_empty());
    for number in 1..=50 {
        session.queue(&format!("echo {number} >>order"));
    }
    berth.cli(&["prompt", &session.id, "echo 51 >>order"]).refuses(125, &["50", "limit"]);

    gate.open();
    berth.cli(&["wait", &session.id]).ok();
    assert_eq!(session.sh("cat order").ok().stdout, numbers(1..=50));
}
