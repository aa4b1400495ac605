//! Carries out a step, by message to the session's other actors.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    Change, install,
    machine::{self, Step},
    post_turn,
};
use crate::{
    clock,
    container::{BringUp, Deliver, DestroyAgentContainer, EndTurn, ForgetSpool, Probe, Target},
    lease::{Acquire, PackAndRelease, ReleaseAndForget, ReleaseReport, ReleaseVacant, Restore},
    model::{
        After, Code, Cursor, Event, EventKind, LeaseState, Phase, ProgressSink, Result, RunningContainer,
        SessionRecord, StopCause,
    },
    pool::{ColdStart, StandbyStopped},
    protocol::{Admission, InterruptTurn, StartTurn},
    runtime::Origin,
    stack::{AwaitServices, Prepare},
    store::Delete,
    stream::Drain,
    turns::AwaitSlot,
    world::Family,
};

/// How often a prompt is offered to a worker whose agent is busy with something of its own.
const OFFER_INTERVAL: Duration = Duration::from_millis(250);

/// A turn that the agent begins by itself shows in the record sooner than this, and ends the offer.
const EXPLAIN_AFTER: Duration = Duration::from_secs(15);
const OFFER_FOR: Duration = Duration::from_secs(600);
/// Longer than a worker takes to repair a socket that was deleted.
const INTERRUPT_WITHIN: Duration = Duration::from_secs(20);

pub(super) enum Ended {
    Plainly,
    Archived(ReleaseReport),
    /// The session no longer exists.
    Removed(ReleaseReport),
}

pub(super) struct Attempt {
    pub family: Family,
    pub record: Arc<SessionRecord>,
    pub progress: ProgressSink,
    pub earlier_failures: usize,
}

pub(super) async fn run(
    step: Step,
    Attempt { family, record, progress, earlier_failures }: Attempt,
) -> Result<Ended> {
    match step {
        Step::Wake => drop(family.commit(Change::Wake).await?),
        Step::Revive(time) => {
            tokio::time::sleep(time.duration_since(clock::now()).try_into().unwrap_or_default()).await;
            family.commit(Change::Wake).await?;
        }
        Step::Start(_) => start(&family, record, progress).await?,
        Step::AwaitSlot { turn, slot } => {
            family.world.turns.call(AwaitSlot { id: family.id.clone(), turn, slot }).await?;
            family.load().await?;
        }
        Step::WatchInstall(target) => install::watch(&family, &record, target).await?,
        Step::Deliver { target, turn } => deliver(&family, &record, target, turn).await?,
        Step::Interrupt { target, key } => interrupt(&family, target, key).await?,
        Step::PostTurn(owed) => post_turn::run(&family, &record, owed, earlier_failures).await?,
        Step::TearDown(generation) => {
            if let (Phase::Stopping { cause, .. }, true) = (&record.phase, record.is_standby()) {
                family.world.pool.tell(StandbyStopped { id: family.id.clone(), cause: cause.clone() });
            }
            family.container.call(DestroyAgentContainer { generation }).await?;
            // Output that is about to be deleted would only delay that, or on a full disk prevent it.
            let keep = !matches!(record.phase, Phase::Stopping { then: After::Remove { discard: true }, .. });
            family.stream.call(Drain { generation, keep }).await?;
            // A spool that can't be deleted now goes with the next one, and must not keep the session up.
            match family.container.call(ForgetSpool { generation }).await {
                Err(error) if error.code == Code::ActorRestarted => return Err(error),
                Err(error) => tracing::warn!(session = %family.id, cause = %error, "a spool stays on disk"),
                Ok(()) => {}
            }
            family.commit(Change::Stopped { generation }).await?;
        }
        Step::Archive => return family.lease.call(PackAndRelease {}).await.map(Ended::Archived),
        Step::Unarchive => {
            family.lease.call(Restore {}).await?;
            family.commit(Change::UnarchivingEnded { restored: true }).await?;
        }
        Step::FinishRelease => drop(family.lease.call(ReleaseVacant { discard: false }).await?),
        Step::Remove { discard } => {
            // The record goes last, so that a crash anywhere leaves something that the next start finishes.
            let report = family.lease.call(ReleaseAndForget { discard }).await?;
            family.world.store.insist(Delete { id: family.id.clone() }).await?;
            return Ok(Ended::Removed(report));
        }
    }
    Ok(Ended::Plainly)
}

async fn start(family: &Family, record: Arc<SessionRecord>, progress: ProgressSink) -> Result<()> {
    let (_starting, ended) = tokio::sync::oneshot::channel();
    if !record.is_standby() {
        family.world.pool.tell(ColdStart { ended });
    }
    let origin = Origin { caller: None, progress: Some(progress) };
    let up = async {
        if record.lease.state == LeaseState::Acquiring {
            family.lease.call_as(Acquire {}, origin.clone()).await?;
        }
        let stack = family.stack.insist(Prepare { record: record.clone() }).await?;
        let bring_up = BringUp { record: record.clone(), stack };
        let up = family.container.call_as(bring_up, origin.clone()).await?;
        if record.stack.is_up() {
            // Trouble with the services never fails the session.
            let _ = family.stack.insist(AwaitServices {}).await;
        }
        Ok(up)
    };
    let change = match up.await {
        Ok(up) => {
            install::at_start(family, &record, &up).await?;
            Change::Started { generation: up.generation, container: up.container }
        }
        Err(error) => match machine::after_failed_start(&*family.load().await?, &error) {
            Some(then) => {
                Change::Stop { generation: record.generation, cause: StopCause::StartFailed { error }, then }
            }
            None => return Err(error),
        },
    };
    family.commit(change).await.map(drop)
}

async fn deliver(family: &Family, record: &SessionRecord, target: Target, turn: u64) -> Result<()> {
    if !super::services::before_turn(family, &target, turn).await? {
        return Ok(());
    }
    match offer(family, record, target, turn).await {
        Err(error) if !error.is_transient() => {
            family.commit(Change::Reject { turn, reason: error.message }).await.map(drop)
        }
        result => result,
    }
}

async fn offer(family: &Family, record: &SessionRecord, target: Target, turn: u64) -> Result<()> {
    let (since, mut has_explained) = (Instant::now(), false);
    loop {
        // Made afresh, so that undoing a change to the settings ends the wait.
        let offer = Deliver { target: target.clone(), turn: turn_to_start(family, record, turn).await? };
        match family.container.call(offer).await? {
            Admission::Started => return Ok(()),
            Admission::Known => break,
            Admission::Busy => {}
        }
        if since.elapsed() > EXPLAIN_AFTER && !has_explained || since.elapsed() > OFFER_FOR {
            let id = &family.id;
            let why = format!(
                "the agent's settings or key changed, and its old process still has background tasks; \
                 `berth restart {id}` ends them"
            );
            if std::mem::replace(&mut has_explained, true) {
                return Err(Code::SessionBusy.error(why));
            }
            family.commit(Change::Notice { text: format!("turn {turn} waits: {why}") }).await?;
        }
        tokio::time::sleep(OFFER_INTERVAL).await;
    }
    // Its start is on the way through the stream, which ends this step. If not, nothing ever will.
    let last_seq = family.container.call(Probe { target }).await?.last_seq.unwrap_or(u64::MAX);
    while matches!(family.load().await?.cursor, Cursor::At(stored) if stored < last_seq) {
        tokio::time::sleep(OFFER_INTERVAL).await;
    }
    Err(Code::InvalidRequest.error("the worker has already had a turn with this key; use another"))
}

/// A worker that can't be told to end a turn, because it is frozen or cut off, loses its container.
async fn interrupt(family: &Family, target: Target, key: String) -> Result<()> {
    let give_up = Instant::now() + INTERRUPT_WITHIN;
    while Instant::now() < give_up {
        match family
            .container
            .call(EndTurn { target: target.clone(), turn: InterruptTurn { key: key.clone() } })
            .await
        {
            Err(error) if error.code == Code::WorkerUnavailable => tokio::time::sleep(OFFER_INTERVAL).await,
            result => return result,
        }
    }
    let cause = StopCause::Asked { reason: "its worker did not answer an interrupt".into() };
    family.commit(Change::Stop { generation: target.generation, cause, then: After::Sleep }).await.map(drop)
}

async fn turn_to_start(family: &Family, record: &SessionRecord, turn: u64) -> Result<StartTurn> {
    let missing = || Code::Internal.error("its prompt is missing from the transcript");
    let pending = record.pending.iter().find(|pending| pending.number == turn).ok_or_else(missing)?;
    let prompt = read_prompt(family, pending.prompt_seq).await?.ok_or_else(missing)?;
    let settings = family.world.settings();
    let (name, profile) =
        (record.spec.agent.as_deref().unwrap_or_default(), settings.profile(&record.spec.profile)?);
    let agent = settings.launch(name, &record.spec.profile)?;
    let bounds = profile.bounds(record.usage)?;
    let secrets = family.world.secrets.read(profile, &settings.agent(name)?.secrets).await?;
    let plan =
        |container: &RunningContainer| install::plan(record, &settings, &container.image, secrets.clone());
    let install = record.container().map(plan).transpose()?;
    Ok(StartTurn {
        key: pending.key.clone(),
        turn,
        prompt,
        agent,
        resume: record.conversation.clone(),
        bounds,
        secrets,
        install,
    })
}

/// The transcript holds the only copy of a prompt.
pub(super) async fn read_prompt(family: &Family, seq: Option<u64>) -> Result<Option<String>> {
    let Some(seq) = seq else { return Ok(None) };
    let page = family.world.records.events(&family.id, seq - 1).await?;
    match page.and_then(|page| serde_json::Deserializer::from_slice(&page.lines).into_iter().next()) {
        Some(Ok(Event { kind: EventKind::PromptQueued { text, .. }, .. })) => Ok(Some(text)),
        _ => Ok(None),
    }
}
