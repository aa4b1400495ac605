//! A daemon that is not root, and callers that are neither root nor its user.

use super::Machine;
use crate::support::{docker, json};

fn with_alice_in_the_group() -> Machine {
    let mut machine = Machine::with_package();
    machine.sh("systemd-sysusers --inline 'm alice berth'");
    machine.log_in("alice");
    machine
}

#[test]
fn a_managed_session_belongs_to_the_daemons_user_and_only_the_group_is_admitted() {
    let mut machine = with_alice_in_the_group();
    let session = machine.berth.open();
    session.prompt("mkdir -p a/b ~/c; echo work >a/b/file; chmod 500 a/b; git status --short").ok();
    let workspace = session.workspace();
    assert_eq!(machine.sh(&format!("stat -c %U '{}/a/b/file'", workspace.display())), "berth");
    machine.berth.cli(&["sleep", &session.id]).ok();
    assert_eq!(session.prompt("cat a/b/file").text(), "work");
    machine.berth.cli(&["rm", "--discard", &session.id]).ok();
    assert_eq!(machine.sh("cd /var/lib/berth; find workspaces sessions -mindepth 1"), "");

    machine.log_in("bob");
    machine.berth.cli(&["ls"]).refuses(1, &["/run/berth.sock", "group"]);
    machine.berth.cli(&["run", "--agent", "shell", "true"]).refuses(125, &["/run/berth.sock", "group"]);
    assert_eq!(machine.sh_as("bob", "ls -A ~"), "", "a second daemon was started");
}

#[test]
fn a_directory_that_the_daemon_cannot_read_is_lent_and_its_files_stay_the_lenders() {
    let machine = with_alice_in_the_group();
    let project = machine.sh_as("alice", "cd; git init -q project; cd project; echo mine >old; pwd");
    assert_ne!(machine.spawn_as("berth", &format!("ls '{project}'")).finish().code, 0);

    let session = machine.berth.open_with(&["--agent", "shell", "--dir", &project]);
    assert_eq!(session.prompt("cat old; echo turn >from-turn; echo kept >~/note").text(), "mine");
    assert_eq!(session.sh("echo exec >from-exec; id -u").text(), "4101");
    session.sh("touch .git/hooks/pre-commit").exits(1);

    let container = session.container();
    machine.berth.cli(&["sleep", &session.id]).ok();
    assert!(!docker::exists(&container));
    assert_eq!(session.prompt("cat from-turn from-exec ~/note").text(), "turn\nexec\nkept");

    machine.berth.cli(&["rm", &session.id]).ok();
    assert_eq!(machine.berth.containers(), [] as [String; 0]);
    assert_eq!(machine.sh("find /var/lib/berth/sessions -mindepth 1"), "");
    assert_eq!(
        machine.sh(&format!("cd '{project}'; stat -c '%n %U:%G' *")),
        "from-exec alice:alice\nfrom-turn alice:alice\nold alice:alice"
    );
}

#[test]
fn the_sandbox_shows_the_daemon_the_hosts_own_directories() {
    let machine = with_alice_in_the_group();
    let (own, others) = (machine.shared.join("own"), machine.shared.join("others"));
    let (own, others) = (own.to_str().unwrap(), others.to_str().unwrap());
    machine.sh(&format!("install -d -o alice '{own}'; install -d -o bob '{others}'"));
    machine.berth.cli(&["run", "--agent", "shell", "--dir", own, "touch file"]).ok();
    assert_eq!(machine.sh(&format!("stat -c %U '{own}/file'")), "alice");
    machine.berth.cli(&["new", "--agent", "shell", "--dir", others]).refuses(1, &["uid 4102"]);
}

#[test]
fn an_uploaded_repository_gets_standbys_that_follow_each_upload() {
    let machine = with_alice_in_the_group();
    let commit = |text: &str| {
        let git = "git -c user.name=Alice -c user.email=alice@localhost";
        let script = format!(
            "cd; git init -q app; cd app; echo {text} >file; git add .; {git} commit -qm {text}; git rev-parse HEAD"
        );
        machine.sh_as("alice", &script)
    };
    let (first, path) = (commit("one"), machine.sh_as("alice", "echo ~/app"));
    let open = || machine.berth.open_with(&["--repo", &path]);
    open();
    machine.berth.send("/pool", "resize", json!({"warm": 1}));
    let standby = machine.berth.await_repo_standby(&first);
    assert_eq!(open().id, standby);

    machine.berth.await_repo_standby(&first);
    let second = commit("two");
    assert_eq!(open().sh("cat file").text(), "two");
    machine.berth.await_repo_standby(&second);
}
