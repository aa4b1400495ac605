mod archive;
mod commit;
mod fuzz;
mod installed;
mod reading;
mod unsaved;

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::symlink,
    path::PathBuf,
    process::Command,
    time::{Duration, SystemTime},
};

use berth_actors::{
    chore::{Chore, Finished, Report},
    limits,
    model::{CommitId, Result, SessionId},
};

use super::{Order, Results, Taken, perform, results};

struct Fixture {
    top: tempfile::TempDir,
    root: PathBuf,
}

impl Fixture {
    fn empty() -> Self {
        let top = tempfile::tempdir().unwrap();
        let root = top.path().join("work space");
        fs::create_dir(&root).unwrap();
        let fixture = Self { top, root };
        fixture.sh("git init -q -b main");
        fixture
    }

    /// As a clone leaves it.
    fn cloned() -> Self {
        let fixture = Self::empty();
        fixture.sh("echo one > file; echo '*.log' > .gitignore; git add .; git commit -qm first
            git update-ref refs/berth/origin/main HEAD");
        fixture
    }

    /// Every way to have git run a program. Each would leave a mark, and spoil the result.
    fn plant_traps(&self) {
        self.sh(r#"printf '#!/bin/sh\ntouch "%s/../sprung"; echo junk; exit 1\n' "$PWD" > ../trap; chmod +x ../trap
            mkdir -p .git/hooks .git/info
            for hook in pre-commit commit-msg post-commit reference-transaction post-index-change; do
                cp ../trap .git/hooks/$hook
            done
            for key in core.fsmonitor core.editor gpg.program diff.external diff.x.textconv diff.x.command; do
                git config $key ../trap
            done
            git config commit.gpgSign true; git config diff.noprefix true; git config color.ui always
            echo '* diff=x' > .git/info/attributes"#);
    }

    fn assert_no_trap_sprung(&self) {
        assert!(!self.top.path().join("sprung").exists());
    }

    fn sh(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("GIT_CONFIG_NOSYSTEM", "1");
        shell.env(
            "GIT_CONFIG_PARAMETERS",
            "'user.name=t' 'user.email=t@example.com' 'protocol.file.allow=always'",
        );
        let output = shell.current_dir(&self.root).args(["-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim_end().into()
    }

    fn head(&self) -> CommitId {
        self.sh("git rev-parse HEAD").parse().unwrap()
    }

    fn chore(&self, chore: Chore) -> Result<Finished> {
        let order = Order {
            session: SessionId::from_random(1 << 20),
            chore,
            results: Results::named(self.top.path(), &limits::random_key()),
            temporary: self.top.path().into(),
            owned: Vec::new(),
            lifeline: None,
        };
        order.results.write(perform(&order, &self.root)).unwrap();
        let Taken::Result(result) = order.results.take() else { panic!("there is no result") };
        assert!(!self.sh("ls ..").contains(results::PREFIX));
        result
    }

    fn report(&self, chore: Chore) -> Report {
        self.chore(chore).unwrap().report
    }

    /// Runs a chore, and puts its artifact in `../artifact`.
    fn artifact(&self, chore: Chore) -> Option<String> {
        let mut bytes = Vec::new();
        File::from(self.chore(chore).unwrap().artifact?.0).read_to_end(&mut bytes).unwrap();
        fs::write(self.top.path().join("artifact"), &bytes).unwrap();
        Some(String::from_utf8_lossy(&bytes).into())
    }
}

#[test]
fn a_report_that_is_a_link_a_fifo_or_too_large_is_not_read() {
    let fixture = Fixture::empty();
    let (results, report) = (Results::named(&fixture.root, "a"), fixture.root.join("chore-a.report"));
    fs::write(fixture.root.join("good"), r#""NoGit""#).unwrap();
    symlink("good", &report).unwrap();
    assert!(matches!(results.take(), Taken::Nothing));
    fixture.sh("mkfifo chore-a.report");
    assert!(matches!(results.take(), Taken::Nothing));
    fs::write(&report, format!(r#"{{"Failed":"{}"}}"#, "a".repeat(9 << 20))).unwrap();
    assert!(matches!(results.take(), Taken::Nothing));
    fixture.sh("cp good chore-a.report");
    assert!(matches!(results.take(), Taken::NoGit));
}

#[test]
fn only_old_leftovers_of_chores_are_swept() {
    let fixture = Fixture::empty();
    fixture.sh("mkdir chore-old; touch chore-old/index chore-old.report chore-new.report spool");
    for name in ["chore-old", "chore-old.report", "spool"] {
        File::open(fixture.root.join(name)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }
    results::sweep(&fixture.root, Duration::from_secs(3600));
    assert_eq!(fixture.sh("ls"), "chore-new.report\nspool");
}
