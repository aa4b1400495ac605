//! What to reclaim: a pure function of how far usage is over the line, and of what each session holds.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::SessionId;

/// In the order that they are taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Tier {
    Standby,
    /// The session goes to sleep, and its stack keeps running.
    Agent,
    /// The stack of a session that sleeps.
    Stack,
}

/// What would go anyway is taken first, since it may be enough.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    IdleTimeout,
    Memory,
}

/// Something that a session could give up.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Holding {
    pub tier: Tier,
    /// None if it was not measured.
    pub bytes: Option<u64>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Candidate {
    pub session: SessionId,
    pub idle_since: Timestamp,
    pub timed_out: bool,
    /// Such as "a turn" or "a pin".
    pub kept_by: Option<String>,
    /// Each can go only after those before it.
    pub holdings: Vec<Holding>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pick {
    pub session: SessionId,
    pub tier: Tier,
    pub cause: Cause,
    /// Null if it was not measured, which ends the pass.
    pub bytes: Option<u64>,
    #[schemars(with = "String")]
    pub idle_since: Timestamp,
}

#[derive(Debug, Clone)]
pub struct Situation {
    /// Bytes above the line. Unknown once something that was not measured has been taken.
    pub excess: Option<u64>,
    pub candidates: Vec<Candidate>,
}

impl Candidate {
    fn offer(&self, under_pressure: bool) -> Option<Pick> {
        let &Holding { tier, bytes } = self.holdings.first().filter(|_| self.kept_by.is_none())?;
        let cause = if self.timed_out && tier == Tier::Agent { Cause::IdleTimeout } else { Cause::Memory };
        (under_pressure || cause == Cause::IdleTimeout).then(|| Pick {
            session: self.session.clone(),
            tier,
            cause,
            bytes,
            idle_since: self.idle_since,
        })
    }
}

impl Situation {
    /// What would be taken, in order, if no session refused. A refusal can only add to the rest.
    pub fn plan(&self) -> impl Iterator<Item = Pick> + use<> {
        let mut imagined = self.clone();
        std::iter::from_fn(move || imagined.next().inspect(|pick| imagined.took(pick)))
    }

    fn next(&self) -> Option<Pick> {
        let under_pressure = self.excess? > 0;
        let offers = self.candidates.iter().filter_map(|candidate| candidate.offer(under_pressure));
        offers.min_by_key(|pick| (pick.cause, pick.tier, pick.idle_since))
    }

    pub fn took(&mut self, pick: &Pick) {
        self.excess = self.excess.zip(pick.bytes).map(|(excess, bytes)| excess.saturating_sub(bytes));
        self.of(pick).for_each(|candidate| candidate.holdings.retain(|holding| holding.tier != pick.tier));
    }

    pub fn refused(&mut self, pick: &Pick, kept_by: &str) {
        self.of(pick).for_each(|candidate| candidate.kept_by = Some(kept_by.into()));
    }

    fn of(&mut self, pick: &Pick) -> impl Iterator<Item = &mut Candidate> {
        self.candidates.iter_mut().filter(|candidate| candidate.session == pick.session)
    }
}
