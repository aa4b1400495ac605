//! Where a session and its stack meet: waiting for the services, joining them, and giving them up.

use super::{Change, GiveUpStack, JoinStack, Session, SessionView, StackChange, leaving::SECOND_PROBE_AFTER};
use crate::{
    container::{Probe, Target},
    model::{After, Code, Phase, Result, SessionRecord, StopCause},
    runtime::{Context, Handler, Reply, message},
    stack::{
        AwaitServices, READY_WITHIN, Review,
        machine::{self, Zeal},
    },
    world::Family,
};

message! { FoundIdle { target: Target, revision: u64 } -> () }

/// Docker can't connect a container that was made with no networking at all.
fn replace(target: &Target, then: After) -> Change {
    let cause =
        StopCause::Asked { reason: "its container is replaced by one that reaches the services".into() };
    Change::Stop { generation: target.generation, cause, then }
}

async fn stays_idle(family: &Family, target: &Target) -> bool {
    let is_idle = async || {
        let status = family.container.call(Probe { target: target.clone() }).await;
        status.is_ok_and(|status| status.busy_with().is_none())
    };
    is_idle().await && {
        tokio::time::sleep(SECOND_PROBE_AFTER).await;
        is_idle().await
    }
}

/// Waits for the services. Gives false if the turn is to go to the next container instead.
pub(super) async fn before_turn(family: &Family, target: &Target, turn: u64) -> Result<bool> {
    let Ok(readiness) = family.stack.insist(AwaitServices {}).await else { return Ok(true) };
    if readiness.is_stranded && stays_idle(family, target).await {
        // The prompt wakes it again.
        return family.commit(replace(target, After::Sleep)).await.map(|_| false);
    }
    let id = &family.id;
    let text = if readiness.is_stranded {
        format!(
            "turn {turn} can't reach the services yet: a terminal or a task keeps its old container; `berth restart {id}` replaces that"
        )
    } else if readiness.is_late {
        let waited = READY_WITHIN.as_secs();
        format!(
            "turn {turn} starts without all its services, which took over {waited} s; see `berth services {id}`"
        )
    } else {
        return Ok(true);
    };
    family.commit(Change::Notice { text }).await?;
    Ok(true)
}

impl Session {
    /// A turn may have changed files that the watch ignores.
    pub(super) fn tell_stack_of(&self, next: &SessionRecord) {
        let news = |record: &SessionRecord| {
            let stack = &record.stack;
            let is_due = stack.has_network && machine::is_wanted(record);
            (stack.state, stack.epoch, is_due, record.is_installing(), record.last_turn)
        };
        if news(next) != news(&self.record) {
            self.family.stack.tell(Review { zeal: Zeal::Repair });
        }
    }

    /// Says that the session is ready, once its services are too.
    pub(super) fn reply_ready(&self, reply: Reply<SessionView>, cx: &mut Context<Self>) {
        let (stack, view) = (self.family.stack.clone(), self.view());
        if !self.record.stack.has_network {
            return reply.ok(view);
        }
        cx.background(async move {
            // Trouble with the services never fails the session.
            let _ = stack.insist(AwaitServices {}).await;
            reply.ok(view);
        });
    }

    /// A command that woke the session finds its services up. No other waits for them.
    pub(super) fn services_starting(&self) -> impl Future<Output = ()> + use<> {
        let is_starting = self.record.stack.has_network && !self.record.stack.is_up();
        let stack = is_starting.then(|| self.family.stack.clone());
        async move {
            if let Some(stack) = stack {
                let _ = stack.insist(AwaitServices {}).await;
            }
        }
    }

    fn is_unused(&self) -> bool {
        self.busy_with().is_none() && self.record.post_turns.is_empty()
    }
}

impl Handler<JoinStack> for Session {
    async fn handle(&mut self, join: JoinStack, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        if let Some(target) = Target::of(&self.record).filter(|target| target.id == join.container)
            && self.is_unused()
        {
            let (family, revision) = (self.family.clone(), self.record.revision);
            cx.background(async move {
                if stays_idle(&family, &target).await {
                    family.session.tell(FoundIdle { target, revision });
                }
            });
        }
        Ok(())
    }
}

impl Handler<FoundIdle> for Session {
    async fn handle(&mut self, found: FoundIdle, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let is_awake = matches!(self.record.phase, Phase::Awake { .. });
        if is_awake && found.revision == self.record.revision && self.is_unused() {
            // If this can't be stored, the stack asks again.
            let _ = self.commit(replace(&found.target, After::Start), cx).await;
        }
        Ok(())
    }
}

impl Handler<GiveUpStack> for Session {
    async fn handle(
        &mut self,
        GiveUpStack { reason }: GiveUpStack,
        reply: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        if !self.record.phase.is_at_rest() || self.standing(cx).kept_by.is_some() {
            reply.send(Err(Code::SessionBusy.error(format_args!("session {} is in use", self.family.id))));
            return Ok(());
        }
        let (stored, family) =
            (self.commit(Change::Stack(StackChange::Stop { reason }), cx).await, self.family.clone());
        cx.background(reply.send_when(async move {
            stored?;
            family.stack.insist(AwaitServices {}).await?;
            if family.load().await?.stack.is_up() {
                return Err(Code::SessionBusy.error("the services are still running"));
            }
            Ok(())
        }));
        Ok(())
    }
}
