//! Every cache of one installation.

use std::{
    collections::HashMap,
    fs, io,
    path::Path,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use async_trait::async_trait;
use berth_actors::{
    chore::Artifact,
    model::{Code, Remote, Result, User},
    ports::{Cache, CachePermit, Cached, Caches},
};

use super::{Git, cache::GitCache, disk_failure};
use crate::{layout::StateDir, workspace::blocking};

pub struct GitCaches {
    pub(super) git: Arc<dyn Git>,
    state: StateDir,
    pub(super) daemon_user: User,
    /// A restarted actor gets the same locks as the work that its predecessor left running.
    in_use: Mutex<HashMap<Remote, Weak<GitCache>>>,
}

impl GitCaches {
    pub fn new(git: Arc<dyn Git>, state: StateDir, daemon_user: User) -> Self {
        Self { git, state, daemon_user, in_use: Mutex::default() }
    }

    pub(super) fn of(&self, remote: &Remote) -> Arc<GitCache> {
        let mut in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        in_use.get(remote).and_then(Weak::upgrade).unwrap_or_else(|| {
            let cache = Arc::new(GitCache::new(self.git.clone(), &self.state.repos(), remote.clone()));
            in_use.retain(|_, cache| cache.strong_count() > 0);
            in_use.insert(remote.clone(), Arc::downgrade(&cache));
            cache
        })
    }
}

pub(super) fn is_repository(path: &Path) -> bool {
    path.join(".git").exists() || path.join("HEAD").is_file() && path.join("objects").is_dir()
}

pub(super) fn no_repository(path: &Path) -> berth_actors::model::Error {
    Code::RemoteUnavailable.error(format_args!(
        "{path:?} is not a git repository; name the top directory of one, or borrow any directory with --dir"
    ))
}

fn outside(state: &StateDir, path: &Path) -> Result<()> {
    if !path.starts_with(state.path()) {
        return Ok(());
    }
    Err(Code::InvalidRequest.error(format_args!(
        "{path:?} is inside Berth's state, where git never runs; bring that work out with `berth export`"
    )))
}

fn resolve(state: &StateDir, path: &Path) -> Result<Remote> {
    let unreadable = |cause: io::Error| {
        Code::RemoteUnavailable
            .error(format_args!("can't read the repository {path:?}: {cause}; check the path"))
    };
    let resolved = path.canonicalize().map_err(unreadable)?;
    outside(state, &resolved)?;
    if !is_repository(&resolved) {
        return Err(no_repository(path));
    }
    // A linked worktree keeps its repository elsewhere.
    let dot_git = resolved.join(".git");
    let pointer = dot_git.is_file().then(|| fs::read_to_string(&dot_git)).transpose().map_err(unreadable)?;
    let target = pointer.as_deref().and_then(|text| text.strip_prefix("gitdir: ")).map(str::trim_end);
    if let Ok(git_dir) = resolved.join(target.unwrap_or(".git")).canonicalize() {
        outside(state, &git_dir)?;
    }
    Remote::parse(resolved.to_str().ok_or_else(|| unreadable(io::Error::other("its path is not UTF-8")))?)
}

#[async_trait]
impl Caches for GitCaches {
    async fn locate(&self, remote: Remote, caller: User) -> Result<Remote> {
        let Some(path) = remote.path().map(Path::to_owned) else { return Ok(remote) };
        outside(&self.state, &path)?;
        if caller.uid != self.daemon_user.uid {
            return Ok(remote.lent_by(caller));
        }
        let state = self.state.clone();
        blocking(move || resolve(&state, &path)).await
    }

    async fn list(&self) -> Result<Vec<Cached>> {
        let base = self.state.repos();
        blocking(move || {
            let entries = fs::read_dir(&base).map_err(disk_failure(&base))?;
            let mut all: Vec<_> = entries.filter_map(|entry| GitCache::noted(&entry.ok()?.path())).collect();
            all.sort_by_key(|cached| cached.remote.cache_name());
            Ok(all)
        })
        .await
    }

    async fn blank_bundle(&self) -> Result<Artifact> {
        let base = self.state.repos();
        blocking(move || Ok(Artifact(tempfile::tempfile_in(&base).map_err(disk_failure(&base))?.into())))
            .await
    }

    fn cache(&self, permit: CachePermit) -> Arc<dyn Cache> {
        self.of(permit.remote())
    }
}
