//! `/sessions/<id>`: the prompt queue, turns, sleep and wake.
//!
//! The actor holds little: its record says what should be, [`machine`] says which step leads there, and
//! each message only changes the record or adds a waiter. So a first start, an actor restart and a daemon
//! restart are the same thing.

mod change;
mod entering;
mod install;
mod leaving;
pub mod machine;
mod messages;
mod post_turn;
mod presence;
mod reclaim;
mod requests;
mod services;
mod steps;
#[cfg(test)]
pub(crate) mod tests;
mod view;
mod waiters;

use std::{sync::Arc, time::Duration};

pub use change::{Change, Draft, StackChange};
pub use entering::Enter;
use machine::{Memory, Response, Step};
pub use messages::*;
pub use presence::Presence;
pub use reclaim::{Appraise, Pin, Reclaim, Standing, Unpin};
use serde_json::{Value, json};
use steps::{Attempt, Ended};
use tokio::{sync::watch, time::Instant};
pub use view::SessionView;
use waiters::Waiters;

use crate::{
    container::{ContainerActor, Target},
    enforcer::TurnEnded,
    lease::{LeaseActor, NoteGeneration, RenewNote},
    model::{
        After, Code, Error, Phase, ProgressSink, Result, SessionId, SessionRecord, SessionState, StopCause,
    },
    runtime::{Actor, Backoff, Context, Handler, Policy, Reply, Route, Task, message},
    stream::{Follow, Stream},
    world::{Family, World},
};

const RETRY: Backoff = Backoff { second: Duration::from_millis(100), ceiling: Duration::from_secs(2) };
/// A session with no container gives up its actors once it has been left alone for this long.
const LINGER: Duration = Duration::from_millis(500);
const VIEWERS: &str = "viewers/";

pub struct Session {
    family: Family,
    record: Arc<SessionRecord>,
    work: Option<Work>,
    done: Option<Step>,
    waiters: Waiters,
    /// Of the start in hand.
    progress: ProgressSink,
    head: watch::Sender<u64>,
    /// Cloned for each command that is running.
    presence: Presence,
    started: Instant,
    viewers_started: u64,
    stream_problem: Option<String>,
    linger: Option<Task>,
}

struct Work {
    step: Step,
    failures: usize,
    problem: Option<Error>,
    _task: Task,
}

message! { StepEnded { result: Result<Ended> } -> () }
message! { Lingered {} -> () }

impl Actor for Session {
    const KIND: &'static str = "session";
    type Args = (Arc<World>, SessionId);

    async fn start((world, id): Self::Args, cx: &mut Context<Self>) -> Result<Self> {
        // Read first, so that it can be ahead of the record only if the record has gone back in time.
        let last_generation = world.workspaces.last_generation(&id).await.unwrap_or_default();
        let mut record = world.load(&id).await.inspect_err(|error| {
            if error.code == Code::UnknownSession {
                cx.finish();
            }
        })?;
        let (lease, container, stream) = (cx.child("lease"), cx.child("container"), cx.child("stream"));
        let stack = cx.child("stack");
        let family = Family { world, id, session: cx.me().clone(), lease, container, stream, stack };
        cx.start::<LeaseActor>("lease", Policy::PERMANENT, family.clone()).await?;
        cx.start::<ContainerActor>("container", Policy::PERMANENT, family.clone()).await?;
        cx.start::<Stream>("stream", Policy::PERMANENT, family.clone()).await?;

        if last_generation.is_some_and(|last| machine::is_behind(&record, last)) {
            record = family.commit(Change::Restored).await?;
            family.lease.insist(NoteGeneration { generation: 0 }).await?;
        } else if record.container().is_some()
            && last_generation != Some(record.generation)
            && !record.is_standby()
        {
            // It may be a standby that was just claimed, whose note lacks its agent and its name.
            family.lease.tell(RenewNote { record: record.clone() });
        }
        cx.spawn::<crate::stack::StackActor>("stack", Policy::PERMANENT, family.clone()).await?;

        let mut session = Self {
            family,
            head: watch::Sender::new(record.last_seq),
            record,
            work: None,
            done: None,
            waiters: Waiters::default(),
            progress: ProgressSink::default(),
            presence: Presence::default(),
            started: Instant::now(),
            viewers_started: 0,
            stream_problem: None,
            linger: None,
        };
        session.advance(cx);
        Ok(session)
    }

    fn status(&self) -> Value {
        json!({
            "state": self.record.state(),
            "phase": self.record.phase,
            "generation": self.record.generation,
            "step": self.work.as_ref().map(|work| format!("{:?}", work.step)),
            "problem": self.problem(),
            "pending_turns": self.record.pending.len(),
            "commands": self.commands(),
        })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![
            Route::to::<Show>(),
            Route::to::<Prompt>(),
            Route::to::<Interrupt>(),
            Route::to::<Answer>(),
            Route::to::<ForgetConversation>(),
            Route::to::<Exec>(),
            Route::to::<Install>(),
            Route::to::<AwaitInstall>(),
            Route::to::<Wake>(),
            Route::to::<Settle>(),
            Route::to::<Sleep>(),
            Route::to::<Pin>(),
            Route::to::<Unpin>(),
            Route::to::<Restart>(),
            Route::to::<Archive>(),
            Route::to::<Unarchive>(),
            Route::to::<Remove>(),
        ]
    }
}

impl Session {
    fn commands(&self) -> usize {
        self.presence.others()
    }

    fn problem(&self) -> Option<String> {
        let step_problem = self.work.as_ref().and_then(|work| work.problem.as_ref());
        step_problem.map(|error| error.message.clone()).or_else(|| self.stream_problem.clone())
    }

    fn view(&self) -> SessionView {
        let mut view = SessionView::of(&self.record, &self.family.world.host);
        view.problem = view.problem.or_else(|| self.problem());
        view
    }

    async fn commit(&mut self, change: Change, cx: &mut Context<Self>) -> Result<()> {
        let record = self.family.world.commit(&self.family.id, change).await?;
        self.observe(record, cx);
        Ok(())
    }

    fn observe(&mut self, record: Arc<SessionRecord>, cx: &mut Context<Self>) {
        if record.revision <= self.record.revision {
            return;
        }
        let target = Target::of(&record).filter(|target| Some(target) != Target::of(&self.record).as_ref());
        if let Some(target) = target {
            // A standby has no such note, so one shows a claim that a restored database doesn't know of.
            if !record.is_standby() {
                self.family.lease.tell(NoteGeneration { generation: target.generation });
            }
            self.family.stream.tell(Follow { target });
            self.progress = ProgressSink::default();
        }
        if record.state() != self.record.state() {
            tracing::info!(session = %record.id, state = ?record.state(), "a session changed state");
        }
        if self.record.holds_slot() && !record.holds_slot() {
            self.family.world.turns.tell(crate::turns::Review {});
        }
        if (self.record.state(), record.state()) == (SessionState::Busy, SessionState::Idle) {
            self.family.world.enforcer.tell(TurnEnded {});
        }
        self.tell_stack_of(&record);
        self.head.send_replace(record.last_seq);
        self.record = record;
        self.advance(cx);
    }

    /// Answers whoever can be answered, and makes the step in hand the one that the record calls for.
    fn advance(&mut self, cx: &mut Context<Self>) {
        self.serve_install_waiters();
        self.serve_waiters(cx);
        let memory = Memory {
            wanted: self.waiters.want_container(),
            turns_are_bounded: self.family.world.settings().max_running_turns.is_some(),
            done: self.done.clone(),
        };
        let step = machine::next_step(&self.record, &memory);
        if step.as_ref() != self.work.as_ref().map(|work| &work.step) {
            self.work = step.map(|step| self.begin(step, 0, None, cx));
        }
        let at_rest = self.work.is_none() && !self.record.is_live();
        self.linger = at_rest.then(|| cx.after(LINGER, Lingered {}));
    }

    fn begin(&self, step: Step, failures: usize, problem: Option<Error>, cx: &Context<Self>) -> Work {
        let (family, record, progress) = (self.family.clone(), self.record.clone(), self.progress.clone());
        let run = steps::run(step.clone(), Attempt { family, record, progress, earlier_failures: failures });
        let task = cx.task(async move {
            if failures > 1 {
                tokio::time::sleep(RETRY.delay(failures - 1)).await;
            }
            StepEnded { result: run.await }
        });
        Work { step, failures, problem, _task: task }
    }

    async fn step_failed(&mut self, work: Work, error: Error, cx: &mut Context<Self>) {
        if work.problem.as_ref() != Some(&error) {
            tracing::warn!(session = %self.family.id, step = ?work.step, cause = %error, "a step failed");
        }
        let response = machine::respond(&self.record, &work.step, &error, work.failures);
        self.work = Some(self.begin(work.step, work.failures + 1, Some(error.clone()), cx));
        match response {
            Response::Retry => {}
            Response::RetryAndTell => self.waiters.fail_all(&error),
            Response::GiveUp(retreat) => {
                // Stored first, or after a crash the step would be tried again though it was refused. If
                // it can't be stored, the retry fails in the same way and comes back here.
                let stored = self.family.world.commit(&self.family.id, retreat).await;
                self.waiters.fail_all(&error);
                stored.into_iter().for_each(|record| self.observe(record, cx));
            }
        }
        self.advance(cx);
    }
}

impl Handler<StepEnded> for Session {
    async fn handle(&mut self, ended: StepEnded, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let Some(work) = self.work.take() else { return Ok(()) };
        match ended.result {
            Ok(Ended::Plainly) => {
                self.done = Some(work.step);
                self.advance(cx);
            }
            Ok(Ended::Archived(report)) => match self.commit(Change::ArchivingEnded, cx).await {
                Ok(()) => self.waiters.archival.drain(..).for_each(|reply| reply.ok(report.clone())),
                Err(error) => self.step_failed(work, error, cx).await,
            },
            Ok(Ended::Removed(report)) => {
                self.waiters.removed(&self.family.id, &report);
                crate::previews::forget(cx.book(), &self.family.id);
                cx.finish();
            }
            Err(error) => self.step_failed(work, error, cx).await,
        }
        Ok(())
    }
}

impl Handler<Stored> for Session {
    async fn handle(
        &mut self,
        Stored { record }: Stored,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.observe(record, cx);
        Ok(())
    }
}

impl Handler<Lingered> for Session {
    async fn handle(&mut self, _: Lingered, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        if cx.is_quiet() && cx.children_named(VIEWERS) == 0 {
            cx.finish();
        } else {
            self.advance(cx);
        }
        Ok(())
    }
}

impl Handler<Died> for Session {
    async fn handle(
        &mut self,
        Died { container, exit }: Died,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        if matches!(&self.record.phase, Phase::Awake { container: current } if current.id == container) {
            let stop = Change::Stop {
                generation: self.record.generation,
                cause: StopCause::Died { exit },
                then: After::Sleep,
            };
            // If this can't be stored, the stream's next failed connect brings the news again.
            let _ = self.commit(stop, cx).await;
        }
        Ok(())
    }
}

impl Handler<OutOfMemory> for Session {
    async fn handle(
        &mut self,
        OutOfMemory { container }: OutOfMemory,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        if matches!(&self.record.phase, Phase::Awake { container: current } if current.id == container) {
            let text = "the container ran out of memory and the kernel killed a process; a profile's `memory` sets the limit";
            let _ = self.commit(Change::Notice { text: text.into() }, cx).await;
        }
        Ok(())
    }
}

impl Handler<StreamProblem> for Session {
    async fn handle(&mut self, news: StreamProblem, _: Reply<()>, _: &mut Context<Self>) -> Result<()> {
        self.stream_problem = news.problem;
        Ok(())
    }
}
