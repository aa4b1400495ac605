//! Finds out what a session is to start with, and gets all of it into the caches.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};
use jiff::Timestamp;

use super::{
    Discard, Locate, Repos, TakeUploads, reach,
    repo::{Fetch, Held, Import, ListSubmodules, MarkUsed, Repo, Resolve},
};
use crate::{
    chore::Artifact,
    limits,
    model::{Checkout, Code, CommitId, GitRef, ProgressSink, Remote, RepoUse, Result, Submodule, User},
    ports::Gitlink,
    runtime::{Addr, Origin},
};

const SUBMODULES_AT_ONCE: usize = 8;

pub(crate) struct Request {
    remote: Remote,
    reference: Option<GitRef>,
    caller: User,
    origin: Origin,
    pub cached: bool,
    pub submodules: bool,
    /// The tickets of bundles that the caller has uploaded.
    pub uploads: Vec<String>,
}

impl Request {
    pub fn new(
        repo: &str,
        reference: Option<String>,
        caller: User,
        progress: Option<ProgressSink>,
    ) -> Result<Self> {
        Ok(Self {
            remote: Remote::parse(repo)?,
            reference: reference.map(GitRef::try_from).transpose()?,
            caller,
            origin: Origin { caller: None, progress },
            cached: false,
            submodules: true,
            uploads: Vec::new(),
        })
    }

    /// Asks for what was asked for before.
    pub fn again(used: &RepoUse, caller: User) -> Self {
        Self {
            remote: used.checkout.remote.clone(),
            reference: used.checkout.reference.clone(),
            caller,
            origin: Origin::default(),
            cached: false,
            submodules: used.submodules,
            uploads: Vec::new(),
        }
    }
}

/// Holds the caches until `keep` has stored the checkout. On any failure, those that nobody has had any use
/// of are removed.
pub(crate) async fn with_checkout<T, F: Future<Output = Result<T>>>(
    repos: &Addr<Repos>,
    request: Request,
    keep: impl FnOnce(Checkout) -> F,
) -> Result<T> {
    let uploads = repos.call(TakeUploads { tickets: request.uploads.clone() }).await?;
    let uploads = uploads.into_iter().map(|(remote, bundle)| (remote, Some(bundle).into())).collect();
    let walk = Walk { repos, request: &request, uploads, held: Mutex::default() };
    let kept = async {
        let remote = walk.locate(request.remote.clone()).await?;
        keep(walk.visit(remote, request.reference.clone(), 0).await?).await
    };
    let kept = kept.await;
    let held = std::mem::take(&mut *walk.held());
    for (remote, held) in held {
        let settled = if kept.is_ok() {
            held.repo.insist(MarkUsed {}).await
        } else {
            drop(held);
            repos.call(Discard { remote, unused_since: Timestamp::MIN }).await.map(drop)
        };
        if let Err(error) = settled {
            tracing::warn!(cause = %error, "a cache is left to the next collection");
        }
    }
    kept
}

struct Walk<'a> {
    repos: &'a Addr<Repos>,
    request: &'a Request,
    /// A bundle is taken out by the first of the submodules that share its remote.
    uploads: HashMap<Remote, tokio::sync::Mutex<Option<Artifact>>>,
    held: Mutex<Vec<(Remote, Held)>>,
}

impl Walk<'_> {
    fn held(&self) -> MutexGuard<'_, Vec<(Remote, Held)>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn locate(&self, remote: Remote) -> Result<Remote> {
        let remote = self.repos.call(Locate { remote, caller: self.request.caller }).await?;
        if remote.is_lent() && !self.uploads.contains_key(&remote) {
            return Err(Code::UploadNeeded.error(format_args!(
                "the daemon reads {remote} only for its own user; `berth new --repo` uploads it as you"
            )));
        }
        Ok(remote)
    }

    fn visit(
        &self,
        remote: Remote,
        reference: Option<GitRef>,
        depth: usize,
    ) -> BoxFuture<'_, Result<Checkout>> {
        async move {
            if depth > limits::SUBMODULE_DEPTH || self.held().len() > limits::SUBMODULES {
                return Err(Code::LimitExceeded.error("there are too many submodules, or they nest too deep"));
            }
            let held = reach(self.repos, &remote).await?;
            let repo = held.repo.clone();
            self.held().push((remote.clone(), held));

            let commit = self.commit(&repo, &remote, reference.clone(), depth > 0).await?;
            let links = match commit.clone().filter(|_| self.request.submodules) {
                Some(commit) => repo.insist(ListSubmodules { commit }).await?,
                None => Vec::new(),
            };
            // Each runs to its end, so that no fetch is under way when a failure discards the caches.
            let visits = stream::iter(links).map(|link| self.submodule(&remote, link, depth + 1));
            let visited: Vec<_> = visits.buffered(SUBMODULES_AT_ONCE).collect().await;
            let submodules = visited.into_iter().collect::<Result<_>>()?;
            Ok(Checkout { remote, reference, commit, submodules })
        }
        .boxed()
    }

    /// A `pinned` commit can't go stale, so the remote is asked only if the cache lacks it.
    async fn commit(
        &self,
        repo: &Addr<Repo>,
        remote: &Remote,
        reference: Option<GitRef>,
        pinned: bool,
    ) -> Result<Option<CommitId>> {
        let origin = || self.request.origin.clone();
        let resolve = |online| repo.call_as(Resolve { reference: reference.clone(), online }, origin());
        if let Some(upload) = self.uploads.get(remote) {
            let mut upload = upload.lock().await;
            if let Some(bundle) = upload.take() {
                repo.call_as(Import { bundle }, origin()).await?;
            }
            return resolve(false).await;
        }
        if self.request.cached {
            return resolve(false).await;
        }
        if pinned && let Ok(commit) = resolve(false).await {
            return Ok(commit);
        }
        repo.call_as(Fetch {}, origin()).await?;
        resolve(true).await
    }

    async fn submodule(&self, parent: &Remote, link: Gitlink, depth: usize) -> Result<Submodule> {
        let checkout = async {
            let beside = match link.beside(parent) {
                Some(beside) => self.locate(beside).await.ok(),
                None => None,
            };
            let remote = match beside {
                Some(beside) => beside,
                None => self.locate(parent.submodule(&link.url)?).await?,
            };
            self.visit(remote, Some(link.commit.clone().into()), depth).await
        };
        let checkout = checkout.await.map_err(|error| {
            let way_out = if depth == 1 { " (--no-submodules leaves submodules out)" } else { "" };
            error.code.error(format_args!("submodule {:?}: {error}{way_out}", link.path))
        })?;
        Ok(Submodule { name: link.name, path: link.path, checkout })
    }
}
