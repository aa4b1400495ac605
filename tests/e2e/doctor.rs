//! `berth doctor`, with and without a daemon.

use std::fs;

use crate::support::{Berth, Finished, Process, Value, string};

/// The first finding of a check, as "status: message".
#[track_caller]
fn finding(report: &Finished, check: &str) -> String {
    let findings: Vec<Value> = serde_json::from_str(&report.stdout).unwrap();
    let found = findings.iter().find(|finding| finding["check"] == check);
    let found = found.unwrap_or_else(|| panic!("no {check} in {}", report.stdout));
    format!("{}: {}", string(&found["status"]), string(&found["message"]))
}

#[track_caller]
fn assert_finds(report: &Finished, check: &str, status: &str, words: &str) {
    let finding = finding(report, check);
    assert!(finding.starts_with(status) && finding.contains(words), "{check} is {finding}");
}

fn doctor_with(berth: &Berth, variable: &str, value: &str) -> Finished {
    Process::spawn(berth.command(&["doctor", "--json"]).env(variable, value)).finish()
}

#[test]
fn the_doctor_needs_no_daemon_and_fails_only_for_a_bad_config_or_if_no_session_could_start() {
    let berth = Berth::setup().no_config().create();
    let report = berth.cli_json(&["doctor"]).ok();
    for (check, words) in
        [("daemon", "not running"), ("config", "defaults"), ("docker", "API 1."), ("git", "2.")]
    {
        assert_finds(&report, check, "ok", words);
    }
    assert!(!berth.home.join("berth.db").exists());
    let report = doctor_with(&berth, "PATH", "/nowhere").ok();
    assert_finds(&report, "git", "warning", "install it");
    assert_finds(&report, "compose", "warning", "install version 2");

    let nowhere = berth.dir("files").join("absent");
    let report = doctor_with(&berth, "DOCKER_HOST", &format!("unix://{}", nowhere.display())).exits(1);
    assert_finds(&report, "docker", "error", "install and start Docker");
    fs::write(nowhere.with_file_name("file"), "").unwrap();
    let below_a_file = nowhere.with_file_name("file").display().to_string();
    assert_eq!(doctor_with(&berth, "BERTH_HOME", &below_a_file).code, 1);

    for (config, check, status, words) in [
        ("chaso = true".into(), "config", "error", "did you mean \"chaos\"?"),
        ("min_free_disk = '900t'".into(), "disk", "error", "berth prune"),
        (format!("[profiles.default]\nmounts = [{nowhere:?}]"), "profile default", "error", "create it"),
        (format!("[profiles.other]\nmounts = [{nowhere:?}]"), "profile other", "warning", "create it"),
        ("[profiles.default]\nimage = 'berth-absent:1'".into(), "profile default", "ok", "will pull"),
    ] {
        berth.write_config(&config);
        assert_finds(&berth.cli_json(&["doctor"]).exits(i32::from(status == "error")), check, status, words);
    }
}

#[test]
fn a_running_daemon_checks_its_own_agents_and_keys_and_shows_no_key() {
    let berth = Berth::setup().create();
    let env_file = berth.dir("keys").join("env");
    fs::write(&env_file, "GOOD_KEY=dummy-key-value").unwrap();
    let agent = |name, program, key| {
        format!("[agents.{name}]\ndriver = 'stream-json'\ncommand = ['{program}']\nsecrets = ['{key}']\n")
    };
    let agents = [
        agent("good", "sh", "GOOD_KEY"),
        agent("keyless", "sh", "MY_KEY"),
        agent("lost", "absent", "GOOD_KEY"),
    ];
    berth.write_config(&format!("[profiles.default]\nenv_file = {env_file:?}\n{}", agents.concat()));
    berth.provide_compose();
    berth.serve();

    // The daemon doesn't have this one.
    let report = doctor_with(&berth, "MY_KEY", "dummy-key-value").ok();
    assert_finds(&report, "compose", "ok", "docker-compose");
    assert_finds(&report, "agent good", "ok", "/sh, with a key in GOOD_KEY");
    assert_finds(&report, "agent keyless", "warning", "set MY_KEY");
    assert_finds(&report, "agent lost", "warning", "install it");
    assert!(!report.stdout.contains("dummy-key-value"));

    berth.write_config("chaso = true");
    let table = berth.cli(&["doctor"]).exits(1).stdout;
    assert!(table.lines().any(|line| line.starts_with("error") && line.contains("config.toml:")), "{table}");
}
