//! From a checked Compose file to running services.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use berth_actors::{
    model::{Code, ProgressSink, Result, hex},
    network::Network,
    ports::{Launched, Project, StackSite},
};
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{
    DockerStack,
    binds::{Binds, Source, Sources},
    containers::service_name,
    pins::Pins,
    program::{Compose, Lock},
    support::RELAY_HOST,
};
use crate::{
    compose::{self, Bind, Checked, Placement},
    docker::{blueprint, container::on_disk, identity::Role, images},
    gateway::relay,
    layout::inside,
};

pub const BUILDS: &str = "builds";
const EPOCH: &str = "berth.epoch";
/// Each takes a container.
const DIRECTORIES: usize = 32;

/// The paths that an image has Docker make.
#[derive(Clone)]
struct ImagePaths {
    volumes: Vec<String>,
    working_dir: String,
}

/// By service.
type Declared = BTreeMap<String, ImagePaths>;

#[derive(Clone)]
pub struct DockerProject {
    stack: DockerStack,
    site: StackSite,
    checked: Checked,
    /// As the check renders it, with each bind's source as a path in the workspace.
    model: Value,
    binds: BTreeMap<String, Vec<Bind>>,
    digest: String,
}

/// Every name that a service goes by.
pub fn hosts(checked: &Checked) -> impl Iterator<Item = String> {
    checked.services.iter().flat_map(|(name, service)| service.aliases.iter().chain([name])).cloned()
}

/// Compose takes each proxy variable that is absent from the Docker config of the daemon's user, password
/// and all.
fn withhold_docker_proxies(variables: &mut Value, nothing: Value) {
    let names = ["HTTP", "HTTPS", "FTP", "ALL", "NO"].map(|kind| format!("{kind}_PROXY"));
    for name in names.into_iter().flat_map(|name| [name.to_lowercase(), name]) {
        if variables[&name].is_null() {
            variables[&name] = nothing.clone();
        }
    }
}

/// The relay knows a neighbour whose name has no dot. Listing those too would change every service
/// whenever one is added.
fn proxy_variables(site: &StackSite, checked: &Checked) -> BTreeMap<String, String> {
    if site.profile.network == Network::Bridge {
        return BTreeMap::new();
    }
    let direct: Vec<_> = hosts(checked).filter(|host| host.contains('.')).collect();
    let lines = relay::environment(RELAY_HOST, &direct).into_iter();
    lines.filter_map(|line| line.split_once('=').map(|(name, value)| (name.into(), value.into()))).collect()
}

fn entries(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn mount_targets(service: &Value) -> impl Iterator<Item = &Path> {
    let mounts = entries(&service["volumes"]).chain(entries(&service["configs"]));
    let tmpfs = entries(&service["tmpfs"]).filter_map(|it| it.as_str()?.split(':').next());
    mounts.filter_map(|mount| mount["target"].as_str()).chain(tmpfs).map(Path::new)
}

impl DockerProject {
    /// Blocks.
    pub fn new(stack: DockerStack, site: StackSite, mut checked: Checked) -> Result<Self> {
        let disk = Binds::new(&stack, &site);
        let git = PathBuf::from(".git");
        let guards_git = site.lease.borrowed().is_some_and(|it| it.has_git && !it.writable_git);
        let guarded = if guards_git && disk.open(&git)?.is_some() { vec![git] } else { Vec::new() };
        checked.note_guarded(&guarded);
        let model = checked.render(&Placement {
            project: &stack.project(),
            labels: stack.labels(Role::Service).into_iter().collect(),
            network: &stack.network_name(&site),
            memory: site.memory,
            cores: blueprint::cores(),
            environment: proxy_variables(&site, &checked),
            guarded: &guarded,
            source: &Path::to_owned,
            builds: &stack.path(BUILDS),
        });
        let binds = checked.services.iter().map(|(name, it)| (name.clone(), it.guarded_binds(&guarded)));
        let mut project = Self { binds: binds.collect(), stack, site, checked, model, digest: String::new() };

        let (sources, _) = project.examine()?;
        if sources.values().filter(|&&source| source != Source::File).count() > DIRECTORIES {
            return Err(Code::LimitExceeded.error(format_args!(
                "the services mount more than {DIRECTORIES} different directories; mount a parent of some"
            )));
        }
        for point in project.mount_points(&BTreeMap::new()) {
            if disk.open(&point)?.is_none() {
                disk.maker(&point)?;
            }
        }
        project.digest = project.digest_with(&sources);
        Ok(project)
    }

    fn disk(&self) -> Binds {
        Binds::new(&self.stack, &self.site)
    }

    fn paths(&self) -> BTreeSet<&Path> {
        self.binds.values().flatten().map(|bind| bind.source.as_path()).collect()
    }

    fn examine(&self) -> Result<(Sources, Vec<File>)> {
        self.disk().examine(self.paths().into_iter())
    }

    fn digest_with(&self, sources: &Sources) -> String {
        let all = json!([self.model, sources, self.stack.relay_purpose(&self.site)]);
        hex(&Sha256::digest(all.to_string())[..16])
    }

    /// The paths in the workspace at which Docker would create something, to mount on it or to work in it.
    fn mount_points(&self, declared: &Declared) -> Vec<PathBuf> {
        let mut points = Vec::new();
        for (name, binds) in &self.binds {
            let service = &self.model["services"][name];
            let image = declared.get(name);
            let volumes = image.into_iter().flat_map(|it| &it.volumes);
            let targets: Vec<_> = mount_targets(service).chain(volumes.map(Path::new)).collect();
            let parents = targets.iter().filter_map(|&target| Some((target, target.parent()?)));
            let working_dir = service["working_dir"].as_str().or(image.map(|it| it.working_dir.as_str()));
            let working_dir = working_dir.map(Path::new).map(|path| (path, path));
            for (target, within) in parents.chain(working_dir) {
                let nearest = within.ancestors().find(|ancestor| targets.contains(ancestor));
                if let Some(bind) = binds.iter().find(|bind| Some(Path::new(&bind.target)) == nearest) {
                    points.extend(target.strip_prefix(&bind.target).map(|rest| bind.source.join(rest)));
                }
            }
        }
        points
    }

    async fn build_images(&self, compose: &Compose, lock: &Lock) -> Result<()> {
        let mut services = serde_json::Map::new();
        for name in self.binds.keys() {
            let service = &self.model["services"][name];
            if let Some(mut build) = service.get("build").cloned() {
                withhold_docker_proxies(&mut build["args"], "".into());
                services.insert(name.clone(), json!({"image": service["image"], "build": build}));
            }
        }
        if services.is_empty() {
            return Ok(());
        }
        // A copy goes on after its caller has gone, and a second one could lead it through a link.
        let (alone, Self { stack, site, checked, .. }) = (lock.share()?, self.clone());
        on_disk(move || {
            let _alone = alone;
            checked.stage_builds(&stack.workspace(&site), &stack.path(BUILDS))
        })
        .await?;
        compose.run(&self.stack, lock, &["build"], &json!({ "services": services })).await
    }

    /// Pulls the images that are absent.
    async fn read_images(&self) -> Result<Declared> {
        let (api, progress) = (&self.stack.client.api().await?, &ProgressSink::default());
        let declared = self.binds.keys().cloned().map(|name| async move {
            let image = self.model["services"][&name]["image"].as_str().unwrap_or_default();
            let image = self.stack.images.obtain(image, self.site.user, progress).await?;
            let volumes = images::volumes(api, &image).await?;
            images::working_dir(api, &image)
                .await
                .map(|working_dir| (name, ImagePaths { volumes, working_dir }))
        });
        let declared: Vec<_> = declared.collect();
        Ok(try_join_all(declared).await?.into_iter().collect())
    }

    /// Docker's own would have no label, so they would be left out of an archive and left behind by `rm`.
    fn name_declared_volumes(&self, model: &mut Value, declared: &Declared) {
        let (project, labels) = (self.stack.project(), self.stack.labels(Role::Service));
        for (name, image) in declared {
            let mut taken: BTreeSet<_> = mount_targets(&self.model["services"][name]).collect();
            for target in image.volumes.iter().filter(|it| it.starts_with('/')) {
                if !taken.insert(Path::new(target)) {
                    continue;
                }
                let key = compose::anonymous_volume(name, target);
                model["volumes"][&key] = json!({"name": format!("{project}_{key}"), "labels": labels});
                if let Some(mounts) = model["services"][name]["volumes"].as_array_mut() {
                    mounts.push(json!({"type": "volume", "source": key, "target": target}));
                }
            }
        }
    }

    /// Blocks. Makes what is missing.
    fn furnish(&self, pins: &Pins, declared: &Declared) -> Result<(Sources, Vec<File>)> {
        let disk = self.disk();
        for (path, source) in self.examine()?.0 {
            match source {
                Source::Directory(inode) if pins.contains_key(&inode) => {}
                Source::File => {}
                Source::Directory(_) | Source::Missing => disk.make_directory(&path)?,
            }
        }
        let is_file = |target: &Path, (sources, _): &(Sources, _)| {
            let mut files =
                self.binds.values().flatten().filter(|bind| sources[&bind.source] == Source::File);
            files.any(|bind| Path::new(&bind.target).file_name() == target.file_name())
        };
        let found = self.examine()?;
        for point in self.mount_points(declared) {
            // Docker makes the empty file that a file is mounted on.
            if self.site.lease.borrowed().is_some() || !is_file(&point, &found) {
                disk.make_directory(&point)?;
            }
        }
        Ok(found)
    }

    /// What Compose gets, in which no path leads into the workspace.
    fn render(&self, sources: &Sources, pins: &Pins, notices: &mut Vec<String>) -> Result<Value> {
        let (mut model, disk) = (self.model.clone(), self.disk());
        let mut used = serde_json::Map::new();
        for (name, binds) in &self.binds {
            let service = &mut model["services"][name];
            let mut mounts: Vec<_> =
                entries(&service["volumes"]).filter(|it| it["type"] != "bind").cloned().collect();
            let mut can_write = false;
            for Bind { source, target, read_only } in binds {
                let pin = match sources[source] {
                    Source::Directory(inode) => pins.get(&inode),
                    Source::Missing => None,
                    Source::File => {
                        mounts.push(read_only_bind(&disk.copy_of(source), target));
                        notices.extend((!read_only).then(|| {
                            format!("{name} gets {source:?} read-only; to let it write, mount the file's directory")
                        }));
                        continue;
                    }
                };
                let pin = pin.ok_or_else(|| {
                    Code::ContainerRefused
                        .error(format_args!("{source:?} was removed while it was being mounted"))
                })?;
                used.insert(pin.clone(), json!({"name": pin, "external": true}));
                mounts.push(json!({
                    "type": "volume",
                    "source": pin,
                    "target": target,
                    "read_only": read_only,
                    "volume": {"nocopy": true},
                }));
                can_write |= !read_only;
            }
            mounts.push(read_only_bind(&self.stack.setup.state.current_binary(), inside::BINARY));
            service["volumes"] = mounts.into();
            if let Some(keys) = service.as_object_mut() {
                keys.remove("build");
            }
            withhold_docker_proxies(&mut service["environment"], Value::Null);
            service["labels"][EPOCH] = self.site.epoch.to_string().into();
            if self.site.profile.network != Network::Bridge {
                service["dns"] = json!([blueprint::NO_NAME_SERVER]);
            }
            // Root could leave files there that their owner can't change, or that run as root.
            if let Some(borrowed) = self.site.lease.borrowed().filter(|_| can_write) {
                let owner = format!("{}:{}", borrowed.owner.uid, borrowed.owner.gid);
                notices
                    .push(format!("{name} runs as {owner}, the owner of the directory that it can write to"));
                service["user"] = owner.into();
                service["cap_add"] = json!([]);
            }
        }
        used.into_iter().for_each(|(name, volume)| model["volumes"][name] = volume);
        Ok(model)
    }

    async fn remove_dropped_services(&self) -> Result<()> {
        let mut containers = self.stack.containers().await?;
        containers.retain(|it| service_name(it).is_some_and(|name| !self.binds.contains_key(name)));
        self.stack.stop_services(&containers).await?;
        self.stack.remove(&containers, Role::Service).await
    }
}

fn read_only_bind(source: &Path, target: &str) -> Value {
    json!({"type": "bind", "source": source, "target": target, "read_only": true, "bind": {"create_host_path": false}})
}

#[async_trait]
impl Project for DockerProject {
    fn digest(&self) -> &str {
        &self.digest
    }

    async fn up(&self) -> Result<Launched> {
        let Self { stack, site, .. } = self;
        let (compose, lock) = (Compose::find().await?, stack.lock().await?);
        stack.ensure_network(site).await?;
        stack.ensure_relay(site, &stack.containers().await?).await?;

        self.build_images(&compose, &lock).await?;
        let (declared, mut pins) = (self.read_images().await?, stack.held_pins().await?);
        let (project, held, paths) = (self.clone(), pins.clone(), declared.clone());
        let (sources, _open) = on_disk(move || project.furnish(&held, &paths)).await?;
        let directories = sources.iter().filter_map(|(path, source)| match source {
            Source::Directory(inode) => Some((*inode, path.as_path())),
            _ => None,
        });
        let mut directories: BTreeMap<_, _> = directories.collect();
        pins.retain(|inode, _| directories.remove(inode).is_some());
        pins.extend(stack.pin(&stack.workspace(site), directories).await?);
        self.disk().remember(&sources).map_err(|error| blueprint::unwritable(&stack.path(""), error))?;

        let mut notices = self.checked.notices.clone();
        let mut model = self.render(&sources, &pins, &mut notices)?;
        self.name_declared_volumes(&mut model, &declared);
        self.remove_dropped_services().await?;
        let mut failure = None;
        if !self.binds.is_empty() {
            failure = compose.run(stack, &lock, &["up", "--detach"], &model).await.err();
        }
        // After a failure, services that were not replaced may still need their old pins.
        if failure.is_none() {
            stack.release_pins_but(&pins.values().collect::<Vec<_>>()).await?;
        }
        Ok(Launched {
            digest: self.digest_with(&sources),
            notices,
            failure: failure.map(|error| error.message),
        })
    }
}
