//! What the sessions' volumes take of Docker's disk.

use std::{collections::HashMap, time::Duration};

use berth_actors::model::{Code, Result, SessionId};
use bollard::{ClientVersion, query_parameters::ListVolumesOptions};
use serde::Deserialize;

use super::{
    client::{self, Client},
    identity::Install,
};

/// Later versions answer in another shape, the only one that bollard reads, which older engines lack.
const NEWEST_API: ClientVersion = ClientVersion { major_version: 1, minor_version: 44 };
const DEADLINE: Duration = Duration::from_secs(300);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Usage {
    volumes: Option<Vec<bollard::models::Volume>>,
}

pub async fn measure(client: &Client, install: Install<'_>) -> Result<Vec<(SessionId, u64)>> {
    let api = client.api().await?;
    let options = ListVolumesOptions { filters: Some(install.everything()) };
    let listed = client::call("list volumes", api.list_volumes(Some(options))).await?.volumes;
    let ours = listed.into_iter().flatten();
    let owners: HashMap<_, _> =
        ours.filter_map(|volume| Some((volume.name, install.session_of(&volume.labels)?))).collect();
    // The engine walks every volume that it has, whoever owns it.
    if owners.is_empty() {
        return Ok(Vec::new());
    }
    let version = if api.client_version() < NEWEST_API { api.client_version() } else { NEWEST_API };
    let http = reqwest::Client::builder().unix_socket(client::socket()?).timeout(DEADLINE);
    let asking = async {
        let response =
            http.build()?.get(format!("http://docker/v{version}/system/df?type=volume")).send().await?;
        anyhow::Ok(serde_json::from_slice::<Usage>(&response.error_for_status()?.bytes().await?)?)
    };
    let usage = asking.await.map_err(|error| {
        Code::DockerFailed.error(format_args!("Docker could not measure its volumes: {error}"))
    })?;
    let sizes = usage.volumes.into_iter().flatten().filter_map(|volume| {
        Some((owners.get(&volume.name)?.clone(), volume.usage_data?.size.try_into().ok()?))
    });
    Ok(sizes.collect())
}
