//! One session's stack: its services, which Compose runs, and the network, relay and pins that Berth adds.
//!
//! ```text
//! sessions/<id>/stack/     only the daemon's user may enter
//!   compose.log            Compose's output, and the lock that it holds for as long as it lives
//!   project/               empty: Compose's project directory
//!   relay/                 the relay's socket
//!   files/ links/          see `binds` and `pins`
//! ```

mod binds;
mod containers;
mod logs;
mod loopback;
mod network;
mod pins;
pub(super) mod program;
mod project;
mod support;
pub(super) mod volumes;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use berth_actors::{
    model::{Code, Result, SessionId},
    ports::{Connection, LogLine, LogRequest, Reading, Stack, StackNetwork, StackSite, Survey, Worker},
    protocol::Upstream,
};
use bollard::query_parameters::{ListContainersOptions, ListNetworksOptions};
use futures_util::stream::BoxStream;

use super::{
    Setup,
    client::{Client, call},
    container::on_disk,
    identity::{self, Role},
    images::Images,
};
use crate::{compose, config, link::WorkerLink, workspace};

#[derive(Clone)]
pub struct DockerStack {
    pub setup: Arc<Setup>,
    pub client: Arc<Client>,
    pub images: Arc<Images>,
    pub session: SessionId,
}

/// Every session that has a stack's container or network, and whether any of those containers runs.
pub async fn list(setup: &Setup, client: &Client) -> Result<BTreeMap<SessionId, bool>> {
    let (api, filters) = (client.api().await?, Some(setup.install().stacks()));
    let containers = ListContainersOptions { all: true, filters: filters.clone(), ..Default::default() };
    let (containers, networks) = tokio::try_join!(
        call("list containers", api.list_containers(Some(containers))),
        call("list networks", api.list_networks(Some(ListNetworksOptions { filters }))),
    )?;
    let networks = networks.into_iter().map(|network| (network.labels, false));
    let containers = containers.into_iter().map(|found| (containers::is_running(&found), found.labels));
    let mut stacks = BTreeMap::new();
    for (labels, is_running) in networks.chain(containers.map(|(is_running, labels)| (labels, is_running))) {
        if let Some(session) = labels.as_ref().and_then(identity::session_of) {
            *stacks.entry(session).or_default() |= is_running;
        }
    }
    Ok(stacks)
}

impl DockerStack {
    /// Compose's name for it, which begins the name of each thing in it.
    fn project(&self) -> String {
        self.setup.install().container_name(&self.session)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.setup.state.stack(&self.session).join(name)
    }

    fn workspace(&self, site: &StackSite) -> PathBuf {
        site.lease.root(&self.setup.state.workspaces())
    }

    fn labels(&self, role: Role) -> identity::Labels {
        self.setup.install().stack_labels(&self.session, role)
    }

    /// Comes before anything is made in Docker, so a session without the directory has nothing there.
    async fn make_directory(&self) -> Result<()> {
        let (path, user) = (self.path("project"), self.setup.daemon_user);
        on_disk(move || {
            workspace::make_container_dir(&path, user, user)
                .map_err(|error| super::blueprint::unwritable(&path, error))
        })
        .await
    }

    /// Blocks. `None` if the workspace names no Compose file.
    fn check(&self, site: &StackSite) -> Result<Option<Result<compose::Checked>>> {
        let (root, allowed) = (self.workspace(site), compose::Allowed { build: site.profile.compose_build });
        Ok(config::read_repo_config(&root)?.compose.map(|file| compose::check(&root, &file, &allowed)))
    }
}

#[async_trait]
impl Stack for DockerStack {
    async fn network(&self, site: &StackSite) -> Result<Option<StackNetwork>> {
        let (stack, place) = (self.clone(), site.clone());
        let hosts = match on_disk(move || Ok(stack.check(&place).unwrap_or_default())).await? {
            None if !site.is_up => return Ok(None),
            Some(Ok(checked)) => project::hosts(&checked).collect(),
            _ => Vec::new(),
        };
        self.make_directory().await?;
        Ok(Some(StackNetwork { name: self.ensure_network(site).await?, hosts }))
    }

    async fn read(&self, site: &StackSite) -> Result<Reading> {
        let (stack, site) = (self.clone(), site.clone());
        on_disk(move || {
            Ok(match stack.check(&site) {
                Err(error) => Reading::Unknown(error.message),
                Ok(None) => Reading::Unnamed,
                Ok(Some(checked)) => checked
                    .and_then(|checked| project::DockerProject::new(stack, site, checked))
                    .map_or_else(|error| Reading::Refused(error.message), |it| Reading::Ready(Arc::new(it))),
            })
        })
        .await
    }

    async fn survey(&self, site: &StackSite) -> Result<Survey> {
        Ok(containers::survey(&self.containers().await?, &self.network_name(site)))
    }

    async fn stop(&self) -> Result<()> {
        let _alone = self.lock().await?;
        self.halt().await
    }

    async fn dismantle(&self, thorough: bool) -> Result<()> {
        let path = self.path("");
        let has_directory = on_disk(move || Ok(path.is_dir())).await?;
        if !has_directory && !thorough {
            return Ok(());
        }
        let _alone = if has_directory { Some(self.lock().await?) } else { None };
        self.halt().await?;
        self.remove(&self.containers().await?, Role::Service).await?;
        self.remove_unused_pins().await?;
        self.remove_networks().await?;
        self.remove_built_images().await?;
        let (base, unneeded) = (self.path(""), [binds::COPIES, project::BUILDS].map(|name| self.path(name)));
        on_disk(move || unneeded.iter().try_for_each(|path| workspace::remove_under(&base, path))).await
    }

    async fn connect(&self, service: &str, port: u16) -> Result<Connection> {
        let upstream = Upstream { host: Some(service.into()), port };
        match WorkerLink::new(self.path(support::RELAY)).connect_tunnel(&upstream).await {
            Err(error) if error.code == Code::UpstreamUnavailable => {
                self.connect_from_inside(service, port).await
            }
            Err(error) if error.code == Code::WorkerUnavailable => {
                Err(Code::UpstreamUnavailable.error("the services are not up"))
            }
            result => result,
        }
    }

    async fn logs(&self, request: LogRequest) -> Result<BoxStream<'static, Result<LogLine>>> {
        logs::open(self.clone(), request).await
    }
}
