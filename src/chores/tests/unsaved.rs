use berth_actors::chore::{Chore, Report};

use super::Fixture;

const SUBMODULE: &str = "git clone -q . ../library; git submodule -q add ../library sub; git commit -qm sub
    git -C sub update-ref refs/berth/origin/main HEAD";

/// With the fixture's `main` saved.
fn findings(fixture: &Fixture) -> String {
    let saved =
        fixture.sh("git rev-parse main || true").parse().into_iter().chain("1".repeat(40).parse()).collect();
    let Report::Unsaved { findings } = fixture.report(Chore::FindUnsaved { saved }) else { panic!() };
    findings.join(", ")
}

fn check(preparation: &str, cases: &[(&str, &str)]) {
    for (script, expected) in cases {
        let fixture = Fixture::cloned();
        fixture.sh(&format!("{preparation}\n{script}"));
        assert_eq!(findings(&fixture), *expected, "{script}");
    }
}

#[test]
fn untouched_saved_and_ignored_files_are_no_findings() {
    assert_eq!(findings(&Fixture::empty()), "");
    check("", &[("touch a.log file", ""), ("echo 2 > file; git commit -qam 2", ""), (SUBMODULE, "")]);
    check("", &[("git update-index --skip-worktree file; rm file", ""), ("rm -r .git .gitignore file", "")]);
}

#[test]
fn a_commit_is_found_from_any_ref() {
    check(
        "git checkout -q --detach; git commit -q --allow-empty -m 2",
        &[
            ("", "1 commit"),
            ("git branch b; git checkout -q main", "1 commit"),
            ("git tag -am t t; git checkout -q main", "1 commit"),
            ("git update-ref refs/x/y HEAD; git checkout -q main", "1 commit"),
            ("git worktree add -q --detach ../linked; git checkout -q main", "1 commit"),
        ],
    );
}

#[test]
fn changes_are_found_wherever_they_hide() {
    check(
        "echo 2 > file",
        &[
            ("git config status.showUntrackedFiles no; touch new", "2 uncommitted changes"),
            ("git stash -q", "a stash"),
            ("git add file; echo one > file", "1 uncommitted change"),
            ("git update-index --assume-unchanged file", "1 uncommitted change"),
            ("git update-index --skip-worktree file", "1 uncommitted change"),
            (
                "git worktree add -q w.log; git checkout -q file; touch w.log/a",
                r#"1 uncommitted change in "w.log""#,
            ),
            ("rm -r .git", "files with no repository"),
            ("echo junk > .git/HEAD", "files that git can't check"),
            (": > .git/refs/heads/torn", "files that git can't check"),
        ],
    );
}

#[test]
fn work_in_inner_repositories_is_found_though_the_outer_one_is_saved() {
    let commit = "git -C sub commit -q --allow-empty -m 2; git add sub; git commit -qm bump";
    check(
        SUBMODULE,
        &[
            ("touch sub/new", r#"1 uncommitted change in "sub""#),
            (commit, r#"1 commit in "sub""#),
            (&format!("{commit}; git submodule -q deinit sub"), r#"1 commit in ".git/modules/sub""#),
            ("rm sub/.git", r#"files with no repository in "sub""#),
        ],
    );
    check("git init -q sub", &[("", "1 uncommitted change"), (commit, r#"1 commit in "sub""#)]);
}

#[test]
fn the_search_runs_nothing_of_the_repositorys() {
    let fixture = Fixture::cloned();
    fixture.sh("git update-index --assume-unchanged file; echo 2 > file");
    fixture.plant_traps();
    assert_eq!(findings(&fixture), "1 uncommitted change");
    fixture.assert_no_trap_sprung();
}
