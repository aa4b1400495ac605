//! One path from whatever Docker has to a container whose worker is ready.

use std::{sync::Arc, time::Duration};

use tokio::sync::Notify;

use super::Up;
use crate::{
    engine::FetchImage,
    model::{Code, ContainerId, Generation, Result, RunningContainer, SessionRecord},
    ports::{Container, ContainerSpec, Liveness, Sighting, StackNetwork},
    runtime::Origin,
    world::World,
};

const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];
const READY_WITHIN: Duration = Duration::from_secs(30);
const STOP_GRACE: Duration = Duration::from_secs(5);
/// In case the event that tells of a death during the start is missed.
const LOOK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
enum Approach {
    Await,
    StartAndAwait,
    Replace,
}

fn approach(found: &Sighting, wanted: Generation) -> Approach {
    match found.liveness {
        Liveness::Running if found.generation >= wanted => Approach::Await,
        Liveness::Created if found.generation == wanted => Approach::StartAndAwait,
        _ => Approach::Replace,
    }
}

pub(super) struct Start {
    pub world: Arc<World>,
    pub handle: Arc<dyn Container>,
    pub news: Arc<Notify>,
    pub origin: Origin,
    pub record: Arc<SessionRecord>,
    pub stack: Option<StackNetwork>,
}

impl Start {
    pub async fn run(self) -> Result<Up> {
        for delay in RETRY_DELAYS {
            match self.attempt().await {
                Err(error) if error.is_transient() => {
                    tracing::warn!(session = %self.record.id, cause = %error, "a container did not start");
                    tokio::time::sleep(delay).await;
                }
                result => return result,
            }
        }
        self.attempt().await
    }

    async fn attempt(&self) -> Result<Up> {
        let wanted = self.record.generation;
        let Some(found) = self.handle.inspect().await? else { return self.create().await };
        match approach(&found, wanted) {
            Approach::Await => {}
            Approach::StartAndAwait => match self.handle.start(&found.id).await {
                // It may mount the binary of an earlier build, which is gone.
                Err(error) if error.code == Code::ContainerRefused => return self.replace(&found).await,
                started => started?,
            },
            Approach::Replace => return self.replace(&found).await,
        }
        self.await_worker(found.generation, RunningContainer { id: found.id, image: found.image }).await
    }

    async fn replace(&self, found: &Sighting) -> Result<Up> {
        destroy(&*self.handle, found).await?;
        self.create().await
    }

    async fn create(&self) -> Result<Up> {
        let SessionRecord { spec, generation, lease, .. } = &*self.record;
        let settings = self.world.settings();
        let profile = settings.profile(&spec.profile)?;
        let fetch = FetchImage { name: spec.image.clone(), user: spec.user };
        let image = self.world.engine.call_as(fetch, self.origin.clone()).await?;
        // An earlier try may have left a socket and a spool. It never ran a turn.
        self.handle.forget(*generation).await?;
        let spec = ContainerSpec {
            generation: *generation,
            image_name: spec.image.clone(),
            image: image.clone(),
            user: spec.user,
            lease: lease.clone(),
            profile: spec.profile.clone(),
            network: profile.network.clone(),
            stack: self.stack.clone(),
            memory: settings.memory_for(profile, &self.world.host),
            mounts: profile.mounts.clone(),
            credentials: profile.credentials.clone(),
            programs: settings.programs(spec.agent.as_deref()),
        };
        let id = self.handle.create(&spec).await?;
        self.handle.start(&id).await?;
        self.await_worker(*generation, RunningContainer { id, image }).await
    }

    async fn await_worker(&self, generation: Generation, container: RunningContainer) -> Result<Up> {
        let worker = self.handle.worker(generation);
        let problem = tokio::select! {
            biased;
            ready = worker.ready() => {
                let has_repo_config = ready?.has_repo_config == Some(true);
                return Ok(Up { generation, container, has_repo_config });
            }
            problem = self.death_of(&container.id) => problem,
            () = tokio::time::sleep(READY_WITHIN) => format!("its worker was not ready within {READY_WITHIN:?}"),
        };
        let last_words = self.handle.last_words(&container.id).await.unwrap_or_default();
        // A container from after the record may be in mid-turn, however slow it is to answer.
        if generation == self.record.generation {
            self.handle.stop(&container.id, STOP_GRACE).await?;
            self.handle.remove(&container.id).await?;
        }
        let said = last_words.trim().lines().last().map(|line| format!(": {line}")).unwrap_or_default();
        Err(Code::DockerFailed.error(format_args!("the container did not come up; {problem}{said}")))
    }

    async fn death_of(&self, id: &ContainerId) -> String {
        loop {
            let _ = tokio::time::timeout(LOOK_INTERVAL, self.news.notified()).await;
            let Ok(sighting) = self.handle.inspect().await else { continue };
            match sighting.filter(|sighting| sighting.id == *id).map(|sighting| sighting.liveness) {
                Some(Liveness::Exited(exit)) => return exit.to_string(),
                None => return "it was removed".into(),
                Some(_) => {}
            }
        }
    }
}

pub(super) async fn destroy(handle: &dyn Container, found: &Sighting) -> Result<()> {
    if found.liveness == Liveness::Running {
        handle.stop(&found.id, STOP_GRACE).await?;
    }
    handle.remove(&found.id).await
}

pub(super) async fn destroy_up_to(handle: &dyn Container, generation: Generation) -> Result<()> {
    match handle.inspect().await? {
        Some(found) if found.generation <= generation => destroy(handle, &found).await,
        _ => Ok(()),
    }
}

pub(super) async fn vacate(handle: &dyn Container) -> Result<()> {
    destroy_up_to(handle, Generation::MAX).await?;
    handle.remove_children().await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Exit, ImageId, SessionId};

    #[test]
    fn only_a_live_container_that_is_not_outdated_is_kept() {
        let found = |generation, liveness| Sighting {
            id: ContainerId("c".into()),
            session: SessionId::from_random(1),
            generation,
            image: ImageId("i".into()),
            liveness,
        };
        assert_eq!(approach(&found(2, Liveness::Running), 2), Approach::Await);
        assert_eq!(approach(&found(3, Liveness::Running), 2), Approach::Await);
        assert_eq!(approach(&found(2, Liveness::Created), 2), Approach::StartAndAwait);
        assert_eq!(approach(&found(1, Liveness::Running), 2), Approach::Replace);
        assert_eq!(approach(&found(1, Liveness::Created), 2), Approach::Replace);
        assert_eq!(approach(&found(2, Liveness::Exited(Exit::Vanished)), 2), Approach::Replace);
    }
}
