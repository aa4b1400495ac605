//! The files that carry a chore's results out of its container.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use berth_actors::{
    chore::{Artifact, Finished, Report},
    model::{Code, Result},
};
use rustix::fs::{FileType, OFlags};
use serde::{Deserialize, Serialize};

use super::{HasArtifact, git::NoGit};
use crate::wire::{one_line, open_untrusted};

/// Starts the name of everything that a chore leaves in a run directory.
pub const PREFIX: &str = "chore-";
const REPORT_BYTES: u64 = 8 << 20;
const MOST_FINDINGS: usize = 20;

#[derive(Serialize, Deserialize)]
enum Outcome {
    Finished(Report, HasArtifact),
    Failed(String),
    NoGit,
}

/// One chore's report and artifact, which share a name but for its extension.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Results(PathBuf);

impl Results {
    pub fn named(directory: impl AsRef<Path>, key: &str) -> Self {
        Self(directory.as_ref().join(format!("{PREFIX}{key}")))
    }

    fn report(&self) -> PathBuf {
        self.0.with_extension("report")
    }

    fn artifact(&self) -> PathBuf {
        self.0.with_extension("artifact")
    }

    pub(super) fn create_artifact(&self) -> io::Result<File> {
        create_readable(&self.artifact())
    }

    pub(super) fn write(&self, result: anyhow::Result<(Report, HasArtifact)>) -> io::Result<()> {
        let outcome = match result {
            Ok((report, artifact)) => Outcome::Finished(report, artifact),
            Err(error) => {
                // On a full disk, this makes room for the report.
                self.discard();
                if error.is::<NoGit>() { Outcome::NoGit } else { Outcome::Failed(format!("{error:#}")) }
            }
        };
        create_readable(&self.report())?.write_all(&serde_json::to_vec(&outcome)?)
    }

    /// Reads the results as the daemon, and unlinks them. Blocks.
    pub fn take(&self) -> Taken {
        let taken = self.read().unwrap_or(Taken::Nothing);
        self.discard();
        taken
    }

    fn read(&self) -> io::Result<Taken> {
        let open = |path: PathBuf| open_untrusted(&path, FileType::RegularFile, OFlags::RDONLY);
        let mut json = Vec::new();
        open(self.report())?.take(REPORT_BYTES).read_to_end(&mut json)?;
        Ok(match serde_json::from_slice(&json)? {
            Outcome::NoGit => Taken::NoGit,
            Outcome::Failed(reason) => {
                Taken::Result(Err(Code::WorkspaceUnavailable.error(one_line(&reason))))
            }
            Outcome::Finished(report, artifact) => {
                let artifact = (artifact == HasArtifact::Yes).then(|| open(self.artifact())).transpose()?;
                let artifact = artifact.map(|file| Artifact(file.into()));
                Taken::Result(Ok(Finished { report: tame(report), artifact }))
            }
        })
    }

    pub fn discard(&self) {
        for path in [self.report(), self.artifact()] {
            let _ = fs::remove_file(path);
        }
    }
}

#[derive(Debug)]
pub enum Taken {
    Result(Result<Finished>),
    NoGit,
    /// The chore was killed, or its files were tampered with.
    Nothing,
}

/// These phrases end up in messages.
fn tame(report: Report) -> Report {
    match report {
        Report::Committed { commit, summary } => Report::Committed { commit, summary: one_line(&summary) },
        Report::Unsaved { findings } => Report::Unsaved {
            findings: findings.iter().take(MOST_FINDINGS).map(|finding| one_line(finding)).collect(),
        },
        other => other,
    }
}

/// The daemon may be another user.
fn create_readable(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    Ok(file)
}

/// Deletes what killed chores left behind. Nobody still waits for anything older than the deadline.
pub(super) fn sweep(directory: &Path, deadline: Duration) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()) && age() > Some(deadline) {
            let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
    }
}
