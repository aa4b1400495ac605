//! Joins a sample with the records, and with what only the sessions' actors know. It starts no actor.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join_all;
use jiff::SignedDuration;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::policy::{Candidate, Holding, Tier};
use crate::{
    clock,
    model::{ContainerId, Phase, Result, SessionId, SessionRecord, StackState},
    ports::{Holder, Sample},
    runtime::AddressBook,
    session::{Appraise, Session, Standing},
    sessions::session_path,
    world::World,
};

/// A teardown that takes longer is stuck, and must not switch the enforcer off.
const TEARDOWN_WITHIN: SignedDuration = SignedDuration::from_secs(60);

/// What one session's containers use, in bytes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Share {
    /// Null if it has none, or if that could not be measured.
    pub agent: Option<u64>,
    /// Likewise.
    pub stack: Option<u64>,
    pub stack_containers: usize,
    #[serde(skip)]
    container: Option<ContainerId>,
}

pub fn shares(sample: &Sample) -> BTreeMap<SessionId, Share> {
    let mut shares = BTreeMap::<_, Share>::new();
    for weight in &sample.containers {
        match &weight.holder {
            Holder::Agent(session) => {
                let share = shares.entry(session.clone()).or_default();
                (share.agent, share.container) = (weight.bytes, Some(weight.container.clone()));
            }
            Holder::Stack(session) => {
                let share = shares.entry(session.clone()).or_default();
                let so_far = if share.stack_containers == 0 { Some(0) } else { share.stack };
                share.stack = so_far.zip(weight.bytes).map(|(so_far, bytes)| so_far + bytes);
                share.stack_containers += 1;
            }
            Holder::Berth => {}
        }
    }
    shares
}

pub struct Survey {
    pub candidates: Vec<Candidate>,
    /// If any teardown is in flight, the memory that the sample counted and that is on its way back.
    pub returning: Option<u64>,
}

pub struct Question<'a> {
    pub sample: &'a Sample,
    pub idle_timeout: Option<Duration>,
    /// Whether to ask the workers too. A pass leaves that to each session that it picks.
    pub probe: bool,
}

pub async fn take(world: &World, book: &AddressBook, question: Question<'_>) -> Result<Survey> {
    let mut shares = shares(question.sample);
    let mut sessions = Vec::new();
    for record in world.records.live().await? {
        sessions.push((shares.remove(&record.id).unwrap_or_default(), record));
    }
    for (id, share) in shares {
        sessions.extend(world.records.get(&id).await?.map(|record| (share, record)));
    }
    let now = clock::now();
    let recent =
        sessions.iter().filter(|(_, record)| now.duration_since(record.updated_at) < TEARDOWN_WITHIN);
    let returning =
        recent.filter_map(|(share, record)| returning(record, share)).reduce(|sum, bytes| sum + bytes);
    let appraise = async |(share, record): &(Share, SessionRecord)| {
        let holdings = holdings(record, share);
        holdings.first()?;
        let Standing { idle_since, unused_for, kept_by } = standing(book, record, question.probe).await;
        let timed_out = question.idle_timeout.is_some_and(|timeout| unused_for >= timeout);
        Some(Candidate { session: record.id.clone(), idle_since, timed_out, kept_by, holdings })
    };
    let candidates = join_all(sessions.iter().map(appraise)).await.into_iter().flatten().collect();
    Ok(Survey { candidates, returning })
}

fn returning(record: &SessionRecord, share: &Share) -> Option<u64> {
    let agent = matches!(record.phase, Phase::Stopping { .. }).then_some(share.agent);
    let stack = (record.stack.state == StackState::Stopping).then_some(share.stack);
    agent.or(stack).map(|_| agent.into_iter().chain(stack).flatten().sum())
}

pub(super) fn holdings(record: &SessionRecord, share: &Share) -> Vec<Holding> {
    if record.is_standby() {
        let has_memory = match record.phase {
            Phase::Awake { .. } => true,
            // It can't go until it has started, and a pass must not wait out its clone to gain nothing.
            Phase::Starting => share.container.is_some(),
            _ => false,
        };
        return has_memory
            .then_some(Holding { tier: Tier::Standby, bytes: share.agent })
            .into_iter()
            .collect();
    }
    // A container that began after the sample is not the one that was measured.
    let agent = record.container().map(|container| Holding {
        tier: Tier::Agent,
        bytes: share.agent.filter(|_| share.container.as_ref() == Some(&container.id)),
    });
    let stack =
        (record.stack.state == StackState::Up).then_some(Holding { tier: Tier::Stack, bytes: share.stack });
    agent.into_iter().chain(stack).collect()
}

async fn standing(book: &AddressBook, record: &SessionRecord, probe: bool) -> Standing {
    let recorded = Standing::recorded(record);
    if record.is_standby() {
        // Nobody waits for its install.
        return Standing { kept_by: None, ..recorded };
    }
    let Some(session) = book.find::<Session>(&session_path(&record.id)) else { return recorded };
    match session.insist(Appraise { probe }).await {
        Ok(standing) => standing,
        Err(_) if record.phase.is_at_rest() => recorded,
        Err(_) => Standing { kept_by: Some("an actor that doesn't answer".into()), ..recorded },
    }
}
