//! `/enforcer/reclaim`: runs a pass. It only asks; whoever holds a container decides.
//!
//! A pass keeps nothing that a crash could lose. What a session agreed to is in that session's record, and
//! the next pass starts from a new sample.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    Gauge, Took,
    policy::{Cause, Pick, Situation, Tier},
    survey::{self, Question},
};
use crate::{
    model::{Code, Result, SessionId},
    pool::Retire,
    ports::Sample,
    runtime::{Actor, AddressBook, Context, Handler, PATIENT, Reply, Task, message},
    session::{self, GiveUpStack, Session},
    sessions::{self, despite_retirement, session_path},
    world::World,
};

/// Of one tier. Each takes a second or two, which would add up while memory is short.
const AT_ONCE: usize = 8;
/// What was agreed to goes on by itself after this, and need not hold up the next pass.
const ANSWER_WITHIN: Duration = Duration::from_secs(60);

pub struct Reclaim {
    world: Arc<World>,
    pass: Option<Task>,
}

message! {
    /// It consumes its sample, so none is acted on twice. It replaces a pass whose enforcer has gone.
    pub Pass { sample: Sample, gauge: Gauge, may_defer: bool } -> Report, within PATIENT
}

message! {
    pub Rehearse { sample: Sample, gauge: Gauge } -> Report
}

message! { PassEnded {} -> () }

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    /// Before anything was taken.
    pub usage: Gauge,
    pub picks: Vec<Pick>,
    /// What keeps each session that can't be taken, such as "a turn".
    pub kept: BTreeMap<SessionId, String>,
    pub ending: Ending,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    UnderTheLine,
    /// It took something that was not measured, so only a new sample can say whether that was enough.
    Unmeasured,
    /// It did not begin, because a container is still being removed.
    Deferred,
    NothingLeft,
}

impl Actor for Reclaim {
    const KIND: &'static str = "reclaim";
    type Args = Arc<World>;

    async fn start(world: Self::Args, _: &mut Context<Self>) -> Result<Self> {
        Ok(Self { world, pass: None })
    }

    fn status(&self) -> Value {
        json!({ "passing": self.pass.is_some() })
    }
}

impl Report {
    fn of(usage: Gauge, picks: Vec<Pick>, after: Situation) -> Self {
        let ending = match after.excess {
            Some(0) => Ending::UnderTheLine,
            Some(_) => Ending::NothingLeft,
            None => Ending::Unmeasured,
        };
        let kept = after.candidates.into_iter().filter_map(|held| Some((held.session, held.kept_by?)));
        Self { usage, picks, kept: kept.collect(), ending }
    }
}

struct Run {
    world: Arc<World>,
    book: AddressBook,
    gauge: Gauge,
    idle_timeout: Option<Duration>,
}

impl Run {
    fn new(world: &Arc<World>, gauge: Gauge, cx: &Context<Reclaim>) -> Self {
        let idle_timeout = world.settings().idle_timeout;
        Self { world: world.clone(), book: cx.book().clone(), gauge, idle_timeout }
    }

    async fn survey(&self, sample: &Sample, probe: bool) -> Result<(Situation, bool)> {
        let question = Question { sample, idle_timeout: self.idle_timeout, probe };
        let survey = survey::take(&self.world, &self.book, question).await?;
        let excess = Some(self.gauge.excess().saturating_sub(survey.returning.unwrap_or(0)));
        Ok((Situation { excess, candidates: survey.candidates }, survey.returning.is_some()))
    }

    async fn rehearse(self, sample: Sample) -> Result<Report> {
        let (mut situation, _) = self.survey(&sample, true).await?;
        let picks: Vec<_> = situation.plan().collect();
        picks.iter().for_each(|pick| situation.took(pick));
        Ok(Report::of(self.gauge, picks, situation))
    }

    async fn pass(self, sample: Sample, may_defer: bool) -> Result<Report> {
        let (mut situation, tearing_down) = self.survey(&sample, false).await?;
        let mut taken = Vec::new();
        if tearing_down && may_defer && (self.gauge.excess() > 0 || situation.plan().next().is_some()) {
            return Ok(Report { ending: Ending::Deferred, ..Report::of(self.gauge, taken, situation) });
        }
        while let Some(first) = situation.plan().next() {
            let alike = |pick: &Pick| (pick.cause, pick.tier) == (first.cause, first.tier);
            let picks: Vec<_> = situation.plan().take(AT_ONCE).take_while(alike).collect();
            let answers = join_all(picks.iter().map(|pick| timeout(ANSWER_WITHIN, self.ask(pick)))).await;
            for (pick, answer) in picks.into_iter().zip(answers) {
                // After a failure nobody knows what was freed.
                match answer
                    .map_err(|_| Code::Timeout.error(format_args!("{} is slow to stop", pick.session)))??
                {
                    Some(kept_by) => situation.refused(&pick, &kept_by),
                    None => {
                        situation.took(&pick);
                        taken.push(pick);
                    }
                }
            }
        }
        Ok(Report::of(self.gauge, taken, situation))
    }

    /// Gives what keeps it, unless it is gone.
    async fn ask(&self, pick: &Pick) -> Result<Option<String>> {
        let reason = match pick.cause {
            Cause::Memory => format!("it was idle and memory was short: {}", self.gauge),
            Cause::IdleTimeout => {
                let idle = jiff::SignedDuration::try_from(self.idle_timeout.unwrap_or_default());
                format!("it was idle for the idle_timeout of {:#}", idle.unwrap_or_default())
            }
        };
        let kept_by = match pick.tier {
            Tier::Standby => {
                let is_gone = self.world.pool.call(Retire { id: pick.session.clone() }).await?;
                (!is_gone).then(|| "a claim".into())
            }
            Tier::Stack => {
                let give_up = || async {
                    let session = sessions::find(&self.book, pick.session.as_str()).await?;
                    session.call(GiveUpStack { reason: reason.clone() }).await
                };
                match despite_retirement(give_up).await {
                    Err(refusal) if refusal.code == Code::SessionBusy => Some("recent use".into()),
                    given_up => given_up.map(|()| None)?,
                }
            }
            Tier::Agent => {
                let path = session_path(&pick.session);
                let session = (self.book.find::<Session>(&path))
                    .ok_or_else(|| Code::ActorStopped.error(format_args!("{path} has stopped")))?;
                session.call(session::Reclaim { idle_since: pick.idle_since, reason }).await?
            }
        };
        if kept_by.is_none() {
            self.world.enforcer.tell(Took { pick: pick.clone() });
        }
        Ok(kept_by)
    }
}

impl Handler<Pass> for Reclaim {
    async fn handle(&mut self, pass: Pass, reply: Reply<Report>, cx: &mut Context<Self>) -> Result<()> {
        let run = Run::new(&self.world, pass.gauge, cx);
        self.pass = Some(cx.task(async move {
            reply.send_when(run.pass(pass.sample, pass.may_defer)).await;
            PassEnded {}
        }));
        Ok(())
    }
}

impl Handler<PassEnded> for Reclaim {
    async fn handle(&mut self, _: PassEnded, _: Reply<()>, _: &mut Context<Self>) -> Result<()> {
        self.pass = None;
        Ok(())
    }
}

impl Handler<Rehearse> for Reclaim {
    async fn handle(&mut self, ask: Rehearse, reply: Reply<Report>, cx: &mut Context<Self>) -> Result<()> {
        let run = Run::new(&self.world, ask.gauge, cx);
        cx.background(reply.send_when(run.rehearse(ask.sample)));
        Ok(())
    }
}
