//! Listing, stopping and removing what a stack has in Docker.

use berth_actors::{
    model::{ContainerId, Result},
    ports::{ServiceState, ServiceView, Survey},
};
use bollard::{
    models::{ContainerSummary, ContainerSummaryStateEnum},
    query_parameters::{ListContainersOptions, ListImagesOptions, RemoveImageOptions},
};
use futures_util::future::try_join_all;

use super::DockerStack;
use crate::compose;
use crate::docker::{
    client::call,
    container::{CONFLICT, remove_container, stop_container},
    errors::{Failure, found},
    identity::{self, Role},
};

const SERVICE_NAME: &str = "com.docker.compose.service";

pub fn label<'a>(container: &'a ContainerSummary, key: &str) -> Option<&'a str> {
    container.labels.as_ref()?.get(key).map(String::as_str)
}

pub fn has_role(container: &ContainerSummary, role: Role) -> bool {
    container.labels.as_ref().is_some_and(|labels| identity::has_role(labels, role))
}

pub fn is_running(container: &ContainerSummary) -> bool {
    use ContainerSummaryStateEnum::*;
    matches!(container.state, Some(RUNNING | PAUSED | RESTARTING | STOPPING))
}

pub fn id(container: &ContainerSummary) -> &str {
    container.id.as_deref().unwrap_or_default()
}

pub fn service_name(container: &ContainerSummary) -> Option<&str> {
    label(container, SERVICE_NAME).filter(|_| has_role(container, Role::Service))
}

pub fn survey(containers: &[ContainerSummary], network: &str) -> Survey {
    let mut services: Vec<_> = containers.iter().filter_map(service).collect();
    services.sort_by(|one, other| (&one.name, &one.container).cmp(&(&other.name, &other.container)));
    let running = || containers.iter().filter(|container| is_running(container));
    let is_on_network = |container: &ContainerSummary| {
        container.host_config.as_ref().and_then(|config| config.network_mode.as_deref()) == Some(network)
    };
    let has_relay = running().any(|container| has_role(container, Role::Relay) && is_on_network(container));
    let agent = running().find(|container| container.labels.as_ref().is_some_and(identity::is_agent));
    Survey {
        services,
        supports: running().filter(|it| has_role(it, Role::Relay) || has_role(it, Role::Pin)).count(),
        stranded: agent
            .filter(|agent| has_relay && !is_on_network(agent))
            .map(|it| ContainerId(id(it).into())),
    }
}

/// A listing gives health and exit codes only in words, such as "Up 2 seconds (healthy)".
fn service(container: &ContainerSummary) -> Option<ServiceView> {
    let status = container.status.as_deref().unwrap_or_default();
    let remark = status.split(['(', ')']).nth(1).unwrap_or_default();
    let state = match (container.state?, remark) {
        (ContainerSummaryStateEnum::CREATED, _) => ServiceState::Created,
        (ContainerSummaryStateEnum::RESTARTING, _) => ServiceState::Restarting,
        _ if !is_running(container) => ServiceState::Exited,
        (_, "health: starting") => ServiceState::Starting,
        (_, "healthy") => ServiceState::Healthy,
        (_, "unhealthy") => ServiceState::Unhealthy,
        _ => ServiceState::Running,
    };
    Some(ServiceView {
        name: service_name(container)?.into(),
        state,
        exit_code: remark.parse().ok().filter(|_| state == ServiceState::Exited),
        image: container.image.clone().unwrap_or_default(),
        container: ContainerId(id(container).into()),
    })
}

/// What is in use stays for a later try.
pub fn unless_in_use<T>(reply: Result<T, Failure>) -> Result<()> {
    match found(reply) {
        Err(failure) if failure.status() != Some(CONFLICT) => Err(failure.into()),
        _ => Ok(()),
    }
}

impl DockerStack {
    /// The agent's too.
    pub(super) async fn containers(&self) -> Result<Vec<ContainerSummary>> {
        let filters = Some(self.setup.install().belongings(&self.session));
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        let mut listed =
            call("list containers", self.client.api().await?.list_containers(Some(options))).await?;
        // The name counts too: `docker commit` hands labels on to the user's own containers.
        listed
            .retain(|container| container.names.iter().flatten().any(|name| name.contains(&self.project())));
        Ok(listed)
    }

    pub(super) async fn stop_services(&self, containers: &[ContainerSummary]) -> Result<()> {
        let api = self.client.api().await?;
        let running = containers.iter().filter(|it| has_role(it, Role::Service) && is_running(it));
        try_join_all(running.map(|it| stop_container(&api, id(it), None))).await.map(drop)
    }

    pub(super) async fn remove(&self, containers: &[ContainerSummary], role: Role) -> Result<()> {
        let api = self.client.api().await?;
        let doomed = containers.iter().filter(|container| has_role(container, role));
        try_join_all(doomed.map(|container| remove_container(&api, id(container)))).await.map(drop)
    }

    /// Leaves nothing of the stack running.
    pub(super) async fn halt(&self) -> Result<()> {
        let containers = self.containers().await?;
        self.stop_services(&containers).await?;
        tokio::try_join!(self.remove(&containers, Role::Relay), self.remove(&containers, Role::Pin)).map(drop)
    }

    pub(super) async fn remove_built_images(&self) -> Result<()> {
        let api = self.client.api().await?;
        let filters = Some(self.setup.install().in_stack(&self.session, Role::Service));
        let options = ListImagesOptions { filters, ..Default::default() };
        let built = compose::built_image(&self.project(), "");
        let images = call("list images", api.list_images(Some(options))).await?;
        let is_ours = |tag: &String| tag.starts_with(&built) || tag.starts_with("<none>");
        for image in images.iter().filter(|image| image.repo_tags.iter().all(is_ours)) {
            let options = RemoveImageOptions { force: true, ..Default::default() };
            unless_in_use(call("remove an image", api.remove_image(&image.id, Some(options), None)).await)?;
        }
        Ok(())
    }
}
