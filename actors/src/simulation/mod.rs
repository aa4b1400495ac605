//! The real tree of actors, on one thread with a paused clock, against a world that exists only in memory.
//!
//! A seed fixes the settings, the users' requests, every delay and every fault. For it to replay, code in this
//! crate reads the time from `clock` and chance from `fastrand`, writes `biased` in each `select!`, and never
//! acts in the order of a hash map.

mod absent;
mod audit;
mod database;
mod disk;
mod engine;
mod faults;
mod tests;
mod users;
mod worker;
mod world;

use std::{
    cell::{Cell, RefCell},
    sync::{Arc, Once},
    time::Duration,
};

use absent::Absent;
use audit::Property;
use faults::{Flaw, Weather};
use futures_util::future::join_all;
use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout};
use world::{Link, State, World};

use crate::{
    limits::MIB,
    model::User,
    root::{Outside, Root, Stop},
    runtime::{AddressBook, Origin, Tree},
    settings::{Host, Settings},
};

const EPOCH: Timestamp = Timestamp::constant(1_800_000_000, 0);
const BUILD: &str = "simulated";
const USERS: usize = 3;
/// Faults stop then even if a user still waits, so that no later fault frees what an earlier one wedged.
const LONGEST_STORM: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_secs(300);

thread_local! {
    static BEGAN: Cell<Option<Instant>> = const { Cell::new(None) };
    static PANICS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// The simulated time, on a thread that runs a simulation.
pub fn now() -> Option<Timestamp> {
    BEGAN.get().map(|began| EPOCH + began.elapsed())
}

fn simulate<T>(story: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let ending = runtime.unwrap().block_on(async {
        BEGAN.set(Some(Instant::now()));
        story.await
    });
    BEGAN.set(None);
    ending
}

/// The supervisor would hide a panic. An injected one skips the hook.
fn watch_for_panics() {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICS.with_borrow_mut(|panics| panics.push(panic.to_string()));
            usual(panic);
        }));
    });
    PANICS.take();
}

fn run(seed: u64, flaw: Option<Flaw>) -> State {
    run_with(seed, flaw, async |world| drop(join_all((0..USERS).map(|user| users::act(world, user))).await))
}

/// Gives the world as the run left it.
fn run_with(seed: u64, flaw: Option<Flaw>, users: impl AsyncFnOnce(&World)) -> State {
    watch_for_panics();
    fastrand::seed(seed);
    let mut random = fastrand::Rng::with_seed(fastrand::u64(..));
    let settings = Settings {
        memory_budget: Some(1024 * MIB),
        idle_timeout: (random.u8(..4) == 0).then_some(Duration::from_secs(2)),
        max_running_turns: (random.u8(..4) == 0).then_some(1),
        ..Settings::default()
    };
    let (warm, weather) = (random.usize(..=1), Weather::pick(&mut random));
    let world = World::new(State { random, weather, flaw, ..State::default() });
    simulate(story(&world, settings, warm, users(&world)));
    let mut state = std::mem::take(&mut *world.lock());
    PANICS.take().into_iter().for_each(|panic| state.violate(Property::Recovery, panic));
    state
}

async fn story(world: &World, settings: Settings, warm: usize, users: impl Future<Output = ()>) {
    let service = tokio::spawn(keep_serving(world.clone(), settings, warm));
    let mut users = std::pin::pin!(users);
    let have_finished = timeout(LONGEST_STORM, &mut users).await.is_ok();
    world.lock().calm_down();
    if !have_finished {
        users.await;
    }
    sleep(faults::LATEST).await;
    await_the_hung(world).await;
    await_that(world, Property::Agreement, State::disagreement).await;
    world.lock().audit();
    if !world.lock().violations.is_empty() {
        return;
    }

    users::remove_everything(world).await;
    await_that(world, Property::Leaks, State::leftover_of_sessions).await;
    // A fault that was queued during the storm may still end this daemon.
    while !service.is_finished() && world.lock().violations.is_empty() {
        if let Some(root) = users::daemon(world).await.find::<Root>("/") {
            let _ = root.call(Stop {}).await;
        }
        await_that(world, Property::Recovery, |state| {
            state.is_serving.then(|| "the daemon won't stop".into())
        })
        .await;
    }
    await_that(world, Property::Leaks, State::leftover_of_the_daemon).await;
}

async fn await_the_hung(world: &World) {
    let book = world.lock().book.clone();
    let hung = std::mem::take(&mut world.lock().hung);
    for actor in hung.iter().filter_map(|path| book.get(path)) {
        let _ = actor.send("status", b"", Origin::default()).await;
    }
}

/// Waits for `complaint` to find nothing, and makes it a violation if it never does.
async fn await_that(world: &World, property: Property, complaint: fn(&State) -> Option<String>) {
    let give_up = Instant::now() + PATIENCE;
    loop {
        let Some(complaint) = complaint(&world.lock()) else { return };
        if Instant::now() > give_up {
            return world.lock().violate(property, complaint);
        }
        sleep(Duration::from_secs(1)).await;
    }
}

/// Plays the service manager, which starts the daemon again until it exits cleanly.
async fn keep_serving(world: World, settings: Settings, warm: usize) {
    loop {
        let (book, link) = (AddressBook::default(), Link::new(&world));
        world.lock().book = book.clone();
        let ended = match Tree::<Root>::start(book.clone(), outside(&link, &settings, warm)).await {
            Ok(mut tree) => {
                let is_alive = link.is_alive();
                world.lock().is_serving = is_alive;
                tree.ended().await
            }
            Err(error) => Err(error),
        };
        book.get("/").into_iter().for_each(|root| root.close());
        let pause = {
            let mut state = world.lock();
            state.end_daemon();
            let Err(error) = ended else { return };
            state.log(format_args!("the daemon ended: {error}"));
            if error.message.contains("keeps failing") && !state.weather.is_stormy() {
                state.violate(Property::Recovery, error);
            }
            Duration::from_millis(state.random.u64(1..1500))
        };
        sleep(pause).await;
    }
}

fn outside(link: &Link, settings: &Settings, default_warm: usize) -> Outside {
    let (link, absent) = (Arc::new(link.clone()), Arc::new(Absent));
    Outside {
        database: link.clone(),
        records: link.clone(),
        engine: link.clone(),
        workspaces: link,
        hooks: absent.clone(),
        secrets: absent.clone(),
        caches: absent.clone(),
        storage: absent.clone(),
        timings: absent.clone(),
        gate: absent.clone(),
        entrance: absent.clone(),
        config: absent,
        settings: settings.clone(),
        default_warm,
        host: Host {
            memory: engine::HOST_MEMORY,
            daemon_user: User::ROOT,
            lease_base: "/workspaces".into(),
            build: BUILD.into(),
        },
    }
}
