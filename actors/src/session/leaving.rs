//! Requests that take a session's container away. Others ask; the session decides.
//!
//! What takes time to find out is gathered in a task. The decision is then made in a handler, against
//! the record as it is at that moment, so a prompt that arrives in between always wins.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    Archive, AwaitStage, Change, Halt, Remove, Restart, RetireIfStale, Session, SessionView, Sleep, VIEWERS,
    machine, waiters::Need,
};
use crate::{
    container::{Probe, Target},
    engine::Check,
    lease::{CheckSaved, ReleaseReport},
    model::{After, Code, Error, ImageId, Phase, PostTurnStage, Result, SessionId, StopCause},
    runtime::{Context, Handler, Reply, message},
    world::Family,
};

/// An agent can look idle for a few milliseconds between a background task and the turn that follows it.
pub(super) const SECOND_PROBE_AFTER: Duration = Duration::from_secs(1);

const CLOSE_WITHIN: Duration = Duration::from_secs(1);

enum Leave {
    Sleep(Reply<SessionView>),
    Halt(Reply<SessionView>),
    Restart(Reply<SessionView>),
    Archive(Reply<ReleaseReport>),
    Remove { discard: bool, reply: Reply<ReleaseReport> },
    Stale { revision: u64 },
}

message! { Vetted { leave: Leave, verdict: Result<()> } -> () }

impl Leave {
    /// How to get past a refusal, if being busy is a reason for one.
    fn way_round(&self, id: &SessionId) -> Option<String> {
        match self {
            Self::Halt(_) | Self::Restart(_) | Self::Remove { discard: true, .. } => None,
            Self::Remove { .. } => Some("wait for that to end, or pass --discard".into()),
            Self::Sleep(_) | Self::Archive(_) | Self::Stale { .. } => Some(format!(
                "wait for that to end, or end it with `berth interrupt {id}` or `berth restart {id}`"
            )),
        }
    }

    fn plan(&self) -> (&'static str, After) {
        match self {
            Self::Sleep(_) => ("it was asked to sleep", After::Sleep),
            Self::Halt(_) => ("every session was reset", After::Halt),
            Self::Archive(_) => ("the session was archived", After::Archive),
            Self::Restart(_) => ("the session was restarted", After::Start),
            Self::Remove { discard, .. } => ("the session was removed", After::Remove { discard: *discard }),
            Self::Stale { .. } => ("it was idle on an older build or image", After::Sleep),
        }
    }

    fn refuse(self, error: Error) {
        match self {
            Self::Sleep(reply) | Self::Halt(reply) | Self::Restart(reply) => reply.send(Err(error)),
            Self::Archive(reply) | Self::Remove { reply, .. } => reply.send(Err(error)),
            Self::Stale { .. } => {}
        }
    }
}

fn busy(id: &SessionId, activity: Option<&str>, way_round: Option<&str>) -> Result<()> {
    match activity.zip(way_round) {
        Some((activity, way_round)) => {
            Err(Code::SessionBusy.error(format_args!("session {id} is busy with {activity}; {way_round}")))
        }
        None => Ok(()),
    }
}

/// A worker that can't be reached doesn't stand in the way of what a user asked for.
async fn vet_for_user(family: &Family, target: Option<Target>, way_round: Option<&str>) -> Result<()> {
    family.world.engine.insist(Check {}).await?;
    let Some(way_round) = way_round else { return Ok(()) };
    family.session.insist(AwaitStage { stage: PostTurnStage::Push }).await?;
    let Some(target) = target else { return Ok(()) };
    let probe = async || family.container.insist(Probe { target: target.clone() }).await.ok();
    let mut status = probe().await;
    // Whether the agent will really begin a turn shows in a moment.
    if status
        .as_ref()
        .is_some_and(|status| status.self_wake_active == Some(true) && status.turn_active == Some(false))
    {
        tokio::time::sleep(SECOND_PROBE_AFTER).await;
        status = probe().await;
    }
    busy(&family.id, status.and_then(|status| status.busy_with()), Some(way_round))
}

async fn is_stale_and_idle(family: &Family, target: Target, outdated_image: bool) -> bool {
    let probe = async || {
        family.container.call(Probe { target: target.clone() }).await.is_ok_and(|status| {
            status.busy_with().is_none()
                && (outdated_image || status.build.as_ref() != Some(&family.world.host.build))
        })
    };
    probe().await && {
        tokio::time::sleep(SECOND_PROBE_AFTER).await;
        probe().await
    }
}

impl Session {
    pub(super) fn busy_with(&self) -> Option<&'static str> {
        let has_command = self.commands() > 0 || self.waiters.want_container();
        machine::busy_with(&self.record).or(has_command.then_some("a command"))
    }

    fn vet(&mut self, leave: Leave, cx: &mut Context<Self>) -> Result<()> {
        let way_round = leave.way_round(&self.family.id);
        if let Err(refusal) = busy(&self.family.id, machine::busy_with(&self.record), way_round.as_deref()) {
            leave.refuse(refusal);
            return Ok(());
        }
        let is_awake = matches!(self.record.phase, Phase::Awake { .. });
        let (family, target) = (self.family.clone(), Target::of(&self.record).filter(|_| is_awake));
        let presence = self.presence.downgrade();
        cx.background(async move {
            // A client can see its command end, and ask for this, before its connection is seen to close.
            let give_up = Instant::now() + CLOSE_WITHIN;
            while way_round.is_some() && presence.strong_count() > 1 && Instant::now() < give_up {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            let mut verdict = vet_for_user(&family, target, way_round.as_deref()).await;
            // The lease checks again once the container is gone. This spares a container for a refusal.
            if verdict.is_ok() && is_awake && matches!(leave, Leave::Remove { discard: false, .. }) {
                verdict = family.lease.call(CheckSaved {}).await;
            }
            family.session.tell(Vetted { leave, verdict });
        });
        Ok(())
    }

    fn admit(&self, leave: &Leave) -> Result<()> {
        let phase = &self.record.phase;
        let is_packing = matches!(phase, Phase::Archiving | Phase::Stopping { then: After::Archive, .. });
        match leave {
            Leave::Sleep(_) | Leave::Stale { .. } if self.record.pinned => {
                let id = &self.family.id;
                Err(Code::SessionBusy
                    .error(format_args!("session {id} is pinned; run `berth unpin {id}` first")))
            }
            Leave::Archive(_) if is_packing || *phase == Phase::Archived => Ok(()),
            Leave::Archive(_) | Leave::Remove { .. } if is_packing || *phase == Phase::Unarchiving => {
                busy(&self.family.id, Some("its archive"), Some("try again in a moment"))
            }
            Leave::Archive(_) | Leave::Restart(_) => machine::admit_files(&self.record),
            _ => Ok(()),
        }
    }

    async fn decide(&mut self, leave: &Leave, cx: &mut Context<Self>) -> Result<()> {
        let id = self.family.id.clone();
        let way_round = leave.way_round(&id);
        busy(&id, self.busy_with(), way_round.as_deref())?;
        if let Leave::Stale { revision } = leave {
            let in_use = *revision != self.record.revision
                || !self.record.post_turns.is_empty()
                || cx.children_named(VIEWERS) > 0;
            busy(&id, in_use.then_some("a viewer or a recent turn"), way_round.as_deref())?;
        }
        self.admit(leave)?;
        if matches!(leave, Leave::Restart(_)) && self.record.stack.is_up() {
            self.commit(Change::Stack(super::StackChange::Renew), cx).await?;
        }
        let (reason, then) = leave.plan();
        let cause = StopCause::Asked { reason: reason.into() };
        self.commit(Change::Stop { generation: self.record.generation, cause, then }, cx).await
    }
}

impl Handler<Vetted> for Session {
    async fn handle(
        &mut self,
        Vetted { leave, verdict }: Vetted,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let (decision, generation) = loop {
            let generation = self.record.generation;
            let decision = match &verdict {
                Ok(()) => self.decide(&leave, cx).await,
                refusal => refusal.clone(),
            };
            // A wake may have reached the store first, and then the stop did nothing.
            if decision.is_err() || self.record.generation == generation {
                break (decision, generation);
            }
        };
        match (decision, leave) {
            (Err(refusal), leave) => leave.refuse(refusal),
            (Ok(()), Leave::Archive(reply)) => self.waiters.archival.push(reply),
            (Ok(()), Leave::Sleep(reply) | Leave::Halt(reply)) => {
                self.waiters.sleep.push((generation, reply))
            }
            (Ok(()), Leave::Restart(reply)) => self.await_container(Need::Ready(reply), generation + 1, cx),
            (Ok(()), Leave::Remove { reply, .. }) => self.waiters.removal.push(reply),
            (Ok(()), Leave::Stale { .. }) => {}
        }
        self.advance(cx);
        Ok(())
    }
}

impl Handler<Sleep> for Session {
    async fn handle(&mut self, _: Sleep, reply: Reply<SessionView>, cx: &mut Context<Self>) -> Result<()> {
        if self.record.is_live() {
            return self.vet(Leave::Sleep(reply), cx);
        }
        reply.ok(self.view());
        Ok(())
    }
}

impl Handler<Halt> for Session {
    async fn handle(&mut self, _: Halt, reply: Reply<SessionView>, cx: &mut Context<Self>) -> Result<()> {
        self.vet(Leave::Halt(reply), cx)
    }
}

impl Handler<Archive> for Session {
    async fn handle(
        &mut self,
        _: Archive,
        reply: Reply<ReleaseReport>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.vet(Leave::Archive(reply), cx)
    }
}

impl Handler<Restart> for Session {
    async fn handle(&mut self, _: Restart, reply: Reply<SessionView>, cx: &mut Context<Self>) -> Result<()> {
        self.vet(Leave::Restart(reply), cx)
    }
}

impl Handler<Remove> for Session {
    async fn handle(
        &mut self,
        Remove { discard }: Remove,
        reply: Reply<ReleaseReport>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.vet(Leave::Remove { discard, reply }, cx)
    }
}

impl Handler<RetireIfStale> for Session {
    async fn handle(
        &mut self,
        RetireIfStale { image }: RetireIfStale,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let (Phase::Awake { container }, Some(target), None) =
            (&self.record.phase, Target::of(&self.record), self.busy_with())
        else {
            return Ok(());
        };
        let outdated_image = image.is_some_and(|current: ImageId| current != container.image);
        let (family, revision) = (self.family.clone(), self.record.revision);
        cx.background(async move {
            if is_stale_and_idle(&family, target, outdated_image).await {
                family.session.tell(Vetted { leave: Leave::Stale { revision }, verdict: Ok(()) });
            }
        });
        Ok(())
    }
}
