//! A simulated user, who does with one session after another whatever the seed says.

use std::time::Duration;

use berth_actors::model::{Result, SessionId};
use fastrand::Rng;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{
    check::Property,
    script::Agent,
    trial::Trial,
    visit::{Source, Visit},
};

/// Long enough for a reclaim, which probes a resident agent twice.
const LONG_IDLE: Duration = Duration::from_secs(2);

/// Gives the session that is open when the faults stop, with its turns ended.
pub async fn work<'a>(trial: &'a Trial, mut random: Rng, calm: &CancellationToken) -> Option<Visit<'a>> {
    while !calm.is_cancelled() {
        let source = [Source::Empty, Source::Repo, Source::Borrowed][random.usize(..3)];
        let agent = if random.bool() { Agent::Shell } else { Agent::Resident };
        let mut visit = expect_success(trial, None, Visit::open(trial, source, agent).await)?;
        let (id, steps) = (visit.id.clone(), random.usize(2..10));
        // A generator of its own, so that a session cut short changes nothing for the next.
        let mut random = random.fork();
        let used = async {
            for _ in (0..steps).take_while(|_| !calm.is_cancelled()) {
                step(&mut visit, &mut random).await?;
            }
            visit.await_idle().await
        };
        let used = expect_success(trial, Some(&id), used.await);
        if used.is_some() && calm.is_cancelled() {
            return Some(visit);
        }
        close(trial, visit).await;
    }
    None
}

pub async fn close(trial: &Trial, mut visit: Visit<'_>) {
    let id = visit.id.clone();
    expect_success(trial, Some(&id), visit.audit().await);
    expect_success(trial, Some(&id), visit.remove().await);
}

/// A session that came through the faults still takes a turn, and then is idle enough to sleep.
pub async fn close_in_calm(trial: &Trial, mut visit: Visit<'_>) {
    let id = visit.id.clone();
    let works = async {
        visit.prompt(1, false).await?;
        visit.sleep().await
    };
    expect_success(trial, Some(&id), works.await);
    close(trial, visit).await;
}

pub fn expect_success<T>(trial: &Trial, session: Option<&SessionId>, result: Result<T>) -> Option<T> {
    result.map_err(|error| trial.report([Property::Recovery.broken(session, error)])).ok()
}

async fn step(visit: &mut Visit<'_>, random: &mut Rng) -> Result<()> {
    visit.follows = random.bool();
    let (bursts, moment) = (random.u32(1..20), Duration::from_millis(random.u64(..600)));
    match random.u8(..18) {
        0..3 => {
            for _ in 0..random.u8(2..4) {
                visit.prompt(bursts / 3 + 1, false).await?;
            }
        }
        3..5 => {
            visit.prompt(bursts + 10, false).await?;
            sleep(moment).await;
            visit.interrupt().await?;
        }
        5..8 => {
            // So that the request lands before, during or just after the turn.
            visit.prompt(bursts / 2 + 1, false).await?;
            sleep(moment).await;
            match random.u8(..3) {
                0 => visit.try_to_sleep().await?,
                1 => visit.try_to_archive().await?,
                _ => visit.try_to_remove().await?,
            }
        }
        8..11 | 16 if visit.agent == Agent::Resident => {
            // Nothing but its background task is to keep it awake.
            visit.follows = false;
            visit.prompt(1, true).await?;
            visit.await_result().await?;
            visit.try_to_sleep().await?;
        }
        11 => visit.sleep().await?,
        12 => visit.archive().await?,
        13 => visit.try_to_remove().await?,
        14..16 => sleep(LONG_IDLE).await,
        _ => visit.prompt(bursts, false).await?,
    }
    visit.await_idle().await?;
    // An idle session can be reclaimed, and the next prompt races that.
    sleep(moment).await;
    Ok(())
}
