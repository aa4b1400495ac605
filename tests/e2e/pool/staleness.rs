//! A claim never gets older code, an older image or older settings than a cold start would.

use std::{fs, os::unix::fs::PermissionsExt};

use super::{await_problem, config, setup};
use crate::support::{source::Source, *};

#[test]
fn a_repository_has_standbys_that_follow_its_head_and_are_remembered() {
    let berth = setup("").start();
    let source = Source::new(&berth, "one");
    let open = |options: &[&str]| berth.open_with(&[&["--repo", &source.path], options].concat());
    let first = string(&open(&[]).show()["base"]);
    let standby = berth.await_repo_standby(&first);

    let second = source.commit("two");
    let cached = open(&["--cached"]);
    assert_eq!((&cached.id, cached.sh("cat file").text()), (&standby, "one".into()));
    let outdated = berth.await_repo_standby(&first);
    let fresh = open(&[]);
    assert_ne!(fresh.id, outdated);
    assert_eq!((string(&fresh.show()["base"]), fresh.sh("cat file").text()), (second.clone(), "two".into()));

    berth.await_repo_standby(&second);
    source.sh("git branch feature");
    open(&[]).sh("git rev-parse --verify origin/feature").ok();

    berth.stop();
    berth.serve();
    berth.await_repo_standby(&second);
    let third = source.commit("three");
    berth.send("/pool", "refresh", json!({}));
    let prefetched = berth.await_repo_standby(&third);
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
    await_problem(&berth, "not here yet");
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
fn a_new_image_replaces_the_standbys_even_if_docker_does_not_report_it() {
    let proxy = Proxy::start();
    let berth = setup("").docker_host(proxy.host()).create();
    let _image_events = proxy.hold("GET", "untag");
    let name = berth.busybox_image();
    berth.write_config(&config(&format!("image = '{name}'")));
    berth.serve();
    proxy.await_count("GET", "untag", 1);
    let standbys = berth.await_standbys(1);

    // The old image keeps a name, by which it is cleared away.
    let (old, new) = (unique("berth-e2e"), berth.busybox_image());
    berth.own_image(&old);
    docker::text(&["tag", &name, &old]);
    docker::text(&["tag", &new, &name]);
    berth.await_standbys_other_than(1, &standbys);
    assert_eq!(proxy.count("GET", "untag"), 1);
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
