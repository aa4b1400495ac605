//! The database is lost, damaged, put back in time, or out of room.

use std::{fs, path::PathBuf};

use crate::support::*;

fn database(berth: &Berth) -> PathBuf {
    berth.home.join("berth.db")
}

fn back_up(berth: &Berth) -> Vec<u8> {
    berth.stop();
    let backup = fs::read(database(berth)).unwrap();
    berth.serve();
    backup
}

fn restore(berth: &Berth, backup: &[u8]) {
    berth.stop();
    fs::write(database(berth), backup).unwrap();
    berth.serve();
}

#[test]
fn without_its_database_the_daemon_recovers_sessions_and_their_running_turns() {
    let berth = Berth::start();
    let (busy, asleep) = (berth.open_with(&["--agent", "shell", "--name", "busy"]), berth.open());
    asleep.prompt("echo kept >file").ok();
    berth.cli(&["sleep", &asleep.id]).ok();
    let (container, gate) = (busy.container(), busy.gate());
    busy.queue(&format!("echo >>runs; echo before; {gate}; echo after"));
    gate.await_arrival();
    berth.kill();
    fs::remove_file(database(&berth)).unwrap();
    berth.serve();

    let listed = berth.sessions();
    assert_eq!(listed.iter().map(|session| &session["recovered"]).collect::<Vec<_>>(), [true; 2]);
    berth.session("busy").await_state("busy");
    // To the next daemon the database is no longer new.
    berth.kill();
    berth.serve();
    gate.open();
    busy.await_turn(1).assert_completed(1, "before\nafter\n");
    assert_eq!(busy.prompt("wc -l <runs").text(), "1");
    assert_eq!(berth.containers(), [container]);
    assert_eq!(asleep.prompt("cat file").text(), "kept");
}

#[test]
fn an_older_backup_keeps_the_sessions_and_containers_that_came_after_it() {
    let berth = Berth::start();
    let woken = berth.open();
    berth.cli(&["sleep", &woken.id]).ok();
    let backup = back_up(&berth);
    let later = [woken, berth.open()].map(|session| {
        let gate = session.gate();
        session.queue(&format!("echo before; {gate}; echo after"));
        gate.await_arrival();
        (session.container(), gate, session)
    });
    restore(&berth, &backup);

    for (container, gate, session) in later {
        session.await_state("busy");
        assert_eq!((session.container(), session.show()["recovered"].take()), (container, json!(true)));
        gate.open();
        session.await_turn(1).assert_completed(1, "before\nafter\n");
    }
}

#[test]
fn an_older_backup_reruns_no_prompt_that_it_shows_as_queued() {
    let berth = Berth::start();
    let sessions = [(); 3].map(|()| berth.open());
    let gates = sessions.each_ref().map(|session| {
        let gate = session.gate();
        session.queue(&gate.to_string());
        session.queue("echo >>runs");
        session.await_transcript("the turn starts", |so_far| !so_far.of_type("turn_started").is_empty());
        gate
    });
    let backup = back_up(&berth);
    for (session, gate) in sessions.iter().zip(gates) {
        gate.open();
        session.await_turn(2);
    }
    let [_same_container, later_container, no_container] = &sessions;
    berth.cli(&["restart", &later_container.id]).ok();
    berth.cli(&["sleep", &no_container.id]).ok();
    restore(&berth, &backup);

    for (index, session) in sessions.iter().enumerate() {
        session.await_turn(2).finish(1);
        assert_eq!(session.prompt("wc -l <runs").text(), "1", "session {index}");
    }
}

#[test]
fn a_backup_from_before_the_first_container_costs_no_work_even_if_docker_is_away() {
    let proxy = Proxy::start();
    let berth = Berth::setup().docker_host(proxy.host()).start();
    let hold = proxy.hold("POST", "/containers/create");
    let opening = berth.spawn(&["new", "--agent", "shell"]);
    proxy.await_count("POST", "/containers/create", 1);
    berth.stop();
    let backup = fs::read(database(&berth)).unwrap();
    drop(hold);
    berth.serve();
    let session = berth.session(&opening.finish().text());
    session.prompt("echo kept >file").ok();
    berth.cli(&["sleep", &session.id]).ok();

    proxy.cut();
    restore(&berth, &backup);
    eventually("the start has failed", || session.show()["problem"].is_string());
    proxy.restore();
    session.await_state("idle");
    assert_eq!(session.sh("cat file").text(), "kept");
}

#[test]
fn a_key_that_only_the_worker_remembers_is_still_the_same_turn() {
    let berth = Berth::start();
    let session = berth.open();
    let backup = back_up(&berth);
    let prompt = || berth.cli(&["prompt", &session.id, "--key", "once", "echo >>runs; wc -l <runs"]).text();
    assert_eq!(prompt(), "1");
    restore(&berth, &backup);
    session.await_turn(1);
    assert_eq!((prompt(), session.sh("wc -l <runs").text()), ("1".into(), "1".into()));
}

#[test]
fn a_damaged_database_stops_the_daemon_and_nothing_is_removed() {
    let berth = Berth::start();
    let session = berth.open();
    let (container, workspace, gate) = (session.container(), session.workspace(), session.gate());
    session.queue(&format!("echo kept >file; {gate}; echo done"));
    gate.await_arrival();
    berth.stop();
    let sound = fs::read(database(&berth)).unwrap();
    let overwritten_from = |start| [&sound[..start], &vec![0xa5; sound.len() - start]].concat();

    let truncated = [0, 100, sound.len() / 2, sound.len() - 8192].map(|length| sound[..length].to_vec());
    for damaged in truncated.into_iter().chain([0, 8192, sound.len() - 8192].map(overwritten_from)) {
        fs::write(database(&berth), &damaged).unwrap();
        berth.cli(&["serve"]).refuses(1, &["berth.db", "damaged", "backup"]);
        assert!(fs::read(database(&berth)).unwrap() == damaged, "the damaged file was changed");
    }
    assert!(docker::is_running(&container) && workspace.join("file").exists());

    fs::write(database(&berth), sound).unwrap();
    berth.serve();
    gate.open();
    session.await_turn(1).assert_completed(1, "done\n");
}

#[test]
fn a_full_disk_acknowledges_nothing_falsely_and_loses_nothing() {
    let berth = Berth::setup().no_config().create();
    let disk = SmallDisk::under(&berth);
    berth.serve();
    let session = berth.open();
    let (full, printed) = (session.gate(), session.gate());
    let follower = session.follow(&format!("seq 1 100; {full}; seq 101 50000; {printed}; echo 50001"));
    follower.await_stdout("100\n");

    disk.fill();
    full.open();
    printed.await_arrival();
    session.prompt("echo >refused").refuses(125, &["disk", "full"]);
    berth.cli(&["new"]).refuses(1, &["disk", "full"]);
    berth.kill();
    berth.serve();
    eventually("the cause is named", || {
        let problem = session.show()["problem"].to_string();
        problem.contains("is full") || problem.contains("No space")
    });

    disk.make_room();
    printed.open();
    assert!(follower.finish().ok().stdout == numbers(1..=50001), "the follower lost or repeated a line");
    let transcript = session.transcript();
    transcript.assert_completed(1, &numbers(1..=50001));
    assert_eq!(transcript.of_type("prompt_queued").len(), 1);
    assert_eq!(session.prompt("ls").text(), "");
    assert_eq!((berth.sessions().len(), session.show()["problem"].take()), (1, Value::Null));
}
