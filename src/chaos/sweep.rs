//! The crash sweep: sessions live their whole lives while the daemon dies at every crash point on the way.

use std::{collections::BTreeSet, fs, os::unix::process::ExitStatusExt, path::Path, time::Duration};

use anyhow::Result;
use berth_actors::{model, pool};
use bollard::query_parameters::KillContainerOptions;
use rustix::process::Signal;

use super::{
    Violation,
    script::Agent,
    trial::Trial,
    user,
    visit::{Source, Visit},
};
use crate::docker::Purpose;

pub struct Swept {
    /// Such as "before docker: start the container".
    pub points: BTreeSet<String>,
    pub crashes: u64,
    pub violations: Vec<Violation>,
    pub history: Vec<String>,
}

#[derive(Debug, Clone, Copy)]
enum Scene {
    Turn,
    Interrupt,
    Sleep,
    Death,
    RefusedRemoval,
    Archive,
    Unarchive,
}

const LIVES: [(Source, Agent, &[Scene]); 3] = {
    use Scene::*;
    [
        (
            Source::Repo,
            Agent::Shell,
            &[Turn, Interrupt, Sleep, RefusedRemoval, Death, Turn, Archive, Unarchive],
        ),
        (Source::Empty, Agent::Resident, &[Turn]),
        (Source::Borrowed, Agent::Shell, &[Turn]),
    ]
};

struct Sweep<'a> {
    trial: &'a Trial,
    thorough: bool,
    points: BTreeSet<String>,
}

/// Each point is hit once, or if `thorough`, once in every scene that comes to it. `binary` is a debug build.
pub async fn run(binary: &Path, thorough: bool) -> Result<Swept> {
    let trial = Trial::new(binary).await?;
    fs::write(trial.rig.crash_list(), "")?;
    let mut sweep = Sweep { trial: &trial, thorough, points: BTreeSet::new() };
    let keeping = trial.keep_daemon(|status| {
        let listed = fs::read_to_string(trial.rig.crash_list()).unwrap_or_default();
        trial.note(format_args!("crash {}", listed.lines().last().unwrap_or_default()));
        let has_crashed = status.signal() == Some(Signal::KILL.as_raw());
        has_crashed.then_some(Duration::ZERO).ok_or("the daemon ended at no crash point".into())
    });
    let ended = tokio::select! {
        kept = keeping => kept,
        swept = sweep.conduct() => swept,
    };
    let swept = Swept {
        points: sweep.points,
        crashes: trial.boots.get() - 1,
        violations: trial.violations(),
        history: trial.history(),
    };
    trial.rig.dismantle().await?;
    ended.map(|()| swept)
}

impl<'a> Sweep<'a> {
    async fn conduct(&mut self) -> Result<()> {
        for (source, agent, scenes) in LIVES {
            self.live(source, agent, scenes).await?;
        }
        // The pool comes last, or its standbys would use up the points of the sessions above.
        let trial = self.trial;
        trial.keep_warm(1).await?;
        // The first claim dies unstored, and its standby is retired with that daemon.
        for _ in 0..2 {
            self.act(await_standby(trial)).await?;
            self.live(Source::Empty, Agent::Shell, &[Scene::Turn]).await?;
        }
        if !trial.has_failed() {
            trial.check_vacancy().await?;
        }
        self.collect_points()
    }

    fn collect_points(&mut self) -> Result<()> {
        let list = self.trial.rig.crash_list();
        self.points.extend(fs::read_to_string(&list)?.lines().map(Into::into));
        if self.thorough {
            fs::write(list, "")?;
        }
        Ok(())
    }

    async fn live(&mut self, source: Source, agent: Agent, scenes: &[Scene]) -> Result<()> {
        let trial = self.trial;
        let Some(mut visit) = self.act(Visit::open(trial, source, agent)).await? else { return Ok(()) };
        for &scene in scenes {
            trial.check_at_rest([visit.id.clone()].into()).await;
            trial.note(format_args!("scene: {scene:?}"));
            if self.act(play(trial, &mut visit, scene)).await?.is_none() {
                return Ok(());
            }
        }
        trial.check_at_rest([visit.id.clone()].into()).await;
        self.act(async {
            user::close(trial, visit).await;
            Ok(())
        })
        .await?;
        trial.check_at_rest(BTreeSet::new()).await;
        Ok(())
    }

    /// Gives nothing once there is a violation.
    async fn act<T>(&mut self, action: impl Future<Output = model::Result<T>>) -> Result<Option<T>> {
        self.collect_points()?;
        if self.trial.has_failed() {
            return Ok(None);
        }
        // However long the action takes, it is stuck only if no crash point is being passed.
        let trial = self.trial;
        let crashes_stop = async {
            loop {
                let boots = trial.boots.get();
                tokio::time::sleep(Duration::from_secs(30)).await;
                if trial.boots.get() == boots {
                    break;
                }
            }
        };
        let result = trial.bounded(crashes_stop, action).await;
        Ok(result.and_then(|result| user::expect_success(trial, None, result)))
    }
}

async fn play(trial: &Trial, visit: &mut Visit<'_>, scene: Scene) -> model::Result<()> {
    /// Outlasts any run of crashes, as it must be cut short.
    const ENDLESS: u32 = 3000;
    match scene {
        Scene::Turn => visit.prompt(3, false).await?,
        Scene::Interrupt => {
            visit.prompt(ENDLESS, false).await?;
            visit.await_output().await?;
            visit.interrupt().await?;
        }
        Scene::Death => {
            visit.prompt(ENDLESS, false).await?;
            visit.await_output().await?;
            kill_agents(trial).await.map_err(|error| model::Code::DockerFailed.error(error))?;
        }
        Scene::Sleep => visit.sleep().await?,
        Scene::RefusedRemoval => visit.try_to_remove().await?,
        Scene::Archive => visit.archive().await?,
        Scene::Unarchive => visit.unarchive().await?,
    }
    visit.await_idle().await?;
    visit.settle().await.map(drop)
}

async fn await_standby(trial: &Trial) -> model::Result<()> {
    let look = async || {
        let standbys = trial.rig.api.ask(pool::PATH, &pool::ListStandbys {}).await?;
        let is_ready = standbys.iter().any(|standby| standby.stage == pool::Stage::Ready);
        is_ready.then_some(()).ok_or_else(|| model::Code::Timeout.error("none is ready"))
    };
    trial.insist("a standby", &[], look).await
}

async fn kill_agents(trial: &Trial) -> Result<()> {
    for container in trial.rig.containers().await? {
        if let (Purpose::Agent, Some(session)) = (container.purpose, container.session) {
            trial.targets.borrow_mut().add(session, container.id.clone());
            trial.rig.docker.kill_container(&container.id, None::<KillContainerOptions>).await?;
        }
    }
    Ok(())
}
