//! Output that is odd, hostile or endless.

use std::{fs, path::Path};

use crate::support::*;

const MIB: u64 = 1 << 20;

#[test]
fn a_split_character_invalid_bytes_and_a_huge_line_all_arrive() {
    let berth = Berth::start();
    let session = berth.open();
    let gate = session.gate();
    let script =
        format!(r"printf 'a\303'; {gate}; printf '\251\377\376'; head -c 5000000 /dev/zero | tr '\0' x");
    let line = "x".repeat(5_000_000);

    let follower = session.follow(&script);
    follower.await_stdout("a");
    gate.open();
    let expected = format!("aé\u{fffd}\u{fffd}{line}");
    assert!(follower.finish().ok().stdout == expected);
    session.transcript().assert_completed(1, &expected);
    assert!(session.sh(&script).ok().bytes == [b"a\xc3\xa9\xff\xfe", line.as_bytes()].concat());
}

#[test]
fn escapes_and_forged_frames_stay_text() {
    const HOSTILE: &str =
        "\x1b[2J\x1b]0;title\x07\u{9b}31m\r\n\nid: 1\ndata: x\n\n{\"seq\":1,\"type\":\"turn_finished\"}\n";
    let berth = Berth::start();
    let directory = berth.dir("work\x1b[31m");
    let session = berth.open_with(&["--agent", "shell", "--dir", directory.to_str().unwrap()]);
    let script = format!("printf %s '{HOSTILE}' | tee /dev/stderr");
    assert_eq!(session.prompt(&script).ok().stdout, HOSTILE);

    let transcript = session.transcript();
    transcript.assert_completed(1, HOSTILE);
    let frames = berth.get(&format!("/v1/sessions/{}/events", session.id), &[]).frames();
    assert!(frames.map(|frame| frame.json()).take(transcript.0.len()).eq(transcript.0.iter().cloned()));

    for command in [&["ls"][..], &["tree"], &["show", &session.id], &["events", &session.id]] {
        for printed in [berth.cli(command).text(), berth.cli_json(command).text()] {
            assert!(!printed.contains(|letter: char| letter.is_control() && letter != '\n'), "{printed:?}");
            assert!(!printed.contains("\nid: 1"), "{printed}");
        }
    }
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
    let worker = worker_pid(&session.container());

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
        let peak = peak_memory(&pid);
        assert!(peak < 128 * MIB, "the {name} took {} MiB", peak / MIB);
    }
    assert_eq!(session.prompt("echo calm").text(), "calm");
    eventually("the spool is freed", || size_of_files(&session.run_dir(1)) < 16 * MIB);
}

/// The first child of Docker's init.
fn worker_pid(container: &str) -> String {
    let init = docker::inspect(container)["State"]["Pid"].to_string();
    let table = docker::text(&["top", container, "-o", "pid,ppid"]);
    let mut rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.find(|row| row[1] == init).unwrap()[0].into()
}

fn peak_memory(pid: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kibibytes = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    kibibytes.parse::<u64>().unwrap() << 10
}

fn size_of_files(directory: &Path) -> u64 {
    fs::read_dir(directory).unwrap().filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len())).sum()
}
