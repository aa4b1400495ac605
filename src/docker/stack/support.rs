//! The small containers of Berth's own that a stack has: its relay, and one for each pin.

use berth_actors::{
    limits::MIB,
    model::{Code, ProgressSink, Result, User},
    network::Network,
    ports::{StackSite, Worker},
    settings::HOST_IMAGE,
};
use bollard::{
    models::{ContainerCreateBody, ContainerSummary, HostConfig, Mount},
    query_parameters::CreateContainerOptions,
};

use super::{
    DockerStack,
    containers::{has_role, is_running, label},
};
use crate::{
    docker::{
        blueprint,
        client::{DEADLINE, call},
        container::{on_disk, remove_container},
        errors::Failure,
        gateway::unwritable,
        identity::{GATEWAY_CLIENT, Role},
        mounts::Mounts,
    },
    gateway::Files,
    link::{self, WorkerLink},
    stack_support, workspace,
};

/// The relay's directory.
pub const RELAY: &str = "relay";
/// What services call the relay.
pub const RELAY_HOST: &str = "berth-relay";
const PURPOSE: &str = "berth.purpose";
const MEMORY: u64 = 128 * MIB;
const THREADS: i64 = 16;

impl DockerStack {
    fn support_user(&self) -> User {
        self.setup.daemon_user.unprivileged()
    }

    /// The `host` image with nothing of the host mounted into it is empty.
    pub(super) async fn support(
        &self,
        role: Role,
        entrypoint: Vec<String>,
        mounts: Vec<Mount>,
    ) -> Result<ContainerCreateBody> {
        let user = self.support_user();
        Ok(ContainerCreateBody {
            image: Some(self.images.obtain(HOST_IMAGE, user, &ProgressSink::default()).await?.to_string()),
            labels: Some(self.labels(role)),
            user: Some(format!("{}:{}", user.uid, user.gid)),
            entrypoint: Some(entrypoint),
            network_disabled: Some(true),
            host_config: Some(HostConfig {
                readonly_rootfs: Some(true),
                pids_limit: Some(THREADS),
                ..blueprint::confinement(MEMORY, mounts, blueprint::cores())
            }),
            ..Default::default()
        })
    }

    pub(super) async fn launch(&self, name: &str, body: ContainerCreateBody) -> Result<()> {
        let api = self.client.api().await?;
        let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        let create = call("create a container", api.create_container(Some(options), body));
        create.await.map_err(Failure::into_launch_error)?;
        let started = call("start a container", api.start_container(name, None)).await;
        started.map(drop).map_err(Failure::into_launch_error)
    }

    /// All that a relay is made from, but for the build: one of an earlier build goes on serving.
    pub(super) fn relay_purpose(&self, site: &StackSite) -> String {
        let command = stack_support::relay_command(&site.profile.network, &site.profile_name);
        format!("{} {} {}", site.epoch, self.network_name(site), command.join(" "))
    }

    pub(super) async fn ensure_relay(&self, site: &StackSite, containers: &[ContainerSummary]) -> Result<()> {
        let purpose = self.relay_purpose(site);
        let fits = |it: &ContainerSummary| is_running(it) && label(it, PURPOSE) == Some(&purpose);
        if containers.iter().any(|container| has_role(container, Role::Relay) && fits(container)) {
            return Ok(());
        }
        // Compose puts a number after each service's name, so none can have this one.
        let name = format!("{}-{RELAY}", self.project());
        remove_container(&self.client.api().await?, &name).await?;

        let (stack, place) = (self.clone(), site.clone());
        let mounts = on_disk(move || stack.furnish_relay(&place)).await?;
        let command = stack_support::relay_command(&site.profile.network, &site.profile_name);
        let mut body = self.support(Role::Relay, command, mounts).await?;
        blueprint::attach(&mut body, &self.network_name(site), RELAY_HOST, &site.profile.network);
        let labels = body.labels.get_or_insert_default();
        labels.insert(PURPOSE.into(), purpose);
        if let Network::Allow(_) = site.profile.network {
            labels.insert(GATEWAY_CLIENT.0.into(), GATEWAY_CLIENT.1.into());
        }
        self.launch(&name, body).await?;
        match tokio::time::timeout(DEADLINE, WorkerLink::new(self.path(RELAY)).ready()).await {
            Ok(ready) => ready.map(drop),
            Err(_) => {
                Err(Code::DockerFailed.error(format_args!("the relay is silent; see `docker logs {name}`")))
            }
        }
    }

    /// Blocks.
    fn furnish_relay(&self, site: &StackSite) -> Result<Vec<Mount>> {
        let run = self.path(RELAY);
        workspace::remove_under(&self.path(""), &run)?;
        workspace::make_container_dir(&run, self.support_user(), self.setup.daemon_user)
            .and_then(|()| link::prepare(&run))
            .map_err(|error| blueprint::unwritable(&run, error))?;
        let has_gateway = matches!(site.profile.network, Network::Allow(_));
        if has_gateway {
            Files::of(&self.setup.state).issue_pass(&self.session, &site.profile_name).map_err(unwritable)?;
        }
        Ok(Mounts::of_relay(&self.setup, &self.session, &run, has_gateway)?.list)
    }
}
