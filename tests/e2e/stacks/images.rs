//! What real images bring with them: builds, volumes of their own, and BusyBox.

use std::fs;

use super::{assert_nothing_left_in_docker, open, start, web};
use crate::support::{Berth, docker, snapshot};

#[test]
fn a_built_service_gets_no_proxy_password_and_its_images_volume_is_packed_and_removed() {
    let berth = start(Berth::setup().config("[profiles.default]\nnetwork = 'bridge'\ncompose_build = true"));
    let proxies =
        ["http", "https", "ftp", "all"].map(|kind| format!(r#""{kind}Proxy": "http://u:dummy@localhost:9""#));
    let config = format!(r#"{{"proxies": {{"default": {{{}}}}}}}"#, proxies.join(","));
    fs::write(berth.dir("user/.docker").join("config.json"), config).unwrap();
    let recipe = format!("FROM {}\nRUN env >/built\nCOPY text /text\nVOLUME /state\n", berth.redis_image());
    let file =
        "services:\n  app: {build: app, command: sleep 600, environment: [HTTP_PROXY, NO_PROXY=own]}\n";
    let session = open(&berth, &[("compose.yaml", file), ("app/Dockerfile", &recipe), ("app/text", "one")]);
    let run = |script| docker::text(&["exec", &session.await_service("app", "running"), "sh", "-c", script]);
    let volume = || docker::inspect(&session.await_service("app", "running"))["Mounts"].to_string();

    let variables = run("cat /built; env; echo kept >/state/file");
    assert!(variables.contains("NO_PROXY=own") && !variables.contains("dummy"), "{variables}");
    let volumes = berth.labelled("volume", "berth.role=service");
    assert!(volumes.len() == 1 && volume().contains(&volumes[0]), "{volumes:?}");

    session.sh("echo two >app/text").ok();
    berth.cli(&["restart", &session.id]).ok();
    assert_eq!(run("cat /text /state/file"), "two\nkept");
    berth.cli(&["archive", &session.id]).ok();
    assert_nothing_left_in_docker(&session);
    berth.cli(&["unarchive", &session.id]).ok();
    session.sh("true").ok();
    assert_eq!(run("cat /state/file"), "kept");

    berth.cli(&["rm", "--discard", &session.id]).ok();
    assert_nothing_left_in_docker(&session);
    assert_eq!(berth.labelled("image", "berth.stack"), [""; 0]);
}

#[test]
fn the_proxy_leads_to_a_service_itself_and_to_any_name_and_up_starts_one_that_ended_well() {
    let berth = start(Berth::setup().config("[profiles.default]\nnetwork = 'none'"));
    let image = berth.redis_image();
    let health =
        "    healthcheck: {test: 'wget -qO- http://localhost/passwd', interval: 200ms, retries: 500}\n";
    let file = web(&image, health).replace("  web:", "  my_web:")
        + &format!("  cache: {{image: {image}, command: redis-server --save ''}}\n");
    let session = open(&berth, &[("compose.yaml", &file)]);
    session.await_service("my_web", "healthy");
    let cache = session.await_service("cache", "running");
    let fetched = docker::text(&["exec", &cache, "curl", "-sS", "http://my_web/nsswitch.conf"]);
    assert_eq!(fetched, "hosts: files dns");

    docker::cli(&["exec", &cache, "sh", "-c", "until redis-cli shutdown; do sleep 0.1; done"]);
    session.await_service("cache", "exited");
    assert_eq!(docker::inspect(&cache)["State"]["ExitCode"], 0);
    berth.cli(&["services", &session.id, "--up"]).ok();
    assert!(docker::is_running(&cache));
}

#[test]
fn an_images_working_directory_is_not_made_in_a_borrowed_directory() {
    let berth = start(Berth::setup().config("[profiles.default]\nnetwork = 'none'\ncompose_build = true"));
    let recipe = format!("FROM {}\nWORKDIR /app/work\n", berth.redis_image());
    let file = "services:\n  app: {build: app, command: sleep 600, volumes: ['./app:/app']}\n";
    let repo = berth.repo_with_services(&[("compose.yaml", file), ("app/Dockerfile", &recipe)]);
    let before = snapshot(repo.path.as_ref());
    let session = berth.open_with(&["--dir", &repo.path]);
    session.await_notice("\"./app/work\": it does not exist");
    assert_eq!(snapshot(repo.path.as_ref()), before);
}
