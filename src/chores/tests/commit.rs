use berth_actors::{
    chore::{Chore, Report},
    model::{Code, SessionId},
};

use super::Fixture;
use crate::chores::{
    commit::{self, JOURNAL, Turn},
    git::Repository,
};

fn turn(number: u64) -> Chore {
    Chore::Commit { message: "--amend $(x)".into(), turn: Some(number), identity: Default::default() }
}

#[test]
fn a_turn_is_committed_once_however_often_it_is_asked() {
    let fixture = Fixture::empty();
    assert_eq!(fixture.report(turn(1)), Report::Done);
    fixture.sh("echo a > a; touch HEAD");
    let first = fixture.report(turn(12));
    assert_eq!(
        first,
        Report::Committed { commit: fixture.head(), summary: "2 files changed, 1 insertion(+)".into() }
    );
    assert_eq!(fixture.sh("git status --short; git fsck --strict --no-dangling"), "");
    assert_eq!(fixture.sh("git log --format='%s|%(trailers:key=Berth-Turn)'"), "--amend $(x)|Berth-Turn: 12");

    fixture.sh("echo b > a");
    assert_eq!(fixture.report(turn(12)), first);
    assert_ne!(fixture.report(turn(1)), first);
    assert_eq!(fixture.report(turn(12)), first);
    assert_eq!(fixture.sh("git rev-list --count main"), "2");
}

#[test]
fn another_sessions_turn_in_the_history_is_no_repeat() {
    let fixture = Fixture::cloned();
    fixture.sh(r#"git commit -q --allow-empty -m theirs -m "Berth-Session: ffffffffffff
Berth-Turn: 1"; echo two > file"#);
    fixture.report(turn(1));
    assert_eq!(fixture.sh("git status --short; git rev-list --count HEAD"), "3");
}

#[test]
fn the_repositorys_identity_is_used_and_nothing_of_it_runs() {
    let fixture = Fixture::cloned();
    fixture.sh("git checkout -q --detach; git config user.name Ada; git config user.email a@b; rm file");
    fixture.plant_traps();
    fixture.report(turn(1));
    fixture.assert_no_trap_sprung();
    assert_eq!(fixture.sh("git log -1 --format='%an %ce'; git rev-list --count main"), "Ada a@b\n1");
}

#[test]
fn an_unfinished_operation_blocks_the_commit() {
    for (start, named) in [
        ("merge other", "a merge"),
        ("rebase other", "a rebase"),
        ("cherry-pick other", "a cherry-pick"),
        ("revert --no-edit other", "a revert"),
        ("format-patch -1 --stdout other | git am", "`git am`"),
    ] {
        let fixture = Fixture::cloned();
        fixture.sh(&format!(
            "git checkout -qb other; echo 2 > file; git commit -qam 2
            git checkout -q main; echo 3 > file; git commit -qam 3; ! git {start}"
        ));
        let before = fixture.sh("git status");
        let error = fixture.chore(turn(1)).unwrap_err();
        assert_eq!(error.code, Code::WorkspaceUnavailable);
        assert!(error.message.starts_with(named), "{error}");
        assert_eq!(fixture.sh("git status"), before);
    }
}

#[test]
fn an_embedded_repository_with_no_commit_does_not_block_the_rest() {
    let fixture = Fixture::cloned();
    fixture.sh("git init -q 'new/in*'; touch 'new/in*/a' new/inner a.log");
    fixture.report(turn(1));
    assert_eq!(fixture.sh("git ls-tree -r --name-only HEAD"), ".gitignore\nfile\nnew/inner");
}

#[test]
fn the_locks_of_a_killed_attempt_are_cleared_but_never_the_agents() {
    let fixture = Fixture::cloned();
    fixture.sh("echo two > file; cd .git; touch berth-index berth-index.lock refs/heads/main.lock");
    assert!(fixture.chore(turn(1)).unwrap_err().message.contains("main.lock"));
    fixture.sh(&format!("cd .git; test -e refs/heads/main.lock; printf refs/heads/main > {JOURNAL}"));
    assert!(matches!(fixture.report(turn(1)), Report::Committed { .. }));
    assert_eq!(fixture.sh("git status --short; find .git -name '*.lock' -o -name 'berth-*'"), "");
}

#[test]
fn concurrent_commits_of_a_turn_agree() {
    let fixture = Fixture::cloned();
    fixture.sh("echo two > file");
    let repository = Repository::open(&fixture.root).unwrap();
    let session = &SessionId::from_random(0);
    let commit = || {
        let turn = Turn { session, number: 1 };
        commit::commit(&repository, "work", Some(turn), &Default::default()).unwrap()
    };
    let reports =
        std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(commit)).map(|task| task.join().unwrap()));
    assert!(
        reports
            .iter()
            .all(|report| matches!(report, Report::Committed { commit, .. } if *commit == fixture.head()))
    );
}
