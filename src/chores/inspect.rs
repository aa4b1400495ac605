//! A look at a workspace that changes nothing in it.

use std::path::Path;

use anyhow::Result;
use berth_actors::chore::Inspection;

use super::git::{Git, Repository};

const LIST_BYTES: usize = 1 << 20;

/// All that an inspection may run.
#[derive(Clone, Copy)]
pub enum Query {
    Status,
    Head,
    Files,
}

impl Query {
    pub fn on(self, repository: &Repository) -> Git {
        repository.git(match self {
            Self::Status => &["status", "--short"][..],
            Self::Head => &["rev-parse", "--verify", "HEAD"],
            Self::Files => &["ls-files", "--cached", "--"],
        })
    }
}

pub fn inspect(root: &Path) -> Result<Inspection> {
    let repository = Repository::at(root, root.join(".git"));
    if !repository.git_dir.exists() {
        return Ok(Inspection::default());
    }
    let mut truncated = false;
    let mut list = |query: Query| -> Result<Vec<String>> {
        let output = query.on(&repository).run()?.stdout;
        truncated |= output.len() > LIST_BYTES;
        let lines = output[..output.len().min(LIST_BYTES)].split_inclusive(|&byte| byte == b'\n');
        Ok(lines
            .filter_map(|line| line.strip_suffix(b"\n"))
            .map(|line| String::from_utf8_lossy(line).into())
            .collect())
    };
    let (status, files) = (list(Query::Status)?, list(Query::Files)?);
    let head = Query::Head.on(&repository).text().ok().and_then(|id| id.parse().ok());
    Ok(Inspection { head, status, files, truncated })
}
