//! Git repositories of the test's own.

use std::{path::Path, process::Command};

use super::{Berth, Process};

pub struct Source<'a> {
    berth: &'a Berth,
    pub path: String,
}

pub fn command(berth: &Berth, directory: impl AsRef<Path>, program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(berth.environment()).current_dir(directory);
    for role in ["AUTHOR", "COMMITTER"] {
        command.env(format!("GIT_{role}_NAME"), "Tester").env(format!("GIT_{role}_EMAIL"), "t@localhost");
    }
    command
}

#[track_caller]
pub fn sh(berth: &Berth, directory: impl AsRef<Path>, script: &str) -> String {
    Process::spawn(command(berth, directory, "sh").args(["-ec", script])).finish().text()
}

/// Sets something in the git config of the daemon's user.
#[track_caller]
pub fn configure(berth: &Berth, key: &str, value: &str) {
    Process::spawn(command(berth, "/", "git").args(["config", "--global", key, value])).finish().ok();
}

impl<'a> Source<'a> {
    /// On the branch `trunk`, with no commits.
    #[track_caller]
    pub fn empty(berth: &'a Berth, name: &str) -> Self {
        let source = Self { berth, path: berth.dir(&format!("sources/{name}")).display().to_string() };
        source.sh("git init -q -b trunk");
        source
    }

    /// With one commit, whose `file` holds the name.
    #[track_caller]
    pub fn new(berth: &'a Berth, name: &str) -> Self {
        let source = Self::empty(berth, name);
        source.commit(name);
        source
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        sh(self.berth, &self.path, script)
    }

    #[track_caller]
    pub fn commit(&self, text: &str) -> String {
        self.sh(&format!("echo {text} >file; git add file; git commit -qm {text}; git rev-parse HEAD"))
    }

    /// Commits a submodule at the other's `HEAD`, and does not check it out.
    #[track_caller]
    pub fn link(&self, name: &str, path: &str, url: &str, other: &Source) {
        self.sh(&format!(
            "git config -f .gitmodules 'submodule.{name}.path' '{path}'
             git config -f .gitmodules 'submodule.{name}.url' '{url}'
             git update-index --add --cacheinfo '160000,{},{path}'
             git add .gitmodules; git commit -qm link",
            other.sh("git rev-parse HEAD")
        ));
    }
}
