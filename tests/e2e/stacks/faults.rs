use std::{fs, process::Command};

use super::{assert_nothing_left_in_docker, open, start, web};
use crate::support::{Berth, Process, docker, eventually, stack, string};

/// Written by another process, so that no fork of this one holds the file open when it is run.
fn replace_compose(berth: &Berth, script: &str) {
    let write = r#"rm "$0"; printf '#!/bin/sh\n%s\n' "$1" >"$0"; chmod +x "$0""#;
    Process::spawn(Command::new("sh").args(["-ec", write]).arg(berth.compose_path()).arg(script))
        .finish()
        .ok();
}

#[test]
fn an_old_compose_is_named_and_no_down_overlaps_an_up_that_a_killed_daemon_left() {
    let berth = start(Berth::setup());
    replace_compose(&berth, "echo 1.29.2");
    let session = open(&berth, &[("compose.yaml", &web(&berth.redis_image(), ""))]);
    session.await_notice("docker-compose 1.29.2 is too old: install version 2 or later");
    session.prompt("true").ok();

    // The real one, once it has its input and the test lets it.
    let (notes, real) = (berth.dir("notes"), stack::compose());
    let script = format!(
        r#"cd {notes:?}; [ "$1" = version ] && exec {real:?} "$@"
        cat >input; env >env; echo $$ >>runs; until [ -e go ]; do sleep 0.05; done
        {real:?} "$@" <input && echo $$ >>done"#
    );
    replace_compose(&berth, &script);
    let lines = |name| -> Vec<_> {
        fs::read_to_string(notes.join(name)).unwrap_or_default().lines().map(String::from).collect()
    };
    let is_alive =
        |pid: &str| fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|it| !it.contains(") Z"));
    session.sh("echo '    environment: [A=1]' >>compose.yaml").ok();
    eventually("Compose runs", || lines("runs").len() == 1);
    assert!(lines("env").iter().all(|line| !line.starts_with("BERTH_HOME=")));
    berth.cli(&["chaos", "kill", &session.path("/stack")]).ok();
    eventually("the next actor runs Compose", || lines("runs").len() == 2);
    assert!(!is_alive(&lines("runs")[0]));

    berth.kill();
    berth.serve();
    let removal = berth.spawn(&["rm", "--discard", &session.id]);
    eventually("the stack is to go", || berth.status(&session.path("/stack"))["operation"] == "Dismantle");
    assert_eq!(lines("runs").len(), 2);
    fs::write(notes.join("go"), "").unwrap();
    removal.finish().ok();
    assert!(!is_alive(&lines("runs")[1]));
    assert_nothing_left_in_docker(&session);
}

#[test]
fn boot_adopts_a_stack_that_its_record_forgot_and_removes_one_that_has_no_session() {
    let berth = start(Berth::setup());
    let file = web(&berth.redis_image(), "    volumes: ['data:/data']\nvolumes:\n  data:\n");
    berth.stop();
    fs::copy(berth.home.join("berth.db"), berth.dir("backup").join("berth.db")).unwrap();
    berth.serve();
    let [kept, lost] = [(); 2].map(|()| open(&berth, &[("compose.yaml", &file)]));
    let service = kept.await_service("web", "running");

    // Its relay is replaced, and the service is left alone.
    let relay = |id: &str| {
        berth
            .labelled("container", "berth.role=relay")
            .into_iter()
            .find(|relay| string(&docker::inspect(relay)["Name"]).contains(id))
    };
    docker::text(&["rm", "--force", &relay(&kept.id).unwrap()]);
    kept.prompt("true").ok();
    assert!(docker::is_running(&relay(&kept.id).unwrap()));

    berth.cli(&["sleep", &kept.id, &lost.id]).ok();
    berth.stop();
    fs::copy(berth.dir("backup").join("berth.db"), berth.home.join("berth.db")).unwrap();
    for base in ["sessions", "workspaces"] {
        fs::remove_dir_all(berth.home.join(base).join(&lost.id)).unwrap();
    }
    berth.serve();
    let of_lost = |kind| berth.labelled(kind, &format!("berth.session={}", lost.id)).len();
    eventually("the orphans are gone", || of_lost("container") + of_lost("network") == 0);
    assert_eq!(of_lost("volume"), 1);
    eventually("the other stack is adopted", || kept.services()["state"] == "up");
    assert_eq!(kept.await_service("web", "running"), service);
}
