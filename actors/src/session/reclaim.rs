//! The session's side of reclaiming memory, and the pin that rules it out.
//!
//! As with every request to leave, the worker is asked in a task and the decision is made in a handler.

use std::time::Duration;

use jiff::Timestamp;

use super::{Change, Session, SessionView, VIEWERS, leaving::SECOND_PROBE_AFTER, machine};
use crate::{
    clock,
    container::{Probe, Target},
    model::{After, Code, Phase, Result, SessionRecord, StopCause},
    protocol::WorkerStatus,
    runtime::{Context, Handler, Reply, message, public_message},
    store::SetPin,
    world::Family,
};

public_message! {
    /// Keep the session awake: it is never reclaimed, starts at boot, and is restarted after a crash.
    "pin" Pin {} -> SessionView
}

public_message! {
    /// Let the session be reclaimed again.
    "unpin" Unpin {} -> SessionView
}

message! {
    /// Answered from memory, unless the worker is to be probed.
    #[derive(Clone)]
    pub Appraise { probe: bool } -> Standing, within Duration::from_secs(20)
}

message! {
    /// Asks the session to sleep, unless it has been used after `idle_since`. The reply says what keeps
    /// it awake, or comes once its container is gone.
    pub Reclaim { idle_since: Timestamp, reason: String } -> Option<String>
}

message! { Probed { ask: Reclaim, reply: Reply<Option<String>>, target: Target } -> () }

pub struct Standing {
    pub idle_since: Timestamp,
    /// Only as far back as the actor can vouch for, since commands leave no mark in the record.
    pub unused_for: Duration,
    /// What keeps it from being reclaimed, such as "a turn".
    pub kept_by: Option<String>,
}

impl Standing {
    /// As far as the record can tell.
    pub fn recorded(record: &SessionRecord) -> Self {
        let is_settled = record.phase.is_at_rest() || matches!(record.phase, Phase::Awake { .. });
        let kept_by = (record.pinned.then_some("a pin"))
            .or(machine::busy_with(record))
            .or((!record.post_turns.is_empty()).then_some("what follows a turn"))
            .or((!is_settled).then_some("a start or a stop"))
            .or(record.crash_loop.as_ref().map(|_| "actors that keep crashing"));
        let idle_since = record.active_at.unwrap_or(record.updated_at).max(record.created_at);
        Self { idle_since, unused_for: Duration::ZERO, kept_by: kept_by.map(Into::into) }
    }
}

/// Gives whether the agent has a process between turns, or else what keeps the worker busy.
async fn probe(family: &Family, target: &Target) -> Result<bool, &'static str> {
    let status = family.container.insist(Probe { target: target.clone() }).await;
    let status = status.map_err(|_| "a worker that doesn't answer")?;
    let is_resident = status.process_running != Some(false);
    // A shell that nobody is attached to keeps nothing.
    let status =
        WorkerStatus { terminal_alive: status.terminal_attached.or(status.terminal_alive), ..status };
    status.busy_with().map_or(Ok(is_resident), Err)
}

/// Only a process that stays between turns can be about to begin one by itself.
async fn probe_to_be_sure(family: &Family, target: &Target) -> Result<(), &'static str> {
    if probe(family, target).await? {
        tokio::time::sleep(SECOND_PROBE_AFTER).await;
        probe(family, target).await?;
    }
    Ok(())
}

impl Session {
    pub(super) fn standing(&self, cx: &Context<Self>) -> Standing {
        let recorded = Standing::recorded(&self.record);
        let idle_since = recorded.idle_since.max(self.presence.last_left());
        let unused_for = clock::now().duration_since(idle_since).try_into().unwrap_or(Duration::ZERO);
        let in_use = self.busy_with().or((cx.children_named(VIEWERS) > 0).then_some("a viewer"));
        Standing {
            idle_since,
            unused_for: unused_for.min(self.started.elapsed()),
            kept_by: recorded.kept_by.or(in_use.map(Into::into)),
        }
    }

    fn awake_target(&self) -> Option<Target> {
        Target::of(&self.record).filter(|_| matches!(self.record.phase, Phase::Awake { .. }))
    }

    /// The container to give up, or else the answer to give.
    fn weigh_request(&self, ask: &Reclaim, cx: &Context<Self>) -> Result<Target, Result<Option<String>>> {
        // A refusal would send the pass on to another session, for memory that is already coming back.
        let gone =
            || Err(Code::SessionBusy.error(format_args!("session {} lost its container", self.family.id)));
        let target = self.awake_target().ok_or_else(gone)?;
        match self.standing(cx) {
            Standing { kept_by: Some(kept_by), .. } => Err(Ok(Some(kept_by))),
            Standing { idle_since, .. } if idle_since > ask.idle_since => Err(Ok(Some("recent use".into()))),
            _ => Ok(target),
        }
    }

    async fn set_pin(&mut self, pinned: bool, cx: &mut Context<Self>) -> Result<SessionView> {
        let world = &self.family.world;
        let set = SetPin { id: self.family.id.clone(), pinned, most: world.settings().max_pinned };
        let record = world.store.insist(set).await?;
        self.observe(record, cx);
        Ok(self.view())
    }
}

impl Handler<Appraise> for Session {
    async fn handle(&mut self, ask: Appraise, reply: Reply<Standing>, cx: &mut Context<Self>) -> Result<()> {
        let (standing, family) = (self.standing(cx), self.family.clone());
        match self.awake_target().filter(|_| ask.probe && standing.kept_by.is_none()) {
            Some(target) => cx.background(reply.send_when(async move {
                Ok(Standing { kept_by: probe(&family, &target).await.err().map(Into::into), ..standing })
            })),
            None => reply.ok(standing),
        }
        Ok(())
    }
}

impl Handler<Reclaim> for Session {
    async fn handle(
        &mut self,
        ask: Reclaim,
        reply: Reply<Option<String>>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let family = self.family.clone();
        match self.weigh_request(&ask, cx) {
            Ok(target) => cx.background(async move {
                match probe_to_be_sure(&family, &target).await {
                    Ok(()) => family.session.tell(Probed { ask, reply, target }),
                    Err(activity) => reply.ok(Some(activity.into())),
                }
            }),
            Err(answer) => reply.send(answer),
        }
        Ok(())
    }
}

impl Handler<Probed> for Session {
    async fn handle(&mut self, probed: Probed, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let Probed { ask, reply, target: Target { generation, .. } } = probed;
        match self.weigh_request(&ask, cx) {
            // Its pass has ended, and the next one has a sample of its own.
            _ if reply.is_abandoned() => {}
            Err(answer) => reply.send(answer),
            Ok(_) => {
                let stop = Change::Stop {
                    generation,
                    cause: StopCause::Asked { reason: ask.reason },
                    then: After::Sleep,
                };
                match self.commit(stop, cx).await {
                    Ok(()) => self.waiters.reclaims.push((generation, reply)),
                    Err(error) => reply.send(Err(error)),
                }
            }
        }
        Ok(())
    }
}

impl Handler<Pin> for Session {
    async fn handle(&mut self, _: Pin, reply: Reply<SessionView>, cx: &mut Context<Self>) -> Result<()> {
        reply.send(self.set_pin(true, cx).await);
        Ok(())
    }
}

impl Handler<Unpin> for Session {
    async fn handle(&mut self, _: Unpin, reply: Reply<SessionView>, cx: &mut Context<Self>) -> Result<()> {
        reply.send(self.set_pin(false, cx).await);
        Ok(())
    }
}
