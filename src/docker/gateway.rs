//! The gateway containers.

use std::{
    io,
    sync::{Arc, Mutex, PoisonError},
};

use async_trait::async_trait;
use berth_actors::{
    limits::MIB,
    model::{Code, ImageId, ProgressSink, Result, User},
    ports::{GatewaySurvey, Gateways},
    settings::{HOST_IMAGE, Settings},
};
use bollard::{
    models::{ContainerCreateBody, HostConfig, RestartPolicy, RestartPolicyNameEnum},
    query_parameters::{CreateContainerOptions, ListContainersOptions, RemoveContainerOptions},
};
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::sync::watch;

use super::{
    Setup, blueprint,
    client::{Client, call},
    container::CONFLICT,
    errors::{Failure, found},
    images::Images,
    mounts::Mounts,
};
use crate::gateway::{self, Files};

const MEMORY: u64 = 1024 * MIB;
const THREADS: i64 = 64;

/// Keeps a write whose caller has gone from overtaking a later one.
static WRITING: Mutex<()> = Mutex::new(());

pub struct DockerGateways {
    pub setup: Arc<Setup>,
    pub client: Arc<Client>,
    pub images: Arc<Images>,
}

impl DockerGateways {
    async fn on_disk(&self, work: impl FnOnce(Files) -> io::Result<()> + Send + 'static) -> Result<()> {
        let files = Files::of(&self.setup.state);
        let task = tokio::task::spawn_blocking(move || {
            let _alone = WRITING.lock().unwrap_or_else(PoisonError::into_inner);
            work(files)
        });
        task.await.map_err(|error| Code::Internal.error(error))?.map_err(unwritable)
    }
}

pub fn unwritable(error: io::Error) -> berth_actors::model::Error {
    Code::WorkspaceUnavailable.error(format_args!(
        "can't write the gateway's files: {error}; check the state directory's permissions and free space"
    ))
}

#[async_trait]
impl Gateways for DockerGateways {
    async fn publish(&self, settings: watch::Receiver<Arc<Settings>>) -> Result<()> {
        self.on_disk(move |files| {
            let latest = settings.borrow().clone();
            files.publish(&latest)
        })
        .await
    }

    async fn want(&self, wanted: bool) -> Result<()> {
        let build = wanted.then(|| self.setup.build.clone());
        self.on_disk(move |files| files.want(build.as_deref())).await
    }

    fn changes(&self) -> BoxStream<'static, Result<()>> {
        super::events(&self.client, self.setup.install().gateways_and_clients(), ["start", "die"])
            .map_ok(drop)
            .boxed()
    }

    async fn survey(&self) -> Result<GatewaySurvey> {
        let (api, install) = (self.client.api().await?, self.setup.install());
        let list = |filters, limit| {
            let options =
                ListContainersOptions { all: true, filters: Some(filters), limit, ..Default::default() };
            call("list containers", api.list_containers(Some(options)))
        };
        let (gateways, clients) = tokio::try_join!(
            list(install.gateways(), None),
            list(install.running_gateway_clients(), Some(1))
        )?;
        Ok(GatewaySurvey {
            gateways: gateways.into_iter().filter_map(|summary| install.listed_gateway(summary)).collect(),
            has_clients: !clients.is_empty(),
        })
    }

    async fn launch(&self) -> Result<()> {
        let user = self.setup.daemon_user.unprivileged();
        let image = self.images.obtain(HOST_IMAGE, user, &ProgressSink::default()).await?;
        self.on_disk(move |files| files.hand_socket_dir_to(user)).await?;
        let (api, name) = (self.client.api().await?, self.setup.install().gateway_name(&self.setup.build));
        let options = CreateContainerOptions { name: Some(name.clone()), ..Default::default() };
        let create = api.create_container(Some(options), body(&self.setup, &image, user)?);
        call("create the gateway", create).await.map_err(Failure::into_launch_error)?;
        call("start the gateway", api.start_container(&name, None))
            .await
            .map(drop)
            .map_err(Failure::into_launch_error)
    }

    async fn remove(&self, build: &str) -> Result<()> {
        let (api, name) = (self.client.api().await?, self.setup.install().gateway_name(build));
        match found(
            call("remove a gateway", api.remove_container(&name, None::<RemoveContainerOptions>)).await,
        ) {
            // It runs again, or is being removed already.
            Err(failure) if failure.status() != Some(CONFLICT) => Err(failure.into()),
            _ => Ok(()),
        }
    }
}

/// The `host` image with nothing of the host mounted into it is empty.
fn body(setup: &Setup, image: &ImageId, user: User) -> Result<ContainerCreateBody> {
    Ok(ContainerCreateBody {
        image: Some(image.to_string()),
        labels: Some(setup.install().gateway_labels(&setup.build)),
        user: Some(format!("{}:{}", user.uid, user.gid)),
        entrypoint: Some(gateway::command_line(&setup.build)),
        host_config: Some(HostConfig {
            network_mode: Some("host".into()),
            readonly_rootfs: Some(true),
            // For a crash while the daemon is down. One that has drained exits with 0.
            restart_policy: Some(RestartPolicy {
                name: Some(RestartPolicyNameEnum::ON_FAILURE),
                ..Default::default()
            }),
            pids_limit: Some(THREADS),
            ..blueprint::confinement(MEMORY, Mounts::of_gateway(setup)?.list, blueprint::cores())
        }),
        ..Default::default()
    })
}
