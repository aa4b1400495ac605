//! `/repos`: supervises one actor for each remote in use, and collects the caches that nobody needs.

mod checkout;
mod repo;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

pub(crate) use checkout::{Request, with_checkout};
use jiff::Timestamp;
pub use repo::CachePermit;
use repo::Held;
pub(crate) use repo::Repo;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    chore::Artifact,
    clock, limits,
    model::{Code, CommitId, Remote, Result, User},
    ports::{Caches, Records},
    runtime::{Actor, Addr, Context, Handler, PATIENT, Policy, Reply, Route, Task, message, public_message},
};

pub const PATH: &str = "/repos";
const DAY: Duration = Duration::from_secs(24 * 3600);
const UNUSED_DAYS: u16 = 14;
const UPLOAD_KEPT: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Args {
    pub caches: Arc<dyn Caches>,
    pub records: Arc<dyn Records>,
    pub daemon_user: User,
}

pub struct Repos {
    args: Args,
    /// By ticket, each with the timer that ends its wait.
    uploads: HashMap<String, (Remote, Artifact, Task)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CacheView {
    /// Its actor is `/repos/<name>`, while it is in use.
    pub name: String,
    pub repo: String,
    #[schemars(with = "Option<String>")]
    pub last_used: Option<Timestamp>,
}

public_message! {
    /// List the cached repositories.
    "ls" List {} -> Vec<CacheView>
}

public_message! {
    /// Cache a repository and its submodules without opening a session, and reply with the commit.
    "fetch" Prefetch {
        /// A URL or an absolute path.
        #[schemars(example = &"https://example.com/project.git")]
        repo: String,
        /// A branch, a tag or a commit. The remote's HEAD, if not given.
        r#ref: Option<String>,
    } -> Option<CommitId>, within PATIENT
}

public_message! {
    /// Remove the caches that no session is on and that have gone unused, and reply with their names.
    "collect" Collect {
        /// 14, if not given.
        #[schemars(example = 7)]
        unused_days: Option<u16>,
    } -> Vec<String>, within PATIENT
}

message! {
    /// Moves `branch` on the remote forward to `commit`. The bundle holds that branch, and may be left out
    /// if the cache has the commit. `UnknownRef` means that only a full bundle will do.
    pub Push { remote: Remote, branch: String, commit: CommitId, bundle: Option<Artifact> } -> (), within PATIENT
}

message! {
    #[derive(Clone)]
    pub(crate) StampRefs { remote: Remote } -> u64
}

message! { pub BlankBundle {} -> Artifact }
message! {
    /// Keeps a bundle of a lent remote for an `open`, and replies with its ticket.
    pub Uploaded { remote: Remote, bundle: Artifact } -> String
}
message! { TakeUploads { tickets: Vec<String> } -> HashMap<Remote, Artifact> }
message! { Locate { remote: Remote, caller: User } -> Remote }
message! { Reach { remote: Remote } -> Held, within PATIENT }
message! { Discard { remote: Remote, unused_since: Timestamp } -> bool, within PATIENT }

impl Actor for Repos {
    const KIND: &'static str = "repos";
    type Args = Args;

    async fn start(args: Args, cx: &mut Context<Self>) -> Result<Self> {
        let me = cx.me().clone();
        cx.background(async move {
            loop {
                if let Err(error) = me.call(Collect { unused_days: None }).await {
                    tracing::warn!(cause = %error, "some unused caches were not collected");
                }
                tokio::time::sleep(DAY).await;
            }
        });
        Ok(Self { args, uploads: HashMap::new() })
    }

    fn status(&self) -> Value {
        json!({ "uploads": self.uploads.len() })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![Route::to::<List>(), Route::to::<Prefetch>(), Route::to::<Collect>()]
    }

    /// The next request for that remote starts a new actor.
    async fn child_gave_up(&mut self, _: &str, _: &str) -> Result<()> {
        Ok(())
    }
}

impl Repos {
    async fn repo(&self, remote: Remote, cx: &mut Context<Self>) -> Result<Addr<Repo>> {
        cx.spawn(&remote.cache_name(), Policy::TRANSIENT, (self.args.caches.clone(), remote)).await
    }
}

/// An idle actor may finish just as it is asked, and asking again starts a new one.
async fn reach(repos: &Addr<Repos>, remote: &Remote) -> Result<Held> {
    match repos.call(Reach { remote: remote.clone() }).await {
        Err(error) if error.is_transient() => repos.call(Reach { remote: remote.clone() }).await,
        held => held,
    }
}

async fn collect(args: Args, repos: Addr<Repos>, unused_since: Timestamp) -> Result<Vec<String>> {
    let mut stale = args.caches.list().await?;
    stale.retain(|cached| cached.last_used.is_none_or(|used| used < unused_since));
    if stale.is_empty() {
        return Ok(Vec::new());
    }
    // A session that is stored after this has held its caches until it marked them as used.
    let records = args.records.all().await?;
    let checkouts = records.iter().filter_map(|record| record.lease.checkout());
    let needed: HashSet<_> = checkouts.flat_map(|checkout| checkout.remotes()).collect();
    let (mut removed, mut outcome) = (Vec::new(), Ok(()));
    for remote in stale.into_iter().map(|cached| cached.remote).filter(|remote| !needed.contains(remote)) {
        let name = remote.cache_name();
        match repos.call(Discard { remote, unused_since }).await {
            Ok(gone) => removed.extend(gone.then_some(name)),
            Err(error) => outcome = Err(error),
        }
    }
    outcome.map(|()| removed)
}

impl Handler<Collect> for Repos {
    async fn handle(
        &mut self,
        ask: Collect,
        reply: Reply<Vec<String>>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let since = clock::now() - DAY * ask.unused_days.unwrap_or(UNUSED_DAYS).into();
        cx.background(reply.send_when(collect(self.args.clone(), cx.me().clone(), since)));
        Ok(())
    }
}

impl Handler<List> for Repos {
    async fn handle(&mut self, _: List, reply: Reply<Vec<CacheView>>, cx: &mut Context<Self>) -> Result<()> {
        let caches = self.args.caches.clone();
        cx.background(reply.send_when(async move {
            let views = caches.list().await?.into_iter().map(|cached| CacheView {
                name: cached.remote.cache_name(),
                repo: cached.remote.to_string(),
                last_used: cached.last_used,
            });
            Ok(views.collect())
        }));
        Ok(())
    }
}

impl Handler<Prefetch> for Repos {
    async fn handle(
        &mut self,
        fetch: Prefetch,
        reply: Reply<Option<CommitId>>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let (me, origin) = (cx.me().clone(), reply.origin().clone());
        let caller = origin.caller.unwrap_or(self.args.daemon_user);
        cx.background(async move {
            let fetched = async {
                let request = Request::new(&fetch.repo, fetch.r#ref, caller, origin.progress)?;
                with_checkout(&me, request, |checkout| async { Ok(checkout.commit) }).await
            };
            reply.send(fetched.await);
        });
        Ok(())
    }
}

impl Handler<Push> for Repos {
    async fn handle(&mut self, push: Push, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let (me, origin) = (cx.me().clone(), reply.origin().clone());
        cx.background(reply.send_when(async move {
            if push.remote.is_lent() {
                return Err(Code::PermissionDenied.error(format_args!(
                    "the daemon can't reach {}; bring the work out with `berth export --into`",
                    push.remote
                )));
            }
            let held = reach(&me, &push.remote).await?;
            held.repo.call_as(push, origin).await
        }));
        Ok(())
    }
}

impl Handler<Reach> for Repos {
    async fn handle(&mut self, reach: Reach, reply: Reply<Held>, cx: &mut Context<Self>) -> Result<()> {
        self.repo(reach.remote.clone(), cx).await?.forward(reach, reply);
        Ok(())
    }
}

impl Handler<Discard> for Repos {
    async fn handle(&mut self, discard: Discard, reply: Reply<bool>, cx: &mut Context<Self>) -> Result<()> {
        self.repo(discard.remote.clone(), cx).await?.forward(discard, reply);
        Ok(())
    }
}

impl Handler<StampRefs> for Repos {
    async fn handle(&mut self, stamp: StampRefs, reply: Reply<u64>, cx: &mut Context<Self>) -> Result<()> {
        self.repo(stamp.remote.clone(), cx).await?.forward(stamp, reply);
        Ok(())
    }
}

impl Handler<Locate> for Repos {
    async fn handle(&mut self, ask: Locate, reply: Reply<Remote>, cx: &mut Context<Self>) -> Result<()> {
        let caches = self.args.caches.clone();
        cx.background(reply.send_when(async move { caches.locate(ask.remote, ask.caller).await }));
        Ok(())
    }
}

impl Handler<BlankBundle> for Repos {
    async fn handle(&mut self, _: BlankBundle, reply: Reply<Artifact>, cx: &mut Context<Self>) -> Result<()> {
        let caches = self.args.caches.clone();
        cx.background(reply.send_when(async move { caches.blank_bundle().await }));
        Ok(())
    }
}

impl Handler<Uploaded> for Repos {
    async fn handle(&mut self, upload: Uploaded, reply: Reply<String>, cx: &mut Context<Self>) -> Result<()> {
        let ticket = limits::random_key();
        let expiry = cx.after(UPLOAD_KEPT, TakeUploads { tickets: vec![ticket.clone()] });
        self.uploads.insert(ticket.clone(), (upload.remote, upload.bundle, expiry));
        reply.ok(ticket);
        Ok(())
    }
}

impl Handler<TakeUploads> for Repos {
    async fn handle(
        &mut self,
        TakeUploads { tickets }: TakeUploads,
        reply: Reply<HashMap<Remote, Artifact>>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        let taken = tickets.iter().filter_map(|ticket| self.uploads.remove(ticket));
        reply.ok(taken.map(|(remote, bundle, _)| (remote, bundle)).collect());
        Ok(())
    }
}
