//! What is reclaimed, and what never is.

use super::*;

#[test]
fn the_longest_idle_go_first_and_any_use_brings_them_back_whole() {
    let berth = Berth::setup().config(OFFLINE).start();
    let [newest, oldest, middle] = [(); 3].map(|()| berth.open());
    let files = format!("echo work >file; echo home >~/file; {}", hold(40));
    oldest.prompt(&format!("{files}; echo said")).ok();
    // Neither a stray process nor its output is activity.
    middle.prompt(&format!("{files}; while sleep 0.2; do echo stray; done &")).ok();
    // Read twice, it is on the kernel's active list.
    newest
        .sh(&format!("head -c 200M /dev/zero >~/cached; cat ~/cached ~/cached >/dev/null; {}", hold(40)))
        .ok();

    let view = set_budget(&berth, 160);
    assert_eq!(
        (&view["usage"]["level"], &view["reclaimed"]["agents"]),
        (&json!("normal"), &json!(0)),
        "{view}"
    );
    let cached = view["sessions"][&newest.id]["agent"].as_u64().unwrap();
    assert!((40 * MIB..50 * MIB).contains(&cached), "{view}");

    let plan = berth.send("/enforcer", "plan", json!({"budget": "60m"}));
    let planned: Vec<_> =
        plan["picks"].as_array().unwrap().iter().map(|pick| string(&pick["session"])).collect();
    assert_eq!(planned, [&*oldest.id, &middle.id], "{plan}");
    assert_eq!(berth.containers().len(), 3);

    let states = || [&oldest, &middle, &newest].map(|session| session.state());
    set_budget(&berth, 100);
    assert_eq!(states(), ["asleep", "idle", "idle"]);
    let view = set_budget(&berth, 60);
    assert_eq!(states(), ["asleep", "asleep", "idle"]);
    assert_eq!((&view["reclaimed"]["agents"], &view["refusing"]), (&json!(2), &Value::Null));
    assert_eq!(berth.containers(), [newest.container()]);
    assert!(reasons_for_sleep(&oldest)[0].contains("memory budget of 100.0 MiB"));

    eventually("the sleepers have no actors", || berth.actor(&oldest.path("")).is_none());
    berth.send("/enforcer", "plan", json!({"budget": "6m"}));
    assert_eq!(berth.actor(&oldest.path("")), None);

    assert_eq!(oldest.prompt("cat file ~/file").text(), "work\nhome");
    oldest.transcript().assert_completed(1, "said\n");
    assert_eq!(middle.sh("cat file ~/file").text(), "work\nhome");

    for bad in [r#"{"size": "plenty"}"#, r#"{"size": 24}"#, r#"{"size": -1}"#] {
        berth.cli(&["send", "/enforcer", "budget", bad]).refuses(1, &["g\""]);
    }
    assert_eq!(sample(&berth)["usage"]["capacity"], 60 * MIB);
    berth.write_config("# With no memory_budget, the host's own usage counts.");
    berth.send("/", "reload", json!({}));
    let usage = &sample(&berth)["usage"];
    assert!(usage["basis"] == "host" && usage["used"].as_u64() > Some(40 * MIB), "{usage}");
}

#[test]
fn what_is_in_use_is_kept_and_new_sessions_are_refused_until_a_turn_ends() {
    let berth = Berth::setup().config(&format!("{OFFLINE}{SCRIPTED_AGENT}")).start();
    let [busy, watched, commanded, pinned] = [(); 4].map(|()| berth.open());
    let background = berth.open_scripted();
    background.prompt("tasks 1; result").ok();
    berth.cli(&["pin", &pinned.id]).ok();
    let (turn, command) = (busy.gate(), commanded.gate());
    busy.queue(&format!("{}; {turn}; echo done", hold(60)));
    let exec = berth.spawn(&["exec", &commanded.id, "--", "sh", "-c", &command.to_string()]);
    let viewer = berth.spawn(&["events", &watched.id, "--follow", "--json"]);
    viewer.await_stdout("container_started");
    turn.await_arrival();
    command.await_arrival();

    let kept = json!({
        &busy.id: "a turn", &watched.id: "a viewer", &commanded.id: "a command", &pinned.id: "a pin",
        &background.id: "background tasks",
    });
    assert_eq!(berth.send("/enforcer", "plan", json!({"budget": "50m"}))["kept"], kept);
    assert_eq!(set_budget(&berth, 50)["last_pass"]["kept"], kept);
    berth.cli(&["new"]).refuses(1, &["no memory", "50.0 MiB", "1 kept by a turn", "memory_budget"]);
    assert_eq!((berth.containers().len(), berth.sessions().len()), (5, 5));

    // The next periodic sample is 10 s after that refusal's.
    let refused_at = string(&berth.send("/enforcer", "view", json!({}))["sampled_at"]);
    turn.open();
    busy.await_state("asleep");
    let transcript = busy.transcript();
    transcript.assert_completed(1, "done\n");
    let [from, to] = [refused_at, string(&transcript.of_type("asleep")[0]["time"])]
        .map(|time| time.parse::<jiff::Timestamp>().unwrap());
    assert!(to.duration_since(from).as_secs() < 10, "the turn's end started no pass");
    berth.open();
    assert_eq!(berth.containers().len(), 5);
    command.open();
    exec.finish().ok();
}

#[test]
fn idle_time_reclaims_only_when_a_timeout_is_set() {
    let berth = Berth::setup().config(OFFLINE).start();
    let [idle, pinned, used] = [(); 3].map(|()| berth.open());
    berth.cli(&["pin", &pinned.id]).ok();
    let gate = used.gate();
    let exec = berth.spawn(&["exec", &used.id, "--", "sh", "-c", &gate.to_string()]);
    gate.await_arrival();
    assert_eq!(sample(&berth)["reclaimed"]["agents"], 0);

    berth.write_config(&format!("idle_timeout = '2s'\n{OFFLINE}"));
    berth.send("/", "reload", json!({}));
    eventually("a session times out", || sample(&berth)["reclaimed"]["agents"] == 1);
    assert_eq!(reasons_for_sleep(&idle), ["it was idle for the idle_timeout of 2s"]);

    // Its time counts from the end of the command.
    let opened = jiff::Timestamp::now();
    gate.open();
    exec.finish().ok();
    eventually("another times out", || sample(&berth)["reclaimed"]["agents"] == 2);
    let slept: jiff::Timestamp = string(&used.transcript().of_type("asleep")[0]["time"]).parse().unwrap();
    assert!(slept.duration_since(opened).as_secs() >= 2);
    assert_eq!(berth.containers(), [pinned.container()]);
}

#[test]
fn a_shell_keeps_its_session_only_while_it_is_attached_and_wakes_it_again() {
    let berth = Berth::setup().config(OFFLINE).start();
    let session = berth.open();
    let shell = || Pty::spawn(berth.command(&["shell", &session.id]));
    let mut first = shell();
    first.press(&format!("{}; echo kept-$((6*7)) | tee ~/file\n", hold(20)));
    first.await_output("kept-42");
    // Now only the worker knows of the client.
    berth.cli(&["chaos", "kill", &session.path("")]).ok();
    eventually("it restarts", || berth.actor(&session.path("")).is_some_and(|actor| actor["restarts"] == 1));
    assert_eq!(set_budget(&berth, 10)["reclaimed"]["agents"], 0);

    first.press("\x10\x11");
    first.exits(0);
    eventually("it is reclaimed", || sample(&berth)["reclaimed"]["agents"] == 1);
    let second = shell();
    second.press("cat ~/file\n");
    second.await_output("kept-42");
}
