//! `berth chore`: work on a session's files, done inside a container because the agent could have written
//! anything there. It reads an [`Order`], and leaves [`Results`] for the daemon.

mod archive;
mod bundle;
mod commit;
mod diff;
mod git;
mod hand_over;
mod inspect;
pub(crate) mod installed;
mod results;
mod staging;
#[cfg(test)]
mod tests;
mod unsaved;

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    process::{self, ExitCode},
    thread,
    time::Duration,
};

use anyhow::Context;
use berth_actors::{
    chore::{Chore, Report},
    model::SessionId,
};
use rustix::fs::{FileType, OFlags, fcntl_setfl};
use serde::{Deserialize, Serialize};

pub(crate) use self::archive::{VOLUMES, packed_volumes};
use self::git::Repository;
pub(crate) use self::results::{Results, Taken};
use crate::{layout::inside, wire, worker};

/// How long a helper may go on after the daemon has left.
pub(crate) const GRACE: Duration = Duration::from_secs(10);
const GIT_DEADLINE: Duration = Duration::from_secs(30 * 60);
const ROOT_DEADLINE: Duration = Duration::from_secs(6 * 60 * 60);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The file that holds the order, in place of stdin
    order: Option<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Order {
    pub session: SessionId,
    pub chore: Chore,
    pub results: Results,
    /// Where temporary directories go.
    pub temporary: PathBuf,
    /// Paths that must belong to the chore's user.
    pub owned: Vec<PathBuf>,
    /// A FIFO that the daemon holds open for as long as it wants the result.
    pub lifeline: Option<PathBuf>,
}

impl Order {
    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("an order is plain data, and its paths are UTF-8")
    }
}

pub(crate) fn command_line(order: Option<&Path>) -> Vec<String> {
    let order = order.map(|path| path.display().to_string());
    [inside::BINARY.into(), "chore".into()].into_iter().chain(order).collect()
}

/// Such a chore must never run anything that the agent wrote, as git may.
pub(crate) fn needs_root(chore: &Chore) -> bool {
    matches!(chore, Chore::Pack | Chore::Unpack | Chore::HandOver { .. })
}

pub(crate) fn deadline(chore: &Chore) -> Duration {
    if needs_root(chore) { ROOT_DEADLINE } else { GIT_DEADLINE }
}

pub fn run(args: Args) -> ExitCode {
    match obey(args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("berth chore: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn obey(args: Args) -> anyhow::Result<()> {
    let order = args.order.map_or_else(|| io::read_to_string(io::stdin()), fs::read_to_string)?;
    let order: Order = serde_json::from_str(&order).context("the order is malformed")?;
    if let Some(lifeline) = &order.lifeline {
        watch(lifeline, order.chore.clone()).context("can't watch the daemon")?;
    }
    results::sweep(&order.temporary, GIT_DEADLINE);
    let outcome =
        worker::check_ownership(&order.owned).and_then(|()| perform(&order, inside::WORKSPACE.as_ref()));
    order.results.write(outcome).context("can't write the report")
}

/// Ends the process, and so its container, when the daemon dies or gives up.
fn watch(lifeline: &Path, chore: Chore) -> io::Result<()> {
    let mut lifeline = wire::open_untrusted(lifeline, FileType::Fifo, OFlags::RDONLY)?;
    fcntl_setfl(&lifeline, OFlags::empty())?;
    thread::spawn(move || {
        let _ = lifeline.read_exact(&mut [0]);
        match chore {
            // It is better finished than cut off while it holds git's locks.
            Chore::Commit { .. } => thread::sleep(GRACE),
            Chore::Pack => archive::discard_draft(inside::ARCHIVE.as_ref()),
            _ => {}
        }
        process::exit(1);
    });
    Ok(())
}

fn perform(order: &Order, workspace: &Path) -> anyhow::Result<(Report, HasArtifact)> {
    let temporary = || {
        let mut builder = tempfile::Builder::new();
        builder.prefix(results::PREFIX).tempdir_in(&order.temporary).context("can't make a scratch directory")
    };
    let artifact =
        || -> anyhow::Result<File> { order.results.create_artifact().context("can't write the result") };
    let (parts, archive) = (Path::new(inside::PARTS), Path::new(inside::ARCHIVE));
    let report = match &order.chore {
        Chore::Commit { message, turn, identity } => {
            let turn = turn.map(|number| commit::Turn { session: &order.session, number });
            commit::commit(&Repository::open(workspace)?, message, turn, identity)?
        }
        Chore::Diff { base, stat } => {
            diff::write(&Repository::open(workspace)?, base, *stat, temporary()?.path(), artifact()?)?;
            return Ok((Report::Done, HasArtifact::Yes));
        }
        Chore::Bundle { branch, have } => {
            let (commit, written) = bundle::write(&Repository::open(workspace)?, branch, have, artifact()?)?;
            return Ok((Report::Bundled { commit }, written));
        }
        Chore::FindUnsaved { saved } => {
            Report::Unsaved { findings: unsaved::find(workspace, saved, temporary()?.path())? }
        }
        Chore::Inspect => Report::Inspected { inspection: inspect::inspect(workspace)? },
        Chore::Pack => archive::pack(parts, archive).map(|()| Report::Done)?,
        Chore::Unpack => archive::unpack(archive, parts).map(|()| Report::Done)?,
        Chore::HandOver { owner } => hand_over::hand_over(parts, *owner).map(|()| Report::Done)?,
    };
    Ok((report, HasArtifact::No))
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
enum HasArtifact {
    Yes,
    No,
}
