//! Shows services a directory of the workspace without ever letting Docker resolve its path for them.
//!
//! Docker resolves a bind's path, as root, at every start of a container, and the agent or a service could
//! have made it a symlink by then. But it mounts a volume only once for as long as any container has it:
//!
//! 1. A new volume's device is a link, in Berth's own directory, to the path.
//! 2. A container of Berth's mounts the volume, and reports whether it is the very inode that was checked.
//!    It then keeps running, and so keeps that mount.
//! 3. The link is deleted. Without that container the volume can't be mounted at all.
//! 4. Only then does any service learn the volume's name.

use std::{collections::BTreeMap, fs, os::unix::fs::symlink, path::Path};

use berth_actors::{
    limits,
    model::{Code, Result},
};
use bollard::{
    models::{ContainerSummary, Mount, MountType, MountVolumeOptions, VolumeCreateRequest},
    query_parameters::{LogsOptions, RemoveVolumeOptions},
};
use futures_util::{TryStreamExt, future::try_join_all};

use super::{
    DockerStack,
    containers::{has_role, id, is_running, label, unless_in_use},
    volumes,
};
use crate::{
    docker::{
        blueprint::unwritable, client::call, container::on_disk, errors::found, identity::Role,
        mounts::Mounts,
    },
    stack_support::{self, HELD, Inode},
    workspace,
};

const LINKS: &str = "links";
const INODE: &str = "berth.inode";
const VOLUME: &str = "berth.volume";

/// The volume that shows each directory.
pub type Pins = BTreeMap<Inode, String>;

impl DockerStack {
    async fn delete_links(&self) -> Result<()> {
        let (base, links) = (self.path(""), self.path(LINKS));
        on_disk(move || workspace::remove_under(&base, &links)).await
    }

    /// Those that earlier runs made, and that still hold.
    pub(super) async fn held_pins(&self) -> Result<Pins> {
        // A run that was cut short may have left one.
        self.delete_links().await?;
        let mut pins = Pins::new();
        for holder in self.containers().await?.iter().filter(|it| has_role(it, Role::Pin) && is_running(it)) {
            let inode = label(holder, INODE).and_then(|inode| inode.parse().ok());
            if let Some((inode, volume)) = inode.zip(label(holder, VOLUME))
                && self.holds(id(holder)).await?
            {
                pins.insert(inode, volume.into());
            }
        }
        Ok(pins)
    }

    /// The caller keeps each directory open, so that no other can get its inode's number meanwhile.
    pub(super) async fn pin(&self, workspace: &Path, wanted: BTreeMap<Inode, &Path>) -> Result<Pins> {
        let pins = wanted.into_iter().map(|(inode, path)| self.pin_one(workspace, path, inode));
        let pins = try_join_all(pins).await;
        self.delete_links().await?;
        Ok(pins?.into_iter().collect())
    }

    async fn pin_one(&self, workspace: &Path, path: &Path, inode: Inode) -> Result<(Inode, String)> {
        let key = limits::random_key();
        let (name, link) = (format!("{}-pin{key}", self.project()), self.path(LINKS).join(key));
        fs::create_dir_all(self.path(LINKS))
            .and_then(|()| symlink(workspace.join(path), &link))
            .map_err(|error| unwritable(&link, error))?;
        let options = [("type", "none"), ("o", "bind"), ("device", &link.to_string_lossy())];
        let volume = VolumeCreateRequest {
            name: Some(name.clone()),
            driver: Some("local".into()),
            driver_opts: Some(options.map(|(key, value)| (key.into(), value.into())).into()),
            labels: Some(self.labels(Role::Pin)),
            ..Default::default()
        };
        call("create a volume", self.client.api().await?.create_volume(volume)).await?;

        let mut mounts = Mounts::of_binary(&self.setup)?.list;
        mounts.push(Mount {
            typ: Some(MountType::VOLUME),
            source: Some(name.clone()),
            target: Some(stack_support::HELD_AT.into()),
            read_only: Some(true),
            volume_options: Some(MountVolumeOptions { no_copy: Some(true), ..Default::default() }),
            ..Default::default()
        });
        let mut body = self.support(Role::Pin, stack_support::hold_command(inode), mounts).await?;
        let labels = [(INODE.into(), inode.to_string()), (VOLUME.into(), name.clone())];
        body.labels.get_or_insert_default().extend(labels);
        self.launch(&name, body).await?;
        if self.holds(&name).await? {
            return Ok((inode, name));
        }
        Err(Code::ContainerRefused.error(format_args!("{path:?} was replaced while it was being mounted")))
    }

    /// Waits for the holder's one line.
    async fn holds(&self, holder: &str) -> Result<bool> {
        let options = LogsOptions { follow: true, stdout: true, ..Default::default() };
        let mut lines = self.client.api().await?.logs(holder, Some(options));
        let line = found(call("read a container's log", lines.try_next()).await)?.flatten();
        Ok(line.is_some_and(|line| line.to_string().trim() == HELD))
    }

    pub(super) async fn release_pins_but(&self, kept: &[&String]) -> Result<()> {
        let is_kept = |holder: &ContainerSummary| kept.iter().any(|it| label(holder, VOLUME) == Some(it));
        let mut containers = self.containers().await?;
        containers.retain(|container| !is_kept(container));
        self.remove(&containers, Role::Pin).await?;
        self.remove_unused_pins().await
    }

    pub(super) async fn remove_unused_pins(&self) -> Result<()> {
        let api = self.client.api().await?;
        for name in volumes::list(&api, self.setup.install().in_stack(&self.session, Role::Pin)).await? {
            unless_in_use(
                call("remove a volume", api.remove_volume(&name, None::<RemoveVolumeOptions>)).await,
            )?;
        }
        Ok(())
    }
}
