use std::{
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
};

use berth_actors::{
    model::{Borrowed, Code, Result, User},
    ports::BorrowRequest,
};
use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::{Fixture, git, me, set_mode, snapshot, without_root, write};
use crate::workspace::survey::{for_caller, survey};

fn request(path: &Path) -> BorrowRequest {
    BorrowRequest { path: path.into(), caller: me(), writable_git: false, seen_by_caller: None }
}

impl Fixture {
    fn borrow(&self, path: &Path) -> Result<Borrowed> {
        for_caller(&self.state, request(path))
    }

    #[track_caller]
    fn assert_unfit(&self, path: &Path, reason: &str) {
        let error = self.borrow(path).unwrap_err();
        assert_eq!(error.code, Code::InvalidRequest, "{error}");
        assert!(error.message.contains(reason) && !error.message.contains('\n'), "{error}");
    }

    fn repository(&self, name: &str) -> PathBuf {
        let repository = self.project(name);
        git(&repository, "init");
        git(&repository, "commit --allow-empty -m first");
        repository
    }

    /// A repository and a worktree linked to it.
    fn worktree(&self) -> (PathBuf, PathBuf) {
        let main = self.repository("main");
        git(&main, "worktree add ../linked");
        (main, self.top.join("linked"))
    }
}

#[test]
fn a_directory_is_described_by_its_real_path() {
    let fixture = Fixture::new();
    let (root, link) = (fixture.project("project"), fixture.top.join("link"));
    symlink(&root, &link).unwrap();
    let plain = Borrowed { root, owner: me(), has_git: false, outside_git: Vec::new(), writable_git: false };
    assert_eq!(fixture.borrow(&link), Ok(plain.clone()));
    git(&link, "init");
    assert_eq!(fixture.borrow(&link), Ok(Borrowed { has_git: true, ..plain }));
}

#[test]
fn a_bad_path_is_refused_with_its_cause() {
    let fixture = Fixture::new();
    let latin1 = fixture.top.join(OsStr::from_bytes(b"caf\xe9"));
    fs::create_dir(&latin1).unwrap();
    fixture.assert_unfit(Path::new("project"), "relative");
    fixture.assert_unfit(Path::new("/"), "whole filesystem");
    fixture.assert_unfit(&fixture.top.join("no\nsuch"), "does not exist");
    fixture.assert_unfit(&fixture.project("project").join("file"), "is a file");
    fixture.assert_unfit(&latin1, "UTF-8");
}

#[test]
fn the_state_directory_may_not_be_overlapped_either_way() {
    let fixture = Fixture::new();
    for path in [&fixture.top, fixture.state.path(), &fixture.state.sessions()] {
        fixture.assert_unfit(path, "overlaps");
    }
    fixture.borrow(&fixture.project("lib/the state 2")).unwrap();
    git(&fixture.repository("lib/the state/repository"), "worktree add ../../../linked");
    fixture.assert_unfit(&fixture.top.join("linked"), "overlaps");
}

#[test]
fn only_the_owner_or_root_may_lend_and_the_owner_gains_no_group() {
    without_root(|| {
        let fixture = Fixture::new();
        let project = fixture.project("project");
        let runs_as = |caller| {
            let borrowed = for_caller(&fixture.state, BorrowRequest { caller, ..request(&project) });
            borrowed.map(|borrowed| borrowed.owner).map_err(|error| error.code)
        };
        assert_eq!(runs_as(User::ROOT), Ok(me()));
        assert_eq!(runs_as(User { uid: me().uid + 1, ..me() }), Err(Code::PermissionDenied));
        let in_another_group = User { gid: me().gid + 1, ..me() };
        assert_eq!(runs_as(in_another_group), Ok(in_another_group));
    });
}

#[test]
fn the_callers_survey_is_checked_and_used_only_where_the_daemon_may_not_look() {
    without_root(|| {
        let fixture = Fixture::new();
        let project = fixture.repository("private/project");
        let seen = survey(&project, false).unwrap();
        let with = |seen: Borrowed| {
            for_caller(&fixture.state, BorrowRequest { seen_by_caller: Some(seen), ..request(&project) })
                .map_err(|error| error.code)
        };
        assert_eq!(with(Borrowed { has_git: false, ..seen.clone() }), Ok(seen.clone()));
        for closed in [&project, &fixture.top.join("private")] {
            set_mode(closed, 0o000);
            assert_eq!(fixture.borrow(&project).unwrap_err().code, Code::PermissionDenied);
            assert_eq!(with(Borrowed { writable_git: true, ..seen.clone() }), Ok(seen.clone()));
            assert_eq!(with(Borrowed { owner: User::ROOT, ..seen.clone() }), Err(Code::PermissionDenied));
            for path in [fixture.state.sessions(), project.join("../.."), "/".into(), "relative".into()] {
                assert_eq!(with(Borrowed { root: path.clone(), ..seen.clone() }), Err(Code::InvalidRequest));
                assert_eq!(
                    with(Borrowed { outside_git: vec![path], ..seen.clone() }),
                    Err(Code::InvalidRequest)
                );
            }
            let nested = Borrowed { outside_git: vec!["/workspace/main/.git".into()], ..seen.clone() };
            assert_eq!(with(nested), Err(Code::InvalidRequest));
            set_mode(closed, 0o700);
        }
    });
}

#[test]
fn a_linked_worktree_brings_its_repository_and_is_left_untouched() {
    let fixture = Fixture::new();
    let (main, linked) = fixture.worktree();
    let before = snapshot(&fixture.top);
    assert_eq!(fixture.borrow(&linked).unwrap().outside_git, [main.join(".git")]);
    assert_eq!(snapshot(&fixture.top), before);

    git(&fixture.top, "clone --bare main bare.git");
    git(&fixture.top.join("bare.git"), "worktree add ../of-bare");
    assert_eq!(
        fixture.borrow(&fixture.top.join("of-bare")).unwrap().outside_git,
        [fixture.top.join("bare.git")]
    );
}

#[test]
fn a_pointer_that_is_not_answered_mounts_nothing() {
    let fixture = Fixture::new();
    let (main, linked) = fixture.worktree();
    let project = fixture.project("project");
    for (target, reason) in [
        (main.join(".git/worktrees/linked"), "record of this worktree"),
        (fixture.project("secrets"), "record of this worktree"),
        (main.join(".git"), "separate git directory"),
        (main.join("gone"), "does not exist"),
    ] {
        write(&project.join(".git"), &format!("gitdir: {}\n", target.display()));
        fixture.assert_unfit(&project, reason);
    }
    let other = fixture.repository("other").join(".git");
    write(&main.join(".git/worktrees/linked/commondir"), other.to_str().unwrap());
    fixture.assert_unfit(&linked, "record of this worktree");
}

#[test]
fn a_dot_git_that_is_no_pointer_is_refused_without_blocking() {
    let fixture = Fixture::new();
    let project = fixture.project("project");
    let dot_git = project.join(".git");
    for text in ["", "gitdir: \n", "hello", &format!("gitdir: {}", "/".repeat(10_000))] {
        write(&dot_git, text);
        fixture.assert_unfit(&project, "neither");
    }
    fs::remove_file(&dot_git).unwrap();
    mknodat(CWD, &dot_git, FileType::Fifo, Mode::RWXU, 0).unwrap();
    fixture.assert_unfit(&project, "neither");
    fs::remove_file(&dot_git).unwrap();
    symlink(fixture.repository("main").join(".git"), &dot_git).unwrap();
    fixture.assert_unfit(&project, "symlink");
}

#[test]
fn a_relative_pointer_says_what_to_do() {
    let fixture = Fixture::new();
    let (main, linked) = fixture.worktree();
    write(&linked.join(".git"), "gitdir: ../main/.git/worktrees/linked\n");
    fixture.assert_unfit(&linked, &format!("write {:?} there", main.join(".git/worktrees/linked")));

    fixture.repository("library");
    git(&main, "submodule add ../library library");
    fixture.assert_unfit(&main.join("library"), "superproject");
    fixture.borrow(&main).unwrap();
}

#[test]
fn a_git_directory_elsewhere_in_the_root_needs_leave_to_be_written() {
    let fixture = Fixture::new();
    let project = fixture.project("project");
    git(&project, "init --separate-git-dir .bare");
    fixture.assert_unfit(&project, "write \"./.bare\" there");
    for pointer in ["gitdir: ./.bare\n", "gitdir: .bare"] {
        write(&project.join(".git"), pointer);
        fixture.assert_unfit(&project, "read-only");
        let borrowed = survey(&project, true).unwrap();
        assert!(borrowed.has_git && borrowed.outside_git.is_empty());
    }
}
