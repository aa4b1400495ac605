use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;
use tokio::time::Instant;

use super::policy::*;
use crate::model::{Remote, SessionId, Stamp};

fn kinds() -> Vec<Kind> {
    let repos = [None, Some("/a"), Some("/b")].map(|path| path.map(|path| Remote::parse(path).unwrap()));
    let of = |profile: &str| repos.clone().map(|repo| Kind { profile: profile.into(), repo });
    [of("one"), of("two")].concat()
}

fn slot(random: &mut Rng, kind: Kind, stamp: Stamp, stage: Stage) -> Slot {
    let (id, since) = (SessionId::from_random(random.u64(..)), Timestamp::UNIX_EPOCH);
    Slot { id, kind, stamp, since, stage, doubted: false, condemned: false }
}

/// Runs the check on a thousand pools in any state at all.
fn for_any_pool(check: impl Fn(&mut Rng, Vec<Need>, Vec<Slot>)) {
    let kinds = kinds();
    for seed in 0..1000 {
        let random = &mut Rng::with_seed(seed);
        let need = |kind: &Kind| {
            let (size, stamp, held) = (random.usize(..4), Stamp(random.u64(..2)), random.u8(..5) == 0);
            let need = Need { kind: kind.clone(), size, stamp: (random.u8(..5) > 0).then_some(stamp), held };
            (random.u8(..5) > 0).then_some(need)
        };
        let needs = kinds.iter().filter_map(need).collect();
        let slots = (0..random.usize(..16)).map(|_| {
            let stages = [Stage::Ready, Stage::Ready, Stage::Installing, Stage::Starting, Stage::Leaving];
            let (kind, stamp) = (random.choice(&kinds).unwrap().clone(), Stamp(random.u64(..2)));
            let stage = random.choice(stages).unwrap();
            let (doubted, condemned) = (random.u8(..5) == 0, random.u8(..8) == 0);
            Slot { doubted, condemned, ..slot(random, kind, stamp, stage) }
        });
        let slots = slots.collect();
        check(random, needs, slots);
    }
}

#[test]
fn a_burst_of_claims_gets_each_current_standby_once_best_first_and_the_rest_start_cold() {
    for_any_pool(|random, _, mut slots| {
        let (kind, stamp) = (random.choice(kinds()).unwrap(), Stamp(0));
        let is_current = |slot: &Slot| {
            slot.kind == kind && slot.stamp == stamp && slot.stage != Stage::Leaving && !slot.condemned
        };
        let current = slots.iter().filter(|slot| is_current(slot)).count();
        let (mut taken, mut waiting) = (Vec::new(), 0);
        for _ in 0..20 {
            match offer(&slots, &kind, stamp, waiting) {
                Offer::Take(id) => taken.extend(slots.extract_if(.., |slot| slot.id == id)),
                Offer::Wait => waiting += 1,
                Offer::Cold => {}
            }
        }
        assert!(taken.iter().all(|slot| is_current(slot) && !slot.doubted && slot.stage != Stage::Starting));
        assert!(taken.is_sorted_by_key(|slot| slot.stage));
        assert_eq!(taken.len() + waiting, current);
        let left = || slots.iter().filter(|slot| is_current(slot));
        assert!(left().all(|slot| slot.doubted || slot.stage == Stage::Starting), "{slots:?}");
    });
}

#[test]
fn any_pool_settles_at_its_size_within_the_bounds_and_retires_nothing_that_it_makes() {
    for_any_pool(|random, needs, mut slots| {
        let is_warming = |slot: &&Slot| matches!(slot.stage, Stage::Starting | Stage::Installing);
        let (at_first, mut made) = (slots.clone(), Vec::new());
        loop {
            for id in surplus(&needs, &slots) {
                let slot = slots.iter_mut().find(|slot| slot.id == id).unwrap();
                assert!(slot.stage <= Stage::Installing && !made.contains(&id), "{slot:?}");
                slot.stage = Stage::Leaving;
            }
            while let Some(kind) = next_to_warm(&needs, &slots) {
                let need = needs.iter().find(|need| need.kind == *kind).unwrap();
                assert!(!need.held);
                slots.push(slot(random, kind.clone(), need.stamp.unwrap(), Stage::Starting));
                made.extend(slots.last().map(|slot| slot.id.clone()));
                let warming = || slots.iter().filter(is_warming);
                assert!(warming().count() <= WARMING_AT_ONCE);
                let repos = warming().filter(|slot| slot.kind.repo.is_some()).count();
                assert!(kind.repo.is_none() || repos <= REPOS_WARMING_AT_ONCE);
            }
            let moving = slots.iter_mut().filter(|slot| slot.stage != Stage::Ready).collect::<Vec<_>>();
            let Some(slot) = random.choice(moving) else { break };
            match slot.stage {
                Stage::Starting => slot.stage = Stage::Installing,
                Stage::Installing => slot.stage = Stage::Ready,
                _ => {
                    let id = slot.id.clone();
                    slots.retain(|slot| slot.id != id);
                }
            }
        }
        for kind in kinds() {
            let has = slots.iter().filter(|slot| slot.kind == kind).count();
            let Some(need) = needs.iter().find(|need| need.kind == kind) else {
                assert_eq!(has, 0);
                continue;
            };
            let is_current = |slot: &&Slot| {
                let is_sound = slot.kind == kind && !slot.condemned && slot.stage != Stage::Leaving;
                is_sound && need.stamp.is_none_or(|stamp| stamp == slot.stamp)
            };
            let could_stay = at_first.iter().filter(is_current).count().min(need.size);
            assert_eq!(slots.iter().filter(is_current).count(), has);
            assert_eq!(
                at_first
                    .iter()
                    .filter(|old| slots.iter().any(|slot| slot.id == old.id && slot.kind == kind))
                    .count(),
                could_stay
            );
            assert_eq!(has, if need.held || need.stamp.is_none() { could_stay } else { need.size });
        }
    });
}

#[test]
fn three_failures_in_a_row_bar_a_kind_for_a_while_but_one_that_takes_many_does_not() {
    let start = Instant::now();
    let at = |seconds| start + Duration::from_secs(seconds);
    let mut strikes = Strikes::default();
    (10..20).for_each(|death| strikes.add(at(0), at(death)));
    strikes.add(at(20), at(21));
    assert!(!strikes.bar(at(21)));
    strikes.add(at(22), at(23));
    assert!(strikes.bar(at(24)));

    let later = at(23) + STRIKES_LAST;
    assert!(!strikes.bar(later));
    strikes.add(later, later);
    assert!(!strikes.bar(later));
}
