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
