//! One session's agent container.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use berth_actors::{
    chore::{Chore, Finished},
    model::{Code, ContainerId, Generation, Result, SessionId},
    ports::{ChoreSite, Container, ContainerSpec, Sighting, Worker},
    settings::HOST_IMAGE,
};
use bollard::{
    Docker,
    query_parameters::{
        CreateContainerOptions, ListContainersOptions, ListNetworksOptions, LogsOptions,
        RemoveContainerOptions, RemoveVolumeOptions, StopContainerOptions,
    },
};
use futures_util::{TryStreamExt, future};
use tokio::time::Instant;

use super::{
    Setup, blueprint,
    client::{Client, DEADLINE, call, call_within},
    errors::{Failure, found, one_line},
    helper::Helpers,
    identity, images, mounts,
};
use crate::{chaos::crash, chores, gateway::Files, link::WorkerLink, workspace};

pub const CONFLICT: u16 = 409;
const LAST_LINES: usize = 5;
const REMOVAL_RETRY: Duration = Duration::from_millis(25);

pub struct DockerContainer {
    setup: Arc<Setup>,
    client: Arc<Client>,
    helpers: Arc<Helpers>,
    session: SessionId,
}

impl DockerContainer {
    pub fn new(setup: Arc<Setup>, client: Arc<Client>, helpers: Arc<Helpers>, session: SessionId) -> Self {
        Self { setup, client, helpers, session }
    }

    fn name(&self) -> String {
        self.setup.install().container_name(&self.session)
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Setup, &SessionId) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (setup, session) = (self.setup.clone(), self.session.clone());
        on_disk(move || work(&setup, &session)).await
    }
}

#[async_trait]
impl Container for DockerContainer {
    async fn inspect(&self) -> Result<Option<Sighting>> {
        let (api, name) = (self.client.api().await?, self.name());
        let details = found(call("inspect the container", api.inspect_container(&name, None)).await)?;
        let foreign = || {
            Code::ContainerRefused.error(format_args!(
                "the container {name} was not made by this installation of Berth: rename or remove it"
            ))
        };
        details.map(|details| self.setup.install().inspected(details).ok_or_else(foreign)).transpose()
    }

    async fn create(&self, spec: &ContainerSpec) -> Result<ContainerId> {
        let api = self.client.api().await?;
        if spec.lease.borrowed().is_some() && spec.image_name != HOST_IMAGE {
            mounts::refuse_volumes_in_workspace(
                &spec.image_name,
                &images::volumes(&api, &spec.image).await?,
            )?;
        }
        let spec = spec.clone();
        let body = self.on_disk(move |setup, session| blueprint::prepare(setup, session, &spec)).await?;
        let options = CreateContainerOptions { name: Some(self.name()), ..Default::default() };
        let created = call("create the container", api.create_container(Some(options), body))
            .await
            .map_err(Failure::into_launch_error)?;
        for warning in created.warnings {
            tracing::warn!(session = %self.session, "Docker warns: {warning}");
        }
        Ok(ContainerId(created.id))
    }

    async fn start(&self, id: &ContainerId) -> Result<()> {
        let api = self.client.api().await?;
        let started = call("start the container", api.start_container(id.as_str(), None)).await;
        started.map(drop).map_err(Failure::into_launch_error)
    }

    async fn stop(&self, id: &ContainerId, grace: Duration) -> Result<()> {
        stop_container(&self.client.api().await?, id.as_str(), Some(grace)).await
    }

    async fn remove(&self, id: &ContainerId) -> Result<()> {
        remove_container(&self.client.api().await?, id.as_str()).await
    }

    async fn last_words(&self, id: &ContainerId) -> Result<String> {
        let api = self.client.api().await?;
        let options =
            LogsOptions { stdout: true, stderr: true, tail: LAST_LINES.to_string(), ..Default::default() };
        let lines = api.logs(id.as_str(), Some(options)).map_ok(|line| one_line(&line.to_string()));
        let lines = lines.try_filter(|line| future::ready(!line.is_empty())).try_collect::<Vec<_>>();
        Ok(found(call("read the container's log", lines).await)?.unwrap_or_default().join("; "))
    }

    async fn remove_children(&self) -> Result<()> {
        self.on_disk(|setup, session| {
            Files::of(&setup.state).revoke_pass(session).map_err(super::gateway::unwritable)
        })
        .await?;
        let api = self.client.api().await?;
        let filters = || Some(self.setup.install().belongings(&self.session));
        let containers = ListContainersOptions { all: true, filters: filters(), ..Default::default() };
        let (containers, networks) = tokio::try_join!(
            call("list containers", api.list_containers(Some(containers))),
            call("list networks", api.list_networks(Some(ListNetworksOptions { filters: filters() }))),
        )?;

        // Containers go first, because they hold on to the rest.
        let children = containers
            .iter()
            .filter(|container| !container.labels.as_ref().is_some_and(identity::is_agent))
            .filter_map(|container| container.id.as_deref());
        for child in children {
            remove_container(&api, child).await?;
        }
        for network in networks.into_iter().filter_map(|network| network.id) {
            found(call("remove a network", api.remove_network(&network)).await)?;
        }
        Ok(())
    }

    async fn remove_volumes(&self) -> Result<()> {
        let api = self.client.api().await?;
        for name in super::stack::volumes::list(&api, self.setup.install().belongings(&self.session)).await? {
            found(call("remove a volume", api.remove_volume(&name, None::<RemoveVolumeOptions>)).await)?;
        }
        Ok(())
    }

    async fn forget(&self, generation: Generation) -> Result<()> {
        self.on_disk(move |setup, session| {
            crash::around("disk: remove spools", || workspace::remove_runs(&setup.state, session, generation))
        })
        .await
    }

    async fn chore(&self, site: &ChoreSite, chore: &Chore) -> Result<Finished> {
        let Self { setup, helpers, session, .. } = self;
        let work = async {
            if let Some(generation) = site.live.filter(|_| !chores::needs_root(chore))
                && let worker = WorkerLink::new(setup.state.run(session, generation))
                && let Some(result) = worker.chore(&setup.build, session, chore).await
            {
                return result;
            }
            helpers.run(session, site, chore).await
        };
        let deadline = chores::deadline(chore);
        let point = crash::Point::before(|| Some(format!("chore: {}", crash::variant(chore, "chore"))));
        let finished = tokio::time::timeout(deadline, work).await;
        point.after();
        finished.unwrap_or_else(|_| {
            Err(Code::WorkspaceUnavailable.error(format_args!(
                "work on the session's files did not end in {}: look for a git filter that hangs, or a stalled disk",
                humantime::format_duration(deadline)
            )))
        })
    }

    fn worker(&self, generation: Generation) -> Arc<dyn Worker> {
        Arc::new(WorkerLink::new(self.setup.state.run(&self.session, generation)))
    }
}

/// Does blocking work on a session's files, with a deadline.
pub async fn on_disk<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    match tokio::time::timeout(DEADLINE, tokio::task::spawn_blocking(work)).await {
        Ok(finished) => finished.map_err(|error| Code::Internal.error(error))?,
        Err(_) => {
            Err(Code::Timeout.error("the session's files don't respond: check the disk that holds them"))
        }
    }
}

/// With no `grace` the container's own applies, which must be well under the usual deadline.
pub async fn stop_container(api: &Docker, id: &str, grace: Option<Duration>) -> Result<()> {
    let options = StopContainerOptions { t: grace.map(|it| it.as_secs_f64().ceil() as i32), signal: None };
    let request = api.stop_container(id, Some(options));
    let deadline = DEADLINE.saturating_add(grace.unwrap_or_default());
    match found(call_within(deadline, "stop the container", request).await) {
        // A conflict means that it is already down, or on its way out.
        Err(failure) if failure.status() != Some(CONFLICT) => Err(failure.into()),
        _ => Ok(()),
    }
}

pub async fn remove_container(api: &Docker, id: &str) -> Result<()> {
    let give_up = Instant::now() + DEADLINE;
    loop {
        let options = RemoveContainerOptions { force: true, v: true, link: false };
        match found(call("remove the container", api.remove_container(id, Some(options))).await) {
            // Another removal is under way. Asking again, unlike waiting, also covers its failure.
            Err(failure) if failure.status() == Some(CONFLICT) && Instant::now() < give_up => {
                tokio::time::sleep(REMOVAL_RETRY).await;
            }
            reply => return Ok(reply.map(drop)?),
        }
    }
}
