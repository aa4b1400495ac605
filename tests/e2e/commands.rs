//! What each command prints, with and without `--json`, and what it exits with.

use crate::support::*;

#[track_caller]
fn assert_has(value: &Value, fields: &[&str]) {
    for field in fields {
        assert!(value.pointer(&format!("/{field}")).is_some(), "no {field} in {value}");
    }
}

#[test]
fn run_passes_on_the_turns_streams_and_exit_code() {
    let berth = Berth::start();
    let command = ["run", "--agent", "shell", "echo out; echo err >&2; exit 7"];
    let run = berth.cli(&command).exits(7);
    assert!(run.stdout == "out\n" && run.stderr.starts_with("err\n"), "{run}");

    let events = Transcript(berth.cli_json(&command).exits(7).json_lines());
    assert_eq!([events.stdout(1), events.stderr(1)], ["out\n", "err\n"]);
    assert_eq!(events.finish(1)["outcome"], "failed");
}

#[test]
fn a_detached_turn_is_awaited_with_wait() {
    let berth = Berth::start();
    let script = "until [ -e go ]; do sleep 0.05; done; echo through";
    let session = berth.session(&berth.text(&["run", "--agent", "shell", "--detach", script]));
    let mut wait = berth.spawn(&["wait", &session.id]);
    eventually("wait watches the session", || !session.viewers().is_empty());
    assert!(wait.is_running());
    session.sh("touch go").ok();
    assert!(wait.finish().text().contains("turn 1 completed"));
    session.transcript().assert_completed(1, "through\n");

    assert_eq!(berth.text(&["prompt", &session.id, "--detach", "exit 3"]), "2");
    assert_eq!(berth.cli_json(&["wait", &session.id]).exits(1).json_lines()[0]["last_turn"]["exit_code"], 3);
    assert_eq!(berth.json(&["prompt", &session.id, "--detach", "true"])["turn"], 3);
}

#[test]
fn a_session_is_shown_and_listed_by_id_prefix_or_name() {
    let berth = Berth::start();
    let session = berth.open_with(&["--agent", "shell", "--name", "first"]);
    let shown = session.show();
    assert_has(&shown, &["container/id", "lease/id", "lease/ownership", "lease/root", "lease/released"]);
    assert_eq!([&shown["id"], &shown["name"], &shown["state"]], [&session.id, "first", "idle"]);
    for selector in ["first", &session.id[..6]] {
        assert_eq!(berth.json(&["show", selector]), shown);
    }
    berth.cli(&["new", "--name", "first"]).refuses(1, &["first", "another name"]);

    let agentless = berth.json(&["new"]);
    berth.cli(&["prompt", &string(&agentless["id"]), "true"]).refuses(125, &["no agent", "--agent"]);
    assert_eq!(berth.sessions(), [shown, agentless]);

    let table = berth.text(&["ls"]);
    assert_eq!(table.lines().count(), 3);
    assert!(table.lines().nth(1).unwrap().split_whitespace().take(3).eq([&session.id, "first", "idle"]));
    let details = berth.text(&["show", "first"]);
    assert!(details.contains(&session.id) && details.contains(session.workspace().to_str().unwrap()));
}

#[test]
fn events_prints_the_transcript_from_any_point() {
    let berth = Berth::start();
    let session = berth.open();
    assert_eq!(berth.cli_with_input(&["prompt", &session.id, "-"], "echo $((6 * 7))").text(), "42");
    let first = session.transcript();
    first.0.iter().for_each(|event| assert_has(event, &["seq", "time", "type"]));
    let readable = berth.text(&["events", &session.id]);
    assert!(readable.contains("| 42\n") && readable.contains("turn 1 completed"), "{readable}");

    let since = first.0.len().to_string();
    let follower = berth.spawn(&["events", &session.id, "--json", "--follow", "--since", &since]);
    Transcript(berth.cli_json(&["prompt", &session.id, "echo two"]).ok().json_lines())
        .assert_completed(2, "two\n");
    follower.await_stdout("turn_finished");
    let later = berth.cli_json(&["events", &session.id, "--since", &since]).ok();
    Transcript(later.json_lines()).assert_numbered_from(first.0.len() as u64 + 1);
    eventually("the follower has the same events", || follower.stdout().starts_with(&later.stdout));
}

#[test]
fn exec_passes_bytes_signals_and_exit_codes_through() {
    let berth = Berth::start();
    let session = berth.open();
    let mut bytes = vec![0; 3 << 20];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    let copied = berth.cli_with_input(&["exec", &session.id, "--", "cat"], bytes.clone()).ok();
    assert!(copied.bytes == bytes, "{} bytes came back", copied.bytes.len());

    let split = session.sh("echo out; echo err >&2; exit 9").exits(9);
    assert_eq!([split.stdout, split.stderr], ["out\n", "err\n"]);
    assert_eq!(berth.text(&["exec", &session.id, "--", "echo", "$HOME;", "--json"]), "$HOME; --json");
    berth.cli(&["exec", &session.id, "--", "no-such-program"]).refuses(127, &["no-such-program"]);
    berth.cli(&["exec", &session.id, "--", "/tmp"]).refuses(126, &["/tmp"]);

    let script = "trap 'exit 42' TERM; echo ready; while :; do sleep 0.05; done";
    let trapping = berth.spawn(&["exec", &session.id, "--", "sh", "-c", script]);
    trapping.await_stdout("ready");
    trapping.signal(Signal::TERM);
    trapping.finish().exits(42);
}

#[test]
fn a_busy_session_refuses_sleep_and_rm_but_not_interrupt_restart_or_discard() {
    let berth = Berth::start();
    let session = berth.open();
    let id = session.id.as_str();
    let begin = || session.await_output(session.queue("echo begun; sleep 1000"), "begun");

    begin();
    assert_eq!(session.state(), "busy");
    berth.cli(&["sleep", id]).refuses(1, &["busy"]);
    berth.cli(&["rm", id]).refuses(1, &["busy", "--discard"]);
    assert_eq!(berth.json(&["interrupt", id])["turn"], 1);
    assert_eq!(session.transcript().finish(1)["outcome"], "interrupted");
    assert!(berth.cli(&["interrupt", id]).ok().stderr.contains("no turn"));

    begin();
    let old = session.container();
    assert_ne!(berth.json(&["restart", id])["container"]["id"], old);
    assert_eq!(session.transcript().finish(2)["outcome"], "interrupted");
    assert_eq!(berth.text(&["restart", id]), format!("{id} is idle"));
    assert_eq!(berth.text(&["sleep", id]), format!("{id} is asleep"));
    assert_eq!(berth.json(&["sleep", id])["container"], Value::Null);

    begin();
    assert_eq!(berth.text(&["rm", "--discard", id]), format!("{id} is removed"));
    berth.assert_empty();
}

#[test]
fn stop_ends_the_daemon_and_may_be_repeated() {
    let berth = Berth::start();
    assert_eq!(berth.json(&["stop"]), json!({"stopped": true}));
    assert_eq!(berth.await_exit(), Some(0));
    assert_eq!(berth.json(&["stop"]), json!({"stopped": false}));
    assert!(berth.cli(&["stop"]).ok().stderr.contains("no daemon"));
}

#[test]
fn every_actor_in_the_tree_lists_its_messages_and_answers_status() {
    let berth = Berth::start();
    let session = berth.open();
    let _follower = berth.spawn(&["events", &session.id, "--follow"]);
    eventually("the follower has an actor", || !session.viewers().is_empty());

    let (tree, table) = (berth.tree(), berth.text(&["tree"]));
    for kind in
        ["root", "store", "engine", "api", "sessions", "session", "lease", "container", "stream", "viewer"]
    {
        assert!(tree.iter().any(|actor| actor["kind"] == kind), "no {kind} in\n{table}");
    }
    for actor in tree {
        assert_has(&actor, &["state", "restarts", "mailbox", "last_failure"]);
        let path = string(&actor["path"]);
        assert!(
            table.lines().any(|row| row.split_whitespace().next() == Some(&path)),
            "no {path} in\n{table}"
        );

        let status = berth.cli(&["send", &path, "status"]).json();
        assert_eq!([&status["path"], &status["kind"]], [&actor["path"], &actor["kind"]]);
        assert_has(&status, &["detail"]);

        let (messages, readable) = (berth.json(&["messages", &path]), berth.text(&["messages", &path]));
        assert_eq!(messages[0]["name"], "status");
        for message in messages.as_array().unwrap() {
            assert!(!string(&message["description"]).is_empty() && message["arguments"]["type"] == "object");
            assert!(readable.lines().any(|line| message["name"] == line), "{readable}");
        }
    }
}

#[test]
fn messages_alone_drive_a_session_from_open_to_removal() {
    let berth = Berth::start();
    assert_has(&berth.send("/engine", "check", json!({})), &["version"]);
    let opened = berth.post("/v1/actors/sessions/open", r#"{"agent": "shell", "name": "sent"}"#).json();
    let session = berth.session(&string(&opened["id"]));

    assert_eq!(berth.send("/sessions/sent", "prompt", json!({"text": "echo 1 >file"}))["turn"], 1);
    session.await_turn(1).assert_completed(1, "");
    let read = berth.send("/sessions/sent", "exec", json!({"argv": ["cat", "file", "-"], "stdin": "2"}));
    assert_eq!((&read["stdout"], &read["exit_code"]), (&json!("1\n2"), &json!(0)));
    assert_eq!(berth.send("/sessions/sent/lease", "describe", json!({})), opened["lease"]);
    assert_eq!(session.probe()["turn_active"], false);

    let report = berth.send("/sessions/sent", "rm", json!({"discard": true}));
    assert_has(
        &report,
        &["lease_id", "ownership", "already_released", "destructive_operations", "released_at"],
    );
    berth.assert_empty();
}
