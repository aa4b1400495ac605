//! A sample of memory: one listing from Docker, and the kernel's figures for what it lists.

use std::{
    path::Path,
    sync::{Arc, Mutex, PoisonError},
};

use berth_actors::{
    model::{Code, Result},
    ports::{Sample, Weight},
};
use bollard::query_parameters::ListContainersOptions;

use super::{
    cgroups::Cgroups,
    client::{self, Client},
    identity::Install,
};
use crate::workspace::mounts;

const PROC: &str = "/proc";

pub struct Scales(Arc<Mutex<Cgroups>>);

impl Scales {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Cgroups::mounted_in(Path::new(mounts::TABLE)))))
    }

    pub async fn sample(&self, client: &Client, install: Install<'_>) -> Result<Sample> {
        let options = ListContainersOptions { filters: Some(install.everything()), ..Default::default() };
        let api = client.api().await?;
        let listed = client::call("list containers", api.list_containers(Some(options))).await?;
        let running: Vec<_> = listed.into_iter().filter_map(|summary| install.holder(summary)).collect();
        let cgroups = self.0.clone();
        let read = move || {
            let mut cgroups = cgroups.lock().unwrap_or_else(PoisonError::into_inner);
            let weights = cgroups.weigh(&running.iter().map(|(id, _)| id.clone()).collect());
            let host = (cgroups.host(Path::new(PROC)))
                .map_err(|error| Code::Internal.error(format_args!("can't read {PROC}/meminfo: {error}")))?;
            let weigh =
                |(container, holder)| Weight { bytes: weights.get(&container).copied(), container, holder };
            Ok(Sample { host, containers: running.into_iter().map(weigh).collect() })
        };
        tokio::task::spawn_blocking(read).await.map_err(|error| Code::Internal.error(error))?
    }
}
