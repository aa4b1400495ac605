//! The pool through restarts, kills and restored backups.

use std::{fs, path::Path};

use super::{NEW, assert_only, container_of, resize, setup};
use crate::support::*;

#[test]
fn a_claimed_standby_outlives_its_daemon_and_an_unclaimed_one_does_not() {
    let berth = setup("").start();
    let standby = berth.await_standbys(1).remove(0);
    let session = berth.open();
    assert_eq!(session.id, standby);
    let (container, gate) = (session.container(), session.gate());
    session.queue(&format!("{gate}; echo survived"));
    gate.await_arrival();
    let unclaimed = berth.await_standbys(1);

    berth.kill();
    berth.serve();
    let mut kept = berth.await_standbys_other_than(1, &unclaimed);
    kept.push(session.id.clone());
    assert_only(&berth, &kept);

    berth.stop();
    assert_only(&berth, &kept[1..]);
    berth.serve();
    gate.open();
    assert_eq!(session.await_turn(1).stdout(1), "survived\n");
    assert_eq!(session.container(), container);
    berth.await_standbys(1);
    berth.signal_daemon(Signal::TERM);
    assert_eq!(berth.await_exit(), Some(0));
    assert_only(&berth, &kept[1..]);
}

#[test]
fn a_backup_from_before_a_claim_does_not_cost_the_session_its_work() {
    let berth = setup("").start();
    let standby = berth.await_standbys(1).remove(0);
    let copy = |from: &Path, to: &Path| {
        for file in ["berth.db", "berth.db-wal"] {
            fs::copy(from.join(file), to.join(file)).unwrap();
        }
    };
    copy(&berth.home, &berth.dir("backup"));
    let session = berth.open_with(&["--agent", "shell", "--name", "precious"]);
    assert_eq!(session.id, standby);
    session.prompt("echo work >file").ok();
    berth.stop();

    fs::remove_file(berth.home.join("berth.db-shm")).ok();
    copy(&berth.dir("backup"), &berth.home);
    berth.serve();
    assert_eq!(session.show()["recovered"], true);
    assert_eq!(berth.text(&["prompt", "precious", "cat file"]), "work");
}

/// Holds a claim in the store's mailbox, by a hang that ends only when the store is killed.
fn during_the_transaction(berth: &Berth, fault: impl FnOnce()) -> Process {
    berth.cli(&["chaos", "hang", "/store"]).ok();
    let claim = berth.spawn(&NEW);
    eventually("the claim waits for the store", || berth.actor("/store").unwrap()["mailbox"] != 0);
    fault();
    berth.cli(&["chaos", "kill", "/store"]).ok();
    claim
}

#[test]
fn a_kill_at_any_step_of_warming_or_of_a_claim_leaks_nothing_and_loses_nothing() {
    let proxy = Proxy::start();
    let berth = setup("").docker_host(proxy.host()).start();
    let kill = |victim: &str| match victim {
        "daemon" => {
            berth.kill();
            berth.serve();
        }
        actor => drop(berth.cli(&["chaos", "kill", actor]).ok()),
    };
    let standbys = berth.await_standbys(1);
    let container = container_of(&berth, &standbys[0]);
    kill("/pool");
    assert_eq!(berth.await_standbys(1), standbys);
    assert_eq!(container_of(&berth, &standbys[0]), container);

    let mut opened = Vec::new();
    for victim in ["/pool", "/sessions", "daemon"] {
        let standby = berth.await_standbys(1).remove(0);
        let claim = during_the_transaction(&berth, || kill(victim));
        opened.push(claim.finish().text());
        assert!(victim == "daemon" || opened.contains(&standby), "{victim}");
    }
    for (victim, method, step) in [
        ("/pool", "POST", "/containers/create"),
        ("/pool", "POST", "/start"),
        ("daemon", "POST", "/start"),
        ("/pool", "DELETE", "/containers/"),
        ("daemon", "DELETE", "/containers/"),
    ] {
        let standby = berth.await_standbys(1).remove(0);
        let (held, before) = (proxy.hold(method, step), proxy.count(method, step));
        let _retiring = berth.spawn(&["send", "/pool", "retire", &json!({"id": standby}).to_string()]);
        proxy.await_count(method, step, before + 1);
        kill(victim);
        drop(held);
        resize(&berth, 1);
        berth.await_standbys_other_than(1, &[standby]);
    }

    let listed: Vec<_> = berth.sessions().iter().map(|view| string(&view["id"])).collect();
    assert_eq!(listed, opened);
    for id in &opened {
        assert_eq!(berth.session(id).prompt("echo well").text(), "well");
    }
    opened.extend(berth.await_standbys(1));
    assert_only(&berth, &opened);
}
