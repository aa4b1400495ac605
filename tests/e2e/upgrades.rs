//! A new build or image reclaims the workers that are idle, and only those.

use crate::support::*;

#[test]
fn an_upgrade_reclaims_only_the_workers_that_are_idle() {
    let proxy = Proxy::start();
    let mut berth = Berth::setup().config(SCRIPTED_AGENT).docker_host(proxy.host()).start();
    let ids = ["shell", "shell", "shell", "shell", "scripted", "scripted", "scripted", "shell"]
        .map(|agent| berth.open_with(&["--agent", agent]).id);
    let [busy, watched, commanded, silent, tasked, woken, resident, idle] =
        ids.each_ref().map(|id| berth.session(id));
    let (turn, command, self_wake) = (busy.gate(), commanded.gate(), woken.gate());
    let follower = busy.follow(&format!("seq 1 100; {turn}; seq 101 200"));
    turn.await_arrival();
    tasked.prompt("tasks {}; result").ok();
    woken.prompt(&format!("result; running; {self_wake}; say done; result")).ok();
    self_wake.await_arrival();
    resident.prompt("result").ok();
    idle.prompt("echo kept >file; echo kept >$HOME/file").ok();
    let kept =
        [busy, watched, commanded, silent, tasked, woken].map(|session| (session.container(), session.id));
    let old_build = berth.status("/")["build"].take();

    berth.stop();
    berth.upgrade();
    let [busy, watched, commanded, silent, _, woken, resident, idle] =
        ids.each_ref().map(|id| berth.session(id));
    // A worker that can't be asked may be doing anything. It would repair its socket, so the directory moves.
    let run_dir = silent.run_dir(1);
    std::fs::rename(&run_dir, run_dir.with_extension("hidden")).unwrap();
    // The sweep follows the first listing, so holding that back gives the viewer and the command time to come.
    let listing = proxy.hold("GET", "/containers/json");
    berth.serve();
    let viewer = berth.spawn(&["events", &watched.id, "--follow", "--json"]);
    viewer.await_stdout("container_started");
    let exec = berth.spawn(&["exec", &commanded.id, "--", "sh", "-c", &format!("{command}; echo done")]);
    command.await_arrival();
    drop(listing);

    for session in [&idle, &resident] {
        session.await_state("asleep");
        assert!(string(&session.transcript().of_type("asleep")[0]["reason"]).contains("older build"));
    }
    assert_eq!(berth.containers().len(), kept.len());
    std::fs::rename(run_dir.with_extension("hidden"), run_dir).unwrap();
    for gate in [turn, command, self_wake] {
        gate.open();
    }
    assert_eq!(follower.finish().ok().stdout, numbers(1..=200));
    busy.transcript().assert_completed(1, &numbers(1..=200));
    woken.await_turn(2).assert_completed(2, "done\n");
    assert_eq!(exec.finish().text(), "done");

    let new_build = berth.status("/")["build"].take();
    assert_ne!(new_build, old_build);
    assert_eq!(idle.prompt("cat file $HOME/file").text(), "kept\nkept");
    assert_eq!(idle.probe()["build"], new_build);
    for (container, id) in kept {
        let session = berth.session(&id);
        assert_eq!((session.container(), session.probe()["build"].take()), (container, old_build.clone()));
    }
}

#[test]
fn a_changed_image_reclaims_its_idle_workers_at_boot_and_only_then() {
    let berth = Berth::start();
    let image = berth.busybox_image();
    let current = berth.open();
    let [busy, idle] = [(); 2].map(|()| berth.open_with(&["--agent", "shell", "--image", &image]));
    let before = [current.container(), busy.container()];
    let gate = busy.gate();
    let follower = busy.follow(&format!("{gate}; echo done"));
    gate.await_arrival();
    let old_image = string(&idle.show()["container"]["image"]);
    berth.own_image(&old_image);
    berth.import_busybox(&image);
    berth.kill();
    berth.serve();

    idle.await_state("asleep");
    gate.open();
    assert_eq!(follower.finish().text(), "done");
    berth.send("/engine", "reconcile", json!({}));
    idle.prompt("true").ok();
    assert_eq!(idle.show()["container"]["image"], docker::text(&["inspect", "--format", "{{.Id}}", &image]));
    assert_eq!([current.container(), busy.container()], before);
    assert_eq!(busy.show()["container"]["image"], old_image);
}

#[test]
fn a_container_that_the_old_build_created_but_never_started_does_not_fail_its_session() {
    let proxy = Proxy::start();
    let mut berth = Berth::setup().docker_host(proxy.host()).start();
    let id = berth.open().id;
    berth.cli(&["sleep", &id]).ok();
    let start = proxy.hold("POST", "/start");
    berth.session(&id).queue("echo alive");
    proxy.await_count("POST", "/start", 2);
    berth.kill();
    proxy.cut();
    drop(start);
    proxy.restore();

    berth.upgrade();
    berth.serve();
    let session = berth.session(&id);
    session.await_turn(1).assert_completed(1, "alive\n");
    assert_eq!(session.probe()["build"], berth.status("/")["build"]);
}
