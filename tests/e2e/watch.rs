//! The file watch, in a real container.

use std::fs;

use crate::support::*;

fn changed(transcript: &Transcript) -> Vec<String> {
    let events = transcript.of_type("files_changed");
    events.iter().flat_map(|event| event["paths"].as_array().unwrap()).map(string).collect()
}

#[test]
fn changes_are_reported_in_few_events_that_leave_out_ignored_paths() {
    let berth = Berth::start();
    let session = berth.open();
    let script = "printf 'node_modules\\n.env\\n' >.gitignore; mkdir src; seq -f node_modules/%g 2000 | xargs mkdir -p
        for i in $(seq 500); do echo $i >>src/a; done; echo A=1 >.env; until [ -e seen ]; do sleep 0.05; done";
    let follower = berth.spawn(&["prompt", "--json", &session.id, script]);
    let transcript =
        session.await_transcript(".env is reported", |so_far| changed(so_far).contains(&".env".into()));
    let mut paths = changed(&transcript);
    assert!(paths.len() < 20, "{paths:?}");
    paths.sort();
    paths.dedup();
    assert_eq!(paths, [".env", ".gitignore", "src", "src/a"]);
    fs::write(session.workspace().join("seen"), "").unwrap();
    assert!(!follower.finish().ok().stdout.contains("files_changed"));
    session.await_transcript("a change by the host is reported", |so_far| {
        changed(so_far).contains(&"seen".into())
    });
    assert!(berth.text(&["events", &session.id]).contains("files changed: "));
}
