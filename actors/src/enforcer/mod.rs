//! `/enforcer`: keeps memory under the line, and supervises the meter and the reclaim pass.
//!
//! ```text
//!  Resting ──10 s, a turn's end, a request──► Sampling ──over the line, or idle_timeout──► Passing
//!     ▲                                        │   ▲                                        │ │
//!     │◄────────────nothing to do──────────────┘   └───────────it took something────────────┘ │
//!     └◄──────────────────────────────────────it took nothing─────────────────────────────────┘
//! ```

mod gauge;
mod messages;
mod meter;
mod policy;
mod reclaim;
mod requests;
mod survey;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

pub use gauge::{Basis, Gauge, Level};
use jiff::Timestamp;
pub use messages::*;
use meter::Measure;
pub(crate) use meter::Meter;
pub use policy::{Cause, Pick, Tier};
use reclaim::Pass;
pub(crate) use reclaim::Reclaim;
pub use reclaim::{Ending, Report};
use serde_json::{Value, json};
pub use survey::Share;

use crate::{
    clock,
    model::{Code, Error, Result},
    ports::Sample,
    runtime::{Actor, Addr, Context, Handler, Policy, Reply, Route, Task, message},
    settings::Settings,
    world::World,
};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(10);
const AFTER_FAILURE: Duration = Duration::from_secs(1);
const AFTER_DEFERRAL: Duration = Duration::from_millis(250);
/// On a busy host some container is always being removed, and memory can't wait for ever.
const DEFERRALS: u32 = 40;

#[derive(Clone)]
pub struct Args {
    pub world: Arc<World>,
    pub ledger: Arc<Mutex<Ledger>>,
}

/// What outlives a restart of the enforcer.
#[derive(Default)]
pub struct Ledger {
    /// A budget that was set at run time, and the settings that it overrides.
    budget: Option<(u64, Arc<Settings>)>,
    reclaimed: Reclaimed,
}

pub struct Enforcer {
    args: Args,
    meter: Addr<Meter>,
    reclaim: Addr<Reclaim>,
    stage: (Stage, Task),
    /// Whether something happened that the sample in hand may be too early for.
    outdated: bool,
    /// In a row.
    deferrals: u32,
    latest: Option<(Sample, Gauge, Timestamp)>,
    last_pass: Option<Report>,
    refusal: Option<Error>,
    problem: Option<Error>,
    /// How many were begun.
    samples: u64,
    /// Each with the count of samples when it came, since only a later one will do.
    openers: Vec<(u64, Reply<()>)>,
    askers: Vec<(u64, Reply<EnforcerView>)>,
    warmers: Vec<Reply<()>>,
}

#[derive(Debug, PartialEq)]
enum Stage {
    Resting,
    Sampling,
    Passing,
}

message! { Due {} -> () }
message! { Sampled { sample: Result<Sample> } -> () }
message! { Passed { report: Result<Report> } -> () }

impl Actor for Enforcer {
    const KIND: &'static str = "enforcer";
    type Args = Args;

    async fn start(args: Args, cx: &mut Context<Self>) -> Result<Self> {
        let meter = cx.start::<Meter>("meter", Policy::PERMANENT, args.world.engine.clone()).await?;
        let reclaim = cx.start::<Reclaim>("reclaim", Policy::PERMANENT, args.world.clone()).await?;
        let (mut settings, me) = (args.world.settings.clone(), cx.me().clone());
        settings.mark_unchanged();
        cx.background(async move {
            while settings.changed().await.is_ok() {
                me.tell(Due {});
            }
        });
        Ok(Self {
            stage: (Stage::Resting, cx.after(Duration::ZERO, Due {})),
            samples: 0,
            args,
            meter,
            reclaim,
            outdated: false,
            deferrals: 0,
            latest: None,
            last_pass: None,
            refusal: None,
            problem: None,
            openers: Vec::new(),
            warmers: Vec::new(),
            askers: Vec::new(),
        })
    }

    fn status(&self) -> Value {
        json!({
            "stage": format!("{:?}", self.stage.0).to_lowercase(),
            "usage": self.gauge(),
            "refusing": self.refusal.is_some(),
            "problem": self.problem.as_ref().map(|error| &error.message),
            "reclaimed": self.ledger().reclaimed,
        })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![Route::to::<View>(), Route::to::<SampleNow>(), Route::to::<SetBudget>(), Route::to::<Plan>()]
    }
}

fn refusal(Report { usage, kept, .. }: &Report) -> Error {
    let mut counts = BTreeMap::<_, usize>::new();
    kept.values().for_each(|kept_by| *counts.entry(kept_by).or_default() += 1);
    let counts: Vec<_> = counts.iter().map(|(kept_by, count)| format!("{count} kept by {kept_by}")).collect();
    let kept = if counts.is_empty() { String::new() } else { format!(" ({})", counts.join(", ")) };
    let fix = match usage.basis {
        Basis::Budget => "raise memory_budget",
        Basis::Host => "set memory_budget so that only Berth's containers count",
    };
    Code::LimitExceeded.error(format_args!(
        "there is no memory for a new session: {usage}, and no session can be reclaimed{kept}; \
         try again later, or {fix}"
    ))
}

impl Enforcer {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.args.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn budget(&self) -> Option<u64> {
        let settings = self.args.world.settings();
        match &self.ledger().budget {
            Some((budget, overridden)) if Arc::ptr_eq(overridden, &settings) => Some(*budget),
            _ => settings.memory_budget,
        }
    }

    fn gauge(&self) -> Option<Gauge> {
        self.latest.as_ref().map(|(_, gauge, _)| *gauge)
    }

    fn level(&self) -> Option<Level> {
        self.gauge().map(|gauge| gauge.level)
    }

    /// A standby that was made just under the line would be reclaimed, made again, and so on.
    fn has_room(&self) -> bool {
        self.level() == Some(Level::Normal)
    }

    fn view(&self) -> EnforcerView {
        let sample = self.latest.as_ref().map(|(sample, ..)| sample);
        let weights = sample.into_iter().flat_map(|sample| &sample.containers);
        EnforcerView {
            usage: self.gauge(),
            sampled_at: self.latest.as_ref().map(|(.., time)| *time),
            sessions: sample.map(survey::shares).unwrap_or_default(),
            unmeasured: weights.filter(|weight| weight.bytes.is_none()).count(),
            refusing: self.refusal.as_ref().map(|error| error.message.clone()),
            problem: self.problem.as_ref().map(|error| error.message.clone()),
            reclaimed: self.ledger().reclaimed,
            last_pass: self.last_pass.clone(),
        }
    }

    /// Ends whatever stage is in hand.
    fn sample(&mut self, cx: &Context<Self>) {
        let meter = self.meter.clone();
        self.stage =
            (Stage::Sampling, cx.task(async move { Sampled { sample: meter.insist(Measure {}).await } }));
        self.samples += 1;
        self.outdated = false;
    }

    fn sample_soon(&mut self, cx: &Context<Self>) {
        self.outdated = true;
        if self.stage.0 == Stage::Resting {
            self.sample(cx);
        }
    }

    fn rest(&mut self, time: Duration, cx: &Context<Self>) {
        self.stage = (Stage::Resting, cx.after(time, Due {}));
        if self.outdated {
            self.sample_soon(cx);
        }
    }

    fn stop_refusing(&mut self) {
        self.refusal = None;
        self.openers.drain(..).for_each(|(_, reply)| reply.ok(()));
    }

    /// The last sample calls for nothing more.
    fn settle(&mut self, refusal: Option<Error>, cx: &Context<Self>) {
        (self.problem, self.deferrals) = (None, 0);
        match refusal {
            Some(refusal) => {
                if self.refusal.replace(refusal.clone()).is_none() {
                    tracing::warn!(cause = %refusal, "new sessions are refused");
                }
                let openers = self.openers.extract_if(.., |(seen, _)| *seen < self.samples);
                openers.for_each(|(_, reply)| reply.send(Err(refusal.clone())));
            }
            None => self.stop_refusing(),
        }
        let askers: Vec<_> = self.askers.extract_if(.., |(seen, _)| *seen < self.samples).collect();
        askers.into_iter().for_each(|(_, reply)| reply.ok(self.view()));
        self.rest(SAMPLE_INTERVAL, cx);
    }

    fn fail(&mut self, error: Error, cx: &Context<Self>) {
        if self.problem.replace(error.clone()).as_ref() != Some(&error) {
            tracing::warn!(cause = %error, "memory is not being reclaimed");
        }
        self.stop_refusing();
        self.rest(AFTER_FAILURE, cx);
    }
}

impl Handler<Due> for Enforcer {
    async fn handle(&mut self, _: Due, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        self.sample_soon(cx);
        Ok(())
    }
}

impl Handler<Sampled> for Enforcer {
    async fn handle(&mut self, sampled: Sampled, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let sample = match sampled.sample {
            Ok(sample) => sample,
            Err(error) => {
                self.askers.drain(..).for_each(|(_, reply)| reply.send(Err(error.clone())));
                self.fail(error, cx);
                return Ok(());
            }
        };
        let gauge = Gauge::of(&sample, self.budget());
        match (self.level().unwrap_or(Level::Normal), gauge.level) {
            (Level::Normal, Level::Warning) => tracing::warn!(usage = %gauge, "memory is running short"),
            (Level::Normal | Level::Warning, Level::Over) => {
                tracing::warn!(usage = %gauge, "memory is short")
            }
            _ => {}
        }
        self.latest = Some((sample.clone(), gauge, clock::now()));
        if self.has_room() {
            self.warmers.drain(..).for_each(|reply| reply.ok(()));
        }

        if gauge.level == Level::Over || self.args.world.settings().idle_timeout.is_some() {
            let report = self.reclaim.call(Pass { sample, gauge, may_defer: self.deferrals < DEFERRALS });
            self.stage = (Stage::Passing, cx.task(async move { Passed { report: report.await } }));
        } else {
            self.settle(None, cx);
        }
        Ok(())
    }
}

impl Handler<Passed> for Enforcer {
    async fn handle(&mut self, passed: Passed, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        match passed.report {
            Err(error) => self.fail(error, cx),
            Ok(Report { ending: Ending::Deferred, .. }) => {
                self.deferrals += 1;
                self.stop_refusing();
                self.rest(AFTER_DEFERRAL, cx);
            }
            Ok(report) if !report.picks.is_empty() => {
                self.deferrals = 0;
                self.last_pass = Some(report);
                self.rest(Duration::ZERO, cx);
            }
            Ok(report @ Report { ending: Ending::NothingLeft, .. }) => {
                let refusal = refusal(&report);
                self.last_pass = Some(report);
                self.settle(Some(refusal), cx);
            }
            Ok(_) => self.settle(None, cx),
        }
        Ok(())
    }
}

impl Handler<Took> for Enforcer {
    async fn handle(&mut self, Took { pick }: Took, _: Reply<()>, _: &mut Context<Self>) -> Result<()> {
        let Pick { session, tier, cause, bytes, .. } = pick;
        tracing::info!(%session, ?tier, ?cause, bytes, "reclaimed memory");
        self.stop_refusing();
        let reclaimed = &mut self.ledger().reclaimed;
        *match tier {
            Tier::Standby => &mut reclaimed.standbys,
            Tier::Agent => &mut reclaimed.agents,
            Tier::Stack => &mut reclaimed.stacks,
        } += 1;
        Ok(())
    }
}
