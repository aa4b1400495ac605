use jiff::Timestamp;

use super::{
    policy::{Candidate, Holding, Situation},
    *,
};
use crate::{
    model::{ContainerId, SessionId},
    ports::{Holder, HostMemory, Weight},
    session::tests::awake,
};

fn situation(random: &mut fastrand::Rng) -> Situation {
    let shapes: [&[Tier]; 4] =
        [&[Tier::Standby], &[Tier::Agent], &[Tier::Agent, Tier::Stack], &[Tier::Stack]];
    let has_timeout = random.u8(..4) == 0;
    let candidates = (0..random.u64(..12)).map(|number| Candidate {
        session: SessionId::from_random((number + 1) << 40),
        idle_since: Timestamp::from_second(random.i64(0..20)).unwrap(),
        timed_out: has_timeout && random.bool(),
        kept_by: ["a turn", "a viewer", "a pin"].get(random.usize(..9)).map(ToString::to_string),
        holdings: (shapes[random.usize(..4)].iter())
            .map(|&tier| Holding { tier, bytes: (random.u8(..10) > 0).then(|| random.u64(..100)) })
            .collect(),
    });
    let candidates = candidates.collect();
    Situation { excess: Some(random.u64(..700).saturating_sub(100)), candidates }
}

#[test]
fn a_plan_takes_only_what_is_idle_in_order_and_no_more_than_it_needs() {
    let mut seen = BTreeMap::<_, usize>::new();
    for seed in 0..5000 {
        let situation = situation(&mut fastrand::Rng::with_seed(seed));
        let (picks, excess) = (situation.plan().collect::<Vec<_>>(), situation.excess.unwrap());
        let story = format!("seed {seed}: {picks:?} in {situation:?}");
        let position = |session: &SessionId, tier| {
            picks.iter().position(|pick| (&pick.session, pick.tier) == (session, tier))
        };
        let mut freed = 0;
        for (index, pick) in picks.iter().enumerate() {
            let held = situation.candidates.iter().find(|held| held.session == pick.session).unwrap();
            assert_eq!(held.kept_by, None, "{story}");
            assert_eq!(position(&pick.session, pick.tier), Some(index), "taken twice: {story}");
            assert!(held.holdings.contains(&Holding { tier: pick.tier, bytes: pick.bytes }), "{story}");
            let first = position(&pick.session, held.holdings[0].tier);
            assert!(first.is_some_and(|first| first <= index), "a stack before its agent: {story}");
            assert!(pick.bytes.is_some() || index + 1 == picks.len(), "past an unmeasured one: {story}");
            match pick.cause {
                Cause::Memory => assert!(freed < excess, "more than it needs: {story}"),
                Cause::IdleTimeout => assert!(held.timed_out && pick.tier == Tier::Agent, "{story}"),
            }
            freed += pick.bytes.unwrap_or(0);
            *seen.entry((pick.cause, pick.tier, pick.bytes.is_some())).or_default() += 1;
        }
        let ranks: Vec<_> = (picks.iter().filter(|pick| pick.cause == Cause::Memory))
            .map(|pick| (pick.tier as u8, pick.idle_since))
            .collect();
        assert!(ranks.is_sorted(), "{story}");

        let is_blind = picks.last().is_some_and(|pick| pick.bytes.is_none());
        for held in situation.candidates.iter().filter(|held| held.kept_by.is_none()) {
            for left in held.holdings.iter().filter(|left| position(&held.session, left.tier).is_none()) {
                assert!(is_blind || freed >= excess, "it stopped over the line: {story}");
                assert!(is_blind || !held.timed_out || left.tier != Tier::Agent, "{story}");
                assert!(ranks.last() <= Some(&(left.tier as u8, held.idle_since)), "out of turn: {story}");
            }
        }
    }
    assert_eq!(seen.len(), 8, "{seen:?}");
    assert!(Tier::Standby < Tier::Agent && Tier::Agent < Tier::Stack);
}

#[test]
fn a_refusal_spares_all_of_that_session_and_leaves_the_rest_of_its_tier_needed() {
    for seed in 0..2000 {
        let mut situation = situation(&mut fastrand::Rng::with_seed(seed));
        let before: Vec<_> = situation.plan().collect();
        let Some(first) = before.first() else { continue };
        situation.refused(first, "a turn");
        let after: Vec<_> = situation.plan().collect();
        assert!(after.iter().all(|pick| pick.session != first.session), "seed {seed}");
        // Which is why a pass may ask these all at once.
        let alike = before.iter().take_while(|pick| (pick.cause, pick.tier) == (first.cause, first.tier));
        assert!(alike.skip(1).all(|pick| after.contains(pick)), "seed {seed}");
    }
}

fn weight(container: &str, holder: Holder, bytes: Option<u64>) -> Weight {
    Weight { container: ContainerId(container.into()), holder, bytes }
}

fn sample(host_used: u64, containers: Vec<Weight>) -> Sample {
    Sample { host: HostMemory { total: 1000, used: host_used }, containers }
}

#[test]
fn a_budget_counts_only_our_containers_and_the_host_counts_everything() {
    use Level::*;
    let ours = |used| Gauge::of(&sample(999, vec![weight("c", Holder::Berth, Some(used))]), Some(100)).level;
    assert_eq!([89, 90, 100, 101].map(ours), [Normal, Warning, Warning, Over]);
    let host = |used| Gauge::of(&sample(used, Vec::new()), None).level;
    assert_eq!([799, 800, 850, 851].map(host), [Normal, Warning, Warning, Over]);
}

#[test]
fn a_container_that_began_after_the_sample_is_unmeasured() {
    let record = awake();
    let bytes = |container| {
        let sample = sample(0, vec![weight(container, Holder::Agent(record.id.clone()), Some(7))]);
        survey::holdings(&record, &survey::shares(&sample)[&record.id])[0].bytes
    };
    assert_eq!([bytes("c1"), bytes("c0")], [Some(7), None]);
}

#[test]
fn a_stack_is_measured_only_if_all_of_it_is() {
    let id = awake().id;
    let stack = |parts: [Option<u64>; 2]| {
        let parts = parts.map(|bytes| weight("c", Holder::Stack(id.clone()), bytes));
        survey::shares(&sample(0, parts.into()))[&id].stack
    };
    assert_eq!([[Some(1), Some(2)], [None, Some(2)], [Some(1), None]].map(stack), [Some(3), None, None]);
}
