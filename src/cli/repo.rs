//! Names a repository to the daemon, and uploads it if the daemon doesn't read it for this user.

use std::{
    env,
    path::{self, Path},
};

use berth_actors::{
    model::{Code, GitRef, Remote, Result},
    sessions::Open,
};

use super::{client::Client, console::Console};
use crate::git::{HostGit, bundles_to_lend};

/// As in git, text is a path unless it has a colon before its first slash.
pub fn remote(text: &str) -> Result<Remote> {
    let has_host = text.split('/').next().is_some_and(|first| first.contains(':'));
    if has_host || text.is_empty() || text.starts_with('-') {
        return Remote::parse(text);
    }
    // A shell leaves the tilde of `--repo=~/app` alone.
    let at_home = Path::new(text).strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest)));
    let path = at_home.unwrap_or_else(|| text.into());
    // The daemon says what is wrong with a path that leads nowhere.
    let path = path.canonicalize().or_else(|_| path::absolute(&path)).ok();
    let Some(path) = path.as_deref().and_then(Path::to_str) else {
        return Err(Code::InvalidRequest.error("can't resolve --repo; give an absolute path in UTF-8"));
    };
    Remote::parse(path)
}

/// Gives the tickets that this `open` needs.
pub async fn upload(client: &Client, console: Console, open: &Open) -> Result<Vec<String>> {
    let remote = Remote::parse(open.repo.as_deref().unwrap_or_default())?;
    let reference = open.r#ref.clone().map(GitRef::try_from).transpose()?;
    console.note(format_args!("uploading {remote}, since the daemon runs as another user"));
    let mut tickets = Vec::new();
    for (remote, bundle) in bundles_to_lend(&HostGit, remote, reference, !open.no_submodules).await? {
        tickets.push(client.upload(&remote, &bundle).await?);
    }
    Ok(tickets)
}
