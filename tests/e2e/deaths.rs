//! Containers that die, or that can't be made.

use crate::support::*;

#[track_caller]
fn assert_cut_short(session: &Session<'_>, stdout: &str) {
    let transcript = session.await_turn(1);
    let finish = transcript.finish(1);
    assert_eq!((&finish["outcome"], &finish["exit_code"]), (&json!("interrupted"), &json!(137)));
    assert!(string(&finish["reason"]).contains("exited with code 137"), "{finish}");
    assert_eq!(transcript.stdout(1), stdout);
    assert!(transcript.of_type("gap").is_empty());
}

#[test]
fn a_death_ends_the_running_turn_and_the_queue_goes_on_in_a_new_container() {
    let berth = Berth::start();
    let session = berth.open();
    let follower = session.follow("echo >>runs; echo started; sleep 600");
    follower.await_stdout("started");
    session.queue("wc -l <runs");
    docker::text(&["kill", &session.container()]);

    follower.finish().exits(137);
    assert_cut_short(&session, "started\n");
    session.await_turn(2).assert_completed(2, "1\n");
    assert_eq!(berth.containers(), [session.container()]);
}

#[test]
fn a_death_in_the_downtime_keeps_the_spooled_output_and_reruns_nothing() {
    let berth = Berth::start();
    let session = berth.open();
    let (container, gate) = (session.container(), session.gate());
    session.queue(&format!("echo >>runs; echo stored; {gate}; echo spooled; sleep 600"));
    session.await_output(1, "stored");
    berth.kill();
    gate.open();
    session.await_spooled(1, "output", 2);
    docker::text(&["kill", &container]);
    berth.serve();

    assert_cut_short(&session, "stored\nspooled\n");
    assert_eq!(session.state(), "asleep");
    assert!(!docker::exists(&container));
    assert_eq!(session.prompt("wc -l <runs").text(), "1");
}

#[test]
fn three_deaths_fail_a_session_until_it_is_restarted() {
    let berth = Berth::start();
    let session = berth.open();
    let die = |state| {
        session.prompt("echo >>lives").ok();
        docker::text(&["kill", &session.container()]);
        session.await_state(state);
    };
    die("asleep");
    die("asleep");
    berth.kill();
    berth.serve();
    die("failed");

    assert!(string(&session.show()["problem"]).contains("died 3 times"));
    session.prompt("true").refuses(125, &["died 3 times", "berth restart"]);
    assert_eq!(berth.containers(), [""; 0]);
    berth.cli(&["restart", &session.id]).ok();
    assert_eq!(session.prompt("wc -l <lives").text(), "3");
    die("asleep");
}

#[test]
fn berths_own_stops_are_no_deaths_and_their_late_events_spare_the_replacement() {
    let proxy = Proxy::start();
    let events = proxy.hold("GET", "/events");
    let berth = Berth::setup().docker_host(proxy.host()).start();
    let session = berth.open();
    for _ in 0..3 {
        berth.cli(&["sleep", &session.id]).ok();
        session.prompt("true").ok();
    }
    let (container, gate) = (session.container(), session.gate());
    let follower = session.follow(&format!("{gate}; echo alive"));
    gate.await_arrival();

    let inspection = format!("-{}/json", session.id);
    let looks = proxy.count("GET", &inspection);
    drop(events);
    proxy.await_count("GET", &inspection, looks + 3);
    gate.open();
    assert_eq!(follower.finish().text(), "alive");
    assert_eq!((session.state(), session.container()), ("idle".into(), container));
    let transcript = session.transcript();
    let reasons: Vec<_> = transcript.of_type("asleep").iter().map(|event| &event["reason"]).collect();
    assert_eq!(reasons, ["it was asked to sleep"; 3]);
}

#[test]
fn a_child_that_runs_out_of_memory_is_a_notice_and_the_turn_goes_on() {
    let berth = Berth::setup().config("[profiles.default]\nmemory = '96m'").start();
    let session = berth.open();
    let container = session.container();
    let hog = "dd if=/dev/zero of=/dev/null bs=500M count=1; echo $?";
    assert_eq!(session.prompt(hog).text(), "137");
    session.await_transcript("the kill is reported", |so_far| {
        so_far.of_type("notice").iter().any(|notice| string(&notice["text"]).contains("out of memory"))
    });
    assert_eq!(session.prompt("echo alive").text(), "alive");
    assert_eq!(session.container(), container);

    berth.cli(&["sleep", &session.id]).ok();
    assert_eq!(session.transcript().of_type("asleep")[0]["reason"], "it was asked to sleep");
}

#[test]
fn creation_is_tried_three_times_or_once_if_it_cannot_succeed() {
    let proxy = Proxy::start();
    let berth = Berth::setup().docker_host(proxy.host()).start();
    let tries = || proxy.count("POST", "/containers/create");
    for (status, code, total) in [(400, "container_refused", 1), (500, "docker_failed", 4)] {
        proxy.fail("POST", "/containers/create", 10, status, "no such luck");
        let refusal = berth.cli_json(&["new"]);
        assert_eq!((refusal.error_code().as_str(), tries()), (code, total));
        assert!(refusal.stderr.contains("no such luck"));
        assert!(berth.sessions().is_empty());
        assert_eq!(berth.home.join("workspaces").read_dir().unwrap().count(), 0);
        proxy.heal();
    }
    proxy.fail("POST", "/containers/create", 2, 500, "no such luck");
    berth.open();
    assert_eq!(tries(), 7);
}

#[test]
fn a_session_that_cannot_wake_fails_with_the_cause_and_keeps_its_files() {
    let proxy = Proxy::start();
    let berth = Berth::setup().docker_host(proxy.host()).start();
    let session = berth.open();
    session.prompt("echo kept >file").ok();
    berth.cli(&["sleep", &session.id]).ok();
    proxy.fail("POST", "/start", 10, 400, "no such luck");

    let refused = session.prompt("rm file");
    assert!(refused.code != 0 && refused.stderr.contains("no such luck"), "{refused}");
    assert_eq!(session.state(), "failed");
    assert_eq!(berth.containers(), [""; 0]);
    proxy.heal();
    berth.cli(&["restart", &session.id]).ok();
    assert_eq!(session.prompt("cat file").text(), "kept");
}

#[test]
fn an_interrupt_ends_the_turn_of_a_frozen_worker_too() {
    let berth = Berth::start();
    let session = berth.open();
    let gate = session.gate();
    let turn = session.queue(&format!("kill -STOP $PPID; {gate}"));
    gate.await_arrival();
    berth.cli(&["interrupt", &session.id]).ok();
    assert_eq!(session.transcript().finish(turn)["outcome"], "interrupted");
    assert_eq!(session.prompt("echo again").text(), "again");
}
