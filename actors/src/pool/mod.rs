//! `/pool`: supervises the standbys, each the same subtree as a session.
//!
//! ```text
//!  Starting ──► Installing ──► Ready
//!      │            ├────────────┴──claim──► a session under /sessions
//!      └────────────┴────────────┴──outdated, surplus, failed, reclaimed──► Leaving ──► gone
//! ```
//!
//! The records say which sessions are standbys, so a start only reads them. Each message then changes what
//! is known, and [`policy`] says what follows from that.

mod claims;
mod demand;
mod messages;
mod policy;
mod recipe;
mod standbys;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use demand::Demand;
pub use messages::*;
pub use policy::Stage;
use policy::{Kind, Need, Slot};
pub(crate) use recipe::Recipe;
use serde_json::{Value, json};
use standbys::Tending;
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};

use crate::{
    limits,
    model::{Code, RepoUse, Result, SessionId, SessionRecord},
    runtime::{Actor, Context, Done, Handler, Reply, Route, Task, message},
    store::{Create, LoadRepoUses},
    world::World,
};

pub const PATH: &str = "/pool";
const PREFETCH_INTERVAL: Duration = Duration::from_secs(3 * 60);
const FETCHES_AT_ONCE: usize = 2;
/// Warming waits this long after an open, so that it takes no CPU from the first command or from a burst.
const QUIET: Duration = Duration::from_millis(300);

#[derive(Clone)]
pub struct Args {
    pub world: Arc<World>,
    /// Tells this daemon's standbys from an earlier one's.
    pub daemon: u64,
    /// For a profile that sets none.
    pub default_size: usize,
    /// By profile. It outlives this actor.
    pub resized: watch::Sender<BTreeMap<String, usize>>,
}

pub struct Pool {
    args: Args,
    /// Empty sessions first, and then repositories, the last used first.
    demands: Vec<Demand>,
    stored_uses: Vec<RepoUse>,
    fetches: Arc<Semaphore>,
    slots: Vec<Slot>,
    tending: BTreeMap<SessionId, Tending>,
    waiting: Vec<(Claim, Reply<Option<Claimed>>)>,
    preparing: Option<(Kind, Task)>,
    image_poll: Option<Task>,
    cold_starts: usize,
    quiet: Option<Task>,
    /// Whoever waits for the last standby to go, once the daemon is stopping.
    closing: Option<Vec<Reply<()>>>,
    hits: u64,
    misses: u64,
}

message! { Prepared { record: Result<SessionRecord> } -> () }
message! { ColdStartEnded {} -> () }
message! { Quietened {} -> () }

impl Actor for Pool {
    const KIND: &'static str = "pool";
    type Args = Args;

    async fn start(args: Args, cx: &mut Context<Self>) -> Result<Self> {
        let (me, mut settings) = (cx.me().clone(), args.world.settings.clone());
        settings.mark_unchanged();
        cx.background(async move {
            let mut prefetch = tokio::time::interval(PREFETCH_INTERVAL);
            prefetch.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            loop {
                tokio::select! {
                    biased;
                    _ = prefetch.tick() => {}
                    Ok(()) = settings.changed() => {}
                }
                me.tell(Refresh {});
            }
        });
        // Through the store, so that the records below show all that an earlier incarnation sent.
        let stored_uses = args.world.store.insist(LoadRepoUses {}).await?;
        let records = args.world.records.standbys().await?;
        let mut pool = Self {
            args,
            demands: stored_uses.iter().cloned().map(Recipe::Repo).map(Demand::new).collect(),
            stored_uses,
            fetches: Arc::new(Semaphore::new(FETCHES_AT_ONCE)),
            slots: Vec::new(),
            tending: BTreeMap::new(),
            waiting: Vec::new(),
            preparing: None,
            image_poll: None,
            cold_starts: 0,
            quiet: None,
            closing: None,
            hits: 0,
            misses: 0,
        };
        pool.hush(cx);
        pool.revise_demands();
        for record in records {
            pool.adopt(&record, cx).await?;
        }
        Ok(pool)
    }

    fn status(&self) -> Value {
        json!({
            "standbys": self.slots.len(),
            "ready": self.slots.iter().filter(|slot| slot.stage == Stage::Ready).count(),
            "waiting_claims": self.waiting.len(),
            "cold_starts": self.cold_starts,
            "hits": self.hits,
            "misses": self.misses,
        })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![
            Route::to::<Show>(),
            Route::to::<ListStandbys>(),
            Route::to::<Resize>(),
            Route::to::<Refresh>(),
            Route::to::<Retire>(),
        ]
    }

    async fn child_gave_up(&mut self, name: &str, failure: &str) -> Result<()> {
        if let Ok(id) = name.parse() {
            let cause = Code::Internal.error(format_args!("its actors kept crashing: {failure}"));
            self.args.world.pool.tell(standbys::Failed { id, cause });
        }
        Ok(())
    }
}

impl Pool {
    fn size(&self, profile: &str) -> usize {
        match self.args.world.settings().profiles.get(profile) {
            Some(settings) if self.closing.is_none() => {
                let resized = self.args.resized.borrow().get(profile).copied();
                resized.or(settings.warm).unwrap_or(self.args.default_size)
            }
            _ => 0,
        }
    }

    fn needs(&self) -> Vec<Need> {
        let now = Instant::now();
        self.demands.iter().map(|demand| demand.need(self.size(demand.recipe.profile()), now)).collect()
    }

    /// Puts warming off, because a user is waiting for something.
    fn hush(&mut self, cx: &Context<Self>) {
        self.preparing = None;
        self.quiet = Some(cx.after(QUIET, Quietened {}));
    }

    /// Does whatever the policy calls for now.
    async fn settle(&mut self, cx: &mut Context<Self>) -> Result<()> {
        self.serve_claims(cx).await?;
        let needs = self.needs();
        for id in policy::surplus(&needs, &self.slots) {
            self.retire(&id, cx).await?;
        }
        if let Some(closing) = &mut self.closing
            && self.tending.values().all(Tending::is_stuck)
        {
            closing.drain(..).for_each(|reply| reply.ok(()));
        }
        let is_calm = self.quiet.is_none() && self.cold_starts == 0;
        let next = policy::next_to_warm(&needs, &self.slots).filter(|_| is_calm);
        if next != self.preparing.as_ref().map(|(kind, _)| kind) {
            let recipe = next.and_then(|kind| self.demand(kind)).map(|demand| demand.recipe.clone());
            let Args { world, daemon, .. } = self.args.clone();
            self.preparing = recipe.map(|recipe| {
                (
                    recipe.kind(),
                    cx.task(async move { Prepared { record: recipe.prepare(&world, daemon).await } }),
                )
            });
        }
        Ok(())
    }

    fn standbys(&self) -> Vec<StandbyView> {
        let view = |Slot { id, kind, stage, since, .. }: &Slot| StandbyView {
            id: id.clone(),
            profile: kind.profile.clone(),
            repo: kind.repo.as_ref().map(|repo| repo.url().into()),
            stage: *stage,
            since: *since,
        };
        self.slots.iter().map(view).collect()
    }

    fn view(&self) -> PoolView {
        let kinds = self.demands.iter().zip(self.needs()).map(|(demand, Need { kind, size, .. })| KindView {
            ready: self.slots.iter().filter(|slot| slot.kind == kind && slot.stage == Stage::Ready).count(),
            profile: kind.profile,
            repo: kind.repo.map(|repo| repo.url().into()),
            commit: demand.recipe.checkout().and_then(|checkout| checkout.commit.clone()),
            warm: size,
            problem: demand.problem(),
        });
        PoolView { kinds: kinds.collect(), standbys: self.standbys(), hits: self.hits, misses: self.misses }
    }

    fn resize(&mut self, Resize { warm, profile }: Resize) -> Result<()> {
        warm.map(limits::check_pool_size).transpose()?;
        let settings = self.args.world.settings();
        profile.as_deref().map(|name| settings.profile(name)).transpose()?;
        for name in settings.profiles.keys().filter(|name| profile.as_ref().is_none_or(|only| only == *name))
        {
            self.args.resized.send_modify(|sizes| {
                sizes.remove(name);
                sizes.extend(warm.map(|warm| (name.clone(), warm)));
            });
            self.demands
                .iter_mut()
                .filter(|demand| demand.recipe.profile() == name)
                .for_each(Demand::forgive);
        }
        Ok(())
    }
}

impl Handler<Prepared> for Pool {
    async fn handle(&mut self, prepared: Prepared, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let Some((kind, _)) = self.preparing.take() else { return Ok(()) };
        let store = self.args.world.store.clone();
        match async { store.insist(Create { record: prepared.record? }).await }.await {
            Ok(record) => {
                if let Some((demand, standby)) = self.demand(&kind).zip(record.standby) {
                    demand.learn(standby.stamp);
                }
                self.adopt(&record, cx).await?;
            }
            Err(error) => self.pause(&kind, error, cx),
        }
        self.settle(cx).await
    }
}

impl Handler<ColdStart> for Pool {
    async fn handle(&mut self, start: ColdStart, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        self.cold_starts += 1;
        self.preparing = None;
        let me = cx.me().clone();
        cx.background(async move {
            let _ = start.ended.await;
            me.tell(ColdStartEnded {});
        });
        Ok(())
    }
}

impl Handler<ColdStartEnded> for Pool {
    async fn handle(&mut self, _: ColdStartEnded, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        // It may be news of a start that an earlier incarnation counted.
        self.cold_starts = self.cold_starts.saturating_sub(1);
        self.hush(cx);
        Ok(())
    }
}

impl Handler<Quietened> for Pool {
    async fn handle(&mut self, _: Quietened, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        self.quiet = None;
        self.settle(cx).await
    }
}

impl Handler<Refresh> for Pool {
    async fn handle(&mut self, _: Refresh, reply: Reply<Done>, cx: &mut Context<Self>) -> Result<()> {
        self.preparing = None;
        self.revise_demands();
        self.survey(cx);
        reply.ok(Done {});
        self.settle(cx).await
    }
}

impl Handler<Resize> for Pool {
    async fn handle(&mut self, resize: Resize, reply: Reply<PoolView>, cx: &mut Context<Self>) -> Result<()> {
        let resized = self.resize(resize);
        self.survey(cx);
        self.settle(cx).await?;
        reply.send(resized.map(|()| self.view()));
        Ok(())
    }
}

impl Handler<Close> for Pool {
    async fn handle(&mut self, _: Close, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        self.closing.get_or_insert_default().push(reply);
        self.settle(cx).await
    }
}

impl Handler<Show> for Pool {
    async fn handle(&mut self, _: Show, reply: Reply<PoolView>, _: &mut Context<Self>) -> Result<()> {
        reply.ok(self.view());
        Ok(())
    }
}

impl Handler<ListStandbys> for Pool {
    async fn handle(
        &mut self,
        _: ListStandbys,
        reply: Reply<Vec<StandbyView>>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        reply.ok(self.standbys());
        Ok(())
    }
}
