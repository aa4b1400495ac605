use std::{fs, os::unix::fs::symlink};

use super::{open, start, web};
use crate::support::{Berth, Proxy, docker, eventually, snapshot, string};

#[test]
fn a_path_swapped_for_a_symlink_never_shows_a_service_what_is_outside() {
    let proxy = Proxy::start();
    let berth = start(Berth::setup().docker_host(proxy.host()));
    let (image, outside) = (berth.redis_image(), berth.dir("outside"));
    fs::write(outside.join("file"), "outside").unwrap();
    let file = web(&image, "    volumes: [./src:/src, ./conf:/conf:ro, ./made/here:/made]\n")
        + &format!("  other: {{image: {image}, command: sleep 600, volumes: ['.:/all']}}\n");
    let session =
        open(&berth, &[("compose.yaml", &file), ("src/file", "inside"), ("conf", "one"), ("late/file", "")]);
    let (web, other) = (session.await_service("web", "running"), session.await_service("other", "running"));
    let sees = |path| docker::text(&["exec", &web, "cat", path]);
    session.prompt("touch made/here/mine; echo two >draft; mv draft conf").ok();
    eventually("the service sees the file's new text", || sees("/conf") == "two");

    // After the check and before Docker mounts it.
    let hold = proxy.hold("POST", "/volumes/create");
    let asked = proxy.count("POST", "/volumes/create");
    session.sh("sed -i 's|volumes: .\\./src|volumes: [./late:/late, ./src|' compose.yaml").ok();
    eventually("the directory is about to be mounted", || proxy.count("POST", "/volumes/create") > asked);
    let workspace = session.workspace();
    fs::rename(workspace.join("late"), workspace.join("early")).unwrap();
    symlink(&outside, workspace.join("late")).unwrap();
    drop(hold);
    session.await_notice("was replaced while it was being mounted");
    assert_eq!(session.await_service("web", "running"), web);

    // By another service, with no daemon to notice, before Docker starts the container again.
    berth.kill();
    let swap = "cd /all; mv src was; ln -s $0 src; rm conf; ln -s $0/file conf";
    docker::text(&["exec", &other, "sh", "-c", swap, outside.to_str().unwrap()]);
    docker::text(&["restart", "--time=0", &web]);
    assert_eq!([sees("/src/file"), sees("/conf")], ["inside", "two"]);

    // As after a reboot, when nothing holds the mount.
    docker::text(&["kill", &web]);
    for holder in berth.labelled("container", "berth.role=pin") {
        docker::text(&["rm", "--force", &holder]);
    }
    assert!(docker::cli(&["start", &web]).exits(1).stderr.contains("no such file"));

    berth.serve();
    assert!(string(&session.services()["problem"]).contains("symbolic link"));
    session.prompt("rm late src conf; mv was src; echo three >conf").ok();
    berth.cli(&["services", &session.id, "--up"]).ok();
    let web = session.await_service("web", "running");
    assert_eq!(docker::text(&["exec", &web, "cat", "/src/file", "/conf"]), "insidethree");
}

#[test]
fn services_create_nothing_in_a_borrowed_directory_and_write_only_as_its_owner() {
    let berth = start(Berth::setup());
    let file = web(&berth.redis_image(), "    volumes: ['.:/app', ./data:/data, /app/node_modules]\n");
    let repo = berth.repo_with_services(&[("compose.yaml", &file)]);
    if crate::support::is_root() {
        repo.sh("chown -R 4321:4321 .");
    }
    let (owner, before) = (repo.sh("stat -c %u:%g ."), snapshot(repo.path.as_ref()));
    let session = berth.open_with(&["--agent", "shell", "--dir", &repo.path]);
    assert!(string(&session.services()["problem"]).contains("\"./data\": it does not exist"));
    assert_eq!(snapshot(repo.path.as_ref()), before);
    session.prompt("mkdir data").ok();
    assert!(string(&session.services()["problem"]).contains("\"./node_modules\": it does not exist"));
    session.prompt("mkdir node_modules").ok();

    let web = session.await_service("web", "running");
    docker::text(&["exec", &web, "touch", "/data/made"]);
    assert_eq!(repo.sh("stat -c %u:%g data/made"), owner);
    docker::cli(&["exec", &web, "touch", "/app/.git/hooks/pre-commit"]).refuses(1, &["Read-only"]);
    let before = snapshot(repo.path.as_ref());
    berth.cli(&["rm", &session.id]).ok();
    super::assert_nothing_left_in_docker(&session);
    assert_eq!(snapshot(repo.path.as_ref()), before);
}
