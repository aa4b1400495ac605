//! Clients that share a few sessions, and ask for things at random.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::{sleep, timeout};

use super::{PATIENCE, audit::Property, world::World};
use crate::{
    container::contract::counting,
    enforcer::{Enforcer, SampleNow},
    model::{Code, Error, Result, SessionId},
    runtime::{Actor, Addr, AddressBook, Handler, Message},
    session::{
        Accepted, Archive, Interrupt, Pin, Prompt, Remove, Restart, Session, Sleep, Unarchive, Unpin, Wake,
        Watch,
    },
    sessions::{self, Open, Sessions},
    settings::SHELL_AGENT,
    viewer::Frame,
};

const REQUESTS: usize = 4;
const TRIES: usize = 5;

/// What the users asked for, whether or not they heard back, and what they were promised.
#[derive(Default)]
pub struct Wishes {
    /// By key.
    pub opened: BTreeMap<String, SessionId>,
    pub acknowledged: Vec<(SessionId, String, Accepted)>,
    pub interrupted: BTreeSet<(SessionId, u64)>,
    pub restarted: BTreeSet<SessionId>,
    pub removed: BTreeSet<SessionId>,
    pub discarded: BTreeSet<SessionId>,
    /// One viewer at a time, because tokio wakes those that share a `watch` in an order of its own.
    watched: BTreeSet<SessionId>,
}

/// Waits for a daemon to take clients.
pub async fn daemon(world: &World) -> AddressBook {
    while !world.lock().is_serving {
        sleep(Duration::from_millis(100)).await;
    }
    world.lock().book.clone()
}

/// Repeats a request, as the CLI does, if the daemon or an actor went away.
async fn request<T>(world: &World, what: &str, send: impl AsyncFn(AddressBook) -> Result<T>) -> Result<T> {
    let mut tries = 0;
    loop {
        world.lock().log(format_args!("USER asks: {what}"));
        let Ok(result) = timeout(PATIENCE, async { send(daemon(world).await).await }).await else {
            world.lock().violate(Property::Recovery, format_args!("{what} was never answered"));
            return Err(Code::Timeout.error("no answer"));
        };
        let heard = result.as_ref().err().map_or("done", |error| &error.message);
        world.lock().log(format_args!("USER hears: {what}: {heard}"));
        tries += 1;
        if tries == TRIES || !result.as_ref().is_err_and(Error::is_transient) {
            return result;
        }
        sleep(Duration::from_millis(50)).await;
    }
}

fn at<A: Actor>(book: &AddressBook, path: &str) -> Result<Addr<A>> {
    book.find(path).ok_or_else(|| Code::ActorStopped.error("the daemon is stopping"))
}

pub async fn ask<M: Message + Clone + std::fmt::Debug>(
    world: &World,
    id: &SessionId,
    message: M,
) -> Result<M::Reply>
where
    Session: Handler<M>,
{
    let send =
        async |book: AddressBook| sessions::find(&book, id.as_str()).await?.call(message.clone()).await;
    request(world, &format!("{id} {message:?}"), send).await
}

pub async fn act(world: &World, user: usize) {
    let mut random = fastrand::Rng::with_seed(world.lock().random.u64(..));
    for number in 0..REQUESTS {
        // Short pauses make requests race, and long ones let a turn end.
        let longest = [10, 100, 3000][random.usize(..3)];
        sleep(Duration::from_millis(random.u64(..longest))).await;
        // Any request may be refused. What counts is what was acknowledged.
        let _ = act_once(world, &mut random, format!("key-{user}-{number}")).await;
    }
}

async fn act_once(world: &World, random: &mut fastrand::Rng, key: String) -> Result<()> {
    let known: Vec<_> = world.lock().wishes.opened.values().cloned().collect();
    let id = &match random.choice(known) {
        Some(id) if random.u8(..12) > 0 => id,
        Some(_) => open(world, &key).await?,
        // Users who begin together often share a key, and so a session.
        None => open(world, &format!("shared-{}", random.u8(..2))).await?,
    };
    match random.u8(..24) {
        0..10 => prompt(world, random, id, key).await.map(drop),
        10..12 => {
            let Accepted { turn, .. } = prompt(world, random, id, key).await?;
            sleep(Duration::from_millis(random.u64(..40))).await;
            world.lock().wishes.interrupted.insert((id.clone(), turn));
            ask(world, id, Interrupt { turn: Some(turn) }).await.map(drop)
        }
        12..14 => ask(world, id, Sleep {}).await.map(drop),
        14 => ask(world, id, Wake {}).await.map(drop),
        15 => {
            world.lock().wishes.restarted.insert(id.clone());
            ask(world, id, Restart {}).await.map(drop)
        }
        16..18 => {
            let _ = ask(world, id, Archive {}).await;
            ask(world, id, Unarchive {}).await.map(drop)
        }
        18 => ask(world, id, Archive {}).await.map(drop),
        19 => remove(world, id, random.u8(..3) == 0).await,
        20 => {
            ask(world, id, Pin {}).await?;
            if random.bool() {
                sleep(Duration::from_secs(2)).await;
                ask(world, id, Unpin {}).await?;
            }
            Ok(())
        }
        21 => watch(world, id).await,
        _ => {
            let sample =
                async |book: AddressBook| at::<Enforcer>(&book, "/enforcer")?.call(SampleNow {}).await;
            request(world, "a sample", sample).await.map(drop)
        }
    }
}

pub async fn open(world: &World, key: &str) -> Result<SessionId> {
    let open = Open { agent: Some(SHELL_AGENT.into()), key: Some(key.into()), ..Open::default() };
    let send = async |book: AddressBook| at::<Sessions>(&book, sessions::PATH)?.call(open.clone()).await;
    let id = request(world, &format!("open {key}"), send).await?.id;
    let mut state = world.lock();
    if let Some(earlier) = state.wishes.opened.insert(key.into(), id.clone())
        && earlier != id
        && !state.wishes.removed.contains(&earlier)
        && !state.wishes.removed.contains(&id)
    {
        state.violate(Property::Agreement, format_args!("{key} opened both {earlier} and {id}"));
    }
    Ok(id)
}

async fn prompt(world: &World, random: &mut fastrand::Rng, id: &SessionId, key: String) -> Result<Accepted> {
    let pause = Duration::from_millis([0, 5, 200, 2000][random.usize(..4)]);
    let task = if random.u8(..4) == 0 { 20 } else { 0 };
    let text = format!("{} # {task}", counting(random.u64(..4), pause));
    let accepted = ask(world, id, Prompt { text, key: Some(key.clone()) }).await?;
    world.lock().wishes.acknowledged.push((id.clone(), key, accepted));
    Ok(accepted)
}

pub async fn remove(world: &World, id: &SessionId, discard: bool) -> Result<()> {
    world.lock().wishes.removed.insert(id.clone());
    world.lock().wishes.discarded.extend(discard.then(|| id.clone()));
    ask(world, id, Remove { discard }).await.map(drop)
}

/// Follows the transcript until it goes quiet or is cut.
async fn watch(world: &World, id: &SessionId) -> Result<()> {
    if !world.lock().wishes.watched.insert(id.clone()) {
        return Ok(());
    }
    let start = async |book: AddressBook| {
        let (client, frames) = tokio::sync::mpsc::channel(1);
        let session = sessions::find(&book, id.as_str()).await?;
        session.call(Watch { since: 0, follow: true, client }).await.map(|()| frames)
    };
    let (mut frames, mut seen) = (request(world, &format!("{id} watch"), start).await?, 0);
    while let Ok(Some(Frame::Events(page))) = timeout(Duration::from_secs(3), frames.recv()).await {
        if page.first_seq != seen + 1 {
            world.lock().violate(Property::Output, format_args!("a viewer of {id} skipped from {seen}"));
        }
        seen = page.last_seq;
    }
    Ok(())
}

/// Even the sessions whose opener never heard of them.
pub async fn remove_everything(world: &World) {
    let records = world.lock().tables.records.clone();
    for record in records.iter().filter(|record| !record.is_standby()) {
        match remove(world, &record.id, true).await {
            Err(error) if error.code != Code::UnknownSession => {
                world.lock().violate(Property::Recovery, error)
            }
            _ => {}
        }
    }
}
