//! Commands about the disk.

use berth_actors::{
    disk::{self, DiskView, Pruned, SessionDisk},
    model::Result,
};
use clap::Args;
use indicatif::HumanBytes;

use crate::cli::{
    client::{Client, Retry},
    console::Console,
    exit,
    route::ActorPath,
    table::{self, or_dash},
    text,
};

fn size(bytes: u64) -> String {
    or_dash((bytes > 0).then_some(HumanBytes(bytes)))
}

/// Show what each session and each cache takes of the disk
///
/// A directory given with --dir is not counted.
#[derive(Args)]
#[command(after_help = "Examples:
  berth df
  berth df --json | jq '.sessions[0]'")]
pub struct Df {}

impl Df {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let answer = client.ask(&ActorPath::parse(disk::PATH)?, &disk::Measure {}, Retry::ForAMinute).await?;
        console.answer(&answer, report)?;
        Ok(exit::SUCCESS)
    }
}

fn report(disk: DiskView) -> String {
    let totals = [
        ("sessions", disk.sessions.iter().map(|session| session.total).sum()),
        ("standbys", disk.standbys),
        ("transcripts", disk.database),
        ("repository caches", disk.repo_caches),
        ("dependency caches", disk.dependency_caches),
    ];
    let (free, whole, floor) =
        (HumanBytes(disk.space.free), size(disk.space.size), HumanBytes(disk.min_free_disk));
    let free = ["free".into(), format!("{free} of {whole}; new sessions are refused below {floor}")];
    let caveat =
        disk.incomplete.then(|| ["incomplete".into(), "a directory or volume could not be read".into()]);
    let totals = totals.into_iter().map(|(what, bytes)| [what.into(), size(bytes)]);
    let summary = table::render(totals.chain([free]).chain(caveat));
    if disk.sessions.is_empty() {
        return summary;
    }
    let heading = ["ID", "NAME", "STATE", "WORKSPACE", "HOME", "VOLUMES", "ARCHIVE", "TOTAL"];
    format!("{}\n{summary}", table::with_heading(heading, disk.sessions.into_iter().map(row)))
}

fn row(SessionDisk { id, name, state, footprint, total }: SessionDisk) -> [String; 8] {
    [
        id.to_string(),
        or_dash(name),
        text::word(state),
        size(footprint.workspace),
        size(footprint.home),
        size(footprint.volumes),
        size(footprint.archive),
        size(total),
    ]
}

/// Remove the repositories' standbys, and the caches that no session is using
///
/// They are made again when needed. No workspace, home, volume, archive or transcript is touched.
#[derive(Args)]
#[command(after_help = "Example:
  berth prune")]
pub struct Prune {}

impl Prune {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let answer = client.ask(&ActorPath::parse(disk::PATH)?, &disk::Prune {}, Retry::ForAMinute).await?;
        console.answer(&answer, |Pruned { standbys, repo_caches, dependency_caches, freed }| {
            let standbys = standbys.into_iter().map(|id| format!("removed the standby {id}"));
            let repos = repo_caches.into_iter().map(|name| format!("removed the repository cache {name}"));
            let others =
                dependency_caches.into_iter().map(|name| format!("removed the dependency cache {name}"));
            table::render(
                standbys
                    .chain(repos)
                    .chain(others)
                    .chain([format!("freed {}", HumanBytes(freed))])
                    .map(|line| [line]),
            )
        })?;
        Ok(exit::SUCCESS)
    }
}
