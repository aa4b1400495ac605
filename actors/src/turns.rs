//! `/turns`: keeps the turns that run at once within `max_running_turns`, first come, first served.
//!
//! Each slot and each place in the queue is in a session's record, and only this actor writes them. So it
//! holds nothing that a restart could lose.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    model::{Result, SessionId, SessionRecord, Slot},
    runtime::{Actor, Context, Handler, PATIENT, Reply, Route, Status, Task, message, public_message},
    session::Change,
    world::World,
};

/// Finds a slot that was freed with no word of it, as by a session that crashed or was removed.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

pub struct Turns {
    world: Arc<World>,
    waiters: Vec<(AwaitSlot, Reply<()>)>,
    is_review_due: bool,
    next_review: Option<Task>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TurnsView {
    pub max_running_turns: Option<usize>,
    /// The sessions whose turn is running or about to.
    pub running: Vec<SessionId>,
    /// The sessions whose turn waits, the next one first.
    pub waiting: Vec<SessionId>,
}

public_message! {
    /// List the sessions whose turns are running, and those whose turns wait.
    "ls" List {} -> TurnsView
}

message! {
    /// Answered once the turn's slot is something other than `slot`.
    pub AwaitSlot { id: SessionId, turn: u64, slot: Slot } -> (), within PATIENT
}

message! { pub Review {} -> () }

/// The sessions that need a slot, in the order they get one.
fn queue(records: &[SessionRecord]) -> Vec<(&SessionRecord, u64, Slot)> {
    let mut queue: Vec<_> = (records.iter().filter(|record| record.failure().is_none()))
        .filter_map(|record| record.turn_without_slot().map(|head| (record, head.number, head.slot)))
        .collect();
    queue
        .sort_by_key(|(record, _, slot)| (slot.awaited_since().unwrap_or(Timestamp::MAX), record.updated_at));
    queue
}

fn decide(records: &[SessionRecord], most: Option<usize>) -> Vec<(SessionId, Change)> {
    let most = most.unwrap_or(usize::MAX);
    let free = most.saturating_sub(records.iter().filter(|record| record.holds_slot()).count());
    let changes = queue(records).into_iter().enumerate().filter_map(|(place, (record, turn, slot))| {
        let change = match slot {
            _ if place < free => Change::GrantSlot { turn },
            Slot::Unasked => Change::AwaitSlot { turn, most },
            Slot::Awaited { .. } | Slot::Granted => return None,
        };
        Some((record.id.clone(), change))
    });
    changes.collect()
}

impl Actor for Turns {
    const KIND: &'static str = "turns";
    type Args = Arc<World>;

    async fn start(world: Self::Args, _: &mut Context<Self>) -> Result<Self> {
        // A grant that the last incarnation sent must be stored before slots are counted.
        world.store.insist(Status {}).await?;
        Ok(Self { world, waiters: Vec::new(), is_review_due: false, next_review: None })
    }

    fn status(&self) -> Value {
        json!({ "max_running_turns": self.world.settings().max_running_turns, "waiting": self.waiters.len() })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![Route::to::<List>()]
    }
}

impl Turns {
    async fn review(&mut self, cx: &Context<Self>) {
        self.is_review_due = false;
        self.waiters.retain(|(_, reply)| !reply.is_abandoned());
        if !self.waiters.is_empty()
            && let Err(error) = self.hand_out().await
        {
            self.waiters.drain(..).for_each(|(_, reply)| reply.send(Err(error.clone())));
        }
        self.next_review = (!self.waiters.is_empty()).then(|| cx.after(REVIEW_INTERVAL, Review {}));
    }

    async fn hand_out(&mut self) -> Result<()> {
        let mut records = self.world.records.live().await?;
        for (id, change) in decide(&records, self.world.settings().max_running_turns) {
            self.world.commit(&id, change).await?;
            records.retain(|record| record.id != id);
        }
        let unchanged = queue(&records);
        let has_news = |(asked, _): &mut (AwaitSlot, Reply<()>)| {
            !unchanged
                .iter()
                .any(|&(record, turn, slot)| (&record.id, turn, slot) == (&asked.id, asked.turn, asked.slot))
        };
        self.waiters.extract_if(.., has_news).for_each(|(_, reply)| reply.ok(()));
        Ok(())
    }
}

impl Handler<AwaitSlot> for Turns {
    async fn handle(&mut self, asked: AwaitSlot, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        self.waiters.push((asked, reply));
        // A review reads every live record, so those who ask together, as at boot, share one.
        if !std::mem::replace(&mut self.is_review_due, true) {
            cx.me().tell(Review {});
        }
        Ok(())
    }
}

impl Handler<Review> for Turns {
    async fn handle(&mut self, _: Review, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        self.review(cx).await;
        Ok(())
    }
}

impl Handler<List> for Turns {
    async fn handle(&mut self, _: List, reply: Reply<TurnsView>, cx: &mut Context<Self>) -> Result<()> {
        let world = self.world.clone();
        cx.background(reply.send_when(async move {
            let records = world.records.live().await?;
            let running = records.iter().filter(|record| record.holds_slot());
            Ok(TurnsView {
                max_running_turns: world.settings().max_running_turns,
                running: running.map(|record| record.id.clone()).collect(),
                waiting: queue(&records).into_iter().map(|(record, ..)| record.id.clone()).collect(),
            })
        }));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;
    use crate::session::{Draft, tests::awake};

    fn edit(record: &mut SessionRecord, now: Timestamp, change: impl FnOnce(&mut Draft)) {
        let mut draft = Draft::new(record.clone(), now);
        change(&mut draft);
        if let Some((changed, _)) = draft.differing_from(record) {
            *record = changed;
        }
    }

    #[test]
    fn slots_are_never_overdrawn_or_left_unused_and_go_to_the_longest_wait() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (most, mut now) = (random.usize(1..4), Timestamp::UNIX_EPOCH);
            let mut records: Vec<_> =
                (0..6).map(|n| SessionRecord { id: SessionId::from_random(n << 16), ..awake() }).collect();
            for round in 0..40 {
                now += SignedDuration::from_secs(1);
                let record = &mut records[random.usize(..6)];
                if record.holds_slot() && random.bool() {
                    record.pending.pop_front();
                } else {
                    edit(record, now, |draft| assert!(draft.enqueue(&round.to_string(), "").is_ok()));
                }
                let before = records.clone();
                for (id, change) in decide(&before, Some(most)) {
                    let record = records.iter_mut().find(|record| record.id == id).unwrap();
                    edit(record, now, |draft| draft.apply(change).unwrap());
                }

                let wanting = records.iter().filter(|record| !record.pending.is_empty()).count();
                assert_eq!(
                    records.iter().filter(|record| record.holds_slot()).count(),
                    wanting.min(most),
                    "{seed}"
                );
                let since = |record: &SessionRecord| {
                    record.turn_without_slot().map(|head| head.slot.awaited_since().unwrap_or(now))
                };
                let granted = before.iter().zip(&records).filter(|(_, after)| after.holds_slot());
                let last_granted = granted.filter_map(|(before, _)| since(before)).max();
                assert!(records.iter().filter_map(since).all(|left| Some(left) >= last_granted), "{seed}");
            }
        }
    }
}
