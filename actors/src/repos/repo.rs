//! `/repos/<name>`: the only actor that changes one remote's cache. It finishes when it is idle.
//!
//! A fetch that is under way may have read the remote's head before a request arrived. So requests that
//! arrive meanwhile wait for one more fetch, which they share.

use std::{mem, sync::Arc, time::Duration};

use serde_json::{Value, json};

use super::{Discard, Push, Reach, StampRefs};
use crate::{
    chore::Artifact,
    model::{Code, CommitId, GitRef, ProgressSink, Remote, Result},
    ports::{Cache, Caches, Gitlink, Hold},
    runtime::{Actor, Addr, Context, Done, Handler, PATIENT, Reply, Route, Task, message, public_message},
};

const IDLE_AFTER: Duration = Duration::from_secs(60);

/// The right to touch one remote's cache. Only this module can make one.
pub struct CachePermit(Remote);

impl CachePermit {
    pub fn remote(&self) -> &Remote {
        &self.0
    }
}

pub(crate) struct Repo {
    remote: Remote,
    cache: Arc<dyn Cache>,
    fetch: Option<SharedFetch>,
    late: Vec<Reply<Done>>,
    fetches: u64,
    holders: Arc<()>,
    idle_check: Task,
}

struct SharedFetch {
    progress: ProgressSink,
    waiting: Vec<Reply<Done>>,
    _task: Task,
}

/// While this lives, the cache is not removed and its actor does not finish.
pub(super) struct Held {
    pub repo: Addr<Repo>,
    _cache: Hold,
    _actor: Arc<()>,
}

public_message! {
    /// Bring the cache up to date with the remote.
    "fetch" Fetch {} -> Done, within PATIENT
}

message! { pub(super) Import { bundle: Artifact } -> (), within PATIENT }
message! {
    #[derive(Clone)]
    pub(super) Resolve { reference: Option<GitRef>, online: bool } -> Option<CommitId>, within PATIENT
}
message! {
    #[derive(Clone)]
    pub(super) ListSubmodules { commit: CommitId } -> Vec<Gitlink>
}
message! {
    #[derive(Clone)]
    pub(super) MarkUsed {} -> ()
}
message! { Fetched { result: Result<()> } -> () }
message! { CheckIdle {} -> () }

impl Actor for Repo {
    const KIND: &'static str = "repo";
    type Args = (Arc<dyn Caches>, Remote);

    async fn start((caches, remote): Self::Args, cx: &mut Context<Self>) -> Result<Self> {
        Ok(Self {
            cache: caches.cache(CachePermit(remote.clone())),
            remote,
            fetch: None,
            late: Vec::new(),
            fetches: 0,
            holders: Arc::new(()),
            idle_check: cx.after(IDLE_AFTER, CheckIdle {}),
        })
    }

    fn status(&self) -> Value {
        json!({
            "repo": self.remote.to_string(),
            "fetching": self.fetch.is_some(),
            "awaiting_next_fetch": self.late.len(),
            "fetches": self.fetches,
        })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![Route::to::<Fetch>()]
    }
}

impl Repo {
    fn start_fetch(&mut self, waiting: Vec<Reply<Done>>, cx: &Context<Self>) {
        let progress = ProgressSink::default();
        waiting.iter().for_each(|reply| reply.show_progress_of(&progress));
        let (cache, sink) = (self.cache.clone(), progress.clone());
        let task = cx.task(async move { Fetched { result: cache.fetch(None, sink).await } });
        self.fetch = Some(SharedFetch { progress, waiting, _task: task });
        self.fetches += 1;
    }

    fn serve<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        reply: Reply<T>,
        cx: &mut Context<Self>,
        work: impl FnOnce(Arc<dyn Cache>, ProgressSink) -> F,
    ) -> Result<()> {
        let work = work(self.cache.clone(), reply.origin().progress.clone().unwrap_or_default());
        cx.background(reply.send_when(work));
        Ok(())
    }
}

impl Handler<Fetch> for Repo {
    async fn handle(&mut self, _: Fetch, reply: Reply<Done>, cx: &mut Context<Self>) -> Result<()> {
        if self.remote.is_lent() {
            let refusal = "only its user can reach this repository, and each `berth new` uploads it afresh";
            reply.send(Err(Code::PermissionDenied.error(refusal)));
        } else if let Some(fetch) = &self.fetch {
            reply.show_progress_of(&fetch.progress);
            self.late.push(reply);
        } else {
            self.start_fetch(vec![reply], cx);
        }
        Ok(())
    }
}

impl Handler<Fetched> for Repo {
    async fn handle(
        &mut self,
        Fetched { result }: Fetched,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        for reply in self.fetch.take().into_iter().flat_map(|fetch| fetch.waiting) {
            reply.send(result.clone().map(|()| Done {}));
        }
        if !self.late.is_empty() {
            let late = mem::take(&mut self.late);
            self.start_fetch(late, cx);
        }
        Ok(())
    }
}

impl Handler<Reach> for Repo {
    async fn handle(&mut self, _: Reach, reply: Reply<Held>, cx: &mut Context<Self>) -> Result<()> {
        self.idle_check = cx.after(IDLE_AFTER, CheckIdle {});
        let (repo, actor) = (cx.me().clone(), self.holders.clone());
        self.serve(reply, cx, |cache, _| async move {
            Ok(Held { repo, _cache: cache.hold().await, _actor: actor })
        })
    }
}

impl Handler<Import> for Repo {
    async fn handle(&mut self, import: Import, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        self.serve(
            reply,
            cx,
            |cache, progress| async move { cache.fetch(Some(import.bundle), progress).await },
        )
    }
}

impl Handler<Resolve> for Repo {
    async fn handle(
        &mut self,
        Resolve { reference, online }: Resolve,
        reply: Reply<Option<CommitId>>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.serve(reply, cx, |cache, progress| async move {
            cache.resolve(reference.as_ref(), online, progress).await
        })
    }
}

impl Handler<ListSubmodules> for Repo {
    async fn handle(
        &mut self,
        ListSubmodules { commit }: ListSubmodules,
        reply: Reply<Vec<Gitlink>>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.serve(reply, cx, |cache, _| async move { cache.submodules(&commit).await })
    }
}

impl Handler<StampRefs> for Repo {
    async fn handle(&mut self, _: StampRefs, reply: Reply<u64>, cx: &mut Context<Self>) -> Result<()> {
        self.serve(reply, cx, |cache, _| async move { cache.stamp_refs().await })
    }
}

impl Handler<MarkUsed> for Repo {
    async fn handle(&mut self, _: MarkUsed, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        self.serve(reply, cx, |cache, _| async move { cache.mark_used().await })
    }
}

impl Handler<Push> for Repo {
    async fn handle(&mut self, push: Push, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        self.serve(reply, cx, |cache, progress| async move {
            cache.push(&push.branch.try_into()?, &push.commit, push.bundle, progress).await
        })
    }
}

impl Handler<Discard> for Repo {
    async fn handle(&mut self, discard: Discard, reply: Reply<bool>, cx: &mut Context<Self>) -> Result<()> {
        self.serve(reply, cx, |cache, _| async move { cache.remove_if_unused(discard.unused_since).await })
    }
}

impl Handler<CheckIdle> for Repo {
    async fn handle(&mut self, _: CheckIdle, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        if cx.is_quiet() && Arc::strong_count(&self.holders) == 1 {
            cx.finish();
        }
        self.idle_check = cx.after(IDLE_AFTER, CheckIdle {});
        Ok(())
    }
}
