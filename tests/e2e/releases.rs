//! Giving a workspace up: `rm`, `release`, `reset` and the archive.

use std::{fs, os::unix::fs::symlink, path::Path, thread};

use crate::support::{source::Source, *};

const FILL: &str = "
    echo ignored >.gitignore; mkdir -p ignored/empty many; echo kept >ignored/file; ln ignored/file hard
    ln -s nowhere link; echo secret >~/token; chmod 400 ~/token; touch -d 2001-02-03 ignored/file
    for n in $(seq 300); do head -c 20000 /dev/urandom >many/$n; done";
/// All that an archive must bring back, as the session sees it.
const DESCRIBE: &str = "
    find /workspace ~ -path /workspace/.git -prune -o -printf '%p %y %m %U %n %T@ %l\\n' | sort
    cat ignored/file many/* ~/token | cksum; git log --format=%H";

/// Puts a link to `target` in the place of a root, until it is dropped.
struct Swap<'a>(&'a Path);

impl<'a> Swap<'a> {
    fn new(root: &'a Path, target: &Path) -> Self {
        fs::rename(root, root.with_extension("aside")).unwrap();
        symlink(target, root).unwrap();
        Self(root)
    }
}

impl Drop for Swap<'_> {
    fn drop(&mut self) {
        fs::remove_file(self.0).and_then(|()| fs::rename(self.0.with_extension("aside"), self.0)).unwrap();
    }
}

fn release(session: &Session, arguments: &str) -> Finished {
    session.berth.cli_json(&["send", &session.path("/lease"), "release", arguments])
}

#[test]
fn unsaved_work_is_refused_whichever_message_asks() {
    let berth = Berth::start();
    let session = berth.open();
    session.prompt("echo 1 >a").ok();
    berth.cli(&["export", &session.id, "--bundle", "saved"]).ok();
    let container = session.container();
    for (make, undo) in [
        ("touch new", "rm new"),
        ("echo 2 >a; git stash -q", "git stash drop -q"),
        ("git switch -qc side; git commit -q --allow-empty -m x; git switch -q -", "git branch -qD side"),
    ] {
        session.sh(make).ok();
        assert_eq!(berth.cli_json(&["rm", &session.id]).error_code(), "unsaved_work", "{make}");
        session.sh(undo).ok();
    }
    assert_eq!(session.container(), container);

    session.sh("touch new").ok();
    assert_eq!(release(&session, "{}").error_code(), "unsaved_work");
    assert_eq!(berth.cli_json(&["rm", &session.id]).error_code(), "unsaved_work");
    berth.cli(&["send", "/sessions", "reset", r#"{"confirm": true}"#]).refuses(1, &["unsaved"]);
    berth.cli(&["archive", &session.id]).ok();
    berth.cli(&["rm", &session.id]).refuses(1, &["unsaved", "unarchive"]);
    berth.cli(&["unarchive", &session.id]).ok();

    session.sh("rm new; echo ignored >.git/info/exclude; touch ignored").ok();
    berth.cli(&["rm", &session.id]).ok();
    berth.assert_empty();
}

#[test]
fn fifty_concurrent_releases_remove_once() {
    let proxy = Proxy::start();
    let berth = Berth::setup().docker_host(proxy.host()).start();
    let session = berth.open();
    let (root, target) = (session.workspace(), format!("/v1/actors{}/release", session.path("/lease")));
    let reports: Vec<_> = thread::scope(|scope| {
        let releases: Vec<_> =
            (0..50).map(|_| scope.spawn(|| berth.post(&target, r#"{"discard": true}"#).json())).collect();
        releases.into_iter().map(|release| release.join().unwrap()).collect()
    });
    assert!(!root.exists() && berth.containers().is_empty());
    assert_eq!(proxy.count("GET", "/volumes"), 1, "each attempt lists the session's volumes once");

    let later = release(&session, "{}").json();
    assert_eq!((&later["already_released"], &later["destructive_operations"]), (&json!(true), &json!([])));
    assert!(reports.iter().all(|report| report["released_at"] == later["released_at"]), "{reports:?}");
    assert!(reports.iter().any(|report| report["destructive_operations"] != json!([])));
    assert_eq!(berth.send(&session.path("/lease"), "describe", json!({}))["released"], true);
    session.prompt("true").refuses(125, &["released"]);
    berth.cli(&["diff", &session.id]).refuses(1, &["released"]);
}

#[test]
fn a_root_swapped_for_a_link_is_refused_and_the_release_can_be_tried_again() {
    let berth = Berth::start();
    let (session, outside) = (berth.open(), Source::new(&berth, "outside"));
    let (root, before) = (session.workspace(), snapshot(outside.path.as_ref()));
    berth.cli(&["sleep", &session.id]).ok();

    let swap = Swap::new(&root, outside.path.as_ref());
    assert_eq!(release(&session, r#"{"discard": true}"#).error_code(), "workspace_ownership_violation");
    for command in [&["rm", "--discard"][..], &["archive"]] {
        assert_eq!(
            berth.cli_json(&[command, &[&session.id]].concat()).error_code(),
            "workspace_ownership_violation"
        );
        session.await_state("asleep");
    }
    assert_eq!(session.show()["lease"]["released"], false);
    drop(swap);

    assert_eq!(release(&session, "{}").json()["already_released"], false);
    assert_eq!(snapshot(outside.path.as_ref()), before);
}

#[test]
fn reset_needs_confirmation_tries_every_lease_and_keeps_those_that_fail() {
    let berth = Berth::start();
    let sessions = [(); 4].map(|()| berth.open());
    sessions[1].await_output(sessions[1].queue("echo running; sleep 1000"), "running");
    sessions[1].queue("true");
    let (roots, outside) = (sessions.each_ref().map(Session::workspace), berth.dir("outside"));
    berth.cli(&["send", "/sessions", "reset"]).refuses(1, &["confirm"]);
    assert_eq!(berth.containers().len(), 4);

    let swaps = [Swap::new(&roots[0], &outside), Swap::new(&roots[2], &outside)];
    let everything = r#"{"confirm": true, "discard": true}"#;
    let failed = berth.cli_json(&["send", "/sessions", "reset", everything]);
    assert_eq!(failed.error_code(), "workspace_unavailable");
    let details = serde_json::from_str::<Value>(&failed.stderr).unwrap()["details"].take();
    assert_eq!((&details["attempted"], &details["released"]), (&json!(4), &json!(2)));
    assert_eq!(details["failed"], json!([sessions[0].id, sessions[2].id]));
    assert!(
        (0..2).all(|index| details["causes"][index]["code"] == "workspace_ownership_violation"),
        "{details}"
    );
    assert_eq!((berth.sessions().len(), berth.containers().len()), (2, 0));

    drop(swaps);
    assert_eq!(berth.json(&["send", "/sessions", "reset", everything])["released"], 2);
    berth.assert_empty();
}

#[test]
fn an_archive_stops_the_writers_first_and_brings_everything_back() {
    let berth = Berth::start();
    let session = berth.open();
    session.prompt(FILL).ok();
    // Each number goes to the home before it goes to the workspace.
    session
        .prompt(
            "(n=0; while n=$((n+1)); do echo $n >>~/count; echo $n >>ignored/count; done) >/dev/null 2>&1 &",
        )
        .ok();
    let root = session.workspace();
    eventually("the writer writes", || root.join("ignored/count").exists());
    let seen = fs::read_to_string(root.join("ignored/count")).unwrap().lines().count();

    let report = berth.json(&["archive", &session.id]);
    assert_eq!((&report["lease_id"], &report["already_released"]), (&json!(session.id), &json!(false)));
    assert_eq!((session.state().as_str(), root.exists(), berth.containers().len()), ("archived", false, 0));
    assert_eq!(berth.json(&["archive", &session.id])["already_released"], true);
    session.prompt("true").refuses(125, &["berth unarchive"]);

    berth.cli(&["unarchive", &session.id]).ok();
    let counts = session.sh("wc -l <~/count; wc -l <ignored/count").text();
    let [home, workspace] = counts.lines().map(|count| count.parse().unwrap()).collect::<Vec<usize>>()[..]
    else {
        panic!()
    };
    assert!(workspace >= seen && (workspace..=workspace + 1).contains(&home), "{counts}, {seen}");
}

#[test]
fn a_crash_at_any_step_of_archiving_or_unarchiving_loses_nothing() {
    let proxy = Proxy::start();
    let berth = Berth::setup().docker_host(proxy.host()).start();
    let session = berth.open();
    session.prompt(FILL).ok();
    let (before, root) = (session.sh(DESCRIBE).text(), session.workspace());
    let kept = berth.home.join("sessions").join(&session.id);
    let (draft, archive) = (kept.join("archive/draft"), kept.join("archive/archive.tar.zst"));
    let files = || fs::read_dir(root.join("many")).map_or(0, Iterator::count);

    // Kills the daemon as soon as the step shows, or once the command is over if it passed too quickly.
    let crash = |command: &str, step: &dyn Fn() -> bool| {
        let mut request = berth.spawn(&["send", &session.path(""), command]);
        while !step() && request.is_running() {
            thread::yield_now();
        }
        berth.kill();
        assert!(files() == 300 || archive.exists(), "{command} left neither the workspace nor an archive");
        berth.serve();
        eventually(&format!("{command} is seen through"), || berth.cli(&[command, &session.id]).code == 0);
    };
    let requests = |path| {
        let (earlier, proxy) = (proxy.count("POST", path), &proxy);
        move || proxy.count("POST", path) > earlier
    };
    crash("archive", &requests("/stop"));
    crash("unarchive", &|| root.exists());
    crash("archive", &requests("/start"));
    crash("unarchive", &requests("/start"));
    crash("archive", &|| draft.exists());
    crash("unarchive", &|| files() > 0);
    crash("archive", &|| archive.exists());
    crash("unarchive", &|| !archive.exists());
    crash("archive", &|| files() < 300);
    berth.cli(&["unarchive", &session.id]).ok();
    crash("archive", &|| !root.exists());
    berth.cli(&["unarchive", &session.id]).ok();
    assert_eq!(session.sh(DESCRIBE).text(), before);
}

#[test]
fn run_with_rm_archives_and_a_damaged_archive_is_kept() {
    let berth = Berth::start();
    let done = berth.cli(&["run", "--agent", "shell", "--name", "job", "--rm", "echo work >a"]).ok();
    let session = berth.session(&string(&berth.json(&["show", "job"])["id"]));
    assert!(done.stderr.contains("berth unarchive") && session.state() == "archived", "{done}");

    let path = berth.home.join(format!("sessions/{}/archive/archive.tar.zst", session.id));
    let whole = fs::read(&path).unwrap();
    fs::write(&path, &whole[..whole.len() - 9]).unwrap();
    berth.cli(&["unarchive", "job"]).refuses(1, &["damaged"]);
    eventually("what was half restored is gone", || session.show()["lease"]["released"] == true);
    session.await_state("archived");

    fs::write(&path, whole).unwrap();
    berth.cli(&["unarchive", "job"]).ok();
    assert_eq!(session.sh("cat a").text(), "work");
}
