//! What bounds busy sessions: `max_running_turns` and `min_free_disk`, with `df` and `prune`.

use crate::support::{Berth, Value, json, source::Source, string};

#[test]
fn turns_past_the_limit_wait_visibly_and_in_order_through_any_restart() {
    let berth = Berth::setup().config("max_running_turns = 1").start();
    let [first, sleeper, withdrawn, last] = [(); 4].map(|()| berth.open());
    let gates = [&first, &sleeper, &last].map(|session| session.gate());
    berth.cli(&["sleep", &sleeper.id]).ok();
    first.queue(&gates[0].to_string());
    gates[0].await_arrival();
    for (session, script) in
        [(&sleeper, gates[1].to_string()), (&withdrawn, "echo ran".into()), (&last, gates[2].to_string())]
    {
        session.queue(&script);
        session.await_transcript("it says that it waits", |so_far| {
            json!(so_far.0).to_string().contains("max_running_turns is 1")
        });
    }
    assert_eq!(berth.text(&["ls"]).matches(",waiting").count(), 3);
    assert_eq!(last.sh("echo commands still run").text(), "commands still run");
    berth.cli(&["interrupt", &withdrawn.id]).ok();
    assert_eq!(withdrawn.await_turn(1).stdout(1), "");

    berth.cli(&["chaos", "kill", "/turns"]).ok();
    berth.kill();
    berth.serve();
    let queue = || berth.send("/turns", "ls", json!({}));
    assert_eq!(
        queue(),
        json!({"max_running_turns": 1, "running": [first.id], "waiting": [sleeper.id, last.id]})
    );
    assert_eq!(sleeper.show()["container"], Value::Null);

    gates[0].open();
    gates[1].await_arrival();
    assert_eq!(queue(), json!({"max_running_turns": 1, "running": [sleeper.id], "waiting": [last.id]}));

    berth.write_config("");
    berth.send("/", "reload", json!({}));
    gates[2].await_arrival();
    gates.iter().for_each(|gate| gate.open());
    for session in [&first, &sleeper, &last] {
        assert_eq!(session.await_turn(1).of_turn("turn_finished", 1)[0]["outcome"], "completed");
    }
}

#[test]
fn a_full_disk_refuses_new_sessions_and_prune_frees_only_what_can_be_made_again() {
    let berth = Berth::start();
    let [used, unused, busy] = ["used", "unused", "busy"].map(|name| Source::new(&berth, name));
    let session = berth.open_with(&["--repo", &used.path]);
    let open_once =
        || string(&berth.send("/sessions", "open", json!({"repo": busy.path, "key": "once"}))["id"]);
    let awake = berth.session(&open_once());
    awake.sh("echo kept >/dep-cache/package").ok();
    berth.send("/repos", "fetch", json!({"repo": unused.path}));
    session.sh("head -c 3M /dev/urandom >work; head -c 2M /dev/urandom >~/notes; ln -s /usr outside; head -c 4M /dev/urandom >/dep-cache/package").ok();
    berth.cli(&["sleep", &session.id]).ok();

    let before = berth.json(&["df"]);
    let mebibytes = |part: &str| before["sessions"][0][part].as_u64().unwrap() >> 20;
    assert_eq!(["workspace", "home", "archive", "total"].map(mebibytes), [3, 2, 0, 5], "{before}");
    assert_eq!(before["incomplete"], false);
    assert!(berth.text(&["df"]).contains(&session.id));

    berth.write_config("min_free_disk = \"100000 TiB\"");
    berth.send("/", "reload", json!({}));
    let refusal = berth.cli(&["new"]);
    assert!(refusal.code == 1 && refusal.stderr.contains("min_free_disk"), "{refusal}");
    assert_eq!(open_once(), awake.id);
    assert_eq!(berth.sessions().len(), 2);

    let pruned = berth.json(&["prune"]);
    assert!(string(&pruned["repo_caches"][0]).contains("unused"), "{pruned}");
    assert_eq!(pruned["repo_caches"].as_array().unwrap().len(), 1);
    let after = berth.json(&["df"]);
    assert_eq!(after["sessions"][0], before["sessions"][0]);
    assert_eq!([&before, &after].map(|df| df["dependency_caches"].as_u64().unwrap() >> 20), [4, 0]);
    assert_eq!(awake.sh("cat /dep-cache/package").text(), "kept");
    assert!(
        after["repo_caches"].as_u64() < before["repo_caches"].as_u64() && pruned["freed"].as_u64() > Some(0)
    );
    assert_eq!(
        session.sh("touch /dep-cache/package && cat work ~/notes /dep-cache/package | wc -c").text(),
        (5 << 20).to_string()
    );
}
