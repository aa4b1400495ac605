//! The commit after a turn, and the ways to see the work and bring it out.

use std::fs;

use crate::support::{source::Source, *};

fn open_clone<'a>(berth: &'a Berth, source: &Source, options: &[&str]) -> Session<'a> {
    berth.open_with(&[&["--agent", "shell", "--repo", &source.path], options].concat())
}

fn subjects(session: &Session) -> String {
    session.sh("git log --format=%s").text()
}

#[test]
fn each_turn_that_changes_something_is_committed_whatever_its_outcome() {
    let berth = Berth::setup()
        .config("[profiles.default]\ngit_name = 'Night Shift'\ngit_email = 'n@example.com'")
        .start();
    let session = berth.open();
    assert!(session.prompt("echo 1 >a\n# more").ok().stderr.contains("committed"));
    session.prompt("true").ok();
    session.prompt("echo 2 >a; exit 3").exits(3);
    assert_eq!(subjects(&session), "echo 2 >a; exit 3\necho 1 >a");
    assert_eq!(
        session.sh("git status --short; git branch --show-current").text(),
        format!("berth/{}", session.id)
    );
    assert_eq!(session.sh("git log -1 --format='%an %ce'").text(), "Night Shift n@example.com");
    let turns: Vec<_> =
        session.transcript().of_type("committed").iter().map(|event| event["turn"].clone()).collect();
    assert_eq!(turns, [1, 3]);
}

#[test]
fn a_turn_that_ended_while_the_daemon_was_down_is_committed_once() {
    let berth = Berth::start();
    let session = berth.open();
    let workspace = session.workspace();
    for turn in 1..=4 {
        let gate = session.gate();
        session.queue(&format!("{gate}; echo {turn} >file"));
        gate.await_arrival();
        berth.kill();
        gate.open();
        eventually("the turn writes", || {
            fs::read_to_string(workspace.join("file")).is_ok_and(|text| text == format!("{turn}\n"))
        });
        berth.serve();
        // Each round but the first is cut short again, in or just after its commit.
        let marks = [".git/berth-index", ".git/index", ".git/logs/HEAD"].map(|mark| workspace.join(mark));
        if let Some(mark) = marks.get((turn as usize).wrapping_sub(2)) {
            eventually("the commit begins", || mark.exists() || session.state() == "idle");
            berth.kill();
            berth.serve();
        }
        berth.cli(&["wait", &session.id]).ok();
        let transcript = session.transcript();
        assert_eq!((transcript.of_turn("committed", turn).len(), transcript.of_type("notice").len()), (1, 0));
        assert_eq!(session.sh("git rev-list --count HEAD; git status --short").text(), turn.to_string());
    }
}

#[test]
fn a_merge_in_progress_blocks_the_commit_with_a_notice_and_the_turn_still_completes() {
    let berth = Berth::start();
    let session = berth.open();
    session.prompt("echo 0 >a").ok();
    let conflict =
        "git switch -qc other; echo 1 >a; git commit -qam 1; git switch -q -; echo 2 >a; git commit -qam 2
                    git merge other >/dev/null; true";
    assert!(session.prompt(conflict).ok().stderr.contains("merge is in progress"));
    assert_eq!(session.sh("git status --short").text(), "UU a");
    assert_eq!(session.transcript().finish(2)["outcome"], "completed");
}

#[test]
fn a_conflict_from_a_stash_is_not_committed_either() {
    let berth = Berth::start();
    let session = berth.open();
    session.prompt("echo 0 >a").ok();
    let conflict = "echo 1 >a; git stash -q; echo 2 >a; git commit -qam 2; git stash pop >/dev/null; true";
    assert!(session.prompt(conflict).ok().stderr.contains("conflicts"));
    assert_eq!(session.sh("git status --short").text(), "UU a");
}

#[test]
fn an_export_says_what_its_branch_lacks_and_that_stays_unsaved() {
    let berth = Berth::start();
    let session = berth.open();
    session.prompt("echo 0 >a").ok();
    session.prompt("git switch -q --detach; echo valuable >b").ok();
    session.prompt(&format!("git switch -q berth/{}", session.id)).ok();
    let exported = berth.cli(&["export", &session.id, "--bundle", "file"]).ok();
    assert!(exported.stderr.contains("only the session has: 1 commit"), "{exported}");
    berth.cli(&["rm", &session.id]).refuses(1, &["1 commit", "berth archive"]);
}

#[test]
fn export_refuses_a_repository_that_an_agent_could_have_made() {
    let berth = Berth::start();
    let (plain, guarded) = (berth.dir("plain"), Source::new(&berth, "guarded"));
    let borrowers = [plain.to_str().unwrap(), &guarded.path].map(|path| berth.open_with(&["--dir", path]));
    borrowers[0].sh("git init -q").ok();
    borrowers[1].sh("git init -q nested").ok();
    let session = berth.open();
    session.prompt("echo work >a").ok();
    for exposed in ["plain", "sources/guarded/nested"] {
        assert_eq!(
            berth.cli_json(&["export", &session.id, "--into", exposed]).error_code(),
            "workspace_ownership_violation"
        );
    }
    berth.cli(&["export", &session.id, "--into", &guarded.path]).ok();
}

#[test]
fn an_image_without_git_and_a_sleeping_session_use_a_helper_and_wake_nothing() {
    let berth = Berth::start();
    let (image, source) = (berth.busybox_image(), Source::new(&berth, "source"));
    let session = open_clone(&berth, &source, &["--image", &image]);
    assert!(session.prompt("echo turn >a").ok().stderr.contains("committed"));
    session.sh("mkdir -p ~/.config/git; echo .env >~/.config/git/ignore; echo secret >.env").ok();
    session.sh("echo exec >b; printf '\\0\\377' >binary").ok();
    berth.cli(&["sleep", &session.id]).ok();

    let copy = Source::empty(&berth, "copy");
    copy.sh("git pull -q ../source");
    fs::write(berth.dir("").join("patch"), berth.cli(&["diff", &session.id]).ok().stdout).unwrap();
    copy.sh("git apply ../../patch");
    assert_eq!(fs::read(format!("{}/binary", copy.path)).unwrap(), b"\0\xff");
    assert!(berth.text(&["diff", "--stat", &session.id]).contains("3 files changed"));
    let inspected = berth.send(&session.path("/lease"), "inspect", json!({}));
    assert_eq!(inspected["status"], json!(["?? b", "?? binary"]));

    let branch = string(&berth.json(&["push", &session.id])["branch"]);
    berth.cli(&["export", &session.id, "--into", &copy.path]).ok();
    for repository in [&source, &copy] {
        assert_eq!(repository.sh(&format!("git show {branch}:a {branch}:b")), "turn\nexec");
    }
    assert_eq!(session.transcript().of_type("container_started").len(), 1);
    berth.cli(&["rm", &session.id]).ok();
    berth.assert_empty();
}

#[test]
fn export_adds_one_branch_and_never_moves_one_that_has_diverged() {
    let berth = Berth::start();
    let source = Source::new(&berth, "source");
    let session = open_clone(&berth, &source, &[]);
    let branch = format!("berth/{}", session.id);
    source.sh("echo not committed >mine");
    let rest = || source.sh("git status --short --branch; git rev-parse HEAD --tags");
    let (before, tip) = (rest(), || source.sh(&format!("git rev-parse {branch}")));

    session.prompt("echo 1 >a; git tag agents-own").ok();
    berth.cli(&["export", &session.id]).ok();
    session.prompt("echo 2 >a").ok();
    let exported = berth.json(&["export", &session.id]);
    assert_eq!(tip(), string(&exported["commit"]));
    assert_eq!(rest(), before);

    source.sh(&format!("git switch -q {branch}"));
    session.prompt("echo 3 >a").ok();
    berth.cli(&["export", &session.id]).refuses(1, &["checked out"]);
    source.sh("git commit -q --allow-empty -m Mine; git switch -q -");
    let mine = tip();
    berth.cli(&["export", &session.id]).refuses(1, &["diverged"]);
    berth.cli(&["push", &session.id]).refuses(1, &["never forces"]);
    assert_eq!(tip(), mine);
    assert_eq!(berth.cli_json(&["rm", &session.id]).error_code(), "unsaved_work");
}

#[test]
fn a_bundle_stands_alone_and_no_bad_destination_counts_as_saved() {
    let berth = Berth::start();
    let session = berth.open();
    session.prompt("echo work >a").ok();
    fs::write(berth.dir("").join("taken"), "mine").unwrap();
    let own = session.workspace();
    for (option, place, cause) in [
        ("--bundle", "taken", "exists"),
        ("--bundle", "missing/file", "No such file"),
        ("--into", "user", "not a git repository"),
        ("--into", "missing", "No such file"),
        ("--into", own.to_str().unwrap(), "Berth's state"),
    ] {
        berth.cli(&["export", &session.id, option, place]).refuses(1, &[cause]);
    }
    berth.cli(&["export", &session.id]).refuses(1, &["--into"]);
    berth.cli(&["push", &session.id]).refuses(1, &["no remote"]);
    berth.cli(&["rm", &session.id]).refuses(1, &["unsaved", "berth export"]);

    berth.cli(&["export", &session.id, "--bundle", "work.bundle"]).ok();
    berth.cli(&["rm", &session.id]).ok();
    let (elsewhere, branch) = (Source::new(&berth, "elsewhere"), format!("berth/{}", session.id));
    assert_eq!(
        elsewhere.sh(&format!("git fetch -q ../../work.bundle {branch}; git show FETCH_HEAD:a")),
        "work"
    );
}

#[test]
fn a_profile_pushes_after_each_turn_and_its_commands_get_values_only_as_variables() {
    let berth = Berth::setup().create();
    let log = berth.dir("").join("log");
    berth.write_config(&format!(
        r#"[profiles.default]
           push = true
           after_push = 'echo "push $BERTH_BRANCH $BERTH_FIRST_PUSH $BERTH_REMOTE" >>{0}; {1} diff --stat $BERTH_SESSION >/dev/null && echo opened'
           after_turn = 'echo "turn $BERTH_TURN $BERTH_OUTCOME $BERTH_EXIT_CODE" >>{0}; {1} diff $BERTH_SESSION >/dev/null; [ $BERTH_TURN != 3 ]'"#,
        log.display(),
        BINARY
    ));
    berth.serve();
    let source = Source::empty(&berth, "$(touch gotcha); `x`");
    source.commit("start");
    let session = open_clone(&berth, &source, &[]);
    let (branch, remote) = (format!("berth/{}", session.id), &source.path);

    session.prompt("true").ok();
    assert!(session.prompt("echo 1 >a").ok().stderr.contains("after_push: opened"));
    assert!(
        session
            .prompt("echo 2 >a; git commit -qam Own; exit 7")
            .exits(7)
            .stderr
            .contains("after_turn failed")
    );
    assert_eq!(source.sh(&format!("git log -1 --format=%s {branch}")), "Own");
    let expected = format!(
        "turn 1 completed 0\npush {branch} true {remote}\nturn 2 completed 0\npush {branch} false {remote}\nturn 3 failed 7\n"
    );
    assert_eq!(fs::read_to_string(log).unwrap(), expected);
    berth.cli(&["rm", &session.id]).ok();
}

#[test]
fn nothing_that_an_agent_plants_in_git_runs_on_the_host() {
    let berth = Berth::start();
    let source = Source::new(&berth, "source");
    let session = open_clone(&berth, &source, &[]);
    // The container has no such directory, so only a run on the host can leave the mark.
    let mark = berth.dir("host only").join("mark");
    let plant = format!(
        r#"printf '#!/bin/sh\ntouch "{}" 2>/dev/null\nexit 0\n' >.git/trap; chmod +x .git/trap
           for hook in pre-commit post-commit pre-push post-index-change reference-transaction pre-auto-gc; do
               mkdir -p .git/hooks; cp .git/trap .git/hooks/$hook
           done
           for key in core.fsmonitor diff.external diff.trap.textconv filter.trap.smudge core.pager core.sshCommand \
               uploadpack.packObjectsHook credential.helper; do git config $key .git/trap; done
           git config filter.trap.clean '.git/trap; cat'
           echo '* diff=trap filter=trap' >.gitattributes; echo work >a"#,
        mark.display()
    );
    session.prompt(&plant).ok();
    for asleep in [false, true] {
        session.sh(&format!("echo {asleep} >b")).ok();
        if asleep {
            berth.cli(&["sleep", &session.id]).ok();
        }
        assert!(berth.text(&["diff", &session.id]).contains("+work"));
        for command in ["export", "push"] {
            berth.cli(&[command, &session.id]).ok();
        }
    }
    for command in ["archive", "unarchive", "rm"] {
        berth.cli(&[command, &session.id]).ok();
    }
    assert!(!mark.exists());
}

#[test]
fn git_works_in_a_linked_worktree_and_diff_shows_what_is_not_committed() {
    let berth = Berth::start();
    let main = Source::new(&berth, "main");
    main.sh("git worktree add -q ../../linked");
    let before = snapshot(main.path.as_ref());
    let session = berth.open_with(&["--agent", "shell", "--dir", "linked"]);
    assert_eq!(session.prompt("echo new >a; git status --short --branch").text(), "## linked\n?? a");
    assert!(berth.text(&["diff", &session.id]).contains("+new"));
    berth.cli(&["export", &session.id, "--into", &main.path]).refuses(1, &["already there"]);
    assert_eq!(snapshot(main.path.as_ref()), before);
}

#[test]
fn a_key_in_a_profiles_env_or_in_what_a_command_prints_is_masked() {
    let config =
        "[profiles.default]\nenv.GITHUB_TOKEN = 'dummy-token'\nafter_turn = 'echo $ANTHROPIC_API_KEY'";
    let berth = Berth::setup().config(config).create();
    let mut run = berth.command(&["run", "--agent", "shell", "echo $GITHUB_TOKEN"]);
    let done = Process::spawn(run.env("ANTHROPIC_API_KEY", "dummy-key")).finish().ok();
    assert!(done.stdout == "***\n" && done.stderr.contains("after_turn: ***"), "{done}");
}
