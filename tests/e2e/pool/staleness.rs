//! A claim never gets older code, an older image or older settings than a cold start would.

use std::{fs, os::unix::fs::PermissionsExt};

use super::{config, setup};
use crate::support::{source::Source, *};

/// The ready standby of the one repository in use.
#[track_caller]
fn await_repo_standby(berth: &Berth, commit: &str) -> String {
    eventually_some(&format!("a standby is ready at {commit}"), || {
        let pool = berth.pool();
        let standbys = pool["standbys"].as_array()?.iter();
        let mut ready = standbys.filter(|standby| standby["repo"].is_string() && standby["stage"] == "ready");
        ready.next().filter(|_| pool["kinds"][1]["commit"] == commit).map(|standby| string(&standby["id"]))
    })
}

#[test]
fn a_repository_has_standbys_that_follow_its_head_and_are_remembered() {
    let berth = setup("").start();
    let source = Source::new(&berth, "one");
    let open = |options: &[&str]| berth.open_with(&[&["--repo", &source.path], options].concat());
    let first = string(&open(&[]).show()["base"]);
    let standby = await_repo_standby(&berth, &first);

    let second = source.commit("two");
    let cached = open(&["--cached"]);
    assert_eq!((&cached.id, cached.sh("cat file").text()), (&standby, "one".into()));
    let outdated = await_repo_standby(&berth, &first);
    let fresh = open(&[]);
    assert_ne!(fresh.id, outdated);
    assert_eq!((string(&fresh.show()["base"]), fresh.sh("cat file").text()), (second.clone(), "two".into()));

    await_repo_standby(&berth, &second);
    source.sh("git branch feature");
    open(&[]).sh("git rev-parse --verify origin/feature").ok();

    berth.stop();
    berth.serve();
    await_repo_standby(&berth, &second);
    let third = source.commit("three");
    berth.send("/pool", "refresh", json!({}));
    let prefetched = await_repo_standby(&berth, &third);
    fs::rename(&source.path, berth.dir("away")).unwrap();
    berth.cli(&["new", "--repo", &source.path]).exits(1);
    fs::rename(berth.dir("away"), &source.path).unwrap();
    let warm = open(&[]);
    assert_eq!((&warm.id, warm.sh("cat file").text()), (&prefetched, "three".into()));
}

#[test]
fn a_retagged_image_or_a_changed_profile_replaces_the_standbys_that_it_outdates() {
    let berth = setup("").create();
    let (old, new, name) = (berth.busybox_image(), berth.busybox_image(), unique("berth-e2e"));
    berth.own_image(&name);
    let profile = |more: &str| config(&format!("image = '{name}'\n{more}"));
    berth.write_config(&profile(""));
    berth.serve();
    eventually("the pool says that it pulls nothing", || {
        berth.pool()["kinds"][0]["problem"].to_string().contains("not here yet")
    });
    docker::text(&["tag", &old, &name]);
    let standbys = berth.await_standbys(1);

    docker::text(&["tag", &new, &name]);
    let standbys = berth.await_standbys_other_than(1, &standbys);
    let session = berth.open();
    assert_eq!(session.id, standbys[0]);
    let image = docker::text(&["image", "inspect", "--format", "{{.Id}}", &new]);
    assert_eq!(docker::inspect(&session.container())["Image"], image);

    let standbys = berth.await_standbys(1);
    berth.write_config(&profile("warm = 2\n[profiles.other]\nwarm = 0"));
    berth.send("/", "reload", json!({}));
    let both = berth.await_standbys(2);
    assert_eq!(both[0], standbys[0]);

    berth.write_config(&profile("memory = '300m'"));
    berth.send("/", "reload", json!({}));
    assert_eq!(docker::inspect(&berth.open().container())["HostConfig"]["Memory"], 300 << 20);
    berth.await_standbys_other_than(1, &both);
}

#[test]
fn a_standby_serves_any_agent_as_the_host_has_it_now() {
    let berth = setup("").create();
    let program = berth.dir("agent").join("versioned");
    let install = |version: &str| {
        let result = r#"{"type":"result","is_error":false}"#;
        let draft = program.with_extension("new");
        fs::write(
            &draft,
            format!("#!/bin/sh\nread -r prompt; echo {version} >version; echo '{result}'; cat\n"),
        )
        .unwrap();
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)).unwrap();
        fs::rename(draft, &program).unwrap();
    };
    let run = || {
        let session = berth.open_with(&["--agent", "versioned"]);
        session.prompt("go").ok();
        (session.sh("cat version").text(), session.id)
    };
    install("1");
    berth.write_config(&config(&format!(
        "[agents.versioned]\ndriver = 'stream-json'\ncommand = [{program:?}]"
    )));
    berth.serve();
    let standby = berth.await_standbys(1).remove(0);
    assert_eq!(run(), ("1".into(), standby));

    berth.await_standbys(1);
    install("2");
    assert_eq!(run().0, "2");
}
