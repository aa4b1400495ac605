//! `/sessions/<id>/stack`: the only actor that touches the session's services.
//!
//! Whatever happens only makes it look again: at the record, the workspace's files and Docker. [`machine`]
//! then says what to do. Starting, killing or restarting it leaves the services as they are.

mod effects;
pub mod machine;
mod messages;
mod requests;
mod strays;

use std::{sync::Arc, time::Duration};

use effects::{Hands, Sight};
use machine::{Action, Zeal};
pub use messages::*;
use serde_json::{Value, json};
pub(crate) use strays::{Stray, sweep};
use tokio::time::Instant;

use crate::{
    model::{Code, ContainerId, Error, Result, SessionId},
    ports::{Engine, Stack},
    runtime::{Actor, Addr, AddressBook, Backoff, Context, Handler, Reply, Route, Task, message},
    session::{JoinStack, Show},
    sessions,
    world::Family,
};

/// How long a change to the services may hold up a turn.
pub const READY_WITHIN: Duration = Duration::from_secs(120);
/// The file watch skips ignored files such as `.env`, and nothing tells of a container that was removed.
const LOOK_INTERVAL: Duration = Duration::from_secs(30);
const HEALTH_INTERVAL: Duration = Duration::from_millis(250);
const STRANDED_INTERVAL: Duration = Duration::from_secs(2);
const RETRY: Backoff = Backoff { second: Duration::from_millis(500), ceiling: Duration::from_secs(10) };

/// The right to touch one session's services. Only this module can make one.
pub struct StackPermit(SessionId);

impl StackPermit {
    pub fn session(&self) -> &SessionId {
        &self.0
    }
}

/// The engine, in a form that is of use only to this module.
pub struct Access(Arc<dyn Engine>);

impl Access {
    pub(crate) fn new(engine: Arc<dyn Engine>) -> Self {
        Self(engine)
    }

    fn handle(&self, session: &SessionId) -> Arc<dyn Stack> {
        self.0.stack(StackPermit(session.clone()))
    }
}

/// The stack of the session with this id, unique id prefix or name. It wakes nothing.
pub async fn find(book: &AddressBook, selector: &str) -> Result<Addr<StackActor>> {
    let session = sessions::find(book, selector).await?;
    // Its children exist once it answers.
    session.insist(Show {}).await?;
    book.find(&format!("{}/stack", session.path()))
        .ok_or_else(|| Code::ActorStopped.error("the session has stopped"))
}

pub struct StackActor {
    hands: Hands,
    look: Option<(Zeal, Task)>,
    /// Asked for since the look in hand began.
    next_look: Option<Zeal>,
    is_sighted: bool,
    /// Up and down never overlap: the later replaces the earlier.
    operation: Option<(Action, Task)>,
    failures: usize,
    problem: Option<Error>,
    stranded: Option<ContainerId>,
    /// Set while the services are changing or their health is unknown.
    patience: Option<(Instant, Task)>,
    /// They wait for a look that begins after they asked.
    arriving: Vec<Reply<Readiness>>,
    waiting: Vec<Reply<Readiness>>,
    dismantling: Vec<Reply<()>>,
    /// An unanswered message keeps a sleeping session's actors until the work is done.
    claim: Option<Reply<()>>,
    timer: Option<Task>,
}

message! { Looked { sight: Result<Sight> } -> () }
message! { OperationEnded { result: Result<()> } -> () }
message! { Overdue {} -> () }

impl Actor for StackActor {
    const KIND: &'static str = "stack";
    type Args = Family;

    async fn start(family: Family, cx: &mut Context<Self>) -> Result<Self> {
        cx.me().tell(Review { zeal: Zeal::Repair });
        Ok(Self {
            hands: Hands { handle: family.world.stacks.handle(&family.id), family },
            look: None,
            next_look: None,
            is_sighted: false,
            operation: None,
            failures: 0,
            problem: None,
            stranded: None,
            patience: None,
            arriving: Vec::new(),
            waiting: Vec::new(),
            dismantling: Vec::new(),
            claim: None,
            timer: None,
        })
    }

    fn status(&self) -> Value {
        json!({
            "operation": self.operation.as_ref().map(|(action, _)| format!("{action:?}")),
            "problem": self.problem.as_ref().map(|error| &error.message),
            "waiting": self.arriving.len() + self.waiting.len(),
        })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![Route::to::<ListServices>(), Route::to::<StartServices>()]
    }
}

impl StackActor {
    fn review(&mut self, zeal: Zeal, cx: &Context<Self>) {
        self.next_look = self.next_look.max(Some(zeal));
        if self.look.is_none()
            && let Some(zeal) = self.next_look.take()
        {
            self.waiting.append(&mut self.arriving);
            let (hands, is_sighted) = (self.hands.clone(), self.is_sighted);
            self.look = Some((zeal, cx.task(async move { Looked { sight: hands.look(is_sighted).await } })));
        }
    }

    fn review_after(&mut self, delay: Duration, zeal: Zeal, cx: &Context<Self>) {
        self.timer = Some(cx.after(delay, Review { zeal }));
    }

    fn operate(
        &mut self,
        action: Action,
        work: impl Future<Output = Result<()>> + Send + 'static,
        cx: &Context<Self>,
    ) {
        self.operation = Some((action, cx.task(async move { OperationEnded { result: work.await } })));
        self.patience = None;
        self.be_patient(cx);
    }

    fn be_patient(&mut self, cx: &Context<Self>) {
        self.patience
            .get_or_insert_with(|| (Instant::now() + READY_WITHIN, cx.after(READY_WITHIN, Overdue {})));
    }

    fn is_late(&self) -> bool {
        self.patience.as_ref().is_some_and(|(until, _)| Instant::now() >= *until)
    }

    fn release_waiters(&mut self) {
        let readiness = Readiness { is_late: self.is_late(), is_stranded: self.stranded.is_some() };
        self.waiting.drain(..).for_each(|reply| reply.ok(readiness));
    }

    /// No turn waits for Docker to come back.
    fn failed(&mut self, error: Error, zeal: Zeal, cx: &Context<Self>) {
        if error.code != Code::DockerUnavailable && self.problem.as_ref() != Some(&error) {
            tracing::warn!(session = %self.hands.family.id, cause = %error, "a stack can't be kept up");
        }
        self.problem = Some(error);
        self.failures += 1;
        self.release_waiters();
        self.claim = None;
        self.review_after(RETRY.delay(self.failures), zeal, cx);
    }

    fn act_on(&mut self, sight: Sight, zeal: Zeal, cx: &Context<Self>) {
        let Sight { record, reading, survey } = sight;
        self.is_sighted &= survey.is_none();
        let survey = survey.unwrap_or_default();
        self.stranded = survey.stranded.clone().filter(|_| machine::is_wanted(&record));
        let in_hand = self.operation.as_ref().map(|(action, _)| action);
        if let Some(action) = machine::decide(&record, &reading, &survey, zeal)
            && in_hand.is_none_or(|in_hand| *in_hand != action && *in_hand != Action::Dismantle)
        {
            self.operate(action.clone(), self.hands.clone().perform(action, record.clone(), reading), cx);
        }
        let awaits_health = machine::awaits_health(&survey);
        if self.operation.is_some() || awaits_health {
            self.be_patient(cx);
        } else {
            self.patience = None;
        }
        if self.patience.is_none() || self.is_late() {
            self.release_waiters();
        }
        if self.operation.is_some() {
            return;
        }
        (self.failures, self.problem) = (0, None);
        if self.next_look.is_none() {
            self.claim = None;
        }
        if awaits_health && !self.is_late() {
            self.review_after(HEALTH_INTERVAL, Zeal::Watch, cx);
        } else if let Some(container) = self.stranded.clone() {
            self.hands.family.session.tell(JoinStack { container });
            self.review_after(STRANDED_INTERVAL, Zeal::Watch, cx);
        } else if record.stack.is_up() || record.stack.refusal.is_some() {
            self.review_after(LOOK_INTERVAL, Zeal::Repair, cx);
        }
    }
}

impl Handler<Review> for StackActor {
    async fn handle(
        &mut self,
        Review { zeal }: Review,
        reply: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.claim.get_or_insert(reply);
        self.review(zeal, cx);
        Ok(())
    }
}

impl Handler<Sighted> for StackActor {
    async fn handle(&mut self, _: Sighted, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        self.is_sighted = true;
        self.handle(Review { zeal: Zeal::Repair }, reply, cx).await
    }
}

impl Handler<AwaitServices> for StackActor {
    async fn handle(
        &mut self,
        _: AwaitServices,
        reply: Reply<Readiness>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.arriving.push(reply);
        self.review(Zeal::Repair, cx);
        Ok(())
    }
}

impl Handler<Looked> for StackActor {
    async fn handle(&mut self, Looked { sight }: Looked, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let Some((zeal, _)) = self.look.take() else { return Ok(()) };
        match sight {
            Ok(sight) => self.act_on(sight, zeal, cx),
            Err(error) => self.failed(error, zeal, cx),
        }
        if let Some(zeal) = self.next_look {
            self.review(zeal, cx);
        }
        Ok(())
    }
}

impl Handler<OperationEnded> for StackActor {
    async fn handle(&mut self, ended: OperationEnded, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        // A look from before the end would call for the same again.
        (self.operation, self.look, self.next_look) = (None, None, None);
        self.waiting.append(&mut self.arriving);
        self.dismantling.drain(..).for_each(|reply| reply.send(ended.result.clone()));
        match ended.result {
            Ok(()) => self.review(Zeal::Watch, cx),
            Err(error) => self.failed(error, Zeal::Repair, cx),
        }
        Ok(())
    }
}

impl Handler<Overdue> for StackActor {
    async fn handle(&mut self, _: Overdue, _: Reply<()>, _: &mut Context<Self>) -> Result<()> {
        self.release_waiters();
        Ok(())
    }
}

impl Handler<Dismantle> for StackActor {
    async fn handle(&mut self, _: Dismantle, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        if self.dismantling.is_empty() {
            self.operate(Action::Dismantle, self.hands.clone().dismantle(false), cx);
        }
        self.dismantling.push(reply);
        Ok(())
    }
}
