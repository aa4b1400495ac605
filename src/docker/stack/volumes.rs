//! A stack's named volumes, as the helper that packs or unpacks a session sees them.

use std::{collections::BTreeSet, path::Path};

use berth_actors::{
    chore::Chore,
    model::{Code, Result, SessionId},
};
use bollard::{
    Docker,
    models::{Mount, MountType, MountVolumeOptions},
    query_parameters::ListVolumesOptions,
};

use crate::{
    chores,
    docker::{
        Setup,
        client::call,
        identity::{Filters, Role},
    },
    layout::{ARCHIVE_FILE, inside},
    workspace,
};

pub async fn list(api: &Docker, filters: Filters) -> Result<Vec<String>> {
    let listed = call("list volumes", api.list_volumes(Some(ListVolumesOptions { filters: Some(filters) })));
    Ok(listed.await?.volumes.into_iter().flatten().map(|volume| volume.name).collect())
}

/// Docker creates a volume that is missing. An archive has only the keys, so it can move to another
/// installation.
pub async fn for_chore(
    setup: &Setup,
    api: &Docker,
    session: &SessionId,
    chore: &Chore,
) -> Result<Vec<Mount>> {
    let (install, file) = (setup.install(), setup.state.archive(session).join(ARCHIVE_FILE));
    let project = install.container_name(session);
    let prefix = format!("{project}_");
    let keys: BTreeSet<String> = match chore {
        Chore::Pack => {
            let names = list(api, install.in_stack(session, Role::Service)).await?;
            names.iter().filter_map(|name| name.strip_prefix(&prefix)).map(Into::into).collect()
        }
        Chore::Unpack => {
            workspace::blocking(move || {
                chores::packed_volumes(&file).map_err(|error| {
                    Code::WorkspaceUnavailable.error(format_args!(
                    "can't unpack the session, so its archive is kept: it is damaged, and should be restored \
                         from a backup: {error}"
                ))
                })
            })
            .await?
        }
        _ => return Ok(Vec::new()),
    };
    let mount = |key: String| {
        let mut labels = install.stack_labels(session, Role::Service);
        labels.insert("com.docker.compose.project".into(), project.clone());
        labels.insert("com.docker.compose.volume".into(), key.clone());
        Mount {
            typ: Some(MountType::VOLUME),
            source: Some(format!("{prefix}{key}")),
            target: Some(Path::new(inside::PARTS).join(chores::VOLUMES).join(key).display().to_string()),
            read_only: Some(*chore == Chore::Pack),
            volume_options: Some(MountVolumeOptions {
                no_copy: Some(true),
                labels: Some(labels),
                ..Default::default()
            }),
            ..Default::default()
        }
    };
    Ok(keys.into_iter().map(mount).collect())
}
