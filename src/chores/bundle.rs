//! `HEAD` as a bundle. `git bundle` can only name refs that exist, so the header is written here, as
//! gitformat-bundle(5) gives it, and the repository is only read.

use std::{
    fs::{self, File},
    io::Write,
};

use anyhow::{Context, Result, bail, ensure};
use berth_actors::model::CommitId;

use super::{HasArtifact, git::Repository};

const SHA1_DIGITS: usize = 40;

pub fn write(
    repository: &Repository,
    branch: &str,
    have: &[CommitId],
    mut bundle: File,
) -> Result<(CommitId, HasArtifact)> {
    let name = format!("refs/heads/{branch}");
    let valid = repository.git(["check-ref-format", &name]).attempt()?.status.success();
    ensure!(valid, "{branch:?} is not a valid branch name: choose another");
    let head = repository.resolve("HEAD")?.context("the workspace has no commits: commit something first")?;

    let wanted = format!("{head}\n{}", repository.excluding(have)?);
    let commits = repository.git(["rev-list", "--boundary", "--stdin"]).input(wanted).text()?;
    if commits.is_empty() {
        return Ok((head, HasArtifact::No));
    }
    let shallow = fs::read_to_string(repository.path_of("shallow")?).unwrap_or_default();
    if let Some(cut) = shallow.lines().find(|cut| commits.lines().any(|commit| commit == *cut)) {
        bail!(
            "the history is shallow, so a bundle of it can't stand alone: export --into a repository that has {cut}"
        );
    }
    let prerequisites = |mark: char| -> String {
        commits.lines().filter_map(|line| line.strip_prefix('-')).map(|id| format!("{mark}{id}\n")).collect()
    };
    let signature = match head.as_str().len() {
        SHA1_DIGITS => "# v2 git bundle",
        _ => "# v3 git bundle\n@object-format=sha256",
    };
    let header = format!("{signature}\n{}{head} {name}\n\n", prerequisites('-'));
    bundle.write_all(header.as_bytes()).context("can't write the bundle")?;
    let pack =
        repository.git(["pack-objects", "--quiet", "--stdout", "--revs", "--thin", "--delta-base-offset"]);
    pack.input(format!("{head}\n{}", prerequisites('^'))).with(|git| git.stdout(bundle)).run()?;
    Ok((head, HasArtifact::Yes))
}
