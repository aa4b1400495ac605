//! The HTTP API as a public interface.

use std::{fs, io::Write, os::unix::fs::PermissionsExt, process::Command};

use crate::support::{
    Berth, Finished, Process, Value, eventually, json, programs,
    source::{self, Source},
    string,
};

const MANUAL: &str = include_str!("../../../docs/api.md");
const ON_TCP: &str = "[api]\nlisten = \"127.0.0.1:0\"\n";

fn tcp_url(berth: &Berth) -> String {
    let log = berth.log();
    let port = log.rsplit("address=127.0.0.1:").next().unwrap().split_whitespace().next().unwrap();
    format!("http://127.0.0.1:{port}")
}

fn token(berth: &Berth) -> String {
    fs::read_to_string(berth.home.join("api.token")).unwrap().trim().into()
}

fn run_example(berth: &Berth, language: &str, interpreter: &[&str]) -> Finished {
    let code = MANUAL.split(&format!("```{language}\n")).nth(1).unwrap().split("```").next().unwrap();
    Process::spawn(source::command(berth, "/", interpreter[0]).args(&interpreter[1..]).arg(code)).finish()
}

#[test]
fn the_manuals_examples_work_and_one_stream_tells_of_every_session() {
    let berth = Berth::start();
    let news = berth.get("/v1/events", &[]).frames();
    let curl = run_example(&berth, "sh", &["sh", "-ec"]).text();
    assert!(curl.contains(r#""stdout":"Linux\n""#) && curl.contains("container_started"), "{curl}");
    berth.cli(&["chaos", "kill", "/store"]).ok();
    assert_eq!(run_example(&berth, "python", &["python3", "-c"]).text(), "1\n2\n3");
    let other = string(&berth.sessions()[1]["id"]);
    berth.cli(&["sleep", "demo"]).ok();
    berth.cli(&["rm", "demo"]).ok();

    let news: Vec<_> =
        news.map(|frame| frame.json()).take_while(|event| event["type"] != "removed").collect();
    let story = |key: &str, value: &str| -> Vec<_> {
        let own = news.iter().filter(|event| event[key] == value);
        own.map(|event| string(&event[if event["type"] == "state_changed" { "state" } else { "type" }]))
            .collect()
    };
    assert_eq!(story("name", "demo"), ["opened", "idle", "asleep"]);
    assert_eq!(
        story("session", &other)[..6],
        ["opened", "idle", "busy", "prompt_queued", "turn_started", "turn_finished"]
    );
    assert!(!json!(news).to_string().contains("seq 3"));
}

#[test]
fn the_document_has_every_message_of_every_actor_and_each_example_is_understood() {
    let berth = Berth::start();
    let session = berth.open_with(&["--agent", "shell", "--repo", &Source::new(&berth, "source").path]);
    let _viewer = berth.get(&format!("/v1/sessions/{}/events?follow=true", session.id), &[]);
    let document = berth.get("/v1/openapi.json", &[]).json();
    assert_eq!(document, berth.json(&["openapi"]));
    let operations: Vec<_> =
        document["paths"].as_object().unwrap().values().map(|path| &path["post"]).collect();
    for actor in berth.tree() {
        for message in berth.json(&["messages", &string(&actor["path"])]).as_array().unwrap() {
            let id = format!("{}_{}", string(&actor["kind"]), string(&message["name"]));
            assert!(operations.iter().any(|operation| operation["operationId"] == id), "{id}");
        }
    }
    let help = berth.text(&["messages", &session.path("")]);
    let example = help
        .lines()
        .find_map(|line| line.strip_prefix("  $ berth").filter(|line| line.contains(" exec ")))
        .unwrap();
    assert!(source::sh(&berth, "/", &format!("'{}' {example}", berth.binary.display())).contains("Linux"));
}

#[test]
fn tcp_serves_only_those_who_hold_the_token() {
    let berth = Berth::setup().config(ON_TCP).start();
    let (url, file) = (tcp_url(&berth), berth.home.join("api.token"));
    let status = |path: &str, token: &str| {
        let header = format!("Authorization:{token}");
        let options = [
            "--silent",
            "--noproxy",
            "*",
            "--output",
            "/dev/null",
            "--write-out",
            "%{http_code}",
            "--header",
            &header,
        ];
        Process::spawn(Command::new("curl").args(options).arg(format!("{url}{path}"))).finish().text()
    };
    let first = format!("Bearer {}", token(&berth));
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(status("/v1/actors/store", &first), "200");
    for path in ["/v1/actors/store", "/v1/events", "/v1/openapi.json", "/metrics", "/elsewhere"] {
        for wrong in ["", "Bearer ", &first[..first.len() - 1], &first.replace("Bearer", "Basic")] {
            assert_eq!(status(path, wrong), "401", "{path} with {wrong:?}");
        }
    }

    let second = "s".repeat(32);
    write!(fs::File::create(&file).unwrap(), "\u{feff}{second}\r\n").unwrap();
    assert_eq!(
        [&first, &format!("bearer {second}")].map(|token| status("/v1/actors", token)),
        ["401", "200"]
    );
    fs::write(&file, "").unwrap();
    assert_eq!(status("/v1/actors", "Bearer "), "401");
    berth.stop();
    let refusal = berth.cli(&["serve"]);
    assert!(refusal.code != 0 && refusal.stderr.contains("under 32 characters"), "{refusal}");
}

#[test]
fn metrics_count_what_happened_and_satisfy_promtool() {
    let berth = Berth::start();
    let cold = berth.open();
    cold.prompt("echo hello").ok();
    berth.cli(&["chaos", "panic", &cold.path("/stream")]).ok();
    berth.send("/pool", "resize", json!({"warm": 1}));
    eventually("a standby is ready", || berth.send("/pool", "ls", json!({}))[0]["stage"] == "ready");
    berth.open();
    berth.cli(&["rm", "--discard", &cold.id]).ok();
    berth.send("/enforcer", "sample", json!({}));

    let metrics = berth.get("/metrics", &[]).text();
    let value = |name: &str| -> f64 {
        let line = metrics.lines().find_map(|line| line.strip_prefix(&format!("berth_{name} ")));
        line.unwrap_or_else(|| panic!("no {name} in\n{metrics}")).parse().unwrap()
    };
    for (name, expected) in [
        (r#"sessions{state="idle"}"#, 1.0),
        (r#"sessions{state="busy"}"#, 0.0),
        (r#"open_duration_seconds_count{start="warm"}"#, 1.0),
        (r#"open_duration_seconds_count{start="cold"}"#, 1.0),
        (r#"actor_restarts_total{kind="stream"}"#, 1.0),
        (r#"reclaims_total{tier="agent"}"#, 0.0),
    ] {
        assert_eq!(value(name), expected, "{name}");
    }
    assert!(value("stream_lag_seconds_count") > 0.0 && value("memory_used_bytes") > 0.0);
    Process::spawn_with_input(Command::new(programs::promtool()).args(["check", "metrics"]), metrics.into())
        .finish()
        .ok();
}

#[test]
fn a_shell_completes_sessions_actors_and_messages() {
    let berth = Berth::start();
    berth.open_with(&["--name", "scratch"]);
    berth.cli(&["sleep", "scratch"]).ok();
    let complete = |line: &str| {
        let script = r#"
            PATH=$(dirname "$0"):$PATH; source <(berth completions bash)
            read -ra COMP_WORDS <<<"$1"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); COMP_TYPE=9
            $(complete -p berth | sed 's/.*-F \([^ ]*\).*/\1/') berth "${COMP_WORDS[-1]}"; echo "${COMPREPLY[@]}""#;
        let mut bash = source::command(&berth, "/", "bash");
        Process::spawn(bash.args(["-c", script]).arg(&berth.binary).arg(line)).finish().text()
    };
    assert_eq!(complete("berth prom"), "prompt");
    assert_eq!(complete("berth wor"), "");
    assert_eq!(complete("berth rm --discard scr"), "scratch");
    assert_eq!(complete("berth send /sessions/scratch/le"), "/sessions/scratch/lease");
    assert_eq!(complete("berth chaos kill /sto"), "/store");
    assert_eq!(complete("berth send /sessions/scratch unar"), "unarchive");
    berth.stop();
    assert_eq!(complete("berth show scr"), "");
}

#[test]
#[ignore = "slow, and downloads schemathesis"]
fn slow_generated_requests_get_only_the_documented_replies() {
    let tools = programs::install_once(
        "schemathesis==4.32.5",
        r#"python3 -m pip install --quiet --target "$1" "$0""#,
    );
    let berth = Berth::setup().config(&format!("{ON_TCP}[profiles.default]\nnetwork = \"none\"\n")).start();
    let source = Source::new(&berth, "source");
    let (session, url, scratch) =
        (berth.open_with(&["--agent", "shell", "--repo", &source.path]), tcp_url(&berth), berth.dir("tools"));
    fs::write(scratch.join("hooks.py"), include_str!("hooks.py")).unwrap();
    let repo = string(&berth.send("/repos", "ls", json!({}))[0]["name"]);
    fs::write(
        scratch.join("schemathesis.toml"),
        format!("[parameters]\n\"path.session\" = {:?}\n\"path.repo\" = {repo:?}\n", session.id),
    )
    .unwrap();

    let run = |selection: [&str; 2]| {
        let mut command = source::command(&berth, &scratch, "python3");
        command
            .envs([("PYTHONPATH", &tools), ("DIR", &berth.dir("lent"))])
            .envs([("REPO", &*source.path), ("SCHEMATHESIS_HOOKS", "hooks")]);
        command.args(["-m", "schemathesis.cli", "run", &format!("{url}/v1/openapi.json"), "--header"]);
        command.arg(format!("Authorization: Bearer {}", token(&berth)));
        command.args([
            "--seed=1",
            "--max-examples=4",
            "--phases=examples,fuzzing",
            "--suppress-health-check=all",
            "--no-color",
        ]);
        command.arg("--checks=not_a_server_error,content_type_conformance,response_schema_conformance,negative_data_rejection");
        let finished = Process::spawn(command.args(selection)).finish();
        assert_eq!(finished.code, 0, "{finished}");
    };
    // The streams never end, `stop`, `chaos` and a pool of 64 harm the daemon, and the rest take the session away.
    let last = "^(session_(archive|rm)|lease_release|sessions_reset)$";
    run([
        "--exclude-operation-id-regex",
        &format!("^(lifecycle|transcript|trace|exec_connection|root_(stop|chaos)|pool_resize)$|{last}"),
    ]);
    run(["--include-operation-id-regex", last]);
    assert_eq!(berth.tree().iter().filter(|actor| actor["last_failure"] != Value::Null).count(), 0);
}
