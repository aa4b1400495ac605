//! The daemon ends, in every way and at any moment, and the sessions do not notice.

use std::{thread, time::Duration};

use crate::support::*;

fn a_turn_survives(end_daemon: impl Fn(&Berth)) {
    let proxy = Proxy::start();
    let berth = Berth::setup().docker_host(proxy.host()).start();
    let session = berth.open();
    let (container, down, up) = (session.container(), session.gate(), session.gate());
    let follower = session.follow(&format!("seq 1 1000; {down}; seq 1001 2000; {up}; seq 2001 3000"));
    follower.await_stdout("\n1000\n");
    let queued = [session.queue("echo second >>log; cat log"), session.queue("echo third >>log; cat log")];
    let before = session.probe();

    end_daemon(&berth);
    down.open();
    up.await_arrival();
    berth.serve();

    assert_eq!(session.state(), "busy");
    let after = session.probe();
    for field in ["run_token", "turn_key", "turn_first_seq"] {
        assert!(!after[field].is_null() && after[field] == before[field], "{field}: {before} became {after}");
    }
    up.open();
    assert_eq!(follower.finish().ok().stdout, numbers(1..=3000));
    let transcript = session.await_turn(queued[1]);
    transcript.assert_completed(1, &numbers(1..=3000));
    transcript.assert_completed(queued[0], "second\n");
    transcript.assert_completed(queued[1], "second\nthird\n");
    assert_eq!(session.container(), container);
    assert_eq!(
        [proxy.count("POST", "/stop"), proxy.count("POST", "/kill"), proxy.count("DELETE", "/")],
        [0; 3]
    );
}

#[test]
fn a_turn_its_queue_and_its_follower_survive_sigkill() {
    a_turn_survives(Berth::kill);
}

#[test]
fn a_turn_its_queue_and_its_follower_survive_sigterm() {
    a_turn_survives(|berth| {
        berth.signal_daemon(Signal::TERM);
        assert_eq!(berth.await_exit(), Some(0));
    });
}

#[test]
fn a_turn_its_queue_and_its_follower_survive_stop() {
    a_turn_survives(Berth::stop);
}

#[test]
fn a_turn_that_ends_in_the_downtime_is_recorded_once_though_nobody_asks() {
    let berth = Berth::start();
    let session = berth.open();
    let (gate, next) = (session.gate(), session.gate());
    session.queue(&format!("echo before; {gate}; echo after; exit 3"));
    session.queue(&next.to_string());
    gate.await_arrival();

    berth.kill();
    gate.open();
    session.await_spooled(1, "turn_finished", 1);
    berth.serve();
    next.await_arrival();
    berth.kill();
    berth.serve();

    let transcript = session.transcript();
    assert_eq!(transcript.stdout(1), "before\nafter\n");
    let finish = transcript.finish(1);
    assert_eq!((&finish["outcome"], &finish["exit_code"]), (&json!("failed"), &json!(3)));
}

#[test]
fn a_torrent_of_output_is_stored_once_across_many_kills() {
    let berth = Berth::start();
    let session = berth.open();
    let script = "i=0; until [ -e enough ]; do seq $((i+1)) $((i+500)); i=$((i+500)); sleep 0.01; done";
    let follower = session.follow(&format!("{script}; echo $i >count"));
    follower.await_stdout("500\n");
    for _ in 0..6 {
        let stored = session.show()["last_seq"].as_u64();
        eventually("more is stored", || session.show()["last_seq"].as_u64() > stored);
        berth.kill();
        berth.serve();
    }
    let workspace = session.workspace();
    std::fs::write(workspace.join("enough"), "").unwrap();

    let followed = follower.finish().ok().stdout;
    let count = std::fs::read_to_string(workspace.join("count")).unwrap().trim().parse().unwrap();
    assert!(followed == numbers(1..=count), "the follower lost or repeated a line");
    session.transcript().assert_completed(1, &followed);
}

#[test]
fn a_kill_at_any_moment_of_a_sessions_life_leaves_nothing_half_done() {
    let berth = Berth::start();
    let mut random = fastrand::Rng::with_seed(7);
    // The pause only picks the moment. Whichever it is, the same command must then succeed.
    let mut kill_during = |arguments: &[&str], within_millis| {
        let command = berth.spawn(arguments);
        thread::sleep(Duration::from_millis(random.u64(..within_millis)));
        berth.kill();
        drop(command);
        berth.serve();
    };
    for round in 0..6 {
        let open = json!({"agent": "shell", "key": format!("open-{round}")});
        kill_during(&["send", "/sessions", "open", &open.to_string()], 400);
        let session = berth.session(&string(&berth.send("/sessions", "open", open)["id"]));
        assert_eq!(berth.sessions().len(), 1);

        // The second turn has to wake the session first.
        for (turn, within_millis) in [(1, 100), (2, 400)] {
            let key = turn.to_string();
            let prompt = ["prompt", &session.id, "--key", &key, "echo >>runs; seq 2000; wc -l <runs"];
            kill_during(&prompt, within_millis);
            let printed = format!("{}{turn}\n", numbers(1..=2000));
            assert!(berth.cli(&prompt).ok().stdout == printed, "round {round}, turn {turn}");
            session.transcript().assert_completed(turn, &printed);
            if turn == 1 {
                kill_during(&["sleep", &session.id], 200);
                berth.cli(&["sleep", &session.id]).ok();
            }
        }
        assert_eq!(berth.containers(), [session.container()]);

        let remove = ["rm", &session.id, "--discard"];
        kill_during(&remove, 200);
        let again = berth.cli_json(&remove);
        assert!(again.code == 0 || again.error_code() == "unknown_session", "{again}");
        eventually("the session is gone", || berth.sessions().is_empty());
        for directory in ["sessions", "workspaces"] {
            assert_eq!(berth.home.join(directory).read_dir().unwrap().count(), 0, "{directory}");
        }
    }
    assert_eq!(berth.containers(), [""; 0]);
}

#[test]
fn each_step_with_docker_that_a_kill_cuts_short_is_finished_by_the_next_daemon() {
    let proxy = Proxy::start();
    let berth = Berth::setup().docker_host(proxy.host()).start();
    let session = berth.open();
    for (turn, (method, path)) in
        (1..).zip([("POST", "/stop"), ("DELETE", "/containers/"), ("POST", "/create"), ("POST", "/start")])
    {
        let old = session.container();
        let (hold, seen) = (proxy.hold(method, path), proxy.count(method, path));
        let restart = berth.spawn(&["restart", &session.id]);
        proxy.await_count(method, path, seen + 1);
        berth.kill();
        proxy.cut();
        drop((restart, hold));
        proxy.restore();
        berth.serve();

        session.prompt("echo alive").ok();
        session.transcript().assert_completed(turn, "alive\n");
        assert_ne!(session.container(), old);
        assert_eq!(berth.containers(), [session.container()]);
    }
}

#[test]
fn boot_removes_its_own_orphans_and_nothing_else() {
    let (berth, other) = (Berth::start(), Berth::start());
    let (kept, asleep, foreign) = (berth.open(), berth.open(), other.open());
    let labels = docker::inspect(&kept.container())["Config"]["Labels"].take();
    let (install, image) = (string(&labels["berth.install"]), berth.busybox_image());
    berth.cli(&["sleep", &asleep.id]).ok();
    let before = [kept.container(), foreign.container()];
    berth.kill();

    let plant = |name: &str, install: &str, session: &str| {
        let (install, session) = (format!("berth.install={install}"), format!("berth.session={session}"));
        let labels = [&install, &session, "berth.generation=1", "berth.role=agent"];
        let labels = labels.into_iter().flat_map(|label| ["--label", label]);
        let options = ["--init", "--name", name, &image, "sleep", "600"];
        let id = berth.create_container(&labels.chain(options).collect::<Vec<_>>());
        docker::text(&["start", &id]);
        id
    };
    let unrecorded = plant(&format!("berth-{install}-{}", foreign.id), &install, &foreign.id);
    let leftover = plant(&format!("berth-{install}-{}", asleep.id), &install, &asleep.id);
    // As `docker commit` and `docker run` would make it.
    let users_own = plant(&unique("berth-e2e"), &install, &asleep.id);
    berth.serve();

    eventually("the orphans are gone", || !docker::exists(&unrecorded) && !docker::exists(&leftover));
    assert!(docker::is_running(&users_own));
    assert_eq!([&kept, &foreign].map(|session| session.prompt("echo alive").text()), ["alive"; 2]);
    assert_eq!([kept.container(), foreign.container()], before);
    assert_eq!(asleep.state(), "asleep");
}

#[test]
fn sighup_loads_a_good_config_and_keeps_the_old_one_over_a_bad_one() {
    let berth = Berth::start();
    let session = berth.open();
    let gate = session.gate();
    let follower = session.follow(&format!("{gate}; echo was $COLOUR."));
    gate.await_arrival();

    berth.write_config("[profiles.default]\nenv = { COLOUR = 'red' }");
    berth.signal_daemon(Signal::HUP);
    eventually("the config is reloaded", || berth.log().contains("reloaded the config"));
    berth.write_config("[profiles.default]\nenv = { COLOUR = 'blue' }\nmemory = 'plenty'");
    berth.signal_daemon(Signal::HUP);
    eventually("the config is refused", || berth.log().contains("kept the old config"));
    assert!(berth.log().contains("profiles.default.memory"));

    gate.open();
    assert_eq!(follower.finish().text(), "was .");
    assert_eq!(session.prompt("echo $COLOUR").text(), "red");
}
