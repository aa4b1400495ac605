//! `berth trace` and `berth top`.

use crate::support::*;

#[test]
fn a_trace_shows_messages_without_their_text_through_sleep_and_restarts() {
    let berth = Berth::setup().config("[profiles.default]\nnetwork = \"none\"").start();
    let session = berth.open_with(&["--agent", "shell", "--name", "watched"]);
    berth.cli(&["trace", "/stor"]).refuses(1, &["/store"]);
    let (all, own) =
        (berth.spawn(&["trace", "/", "-r", "--json"]), berth.spawn(&["trace", "/sessions/watched"]));
    all.await_stdout("tracing");
    own.await_stdout(&format!("{} - tracing", session.path("")));

    session.prompt("echo hunter2").ok();
    berth.send(&session.path(""), "exec", json!({"argv": ["echo", "hunter2"], "env": {"KEY": "hunter2"}}));
    berth.cli(&["send", &session.path(""), "answer", r#"{"id": "hunter2", "decision": "deny"}"#]).exits(1);
    let url = berth.text(&["preview", "watched", "3000"]);
    own.await_stdout("Prompt text=<12 bytes>");
    own.await_stdout("Answer invalid_request after");
    all.await_stdout(r#""change":"OpenPreview""#);
    assert!(!all.stdout().contains("hunter2") && !all.stdout().contains(&url["http://3000-".len()..][..32]));

    berth.cli(&["chaos", "kill", &session.path("")]).ok();
    own.await_stdout("- failed: killed");
    berth.cli(&["sleep", "watched"]).ok();
    own.await_stdout("- stopped");
    berth.send(&session.path(""), "wake", json!({}));
    own.await_stdout("Wake ok after");

    berth.kill();
    berth.serve();
    eventually("the trace is back", || own.stdout().matches("- tracing").count() == 2);
    berth.cli(&["interrupt", "watched"]);
    own.await_stdout("Interrupt");
}

#[test]
fn top_follows_the_tree_memory_and_the_pool_and_gives_the_terminal_back() {
    let config = "memory_budget = \"8g\"\n[profiles.default]\nnetwork = \"none\"\nwarm = 1";
    let berth = Berth::setup().config(config).start();
    let session = berth.open_with(&["--agent", "shell", "--name", "watched"]);
    berth.await_standbys(1);
    berth.send("/enforcer", "sample", json!({}));
    let once = berth.text(&["top"]);
    let row = once.lines().find(|row| row.contains(&session.id)).unwrap();
    assert!(row.contains("iB") && row.ends_with("watched is idle") && !once.contains('\x1b'), "{once}");
    assert!(once.contains("of the budget's 8.0 GiB") && once.contains("1 of 1 ready"), "{once}");
    assert_eq!(berth.json(&["top"])["memory"]["usage"]["capacity"], 8u64 << 30);

    let mut top = Pty::spawn(berth.command(&["top"]));
    top.await_output("watched is idle");
    berth.cli(&["chaos", "panic", "/engine"]).ok();
    top.await_output("an injected panic");
    top.resize(8, 80);
    top.await_output("Actors 1 to 2 of");
    top.press("j\x1b[6~");
    top.await_output("Actors 4 to 5 of");

    berth.kill();
    top.await_output("doesn't answer");
    berth.serve();
    berth.cli(&["sleep", "watched"]).ok();
    top.await_output("1 asleep");
    top.press("q");
    top.exits(0);
    top.await_output("\x1b[?1049l");
}
