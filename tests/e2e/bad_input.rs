//! Each mistake gets one line that names the cause and the fix, and leaves nothing half-made.

use std::{
    fs::{self, Permissions},
    os::unix::{fs::PermissionsExt, net::UnixListener},
};

use crate::support::*;

const RUN: [&str; 4] = ["run", "--agent", "shell", "true"];

#[test]
fn without_docker_nothing_starts() {
    let mut berth = Berth::setup().no_config().create();
    let socket = berth.dir("engine").join("docker.sock");
    berth.docker_host = format!("unix://{}", socket.display());

    berth.cli(&RUN).refuses(125, &[socket.to_str().unwrap(), "start Docker"]);
    assert_eq!(berth.cli_json(&["new"]).exits(1).error_code(), "docker_unavailable");
    assert!(!berth.home.exists());
}

#[test]
fn a_daemon_without_docker_refuses_new_sessions() {
    let proxy = Proxy::start();
    proxy.cut();
    let berth = Berth::setup().docker_host(proxy.host()).start();
    berth.cli(&RUN).refuses(125, &["Docker is not running", "start it"]);
    berth.assert_empty();
}

#[test]
fn a_forbidden_docker_socket_names_the_group_to_join() {
    let mut berth = Berth::setup().no_config().create();
    let socket = berth.dir("engine").join("docker.sock");
    let _listener = UnixListener::bind(&socket).unwrap();
    fs::set_permissions(&socket, Permissions::from_mode(0o000)).unwrap();
    berth.docker_host = format!("unix://{}", socket.display());

    berth.cli_unprivileged(&RUN).refuses(125, &["permission denied", "usermod -aG docker"]);
    assert!(!berth.home.exists());
}

#[test]
fn an_unknown_session_is_refused_by_every_command() {
    let berth = Berth::start();
    for (command, code) in [
        (&["prompt", "nobody", "true"][..], 125),
        (&["exec", "nobody", "--", "true"], 125),
        (&["show", "nobody"], 1),
        (&["events", "nobody"], 1),
        (&["wait", "nobody"], 1),
        (&["interrupt", "nobody"], 1),
        (&["sleep", "nobody"], 1),
        (&["restart", "nobody"], 1),
        (&["rm", "nobody"], 1),
        (&["send", "/sessions/nobody", "status"], 1),
        (&["messages", "/sessions/nobody/lease"], 1),
    ] {
        berth.cli(command).refuses(code, &["nobody", "berth ls"]);
        assert_eq!(berth.cli_json(command).refuses(code, &[]).error_code(), "unknown_session");
    }
    berth.assert_empty();
}

#[test]
fn a_bad_actor_message_or_json_says_what_would_work() {
    let berth = Berth::start();
    for (command, code, words) in [
        (&["send", "/stroe", "status"][..], "unknown_actor", ["/stroe", "/store"]),
        (&["messages", "/stroe"], "unknown_actor", ["/stroe", "/store"]),
        (&["chaos", "kill", "/stroe"], "unknown_actor", ["/stroe", "/store"]),
        (&["send", "/sessions", "opne"], "unknown_message", ["opne", "open"]),
        (&["send", "/sessions", "open", "{"], "invalid_request", ["bad JSON", "berth messages /sessions"]),
        (&["send", "/sessions", "open", "[]"], "invalid_request", ["object", "berth messages /sessions"]),
        (&["send", "/sessions", "open", r#"{"name": 1}"#], "invalid_request", ["bad JSON", "string"]),
        (&["send", "/sessions", "open", r#"{"nmae": "a"}"#], "invalid_request", ["nmae", "name"]),
    ] {
        berth.cli(command).refuses(1, &words);
        assert_eq!(berth.cli_json(command).refuses(1, &[]).error_code(), code, "{command:?}");
    }
    let response = berth.post("/v1/actors/sessions/open", "{");
    assert_eq!((response.status, response.json()["code"].take()), (400, json!("invalid_request")));
    assert!(berth.tree().iter().all(|actor| actor["restarts"] == 0));
    berth.assert_empty();
}

#[test]
fn a_session_that_cannot_be_as_asked_is_never_begun() {
    let berth = Berth::start();
    let (missing, file) = (berth.dir("work").join("missing"), berth.dir("work").join("file"));
    fs::write(&file, "").unwrap();
    for (options, words) in [
        (["--dir", missing.to_str().unwrap()], ["missing", "check the path"]),
        (["--dir", file.to_str().unwrap()], ["is a file", "directory"]),
        (["--dir", berth.home.to_str().unwrap()], ["state", "directory"]),
        (["--name", "../up"], ["../up", "letters"]),
        (["--agent", "shel"], ["\"shel\"", "\"shell\""]),
        (["--profile", "large"], ["large", "default"]),
    ] {
        berth.cli(&[&["new"][..], &options].concat()).refuses(1, &words);
    }
    let open = json!({"dir": missing}).to_string();
    berth.cli(&["send", "/sessions", "open", &open]).refuses(1, &["missing", "check the path"]);
    berth.cli(&["run", "delete the old files"]).refuses(125, &["no default agent", "--agent"]);
    berth.cli(&["run", "--agent", "shell", ""]).refuses(125, &["empty"]);
    assert!(!missing.exists());
    berth.assert_empty();
}

#[test]
fn a_second_daemon_is_refused_and_disturbs_nothing() {
    let berth = Berth::start();
    let session = berth.open();
    berth.cli(&["serve"]).refuses(1, &["already running", "berth stop"]);
    assert_eq!(berth.cli_json(&["serve"]).exits(1).error_code(), "daemon_running");
    assert_eq!(session.prompt("echo fine").text(), "fine");
}

#[test]
fn misuse_and_a_missing_daemon_have_their_own_exit_codes() {
    let berth = Berth::setup().no_config().create();
    berth.cli(&["ls"]).refuses(1, &["no daemon", "berth serve"]);
    berth.cli(&["lss"]).refuses(2, &["lss", "--help"]);
    berth.cli(&["show"]).refuses(2, &["SESSION", "berth show --help"]);
    berth.cli(&["exec"]).refuses(125, &["berth exec --help"]);
    assert_eq!(berth.cli_json(&["show"]).exits(2).error_code(), "invalid_request");
    assert!(!berth.home.exists());
}

#[test]
fn a_bad_config_names_its_file_and_starts_no_daemon() {
    let berth = Berth::setup().config("choas = true").create();
    berth.cli(&RUN).refuses(125, &["config.toml", "choas", "chaos"]);
    berth.cli(&["serve"]).refuses(1, &["config.toml", "choas", "chaos"]);
    assert_eq!(berth.daemon_pid(), None);
}

#[test]
fn a_mount_that_would_show_berths_own_state_is_refused() {
    let berth = Berth::setup().create();
    berth.write_config(&format!("[profiles.default]\nmounts = [{:?}]", berth.home.parent().unwrap()));
    berth.serve();
    berth.cli(&["new"]).refuses(1, &["Berth's own state"]);
    berth.assert_empty();
}
