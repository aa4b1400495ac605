use berth_actors::{
    chore::{Chore, DiffBase, Inspection, Report},
    model::CommitId,
};

use super::Fixture;
use crate::chores::{git::Repository, inspect::Query};

const GIT_FILES: &str = "find .git -type f | sort | xargs cksum";

fn bundle(have: &[CommitId]) -> Chore {
    Chore::Bundle { branch: "berth/a".into(), have: have.into() }
}

#[test]
fn a_patch_rebuilds_the_files_exactly_and_changes_nothing() {
    let fixture = Fixture::cloned();
    let base = fixture.head();
    fixture.sh(r#"git clone -q . ../copy; echo two >> file; git commit -qam two; git init -q empty
        printf 'caf\351\r\nno end' > "$(printf 'n\377')"; printf '\0\1\2' > binary; chmod +x binary; ln -s file link
        touch a.log"#);
    fixture.plant_traps();
    let before = fixture.sh(GIT_FILES);
    fixture.artifact(Chore::Diff { base: DiffBase::Commit(base), stat: false }).unwrap();
    fixture.sh("mv ../artifact ../patch");
    let stat = fixture.artifact(Chore::Diff { base: DiffBase::Head, stat: true }).unwrap();
    assert!(stat.ends_with(" 3 files changed, 3 insertions(+)\n"), "{stat}");
    assert_eq!(fixture.sh(GIT_FILES), before);
    fixture.assert_no_trap_sprung();
    fixture
        .sh("cd ../copy; git apply ../patch; test -x binary; diff -r -x .git -x a.log -x empty . ../work*");
}

#[test]
fn a_repository_with_no_commits_has_a_diff_but_no_bundle() {
    let fixture = Fixture::empty();
    let diff = || fixture.artifact(Chore::Diff { base: DiffBase::Head, stat: false }).unwrap();
    assert_eq!(diff(), "");
    fixture.sh("echo new > file");
    assert!(diff().ends_with("\n+new\n"));
    assert!(fixture.chore(bundle(&[])).unwrap_err().message.contains("no commits"));
    fixture.sh("rm -r .git");
    assert!(fixture.chore(bundle(&[])).unwrap_err().message.contains("not a git repository"));
}

#[test]
fn a_bundle_holds_head_under_the_given_name_and_only_what_is_new() {
    let fixture = Fixture::cloned();
    let base = fixture.head();
    fixture.sh("git clone -q . ../copy; git branch berth/a; git checkout -qb other; echo 2 > file; git commit -qam 2");
    let (head, unknown) = (fixture.head(), "1".repeat(40).parse::<CommitId>().unwrap());
    fixture.plant_traps();
    let before = fixture.sh(GIT_FILES);

    fixture.artifact(bundle(std::slice::from_ref(&unknown))).unwrap();
    assert_eq!(fixture.sh("cd ..; git clone -qb berth/a artifact whole; cat whole/file"), "2");
    assert!(fixture.artifact(bundle(&[unknown, base.clone()])).unwrap().contains(&format!("\n-{base}\n")));
    assert_eq!(
        fixture.sh("cd ../copy; git fetch -q ../artifact berth/a:got; git rev-parse got"),
        head.as_str()
    );
    assert_eq!(fixture.artifact(bundle(&[base, head])), None);
    assert_eq!(fixture.sh(GIT_FILES), before);
    fixture.assert_no_trap_sprung();
    fixture.chore(Chore::Bundle { branch: "a\nb".into(), have: Vec::new() }).unwrap_err();
}

#[test]
fn a_shallow_repository_is_bundled_only_for_one_that_has_its_history() {
    let fixture = Fixture::cloned();
    fixture.sh("git commit -q --allow-empty -m 2; git clone -q . ../full; rm -rf .git file .gitignore
        git clone -q --depth 1 --no-local ../full .; echo 3 > file; git commit -qam 3");
    assert!(fixture.chore(bundle(&[])).unwrap_err().message.contains("shallow"));
    fixture.artifact(bundle(&[fixture.sh("git rev-parse HEAD~").parse().unwrap()])).unwrap();
    assert_eq!(fixture.sh("cd ../full; git fetch -q ../artifact berth/a:got; git rev-list --count got"), "3");
}

#[test]
fn an_inspection_runs_exactly_three_commands() {
    let repository = Repository::at("/w".as_ref(), "/w/.git".into());
    let argv = |query: Query| {
        let git = query.on(&repository);
        git.command.get_args().map(|word| word.to_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(
        [Query::Status, Query::Head, Query::Files].map(argv),
        ["status --short", "rev-parse --verify HEAD", "ls-files --cached --"]
            .map(|command| format!("--no-pager --no-optional-locks {command}"))
    );
}

#[test]
fn an_inspection_lists_the_head_changes_and_files() {
    let fixture = Fixture::cloned();
    fixture.sh("echo two > file");
    fixture.plant_traps();
    let inspection = Inspection {
        head: Some(fixture.head()),
        status: vec![" M file".into()],
        files: vec![".gitignore".into(), "file".into()],
        truncated: false,
    };
    assert_eq!(fixture.report(Chore::Inspect), Report::Inspected { inspection });
    fixture.assert_no_trap_sprung();
    assert_eq!(
        Fixture::empty().report(Chore::Inspect),
        Report::Inspected { inspection: Inspection::default() }
    );
}
