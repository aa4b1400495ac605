use super::*;
use crate::chores::installed::{Changes, set_aside};

impl Fixture {
    fn install(&self, script: &str) {
        let earlier = Changes::of(&self.root).unwrap();
        self.sh(script);
        set_aside(&self.root, Some(earlier)).unwrap();
    }

    fn committed_files(&self) -> String {
        match self.report(Chore::Commit { message: "m".into(), turn: None, identity: Default::default() }) {
            Report::Done => String::new(),
            _ => self.sh("git show --name-only --format="),
        }
    }

    fn is_all_saved(&self) -> bool {
        self.report(Chore::FindUnsaved { saved: Vec::new() }) == Report::Unsaved { findings: Vec::new() }
    }
}

#[test]
fn what_an_install_wrote_is_no_work_until_someone_changes_it() {
    let fixture = Fixture::cloned();
    fixture.install(
        "mkdir -p 'a [b]/node_modules/x' env; touch 'a [b]/node_modules/x/1' env/pyvenv.cfg
        echo rewritten > file; echo example > .env; echo a > later-ignored; ln -s /usr tools",
    );
    assert!(fixture.is_all_saved());
    assert_eq!(fixture.committed_files(), "");

    fixture.sh("touch 'a [b]/node_modules/2' env/3; echo mine > .env; echo later-ignored >> .gitignore");
    assert!(!fixture.is_all_saved());
    assert_eq!(fixture.committed_files(), ".env\n.gitignore");
    fixture.sh("echo example > .env; git add file");
    assert_eq!(fixture.committed_files(), ".env\nfile");
}

#[test]
fn an_install_never_hides_earlier_work_or_dependencies_that_are_tracked() {
    let fixture = Fixture::cloned();
    fixture.sh(
        "mkdir node_modules; touch node_modules/kept; git add .; git commit -qm vendor; echo mine > notes",
    );
    fixture.install("echo more >> notes; echo 1 > stamp; touch node_modules/new");
    fixture.install("echo 2 > stamp");
    fixture.sh("touch node_modules/by-hand");
    assert_eq!(fixture.committed_files(), "node_modules/by-hand\nnotes");
}
