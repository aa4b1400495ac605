//! Whose directory it is, and how long it lasts.

use std::{
    fs,
    os::unix::fs::{MetadataExt, lchown, symlink},
    path::PathBuf,
};

use crate::support::*;

/// A small repository that belongs to an ordinary user.
fn project(berth: &Berth) -> PathBuf {
    let root = berth.dir("my project");
    for directory in ["src", "empty", ".git/objects", ".git/refs"] {
        fs::create_dir_all(root.join(directory)).unwrap();
    }
    fs::write(root.join(".git/HEAD"), "ref: refs/heads/main\n").unwrap();
    fs::write(root.join("src/notes"), "mine\n").unwrap();
    symlink("src/notes", root.join("link")).unwrap();
    if is_root() {
        snapshot(&root).keys().for_each(|path| lchown(path, Some(4321), Some(4322)).unwrap());
    }
    root
}

#[test]
fn a_borrowed_directory_is_identical_after_a_sessions_whole_life() {
    let berth = Berth::start();
    let root = project(&berth);
    let before = snapshot(&root);

    let session = berth.open_with(&["--agent", "shell", "--dir", "my project"]);
    assert_eq!(session.workspace(), root);
    assert_eq!(session.prompt("cat link").text(), "mine");
    assert_ne!(session.prompt("touch .git/config").code, 0);
    berth.cli(&["sleep", &session.id]).ok();
    berth.kill();
    berth.serve();
    berth.send(&session.path("/lease"), "inspect", json!({}));
    for command in ["diff", "archive", "unarchive", "restart", "diff"] {
        berth.cli(&[command, &session.id]).ok();
    }

    let report = berth.json(&["rm", "--discard", &session.id]);
    assert_eq!((&report["ownership"], &report["destructive_operations"]), (&json!("borrowed"), &json!([])));
    assert_eq!(snapshot(&root), before);
    berth.assert_empty();
}

#[test]
fn work_in_a_borrowed_directory_belongs_to_its_owner_and_stays() {
    let berth = Berth::start();
    let root = project(&berth);
    let session = berth.open_with(&["--agent", "shell", "--dir", "my project"]);
    session.prompt("touch by-turn").ok();
    session.sh("touch by-exec").ok();
    berth.cli(&["rm", &session.id]).ok();

    let owner = |path: PathBuf| path.metadata().map(|meta| (meta.uid(), meta.gid())).unwrap();
    assert_eq!(["by-turn", "by-exec"].map(|name| owner(root.join(name))), [owner(root); 2]);
}

#[test]
fn a_failed_open_releases_a_managed_lease_and_spares_a_borrowed_one() {
    let proxy = Proxy::start();
    let berth = Berth::setup().docker_host(proxy.host()).start();
    let root = project(&berth);
    let before = snapshot(&root);
    proxy.fail("POST", "/start", usize::MAX, 400, "not today");

    berth.cli(&["new"]).refuses(1, &["not today"]);
    berth.assert_empty();
    berth.cli(&["new", "--dir", "my project"]).refuses(1, &["not today"]);
    berth.assert_empty();
    assert_eq!(snapshot(&root), before);
}

#[test]
fn a_workspace_and_home_outlive_interrupts_containers_and_daemons() {
    let berth = Berth::start();
    let session = berth.open();
    let lease = session.show()["lease"].take();
    assert_eq!((&lease["ownership"], &lease["released"]), (&json!("managed"), &json!(false)));
    session.await_output(
        session.queue("echo work >file; echo home >~/file; echo written; sleep 1000"),
        "written",
    );

    berth.cli(&["interrupt", &session.id]).ok();
    berth.cli(&["sleep", &session.id]).ok();
    berth.kill();
    berth.serve();
    assert_eq!(session.prompt("cat file ~/file").text(), "work\nhome");
    assert_eq!(session.show()["lease"], lease);

    berth.cli(&["rm", &session.id]).refuses(1, &["--discard"]);
    assert_eq!(session.sh("cat file").text(), "work");
}

#[test]
fn removal_waits_for_the_container_and_takes_the_managed_root_only() {
    let proxy = Proxy::start();
    let berth = Berth::setup().docker_host(proxy.host()).start();
    let (session, neighbour) = (berth.open(), berth.open());
    let (root, outside) = (session.workspace(), project(&berth));
    let script = format!(
        "ln -s '{}' out; ln -s ../{} next; ln -s '{0}' ~/out
         mkdir -p locked/in $(printf 'd/%.0s' $(seq 1500)); touch locked/in/file; chmod 500 locked/in; chmod 0 locked",
        outside.display(),
        neighbour.id
    );
    session.sh(&script).ok();
    let others = || [snapshot(&outside), snapshot(&neighbour.workspace())];
    let (before, container) = (others(), session.container());

    let hold = proxy.hold("DELETE", &container);
    let removal = berth.spawn(&["rm", "--json", "--discard", &session.id]);
    proxy.await_count("DELETE", &container, 1);
    assert!(["out", "locked", "d"].iter().all(|name| root.join(name).symlink_metadata().is_ok()));
    drop(hold);

    let report = removal.finish().json();
    assert!(report["destructive_operations"].to_string().contains(root.to_str().unwrap()), "{report}");
    assert!(!root.exists() && !berth.home.join("sessions").join(&session.id).exists());
    assert_eq!(others(), before);
}
