//! Each stated limit, at its real size. The processes must stay under a cap on memory, and each step under the
//! fixture's deadline. The limit on queued prompts is tested with the queue.

use std::{fs, path::Path, process::Command};

use crate::support::*;

const MIB: u64 = 1 << 20;

#[track_caller]
fn assert_daemon_stayed_under(berth: &Berth, mebibytes: u64) {
    let peak = memory_of("VmHWM", &berth.daemon_pid().unwrap().to_string()) / MIB;
    assert!(peak < mebibytes, "the daemon took {peak} MiB");
}

/// Edits the database of a stopped daemon, to stand for a history that would take minutes to make.
fn with_history(berth: &Berth, sql: &str) {
    berth.stop();
    rusqlite::Connection::open(berth.home.join("berth.db")).unwrap().execute_batch(sql).unwrap();
    berth.serve();
}

#[test]
fn a_prompt_may_have_8_mib_and_endless_input_is_refused() {
    let berth = Berth::start();
    let session = berth.open();
    let prompt = |bytes: u64| {
        let text = format!("echo whole #{}", "x".repeat(bytes as usize - 12));
        berth.cli_with_input(&["prompt", &session.id, "-"], text)
    };
    assert_eq!(prompt(8 * MIB).text(), "whole");
    prompt(8 * MIB + 1).refuses(125, &["8 MiB"]);
    let mut endless = Command::new("sh");
    endless.args(["-c", r#"ulimit -d 262144; yes | "$0" prompt "$1" -"#]).arg(&berth.binary).arg(&session.id);
    Process::spawn(endless.env_clear().envs(berth.environment())).finish().refuses(125, &["8 MiB"]);
    for size in [8 * MIB + 1, 64 * MIB] {
        let body = format!(r#"{{"text": "{}"}}"#, "x".repeat(size as usize));
        assert_eq!(
            berth.post(&format!("/v1/actors{}/prompt", session.path("")), &body).json()["code"],
            "limit_exceeded"
        );
    }
    assert_eq!(session.show()["last_turn"]["turn"], 1);
    assert_daemon_stayed_under(&berth, 256);
}

#[test]
fn an_event_past_16_mib_becomes_a_gap_and_its_turn_goes_on() {
    let berth = Berth::setup().config(SCRIPTED_AGENT).start();
    let session = berth.open_scripted();
    let turn = session.queue(
        "say $(head -c 15M /dev/zero | tr -c x x); head -c 200M /dev/zero | tr -c x x; echo; say end; result",
    );
    eventually("the turn ends", || session.show()["last_turn"]["outcome"] == "completed");
    let transcript = session.transcript();
    assert!(transcript.stdout(turn).replace('\n', "") == "x".repeat(15 << 20) + "end");
    let gaps: Vec<_> = transcript.of_type("gap").iter().map(|gap| &gap["reason"]).collect();
    assert_eq!(gaps, ["event_too_large"]);
    assert!(memory_of("VmHWM", &docker::worker_pid(&session.container())) < 192 * MIB);
    assert_daemon_stayed_under(&berth, 256);
}

#[test]
fn a_transcript_of_1_gib_gives_up_its_oldest_output_and_keeps_its_turns() {
    let berth = Berth::start();
    let session = berth.open();
    session.prompt("echo oldest").ok();
    with_history(&berth, &format!("UPDATE sessions SET transcript_bytes = {}", 1016 * MIB));
    let turn = session.queue(&format!("yes {} | head -c 24M; echo newest", "y".repeat(200)));
    eventually("the turn ends", || session.show()["last_turn"]["turn"] == turn);

    let transcript = Transcript(berth.cli_json(&["events", &session.id]).ok().json_lines());
    let kept = transcript.stdout(turn);
    assert!(
        kept.ends_with("newest\n") && (4..=8).contains(&(kept.len() as u64 / MIB)),
        "{} bytes",
        kept.len()
    );
    assert_eq!(transcript.stdout(1), "");
    assert_eq!(transcript.of_type("gap")[0]["reason"], "transcript_full");
    assert_eq!(
        ["prompt_queued", "turn_started", "turn_finished"].map(|kind| transcript.of_type(kind).len()),
        [2; 3]
    );
    assert_daemon_stayed_under(&berth, 128);
}

/// A sleeping session whose prompt waits for a slot is live, and needs no container.
#[test]
fn the_thousand_and_first_live_session_is_refused() {
    let berth = Berth::setup().config("max_running_turns = 1").start();
    let [runner, waiter, sleeper] = [(); 3].map(|()| berth.open());
    let gate = runner.gate();
    runner.queue(&gate.to_string());
    gate.await_arrival();
    berth.cli(&["sleep", &waiter.id, &sleeper.id]).ok();
    waiter.queue("true");
    eventually("the prompt waits", || waiter.show()["waiting_since"].is_string());
    let copies = format!(
        "WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < 998)
         INSERT INTO sessions (id, live, record)
         SELECT printf('%012x', n), live, json_set(replace(record, id, printf('%012x', n)), '$.open_key', NULL)
         FROM copies, sessions WHERE id = '{}'",
        waiter.id
    );
    with_history(&berth, &copies);

    berth.cli(&["new"]).refuses(1, &["1000 sessions are live"]);
    sleeper.prompt("true").refuses(125, &["1000 sessions are live"]);
    berth.cli(&["interrupt", &waiter.id]).ok();
    waiter.await_state("asleep");
    assert_eq!(sleeper.sh("echo room").text(), "room");
    assert_eq!(berth.sessions().len(), 1001);
    assert_daemon_stayed_under(&berth, 256);
}

/// With the daemon away nothing is acknowledged, which reaches the spool's limit soonest.
#[test]
fn a_flood_is_bounded_marked_and_starves_no_other_session() {
    let berth = Berth::start();
    let (session, neighbour) = (berth.open(), berth.open());
    let (begin, flooded) = (session.gate(), session.gate());
    let line = "y".repeat(200);
    session.queue(&format!("{begin}; yes {line} | head -c {}; {flooded}; yes {line}", 300 * MIB));
    begin.await_arrival();
    let worker = docker::worker_pid(&session.container());

    berth.kill();
    begin.open();
    for size in (16..=240).step_by(16) {
        eventually("the spool grows", || size_of_files(&session.run_dir(1)) >= size * MIB);
    }
    flooded.await_arrival();
    let spooled = size_of_files(&session.run_dir(1));
    assert!(spooled <= 260 * MIB, "the spool holds {} MiB", spooled / MIB);

    berth.serve();
    flooded.open();
    assert_eq!(neighbour.prompt("echo alive").text(), "alive");
    assert_eq!(session.state(), "busy");
    berth.send(&session.path(""), "interrupt", json!({}));

    // Read as it is stored, so that the deadline is on each step and not on the whole backlog.
    let frames = berth.get(&format!("/v1/sessions/{}/events?follow=true", session.id), &[]).frames();
    let mut events = frames.filter(|frame| frame.data.len() < 300).map(|frame| frame.json());
    let mark = events.find(|event| event["type"] == "gap" || event["type"] == "turn_finished").unwrap();
    assert_eq!(mark["reason"], "spool_full", "nothing marks the loss");
    assert_eq!(events.find(|event| event["type"] == "turn_finished").unwrap()["outcome"], "interrupted");
    for (name, pid) in [("worker", worker), ("daemon", berth.daemon_pid().unwrap().to_string())] {
        let peak = memory_of("VmHWM", &pid);
        assert!(peak < 128 * MIB, "the {name} took {} MiB", peak / MIB);
    }
    assert_eq!(session.prompt("echo calm").text(), "calm");
    eventually("the spool is freed", || size_of_files(&session.run_dir(1)) < 16 * MIB);
}

fn size_of_files(directory: &Path) -> u64 {
    fs::read_dir(directory).unwrap().filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len())).sum()
}
