//! Commands that show a session's work and bring it out.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    path::{self, Path, PathBuf},
};

use berth_actors::{
    lease::{self, Delivered, ListUnsaved, MarkExported},
    model::{Code, CommitId, Error, Ownership, Remote, Result},
    session::SessionView,
    sessions::List,
};
use clap::{Args, ValueHint};
use reqwest::Response;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::{
    cli::{
        client::{Client, Retry},
        console::Console,
        exit,
        reach::Setback,
        route::{ActorPath, Session},
        text::{self, Stripper},
    },
    git::{Destination, HostGit},
};

/// Show all that a session has changed, committed or not, as a patch
///
/// In a directory given with --dir, it shows what is not yet committed. It doesn't wake the session.
#[derive(Args)]
#[command(after_help = "Examples:
  berth diff scratch --stat
  berth diff scratch | git apply")]
pub struct Diff {
    /// An id, a unique prefix of one, or a name
    session: String,
    /// Show only how much each file changed
    #[arg(long)]
    stat: bool,
}

impl Diff {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let url = Session::parse(&self.session)?.diff_url(self.stat);
        let mut response = client.download(|http| http.get(&url)).await?;
        if console.json || io::stdout().is_terminal() {
            let patch = response.bytes().await.map_err(Setback::from)?;
            let patch = String::from_utf8_lossy(&patch);
            match console.json {
                true => console.print(text::json_line(&json!({ "patch": patch }).to_string()))?,
                false => console.print(Stripper::default().strip(&patch))?,
            }
            return Ok(exit::SUCCESS);
        }
        while let Some(chunk) = response.chunk().await.map_err(Setback::from)? {
            console.print(chunk)?;
        }
        Ok(exit::SUCCESS)
    }
}

/// Bring a session's work out as the branch berth/<id>
///
/// It only adds that branch or moves it forward. Changes that are not yet committed are committed first. With
/// neither option, the branch goes to the local repository that the session was opened from.
#[derive(Args)]
#[command(after_help = "Examples:
  berth export scratch --into ~/project
  berth export scratch --bundle work.bundle")]
pub struct Export {
    /// An id, a unique prefix of one, or a name
    session: String,
    /// A repository of yours
    #[arg(long, value_name = "REPO", value_hint = ValueHint::DirPath)]
    into: Option<PathBuf>,
    /// A new file, for a git bundle with the branch's whole history
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, conflicts_with = "into")]
    bundle: Option<PathBuf>,
}

impl Export {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let view = client.look_up(&self.session).await?;
        let source = view.repo.as_deref().and_then(|url| Some(Remote::parse(url).ok()?.path()?.to_owned()));
        let (delivered, place) = match (self.bundle, self.into.or(source)) {
            _ if view.lease.ownership == Ownership::Borrowed => {
                return Err(lease::already_there(&view.lease));
            }
            (Some(file), _) => (to_file(client, &view, &file).await?, file),
            (None, Some(repository)) => (to_repository(client, &view, &repository).await?, repository),
            (None, None) => {
                return Err(Code::InvalidRequest
                    .error("say where the branch goes, with --into REPO or --bundle FILE"));
            }
        };
        client
            .send(&Session::from(&view.id).lease(), &MarkExported { commit: delivered.commit.clone() })
            .await?;
        report(client, console, &view, &delivered, &place.display().to_string()).await
    }
}

async fn report(
    client: &Client,
    console: Console,
    view: &SessionView,
    delivered: &Delivered,
    place: &str,
) -> Result<u8> {
    let Delivered { branch, commit, left_out } = delivered;
    // The branch is out, whether or not this can be told.
    let unsaved = client.send(&Session::from(&view.id).lease(), &ListUnsaved {}).await.ok();
    if console.json {
        let mut report = json!(delivered);
        report["unsaved"] = json!(unsaved);
        console.print(text::json_line(&report.to_string()))?;
        return Ok(exit::SUCCESS);
    }
    console.print(format!("{}\n", text::one_line(&format!("{branch} is at {commit:.12} in {place}"))))?;
    if let Some(reason) = left_out {
        console.note(format_args!("changes that are not committed were left out: {reason}"));
    }
    if let Some(unsaved) = unsaved.filter(|unsaved| !unsaved.is_empty()) {
        console.note(format_args!(
            "the branch doesn't have all the work; only the session has: {}",
            unsaved.join(", ")
        ));
    }
    Ok(exit::SUCCESS)
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        Code::InvalidRequest.error(format_args!("can't write {path:?}: {error}; choose another place"))
    }
}

/// Never over an existing file, which may be the only copy of another session's work.
async fn to_file(client: &Client, view: &SessionView, path: &Path) -> Result<Delivered> {
    if path.symlink_metadata().is_ok() {
        return Err(unwritable(path)(io::ErrorKind::AlreadyExists.into()));
    }
    let directory = path::absolute(path).map_err(unwritable(path))?.parent().unwrap_or(path).to_owned();
    let mut draft = NamedTempFile::new_in(&directory).map_err(unwritable(path))?;
    let delivered = download(client, view, &[], &mut draft).await?;
    // The session stops guarding this work next, so it must be on the disk by then.
    let keep = || {
        draft.as_file().sync_all()?;
        draft.persist_noclobber(path)?;
        File::open(&directory)?.sync_all()
    };
    keep().map_err(unwritable(path))?;
    Ok(delivered)
}

async fn to_repository(client: &Client, view: &SessionView, path: &Path) -> Result<Delivered> {
    let state = view.lease.root.ancestors().nth(2).unwrap_or(&view.lease.root);
    let sessions = client.send(&ActorPath::sessions(), &List { states: Vec::new() }).await?;
    let is_exposed = |git_dir: &Path| {
        git_dir.starts_with(state) || sessions.iter().any(|session| session.lease.exposes(git_dir))
    };
    let destination = Destination::open(&HostGit, path, is_exposed, view.id.branch()).await?;
    let mut bundle = NamedTempFile::new().map_err(unwritable(&std::env::temp_dir()))?;
    let delivered = download(client, view, &destination.has(view.base.as_ref()).await?, &mut bundle).await?;
    let is_needed = bundle.as_file().metadata().map_err(unwritable(bundle.path()))?.len() > 0;
    destination.receive(is_needed.then_some(bundle.path()), &delivered.commit).await?;
    Ok(delivered)
}

async fn download(
    client: &Client,
    view: &SessionView,
    have: &[CommitId],
    file: &mut NamedTempFile,
) -> Result<Delivered> {
    let url = Session::from(&view.id).export_url(have);
    let mut response = client.download(|http| http.post(&url)).await?;
    let header = |response: &Response, name| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
    let commit = header(&response, "berth-commit").unwrap_or_default().parse()?;
    let delivered =
        Delivered { branch: view.id.branch(), commit, left_out: header(&response, "berth-left-out") };
    while let Some(chunk) = response.chunk().await.map_err(Setback::from)? {
        file.write_all(&chunk).map_err(unwritable(file.path()))?;
    }
    Ok(delivered)
}

/// Push a session's work, as the branch berth/<id>, to the remote it came from
///
/// It uses the git credentials of the daemon's user, and never forces. Changes that are not yet committed are
/// committed first.
#[derive(Args)]
#[command(after_help = "Example:
  berth push scratch")]
pub struct Push {
    /// An id, a unique prefix of one, or a name
    session: String,
}

impl Push {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let view = client.look_up(&self.session).await?;
        let pushed = client.ask(&Session::from(&view.id).lease(), &lease::Push {}, Retry::ForAMinute).await?;
        report(client, console, &view, &pushed.parse()?, view.repo.as_deref().unwrap_or_default()).await
    }
}
