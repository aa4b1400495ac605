use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ContainerPermit, GatewayPermit, Gateways, Sample, Stack, StackNetwork, StackPermit, Worker};
use crate::{
    chore::{Chore, Finished},
    model::{ContainerId, Exit, Generation, ImageId, Lease, ProgressSink, Result, SessionId, User},
    network::Network,
};

/// Where workers run and how they are reached. It sees only this installation's containers.
///
/// Any call may fail with `DockerUnavailable`. Every call but `image` and `events` has a deadline.
#[async_trait]
pub trait Engine: Send + Sync {
    /// Makes contact and agrees on an API version. Called again after every outage.
    async fn connect(&self) -> Result<EngineInfo>;

    /// News from the moment of this call on. It ends, or yields an error, when contact is lost.
    fn events(&self) -> BoxStream<'static, Result<EngineEvent>>;

    /// Every session's agent container, running or not.
    async fn list(&self) -> Result<Vec<Sighting>>;

    /// What the host and each running container use now.
    async fn memory(&self) -> Result<Sample>;

    /// The bytes in each session's volumes.
    async fn volume_sizes(&self) -> Result<Vec<(SessionId, u64)>>;

    /// The image that `name` means now, if the engine has it.
    async fn local_image(&self, name: &str, user: User) -> Result<Option<ImageId>>;

    /// The same, after importing or pulling it if it is absent.
    async fn image(&self, name: &str, user: User, progress: ProgressSink) -> Result<ImageId>;

    /// A digest that changes when a new container would get other files than one made before. It makes no
    /// call to the engine.
    async fn stamp_host_files(&self, files: HostFiles) -> Result<u64>;

    fn container(&self, permit: ContainerPermit) -> Arc<dyn Container>;

    fn gateways(&self, permit: GatewayPermit) -> Arc<dyn Gateways>;

    /// Every session that has a stack's container or network, and whether any of those containers runs.
    async fn list_stacks(&self) -> Result<BTreeMap<SessionId, bool>>;

    fn stack(&self, permit: StackPermit) -> Arc<dyn Stack>;
}

/// One session's agent container. Its name is fixed, so there is never more than one.
///
/// Everything here may be repeated: what is already so is no error.
#[async_trait]
pub trait Container: Send + Sync {
    /// Whatever has the container's name. One of another installation is an error.
    async fn inspect(&self) -> Result<Option<Sighting>>;

    /// Prepares the generation's run directory, and creates the container. If the name is taken, this
    /// fails with `DockerFailed` and leaves that container's worker undisturbed.
    async fn create(&self, spec: &ContainerSpec) -> Result<ContainerId>;

    async fn start(&self, id: &ContainerId) -> Result<()>;

    async fn stop(&self, id: &ContainerId, grace: Duration) -> Result<()>;

    /// Returns only once the container is gone.
    async fn remove(&self, id: &ContainerId) -> Result<()>;

    /// The last lines that it logged, which say why a worker did not come up.
    async fn last_words(&self, id: &ContainerId) -> Result<String>;

    /// Removes every other container and every network labelled as this session's.
    async fn remove_children(&self) -> Result<()>;

    /// Removes every volume labelled as this session's, once no container has it.
    async fn remove_volumes(&self) -> Result<()>;

    /// Deletes the spool and socket of every generation up to this one.
    async fn forget(&self, generation: Generation) -> Result<()>;

    /// Does a chore in the live worker if that can, and otherwise in a helper container, which is gone by
    /// the time this returns. It has a deadline, and a session's helpers never overlap. The chore's own
    /// failure, such as a merge that blocks a commit, is `WorkspaceUnavailable`.
    async fn chore(&self, site: &ChoreSite, chore: &Chore) -> Result<Finished>;

    /// Makes no call to the engine, so a worker stays within reach during an outage.
    fn worker(&self, generation: Generation) -> Arc<dyn Worker>;
}

#[derive(Debug, Clone, PartialEq)]
pub struct ContainerSpec {
    pub generation: Generation,
    /// As the user named it. The `host` image needs the host's programs mounted.
    pub image_name: String,
    pub image: ImageId,
    pub user: User,
    pub lease: Lease,
    pub memory: u64,
    /// Host paths to show read-only at the same place.
    pub mounts: Vec<PathBuf>,
    pub profile: String,
    pub network: Network,
    /// Without one, the container has no network interface but loopback, unless it is on the bridge.
    pub stack: Option<StackNetwork>,
    pub credentials: Option<PathBuf>,
    /// Agents' programs, which the `host` image takes from the host.
    pub programs: Vec<String>,
}

/// What a container mounts of the host's own files.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct HostFiles {
    pub paths: Vec<PathBuf>,
    /// Agents' programs, and with them all that the `host` image shows. `None` for any other image.
    pub programs: Option<Vec<String>>,
}

/// Where a chore is done, and as whom.
#[derive(Debug, Clone, PartialEq)]
pub struct ChoreSite {
    /// The generation whose worker is running, if one is.
    pub live: Option<Generation>,
    pub user: User,
    pub lease: Lease,
    /// For a helper container.
    pub memory: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EngineInfo {
    pub version: String,
    pub api_version: String,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Sighting {
    pub id: ContainerId,
    pub session: SessionId,
    pub generation: Generation,
    pub image: ImageId,
    pub liveness: Liveness,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Liveness {
    /// Never started.
    Created,
    /// Paused counts as running.
    Running,
    /// A listing doesn't tell how a container ended, so there the exit is `Vanished`.
    Exited(Exit),
}

#[derive(Debug, Clone, PartialEq)]
pub enum EngineEvent {
    /// Some name may now mean another image, or none.
    ImagesChanged,
    Died {
        session: SessionId,
        container: ContainerId,
    },
    /// The kernel killed a process, which need not be the worker.
    OutOfMemory {
        session: SessionId,
        container: ContainerId,
    },
}
