//! Turns a request for a session into a record. Nothing is stored until every check has passed.

use std::{path::PathBuf, sync::Arc};

use futures_util::TryFutureExt;

use super::Sessions;
use crate::{
    clock,
    enforcer::Admit,
    engine::Check,
    limits,
    model::{
        Borrowed, Claimant, Code, Lease, LeaseSource, Name, Result, SessionId, SessionRecord, SessionSpec,
    },
    pool::{Claim, Claimed, Recipe},
    ports::BorrowRequest,
    repos,
    runtime::{Context, Handler, Origin, PATIENT, Reply, message, public_message},
    session::{Session, SessionView, Wake},
    settings::DEFAULT_PROFILE,
    store::{Create, OpenedWith},
    world::World,
};

public_message! {
    /// Open a session, and reply once it is ready. With neither `repo` nor `dir`, it gets an empty repository.
    #[derive(Default)]
    "open" Open {
        /// "shell", or an agent from the config. Without one the session takes commands but no prompts.
        #[schemars(example = &"shell")]
        agent: Option<String>,
        /// The profile's image, if not given.
        image: Option<String>,
        profile: Option<String>,
        /// Usable in place of the id.
        #[schemars(example = &"scratch")]
        name: Option<String>,
        /// The URL or absolute path of a git repository to clone.
        repo: Option<String>,
        /// The branch, tag or commit of `repo` to start from. Its HEAD, if not given.
        r#ref: Option<String>,
        /// Use the cache of `repo` as it is, without asking the remote.
        #[serde(default)]
        cached: bool,
        /// Leave the submodules of `repo` empty.
        #[serde(default)]
        no_submodules: bool,
        /// Tickets from POST /v1/uploads, for a local `repo` that the daemon doesn't read for this caller.
        /// The CLI fills this in.
        #[serde(default)]
        uploads: Vec<String>,
        /// The absolute path of a directory to work in. Berth never deletes anything there.
        dir: Option<PathBuf>,
        /// Let the session write to that directory's .git, whose hooks and config git runs on the host.
        #[serde(default)]
        writable_git: bool,
        /// What the caller sees at `dir`, for a daemon that may not look there. The CLI fills this in.
        dir_as_seen: Option<Borrowed>,
        /// A repeated key is the same session, which makes a retry safe.
        key: Option<String>,
    } -> SessionView, within PATIENT
}

message! { Recorded { opened: Opened } -> SessionView, within PATIENT }

enum Opened {
    Ready(Arc<SessionRecord>),
    Starting(SessionId),
}

/// A standby, if the pool has one that is just what a cold start would make.
async fn claim(world: &World, recipe: Recipe, claimant: Claimant) -> Option<Opened> {
    let stamp = recipe.stamp(world).await.ok()?;
    let Claimed { record, is_ready } = world.pool.insist(Claim { recipe, stamp, claimant }).await.ok()??;
    Some(if is_ready { Opened::Ready(record) } else { Opened::Starting(record.id.clone()) })
}

/// A lack of room refuses only a new session, and never hides one that an earlier try has opened.
async fn record_once(world: Arc<World>, mut open: Open, origin: Origin) -> Result<Opened> {
    // With a key, a claim that went through unheard is found again by the cold start.
    let key = open.key.take().unwrap_or_else(limits::random_key);
    limits::check_key(&key)?;
    match record(world.clone(), open, key.clone(), origin).await {
        Err(refusal) if refusal.code == Code::LimitExceeded => {
            world.store.insist(OpenedWith { key }).await?.map(Opened::Starting).ok_or(refusal)
        }
        opened => opened,
    }
}

async fn record(world: Arc<World>, open: Open, key: String, origin: Origin) -> Result<Opened> {
    let (settings, caller) = (world.settings(), origin.caller.unwrap_or(world.host.daemon_user));
    let name = open.name.map(Name::try_from).transpose()?;
    let profile = open.profile.unwrap_or_else(|| DEFAULT_PROFILE.into());
    let image = open.image.unwrap_or(settings.profile(&profile)?.image.clone());
    if let Some(agent) = &open.agent {
        settings.launch(agent, &profile)?;
    }
    let repo = match open.repo {
        Some(_) if open.dir.is_some() => return Err(Code::InvalidRequest.error("give repo or dir, not both")),
        Some(repo) => {
            let mut request = repos::Request::new(&repo, open.r#ref, caller, origin.progress)?;
            (request.cached, request.submodules, request.uploads) =
                (open.cached, !open.no_submodules, open.uploads);
            Some(request)
        }
        None if open.r#ref.is_some() || open.cached || open.no_submodules => {
            return Err(Code::InvalidRequest.error("ref, cached and no_submodules go only with repo"));
        }
        None => None,
    };
    let (source, user) = match open.dir {
        Some(path) => {
            let request = BorrowRequest {
                path,
                caller,
                writable_git: open.writable_git,
                seen_by_caller: open.dir_as_seen,
            };
            let borrowed = world.workspaces.survey(request).await?;
            let owner = borrowed.owner;
            (LeaseSource::Borrowed(borrowed), owner)
        }
        None if open.writable_git => {
            return Err(Code::InvalidRequest.error("writable_git goes only with dir"));
        }
        None => (LeaseSource::Empty, world.host.managed_user()),
    };
    world.engine.insist(Check {}).await?;
    crate::disk::admit(&world).await?;

    let claimant = Claimant { agent: open.agent.clone(), name, key };
    let is_pooled = image == settings.profile(&profile)?.image;
    let spec = SessionSpec { agent: open.agent, image, profile, user };
    let store = async |source| {
        let recipe = Recipe::of(&spec.profile, &source, !open.no_submodules);
        if let Some(recipe) = recipe.filter(|_| is_pooled)
            && let Some(opened) = claim(&world, recipe, claimant.clone()).await
        {
            return Ok(opened);
        }
        world.enforcer.insist(Admit {}).await?;
        let id = world.unused_id().await?;
        let blank = SessionRecord::new(id.clone(), spec, Lease::new(id, source), clock::now());
        let record = SessionRecord { name: claimant.name, open_key: Some(claimant.key), ..blank };
        Ok(Opened::Starting(world.store.insist(Create { record }).await?.id.clone()))
    };
    match repo {
        Some(repo) => {
            repos::with_checkout(&world.repos, repo, |checkout| store(LeaseSource::Repo(checkout))).await
        }
        None => store(source).await,
    }
}

impl Handler<Open> for Sessions {
    async fn handle(&mut self, open: Open, reply: Reply<SessionView>, cx: &mut Context<Self>) -> Result<()> {
        let (world, me) = (self.args.world.clone(), cx.me().clone());
        cx.background(async move {
            let (began, origin) = (tokio::time::Instant::now(), reply.origin().clone());
            let opened = match record_once(world.clone(), open, origin.clone()).await {
                Ok(opened) => opened,
                Err(error) => return reply.send(Err(error)),
            };
            let warm = matches!(opened, Opened::Ready(_));
            let ready = me.call_as(Recorded { opened }, origin);
            reply.send_when(ready.inspect_ok(|_| world.timings.opened(warm, began.elapsed()))).await;
        });
        Ok(())
    }
}

impl Handler<Recorded> for Sessions {
    async fn handle(
        &mut self,
        Recorded { opened }: Recorded,
        opener: Reply<SessionView>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let id = match opened {
            Opened::Starting(id) => id,
            // Its actors start while the reply travels, and the next request waits in their mailbox.
            Opened::Ready(record) => {
                self.ensure(&record.id, cx).await?;
                opener.ok(SessionView::of(&record, &self.args.world.host));
                return Ok(());
            }
        };
        // First in its mailbox, so that the opener hears the cause of even an instant failure.
        cx.child::<Session>(id.as_str()).forward(Wake {}, opener);
        self.ensure(&id, cx).await.map(drop)
    }
}
