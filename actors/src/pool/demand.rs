//! The kinds of session that are worth a standby, and what each would be made of now.

use std::{cmp::Reverse, time::Duration};

use jiff::SignedDuration;
use tokio::time::Instant;

use super::{
    ForgetRepos, Pool, Recipe,
    policy::{Kind, Need, Strikes},
};
use crate::{
    clock, limits,
    model::{Error, RepoUse, Result, Stamp},
    runtime::{Context, Handler, Reply, Task, message},
    store::SaveRepoUses,
};

const REMEMBERED_FOR: SignedDuration = SignedDuration::from_hours(24);
/// Most opens of a repository then cost no write beyond their claim.
const STORED_USE_MAY_LAG: SignedDuration = SignedDuration::from_mins(10);
const PAUSE: Duration = Duration::from_secs(10);

pub(super) struct Demand {
    pub recipe: Recipe,
    stamp: Option<Stamp>,
    survey: Option<Task>,
    /// After something that is no fault of the standbys, such as an outage.
    pause: Option<Task>,
    strikes: Strikes,
    problem: Option<String>,
    survey_problem: Option<String>,
}

message! { Surveyed { recipe: Recipe, stamp: Result<Stamp>, fetch_error: Option<Error> } -> () }
message! { PauseEnded { kind: Kind } -> () }

impl Demand {
    pub fn new(recipe: Recipe) -> Self {
        Self {
            recipe,
            stamp: None,
            survey: None,
            pause: None,
            strikes: Strikes::default(),
            problem: None,
            survey_problem: None,
        }
    }

    pub fn need(&self, size: usize, now: Instant) -> Need {
        let held = self.pause.is_some() || self.strikes.bar(now);
        Need { kind: self.recipe.kind(), size, stamp: self.stamp, held }
    }

    pub fn problem(&self) -> Option<String> {
        let problem = self.problem.as_ref().or(self.survey_problem.as_ref())?;
        let verdict = if self.strikes.bar(Instant::now()) { "its standbys keep failing: " } else { "" };
        Some(format!("{verdict}{problem}"))
    }

    /// New code or settings may be the cure for what went wrong.
    pub fn learn(&mut self, stamp: Stamp) {
        if self.stamp.replace(stamp) != Some(stamp) {
            self.forgive();
        }
    }

    pub fn forgive(&mut self) {
        (self.pause, self.strikes, self.problem) = (None, Strikes::default(), None);
    }

    pub fn resume(&mut self) {
        if self.pause.take().is_some() {
            self.problem = None;
        }
    }

    pub fn strike(&mut self, born: Instant, cause: String) {
        self.strikes.add(born, Instant::now());
        self.problem = Some(cause);
    }
}

fn is_as_good(stored: &RepoUse, now: &RepoUse) -> bool {
    now.at.duration_since(stored.at) < STORED_USE_MAY_LAG
        && *stored == RepoUse { at: stored.at, ..now.clone() }
}

impl Pool {
    pub(super) fn demand(&mut self, kind: &Kind) -> Option<&mut Demand> {
        self.demands.iter_mut().find(|demand| demand.recipe.kind() == *kind)
    }

    /// Leaves one for each profile, and one for each repository that was used lately.
    pub(super) fn revise_demands(&mut self) {
        let (settings, now) = (self.args.world.settings(), clock::now());
        self.demands.retain(|demand| {
            settings.profiles.contains_key(demand.recipe.profile())
                && demand.recipe.repo_use().is_none_or(|used| now.duration_since(used.at) < REMEMBERED_FOR)
        });
        for profile in settings.profiles.keys() {
            let recipe = Recipe::Empty { profile: profile.clone() };
            if self.demand(&recipe.kind()).is_none() {
                self.demands.push(Demand::new(recipe));
            }
        }
        self.demands.sort_by_key(|demand| demand.recipe.repo_use().map(|used| Reverse(used.at)));
        self.demands.truncate(settings.profiles.len() + limits::WARM_REPOS);
    }

    /// An open has just found out what this kind is made of.
    pub(super) fn note_use(&mut self, recipe: Recipe, stamp: Stamp) {
        let kind = recipe.kind();
        if self.demand(&kind).is_none() {
            self.demands.push(Demand::new(recipe.clone()));
        }
        if let Some(demand) = self.demand(&kind) {
            (demand.recipe, demand.survey) = (recipe, None);
            demand.learn(stamp);
        }
        self.revise_demands();
        let uses = || self.demands.iter().filter_map(|demand| demand.recipe.repo_use());
        let is_stored = |used| self.stored_uses.iter().any(|stored| is_as_good(stored, used));
        if kind.repo.is_some() && !uses().all(is_stored) {
            self.stored_uses = uses().cloned().collect();
            self.args.world.store.tell(SaveRepoUses { uses: self.stored_uses.clone() });
        }
    }

    /// Finds out afresh what each kind is made of, asking the remotes.
    pub(super) fn survey(&mut self, cx: &Context<Self>) {
        let needs = self.needs();
        for (demand, need) in self.demands.iter_mut().zip(needs) {
            // A fetch that takes longer than the interval must be left to finish.
            if need.size == 0 || (demand.survey.is_some() && need.kind.repo.is_some()) {
                continue;
            }
            let (world, known, fetches) =
                (self.args.world.clone(), demand.recipe.clone(), self.fetches.clone());
            demand.survey = Some(cx.task(async move {
                let _turn = match known {
                    Recipe::Repo(_) => fetches.acquire().await.ok(),
                    Recipe::Empty { .. } => None,
                };
                let fetched = known.prefetched(&world).await;
                let (fetch_error, recipe) = (fetched.as_ref().err().cloned(), fetched.unwrap_or(known));
                Surveyed { stamp: recipe.stamp(&world).await, recipe, fetch_error }
            }));
        }
    }

    pub(super) fn pause(&mut self, kind: &Kind, cause: Error, cx: &Context<Self>) {
        if let Some(demand) = self.demand(kind) {
            demand.pause = Some(cx.after(PAUSE, PauseEnded { kind: kind.clone() }));
            demand.problem = Some(cause.message);
        }
    }
}

impl Handler<Surveyed> for Pool {
    async fn handle(&mut self, surveyed: Surveyed, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let Surveyed { recipe, stamp, fetch_error } = surveyed;
        let kind = recipe.kind();
        self.preparing.take_if(|(preparing, _)| *preparing == kind);
        if let Some(demand) = self.demand(&kind) {
            (demand.recipe, demand.survey) = (recipe, None);
            if let Ok(stamp) = stamp {
                demand.learn(stamp);
            }
            demand.survey_problem = fetch_error.or(stamp.err()).map(|error| error.message);
        }
        self.settle(cx).await
    }
}

impl Handler<ForgetRepos> for Pool {
    async fn handle(&mut self, _: ForgetRepos, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        self.demands.retain(|demand| demand.recipe.repo_use().is_none());
        self.stored_uses.clear();
        self.args.world.store.tell(SaveRepoUses { uses: Vec::new() });
        reply.ok(());
        self.settle(cx).await
    }
}

impl Handler<PauseEnded> for Pool {
    async fn handle(
        &mut self,
        PauseEnded { kind }: PauseEnded,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        if let Some(demand) = self.demand(&kind) {
            demand.resume();
        }
        self.settle(cx).await
    }
}
