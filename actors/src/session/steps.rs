//! Carries out a step, by message to the session's other actors.

use std::{sync::Arc, time::Duration};

use super::{
    Change,
    machine::{self, Step},
};
use crate::{
    container::{BringUp, Deliver, DestroyAgentContainer, DestroySession, EndTurn, ForgetSpool, Target, Up},
    lease::{Acquire, ForgetSession, Release, ReleaseReport},
    model::{Code, Event, EventKind, LeaseState, ProgressSink, Result, SessionRecord, StopCause},
    protocol::{Admission, InterruptTurn, StartTurn},
    runtime::Origin,
    store::Delete,
    stream::Drain,
    world::Family,
};

/// How often a prompt is offered to a worker whose agent is busy with something of its own.
const OFFER_INTERVAL: Duration = Duration::from_millis(250);

/// Gives a report if the session no longer exists.
pub(super) async fn run(
    step: Step,
    family: Family,
    record: Arc<SessionRecord>,
    progress: ProgressSink,
) -> Result<Option<ReleaseReport>> {
    match step {
        Step::Wake => drop(family.commit(Change::Wake).await?),
        Step::Start(_) => start(&family, record, progress).await?,
        Step::Deliver { target, turn } => deliver(&family, &record, target, turn).await?,
        Step::Interrupt { target, key } => {
            family.container.call(EndTurn { target, turn: InterruptTurn { key } }).await?
        }
        Step::TearDown(generation) => {
            family.container.call(DestroyAgentContainer { generation }).await?;
            family.stream.call(Drain { generation }).await?;
            // A spool that can't be deleted now goes with the next one, and must not keep the session up.
            if let Err(error) = family.container.call(ForgetSpool { generation }).await {
                tracing::warn!(session = %family.id, cause = %error, "a spool stays on disk");
            }
            family.commit(Change::Stopped { generation }).await?;
        }
        Step::FinishRelease => drop(family.lease.call(Release { discard: false }).await?),
        Step::Remove { discard } => return remove(&family, &record, discard).await.map(Some),
    }
    Ok(None)
}

async fn start(family: &Family, record: Arc<SessionRecord>, progress: ProgressSink) -> Result<()> {
    let origin = Origin { caller: None, progress: Some(progress) };
    let up = async {
        if record.lease.state == LeaseState::Acquiring {
            family.lease.call_as(Acquire {}, origin.clone()).await?;
        }
        family.container.call_as(BringUp { record: record.clone() }, origin.clone()).await
    };
    let change = match up.await {
        Ok(Up { generation, container }) => Change::Started { generation, container },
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
    let turn = match turn_to_start(family, record, turn).await {
        Ok(turn) => turn,
        Err(error) if error.is_transient() => return Err(error),
        Err(error) => return family.commit(Change::Reject { turn, reason: error.message }).await.map(drop),
    };
    while family.container.call(Deliver { target: target.clone(), turn: turn.clone() }).await?
        == Admission::Busy
    {
        tokio::time::sleep(OFFER_INTERVAL).await;
    }
    Ok(())
}

/// The transcript holds the only copy of a prompt.
async fn turn_to_start(family: &Family, record: &SessionRecord, turn: u64) -> Result<StartTurn> {
    let missing = || Code::Internal.error("its prompt is missing from the transcript");
    let pending = record.pending.iter().find(|pending| pending.number == turn).ok_or_else(missing)?;
    let page = family.world.records.events(&family.id, pending.prompt_seq.ok_or_else(missing)? - 1).await?;
    let page = page.ok_or_else(missing)?;
    let Some(Ok(Event { kind: EventKind::PromptQueued { text, .. }, .. })) =
        serde_json::Deserializer::from_slice(&page.lines).into_iter().next()
    else {
        return Err(missing());
    };
    let agent = family
        .world
        .settings()
        .launch(record.spec.agent.as_deref().unwrap_or_default(), &record.spec.profile)?;
    Ok(StartTurn { key: pending.key.clone(), turn, prompt: text, agent })
}

/// The record goes last, so that a crash anywhere leaves something that the next start finishes.
async fn remove(family: &Family, record: &SessionRecord, discard: bool) -> Result<ReleaseReport> {
    if !record.lease.is_released() {
        family.container.call(DestroySession {}).await?;
    }
    let report = family.lease.call(Release { discard }).await?;
    family.lease.call(ForgetSession {}).await?;
    family.world.store.insist(Delete { id: family.id.clone() }).await?;
    Ok(report)
}
