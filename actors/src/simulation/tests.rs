use std::{collections::BTreeSet, env, num::NonZero, ops::Range, thread};

use super::{
    audit::{Property, Violation},
    faults::{BLOWS, Flaw},
    run, run_with, simulate,
    users::{ask, open, remove},
    world::{Link, State, World},
};
use crate::{
    container::contract,
    model::{SessionId, User},
    session::{Archive, Sleep, Wake},
};

const SHOWN_FAILURES: usize = 40;

fn number_in(variable: &str) -> Option<u64> {
    env::var(variable).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{variable} must be a number")))
}

/// Gives the seeds that failed with their first violation, and every kind of thing that happened.
fn run_all(seeds: Range<u64>) -> (Vec<(u64, Violation)>, BTreeSet<String>) {
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let share = |first: usize| {
        let (mut failures, mut reached) = (Vec::new(), BTreeSet::new());
        for seed in seeds.clone().skip(first).step_by(threads) {
            let state = run(seed, None);
            failures.extend(state.violations.into_iter().next().map(|violation| (seed, violation)));
            reached.extend(state.reached);
        }
        (failures, reached)
    };
    thread::scope(|scope| {
        let shares: Vec<_> = (0..threads).map(|first| scope.spawn(move || share(first))).collect();
        let (failures, reached): (Vec<_>, Vec<_>) =
            shares.into_iter().map(|share| share.join().unwrap()).unzip();
        (failures.concat(), reached.into_iter().flatten().collect())
    })
}

#[test]
fn no_seed_breaks_a_promise() {
    if let Some(seed) = number_in("BERTH_SIMULATION_SEED") {
        let state = run(seed, None);
        println!("{}", state.history.join("\n"));
        assert_eq!(state.violations, []);
        return;
    }
    let (failures, reached) = run_all(0..number_in("BERTH_SIMULATION_SEEDS").unwrap_or(1000));
    for (seed, (property, complaint)) in failures.iter().take(SHOWN_FAILURES) {
        println!("seed {seed} breaks {property:?}: {complaint}");
    }
    assert!(
        failures.is_empty(),
        "{} seeds failed; `just replay SEED` shows the history of one",
        failures.len()
    );

    let events = [
        "a failed call",
        "a late reply",
        "a lost reply",
        "a reclaim",
        "an unarchive",
        "a failed session",
        "a turn that ended with Some(Completed)",
        "a turn that ended with Some(Interrupted)",
        "a turn that ended with None",
    ];
    for expected in BLOWS.iter().map(|blow| format!("{blow:?}")).chain(events.map(String::from)) {
        assert!(reached.contains(&expected), "no run had {expected}");
    }
}

#[test]
fn a_seed_replays_identically() {
    for seed in 0..number_in("BERTH_SIMULATION_SEEDS").map_or(40, |seeds| seeds / 25) {
        // Another thread has other keys for its hash maps.
        let (first, second) = (run(seed, None), thread::spawn(move || run(seed, None)).join().unwrap());
        let difference = first.history.iter().zip(&second.history).find(|(first, second)| first != second);
        assert_eq!(difference, None, "seed {seed}");
        assert_eq!(first.history.len(), second.history.len(), "seed {seed}");
        assert_eq!(first.tables, second.tables, "seed {seed}");
    }
    assert_ne!(run(1, None).history, run(2, None).history);
}

#[test]
fn a_world_that_misbehaves_is_caught() {
    let flaws = [
        (Flaw::DatabaseDropsOutput, Property::Output),
        (Flaw::SpoolDiesWithContainer, Property::Turns),
        (Flaw::WorkerHidesTasks, Property::Busy),
        (Flaw::ArchiveIsEmpty, Property::Work),
        (Flaw::HomeStays, Property::Leaks),
    ];
    for (flaw, property) in flaws {
        let is_caught = |seed| run(seed, Some(flaw)).violations.iter().any(|(broken, _)| *broken == property);
        assert!((0..300).any(is_caught), "{flaw:?} went unnoticed");
    }
}

#[test]
fn a_removal_that_races_a_wake_is_answered() {
    for seed in 0..40 {
        let state = run_with(seed, None, async |world| {
            let Ok(id) = open(world, "key").await else { return };
            let _ = ask(world, &id, Sleep {}).await;
            let _ = tokio::join!(biased; ask(world, &id, Wake {}), remove(world, &id, true));
        });
        assert_eq!(state.violations, [], "seed {seed}");
    }
}

#[test]
fn an_archive_that_is_given_up_leaves_no_file_of_an_earlier_attempt() {
    let state = run_with(0, None, async |world| {
        world.lock().calm_down();
        let id = open(world, "key").await.unwrap();
        world.lock().homes.get_mut(&id).unwrap().archive = Some(Vec::new());
        world.lock().spells.children_are_stuck = true;
        assert!(ask(world, &id, Archive {}).await.is_err());
    });
    assert_eq!(state.violations, []);
}

#[test]
fn the_fake_engine_keeps_the_contract() {
    let (id, mut state) = (SessionId::from_random(0), State::default());
    state.workspaces.insert(id.clone(), Vec::new());
    simulate(contract::check(&Link::new(&World::new(state)), id, User::UNPRIVILEGED));
}
