//! The way of events from the worker to the transcript, and on to its viewers.

use std::time::Instant;

use crate::support::*;

#[test]
fn numbers_run_on_across_containers_and_a_stream_resumes_after_any_of_them() {
    let berth = Berth::start();
    let session = berth.open();
    session.prompt("seq 50000").ok();
    berth.cli(&["sleep", &session.id]).ok();
    session.prompt("seq 50001 60000").ok();
    let transcript = session.transcript();
    transcript.assert_completed(1, &numbers(1..=50000));
    transcript.assert_completed(2, &numbers(50001..=60000));

    let last = transcript.0.len();
    for after in [0, 1, last / 2, last - 1, last] {
        let events = format!("/v1/sessions/{}/events", session.id);
        let by_header = berth.get(&format!("{events}?since=1"), &[&format!("Last-Event-ID: {after}")]);
        for response in [by_header, berth.get(&format!("{events}?since={after}"), &[])] {
            let frames: Vec<_> = response.frames().take(last - after).collect();
            assert!(frames.iter().all(|frame| frame.id == Some(frame.json()["seq"].to_string())));
            assert!(
                frames.iter().map(Frame::json).eq(transcript.0[after..].iter().cloned()),
                "after {after}"
            );
        }
    }
}

#[test]
fn a_turn_ends_when_its_process_does_and_not_when_its_output_closes() {
    let berth = Berth::start();
    let session = berth.open();
    let gate = session.gate();
    let follower = session.follow(&format!("exec >&- 2>&-; {gate}; exit 4"));
    gate.await_arrival();
    assert_eq!(session.probe()["turn_active"], true);
    assert_eq!(session.state(), "busy");
    gate.open();
    follower.finish().exits(4);
}

#[test]
fn silence_drops_a_stream_and_ends_no_turn_while_heartbeats_keep_an_idle_one() {
    let berth = Berth::start();
    let link = |session: &Session| berth.send(&session.path("/stream"), "status", json!({}))["detail"].take();
    let (idle, frozen) = (berth.open(), berth.open());
    idle.prompt("true").ok();
    // It holds the worker's last number at the time of the connect, so a new connect would change it.
    let idle_link = link(&idle);

    let gate = frozen.gate();
    let begun = Instant::now();
    let follower = frozen.follow(&format!("echo before; {gate}; echo after"));
    follower.await_stdout("before");
    docker::text(&["pause", &frozen.container()]);
    eventually("the silent stream is dropped", || link(&frozen)["link"] == "broken");
    assert!(begun.elapsed().as_secs() >= 45, "dropped after only {:?}", begun.elapsed());
    assert_eq!(frozen.state(), "busy");
    assert_eq!(link(&idle), idle_link);

    docker::text(&["unpause", &frozen.container()]);
    eventually("the worker reports its turn", || link(&frozen)["worker_at_connect"]["turn_active"] == true);
    gate.open();
    assert_eq!(follower.finish().text(), "before\nafter");
}

#[test]
fn a_follower_that_leaves_in_any_way_stops_nothing() {
    let berth = Berth::start();
    let session = berth.open();
    let (container, gate) = (session.container(), session.gate());
    let script = format!("echo before; {gate}; echo after");
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let follower = berth.spawn(&["prompt", &session.id, "--key", "same", &script]);
        follower.await_stdout("before");
        follower.signal(signal);
        follower.finish().exits(128 + signal.as_raw());
        eventually("its viewer is gone", || session.viewers().is_empty());
    }
    gate.open();
    session.await_turn(1).assert_completed(1, "before\nafter\n");
    assert_eq!(session.container(), container);
}

#[test]
fn a_follower_rides_through_a_stop_and_a_kill_of_the_daemon() {
    let berth = Berth::start();
    let session = berth.open();
    let [first, second, third] = [(); 3].map(|()| session.gate());
    let follower = session.follow(&format!("echo 1; {first}; echo 2; {second}; echo 3; {third}; exit 6"));
    follower.await_stdout("1");
    berth.stop();
    first.open();
    berth.serve();
    follower.await_stdout("2");
    berth.kill();
    second.open();
    third.await_arrival();
    third.open();
    berth.serve();
    assert_eq!(follower.finish().exits(6).stdout, numbers(1..=3));
}

#[test]
fn a_viewer_that_reads_nothing_delays_nobody_and_is_not_buffered_for() {
    let berth = Berth::start();
    let session = berth.open();
    let stalled = berth.get(&format!("/v1/sessions/{}/events?follow=true", session.id), &[]);
    let viewer = eventually_some("it has an actor", || session.viewers().pop());

    let size = 24 << 20;
    assert_eq!(session.prompt(&format!("head -c {size} /dev/zero | tr '\\0' x")).ok().bytes.len(), size);
    let status = berth.send(&viewer, "status", json!({}));
    let count = |name| status["detail"][name].as_u64().unwrap();
    assert!(count("behind") > count("sent"), "most of the output was queued for it: {status}");

    let events = stalled.frames().map(|frame| frame.json());
    let caught_up = Transcript(events.take_while(|event| event["type"] != "turn_finished").collect());
    caught_up.assert_numbered_from(1);
    assert_eq!(caught_up.stdout(1).len(), size);
}
