//! Requests that wait for the session to reach some phase.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::{Attached, Exec, Presence, Session, SessionView, machine};
use crate::{
    container::{Connect, Probe, Run, Target},
    lease::ReleaseReport,
    model::{After, Code, Error, Generation, Phase, PostTurnStage, Result, SessionId, StopCause},
    protocol::{ExecCommand, ExecOutput},
    runtime::{Context, Handler, Reply, message},
    store::unknown_session,
    world::Family,
};

/// A container may have died without the session knowing yet, so a command that can't reach its worker
/// waits this long for the news, and then goes to the next container.
const NEWS_WITHIN: Duration = Duration::from_secs(5);
const NEWS_INTERVAL: Duration = Duration::from_millis(50);

pub(super) enum Need {
    Ready(Reply<SessionView>),
    Exec(Exec, Reply<ExecOutput>),
    Attach(Reply<Attached>),
}

pub(super) struct Waiter {
    need: Need,
    /// No earlier container will do.
    generation: Generation,
    unreachable_since: Option<Instant>,
    /// A command that had to wait for its container also waits for the install that the start brings.
    awaits_install: bool,
}

#[derive(Default)]
pub(super) struct Waiters {
    container: VecDeque<Waiter>,
    pub sleep: Vec<(Generation, Reply<SessionView>)>,
    pub reclaims: Vec<(Generation, Reply<Option<String>>)>,
    pub settling: Vec<(PostTurnStage, Reply<SessionView>)>,
    pub archival: Vec<Reply<ReleaseReport>>,
    pub restoration: Vec<Reply<SessionView>>,
    pub install: Vec<Reply<SessionView>>,
    pub removal: Vec<Reply<ReleaseReport>>,
    /// Why the session could not be opened. Its opener hears once nothing of it is left.
    failed_open: Option<Error>,
}

message! { Requeue { waiter: Waiter } -> () }

impl Need {
    fn fail(self, error: Error) {
        match self {
            Self::Ready(reply) => reply.send(Err(error)),
            Self::Exec(_, reply) => reply.send(Err(error)),
            Self::Attach(reply) => reply.send(Err(error)),
        }
    }

    fn is_abandoned(&self) -> bool {
        match self {
            Self::Ready(reply) => reply.is_abandoned(),
            Self::Exec(_, reply) => reply.is_abandoned(),
            Self::Attach(reply) => reply.is_abandoned(),
        }
    }
}

impl Waiters {
    pub fn want_container(&self) -> bool {
        !self.container.is_empty()
    }

    fn fail_container_waiters(&mut self, error: &Error) {
        let error = self.failed_open.as_ref().unwrap_or(error);
        self.container.drain(..).for_each(|waiter| waiter.need.fail(error.clone()));
    }

    pub fn fail_all(&mut self, error: &Error) {
        self.fail_container_waiters(error);
        self.sleep.drain(..).for_each(|(_, reply)| reply.send(Err(error.clone())));
        self.reclaims.drain(..).for_each(|(_, reply)| reply.send(Err(error.clone())));
        self.settling
            .drain(..)
            .map(|(_, reply)| reply)
            .chain(self.restoration.drain(..))
            .chain(self.install.drain(..))
            .for_each(|reply| reply.send(Err(error.clone())));
        self.removal
            .drain(..)
            .chain(self.archival.drain(..))
            .for_each(|reply| reply.send(Err(error.clone())));
    }

    pub fn removed(&mut self, id: &SessionId, report: &ReleaseReport) {
        self.removal.drain(..).for_each(|reply| reply.ok(report.clone()));
        self.fail_all(&unknown_session(id.as_str()));
    }
}

impl Session {
    pub(super) fn await_container(&mut self, need: Need, generation: Generation, cx: &mut Context<Self>) {
        if self.record.is_standby() && !matches!(need, Need::Ready(_)) {
            return need
                .fail(Code::InvalidRequest.error("a standby must stay unused; `berth new` claims one"));
        }
        if !matches!(self.record.phase, Phase::Awake { .. }) || generation > self.record.generation {
            match &need {
                Need::Ready(reply) => reply.show_progress_of(&self.progress),
                Need::Exec(_, reply) => reply.show_progress_of(&self.progress),
                Need::Attach(_) => {}
            }
        }
        let awaits_install = matches!(need, Need::Exec(..) | Need::Attach(_))
            && !matches!(self.record.phase, Phase::Awake { .. });
        self.waiters.container.push_back(Waiter {
            need,
            generation,
            unreachable_since: None,
            awaits_install,
        });
        self.advance(cx);
    }

    pub(super) fn serve_waiters(&mut self, cx: &mut Context<Self>) {
        let record = self.record.clone();
        if let Phase::Stopping {
            cause: StopCause::StartFailed { error }, then: After::Remove { .. }, ..
        } = &record.phase
        {
            self.waiters.failed_open = Some(error.clone());
        }
        let owed = machine::owed_now(&record);
        let settled =
            self.waiters.settling.extract_if(.., |(stage, _)| owed.is_none_or(|owed| owed.stage > *stage));
        for (_, reply) in settled.collect::<Vec<_>>() {
            reply.ok(self.view());
        }
        if record.phase != Phase::Unarchiving {
            std::mem::take(&mut self.waiters.restoration).into_iter().for_each(|reply| reply.ok(self.view()));
        }
        let at_rest = record.phase.is_at_rest();
        (self.waiters.reclaims.extract_if(.., |(generation, _)| at_rest || record.generation > *generation))
            .for_each(|(_, reply)| reply.ok(None));
        for (generation, reply) in std::mem::take(&mut self.waiters.sleep) {
            if at_rest || record.generation > generation {
                reply.ok(self.view());
            } else {
                self.waiters.sleep.push((generation, reply));
            }
        }

        self.waiters.container.retain(|waiter| !waiter.need.is_abandoned());
        if self.waiters.container.is_empty() || (self.waiters.failed_open.is_some() && !at_rest) {
            return;
        }
        if let Err(refusal) = machine::admit_use(&record) {
            return self.waiters.fail_container_waiters(&refusal);
        }
        let (Phase::Awake { .. }, Some(target)) = (&record.phase, Target::of(&record)) else { return };
        let mut held = Vec::new();
        while let Some(waiter) =
            self.waiters.container.pop_front_if(|waiter| waiter.generation <= target.generation)
        {
            if waiter.awaits_install && record.is_installing() {
                held.push(waiter);
                continue;
            }
            match waiter.need {
                // The commit of a turn that a restart cut short is part of that restart.
                Need::Ready(reply) if owed.is_some_and(|owed| owed.stage == PostTurnStage::Commit) => {
                    self.waiters.settling.push((PostTurnStage::Commit, reply));
                }
                Need::Ready(reply) => self.reply_ready(reply, cx),
                _ => {
                    let run = run_command(waiter, target.clone(), self.family.clone(), self.presence.clone());
                    cx.background(futures_util::FutureExt::then(self.services_starting(), |()| run));
                }
            }
        }
        held.into_iter().rev().for_each(|waiter| self.waiters.container.push_front(waiter));
    }
}

async fn run_command(mut waiter: Waiter, target: Target, family: Family, presence: Presence) {
    let error = match waiter.need {
        Need::Ready(_) => return,
        Need::Attach(reply) => match family.container.call(Connect { target }).await {
            Ok(connection) => return reply.ok(Attached { connection, presence }),
            Err(error) => {
                waiter.need = Need::Attach(reply);
                error
            }
        },
        // Only a failed probe shows that the command never began.
        Need::Exec(exec, reply) => match family.container.call(Probe { target: target.clone() }).await {
            Ok(_) => {
                let Exec { argv, stdin, env, workdir } = exec;
                let run = Run { target, command: ExecCommand { argv, env, workdir }, stdin };
                return reply.send_when(family.container.call(run)).await;
            }
            Err(error) => {
                waiter.need = Need::Exec(exec, reply);
                error
            }
        },
    };
    let since = *waiter.unreachable_since.get_or_insert_with(Instant::now);
    if !matches!(error.code, Code::WorkerUnavailable | Code::ActorRestarted) || since.elapsed() > NEWS_WITHIN
    {
        return waiter.need.fail(error);
    }
    tokio::time::sleep(NEWS_INTERVAL).await;
    family.session.tell(Requeue { waiter });
}

impl Handler<Requeue> for Session {
    async fn handle(
        &mut self,
        Requeue { waiter }: Requeue,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.waiters.container.push_front(waiter);
        self.advance(cx);
        Ok(())
    }
}
