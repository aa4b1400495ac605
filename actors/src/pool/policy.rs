//! Which standby a claim gets, which ones go, and which is made next: pure functions.

use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::model::{Remote, SessionId, SessionRecord, Stamp};

pub const WARMING_AT_ONCE: usize = 2;
/// A clone and an install can take minutes, and must not keep empty standbys waiting.
pub const REPOS_WARMING_AT_ONCE: usize = 1;
const STRIKE_LIMIT: usize = 3;
pub const STRIKES_LAST: Duration = Duration::from_secs(30 * 60);

/// Standbys of one kind stand in for each other.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Kind {
    pub profile: String,
    /// `None` for empty sessions.
    pub repo: Option<Remote>,
}

impl Kind {
    pub fn of(record: &SessionRecord) -> Self {
        Self { profile: record.spec.profile.clone(), repo: record.lease.remote().cloned() }
    }
}

/// From the most useful to the least.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Ready,
    Installing,
    Starting,
    Leaving,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Slot {
    pub id: SessionId,
    pub kind: Kind,
    pub stamp: Stamp,
    pub since: Timestamp,
    pub stage: Stage,
    /// Its image's name may have come to mean another image, and Docker has not yet said.
    pub doubted: bool,
    /// It is to go, whatever is needed.
    pub condemned: bool,
}

impl Slot {
    fn stays(&self) -> bool {
        self.stage != Stage::Leaving && !self.condemned
    }

    fn serves(&self, kind: &Kind, stamp: Option<Stamp>) -> bool {
        self.stays() && self.kind == *kind && stamp.is_none_or(|stamp| stamp == self.stamp)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Need {
    pub kind: Kind,
    pub size: usize,
    /// What a session of this kind would be made of now, once that is known.
    pub stamp: Option<Stamp>,
    /// None is to be made for the time being.
    pub held: bool,
}

#[derive(Debug, PartialEq)]
pub enum Offer {
    Take(SessionId),
    Wait,
    Cold,
}

/// `ahead` is how many earlier claims are waiting for the same thing.
pub fn offer(slots: &[Slot], kind: &Kind, stamp: Stamp, ahead: usize) -> Offer {
    let fitting = || slots.iter().filter(|slot| slot.serves(kind, Some(stamp)));
    // One in the middle of its install is still further on than a cold start would be.
    let usable = fitting().filter(|slot| slot.stage <= Stage::Installing && !slot.doubted);
    match usable.min_by_key(|slot| slot.stage) {
        Some(slot) => Offer::Take(slot.id.clone()),
        None if fitting().count() > ahead => Offer::Wait,
        None => Offer::Cold,
    }
}

/// One that is starting is left to finish, or Docker might create its container after its removal.
pub fn surplus(needs: &[Need], slots: &[Slot]) -> Vec<SessionId> {
    let mut kept = Vec::new();
    for need in needs {
        let mut fitting: Vec<_> = slots.iter().filter(|slot| slot.serves(&need.kind, need.stamp)).collect();
        fitting.sort_by_key(|slot| slot.stage);
        kept.extend(fitting.into_iter().take(need.size).map(|slot| &slot.id));
    }
    let unwanted = slots.iter().filter(|slot| slot.stage <= Stage::Installing && !kept.contains(&&slot.id));
    unwanted.map(|slot| slot.id.clone()).collect()
}

/// The kind with the fewest standbys comes first, and among those the first in `needs`.
pub fn next_to_warm<'a>(needs: &'a [Need], slots: &[Slot]) -> Option<&'a Kind> {
    let warming = || slots.iter().filter(|slot| matches!(slot.stage, Stage::Starting | Stage::Installing));
    if warming().count() >= WARMING_AT_ONCE {
        return None;
    }
    let repos_may = warming().filter(|slot| slot.kind.repo.is_some()).count() < REPOS_WARMING_AT_ONCE;
    let has = |need: &Need| {
        slots.iter().filter(|slot| slot.kind == need.kind && slot.stage != Stage::Leaving).count()
    };
    let free = |need: &&Need| need.stamp.is_some() && !need.held && (repos_may || need.kind.repo.is_none());
    let short = needs.iter().filter(free).filter(|need| has(need) < need.size);
    short.min_by_key(|need| has(need)).map(|need| &need.kind)
}

/// How often in a row the standbys of one kind have come to nothing.
#[derive(Debug, Default)]
pub struct Strikes {
    count: usize,
    last: Option<Instant>,
}

impl Strikes {
    /// Standbys that were alive together count once, since one restart of Docker takes them all.
    pub fn add(&mut self, born: Instant, now: Instant) {
        if self.last.is_some_and(|last| born < last) {
            return;
        }
        let is_recent = self.last.is_some_and(|last| now < last + STRIKES_LAST);
        *self = Self { count: if is_recent { self.count + 1 } else { 1 }, last: Some(now) };
    }

    pub fn bar(&self, now: Instant) -> bool {
        self.count >= STRIKE_LIMIT && self.last.is_some_and(|last| now < last + STRIKES_LAST)
    }
}
