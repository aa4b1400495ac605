//! Docker as the engine that workers run on.

mod blueprint;
mod cgroups;
mod client;
mod container;
mod credentials;
pub(crate) mod doctor;
mod errors;
mod gateway;
mod helper;
mod host_agent;
mod host_files;
mod host_image;
mod identity;
mod images;
mod labelled;
mod memory;
mod mounts;
pub(crate) mod reference;
mod stack;
mod volume_sizes;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use berth_actors::{
    model::{Code, ImageId, ProgressSink, Result, SessionId, User},
    ports::{
        Container, ContainerPermit, Engine, EngineEvent, EngineInfo, GatewayPermit, Gateways, HostFiles,
        Sample, Sighting, Stack, StackPermit,
    },
};
use bollard::{
    models::EventMessage,
    query_parameters::{EventsOptions, ListContainersOptions},
};
use futures_util::{
    StreamExt, TryStreamExt, future,
    stream::{self, BoxStream},
};
use jiff::Timestamp;

use self::{client::Client, container::DockerContainer, helper::Helpers, identity::Install, images::Images};
pub(crate) use self::{
    container::remove_container,
    labelled::{Labelled, Purpose},
};
use crate::layout::StateDir;

#[derive(Debug, Clone)]
pub struct Setup {
    pub state: StateDir,
    /// Sixteen hex digits that tell this state directory's containers from all others.
    pub install: String,
    pub build: String,
    pub worker_binary: PathBuf,
    pub daemon_user: User,
}

impl Setup {
    fn install(&self) -> Install<'_> {
        Install(&self.install)
    }
}

pub struct DockerEngine {
    setup: Arc<Setup>,
    client: Arc<Client>,
    images: Arc<Images>,
    helpers: Arc<Helpers>,
    scales: memory::Scales,
}

/// Whether this process can use Docker, and if not, why.
pub async fn check() -> Result<EngineInfo> {
    Client::default().connect().await
}

/// For whoever looks at an installation from outside: the engine and its socket.
pub(crate) async fn connect() -> Result<(bollard::Docker, PathBuf)> {
    Ok((Client::default().api().await?, client::socket()?.into()))
}

pub(crate) fn everything_of(install: &str) -> identity::Filters {
    Install(install).everything()
}

impl DockerEngine {
    /// Makes no contact, so Docker may be down.
    pub fn new(setup: Setup) -> Self {
        let client = Arc::new(Client::default());
        let (setup, images) = (Arc::new(setup), Arc::new(Images::new(client.clone())));
        let helpers = Arc::new(Helpers::new(setup.clone(), client.clone(), images.clone()));
        Self { setup, client, images, helpers, scales: memory::Scales::new() }
    }
}

#[async_trait]
impl Engine for DockerEngine {
    async fn connect(&self) -> Result<EngineInfo> {
        self.client.connect().await.inspect(|_| self.helpers.clear_up_soon())
    }

    fn events(&self) -> BoxStream<'static, Result<EngineEvent>> {
        let setup = self.setup.clone();
        let agents = events(&self.client, setup.install().agents(), ["die", "oom"])
            .try_filter_map(move |message| future::ok(setup.install().event(message)));
        let naming = ["tag", "untag", "delete", "pull", "load", "import"];
        let images = subscribe(&self.client, "image", identity::Filters::new(), &naming)
            .map_ok(|_| EngineEvent::ImagesChanged);
        // Contact is lost as soon as either ends.
        let until_closed = |news: BoxStream<'static, _>| news.map(Some).chain(stream::iter([None]));
        stream::select(until_closed(agents.boxed()), until_closed(images.boxed()))
            .scan((), |(), news| future::ready(news))
            .boxed()
    }

    async fn list(&self) -> Result<Vec<Sighting>> {
        let install = self.setup.install();
        let options =
            ListContainersOptions { all: true, filters: Some(install.agents()), ..Default::default() };
        let api = self.client.api().await?;
        let listed = client::call("list containers", api.list_containers(Some(options))).await?;
        Ok(listed.into_iter().filter_map(|summary| install.listed(summary)).collect())
    }

    async fn volume_sizes(&self) -> Result<Vec<(berth_actors::model::SessionId, u64)>> {
        volume_sizes::measure(&self.client, self.setup.install()).await
    }

    async fn memory(&self) -> Result<Sample> {
        self.scales.sample(&self.client, self.setup.install()).await
    }

    async fn local_image(&self, name: &str, user: User) -> Result<Option<ImageId>> {
        self.images.find(name, user).await
    }

    async fn image(&self, name: &str, user: User, progress: ProgressSink) -> Result<ImageId> {
        self.images.obtain(name, user, &progress).await
    }

    async fn stamp_host_files(&self, files: HostFiles) -> Result<u64> {
        let setup = self.setup.clone();
        container::on_disk(move || Ok(host_files::stamp(&setup, files))).await
    }

    fn gateways(&self, _: GatewayPermit) -> Arc<dyn Gateways> {
        let (setup, client, images) = (self.setup.clone(), self.client.clone(), self.images.clone());
        Arc::new(gateway::DockerGateways { setup, client, images })
    }

    async fn list_stacks(&self) -> Result<BTreeMap<SessionId, bool>> {
        stack::list(&self.setup, &self.client).await
    }

    fn stack(&self, permit: StackPermit) -> Arc<dyn Stack> {
        let (setup, client, images) = (self.setup.clone(), self.client.clone(), self.images.clone());
        Arc::new(stack::DockerStack { setup, client, images, session: permit.session().clone() })
    }

    fn container(&self, permit: ContainerPermit) -> Arc<dyn Container> {
        Arc::new(DockerContainer::new(
            self.setup.clone(),
            self.client.clone(),
            self.helpers.clone(),
            permit.session().clone(),
        ))
    }
}

/// What happens to the containers that match, from now on.
fn events(
    client: &Arc<Client>,
    filters: identity::Filters,
    actions: [&str; 2],
) -> BoxStream<'static, Result<EventMessage>> {
    subscribe(client, "container", filters, &actions)
}

fn subscribe(
    client: &Arc<Client>,
    subject: &str,
    mut filters: identity::Filters,
    actions: &[&str],
) -> BoxStream<'static, Result<EventMessage>> {
    // The request goes out at the first poll, so the engine must replay what happened until then.
    let now = Timestamp::now();
    let since = format!("{}.{:09}", now.as_second(), now.subsec_nanosecond());
    filters.insert("type".into(), vec![subject.into()]);
    filters.insert("event".into(), actions.iter().map(ToString::to_string).collect());
    let options = EventsOptions { since: Some(since), until: None, filters: Some(filters) };

    let client = client.clone();
    let subscribe =
        async move { client.api().await.map(|api| api.events(Some(options)).map_err(lost_events)) };
    stream::once(subscribe).try_flatten().boxed()
}

fn lost_events(error: bollard::errors::Error) -> berth_actors::model::Error {
    Code::DockerUnavailable.error(errors::Failure::new("report events", error).into_error())
}
