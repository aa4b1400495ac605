//! What a service has mounted: parts of the workspace, the session's volumes, memory, secrets and configs.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::ErrorKind,
    path::{Component, Path, PathBuf},
};

use berth_actors::model::Result;
use berth_actors::model::hex;
use rustix::fs::OFlags;
use sha2::{Digest, Sha256};

use super::{
    Bind, files,
    node::Node,
    reader::{Reader, Rule::*, Rules},
    service::{Draft, labels, unless},
};

const MOUNTS: usize = 100;
const RESERVED_TARGETS: [&str; 3] = ["/.berth", "/proc", "/sys"];
const SHARED: &str = "it could be one that others use; take this key out";
pub const OWN_NAMES: &str = "each session has one of its own";
/// Often mounted only to copy the host's time zone.
const TIME_ZONE: [&str; 3] = ["/etc/localtime", "/etc/timezone", "/usr/share/zoneinfo"];
const DRIVERS: &str = "a driver or its options can mount any path of the host";
const PROPAGATION: &str = "mounts don't propagate between a service and the host";

const VOLUME: Rules<()> = &[
    ("driver", Read(|_, _, node| unless(node, "local", DRIVERS))),
    ("labels", Read(labels)),
    ("name", Ignore(OWN_NAMES)),
    ("external", Refuse(SHARED)),
    ("driver_opts", Refuse(DRIVERS)),
];
const FILE: Rules<()> = &[
    ("file environment content", Skip),
    ("labels", Read(labels)),
    ("name", Ignore(OWN_NAMES)),
    ("external", Refuse(SHARED)),
    ("driver driver_opts template_driver", Refuse(DRIVERS)),
];
const BIND: Rules<()> = &[
    ("propagation", Read(|_, _, node| unless(node, "private rprivate", PROPAGATION))),
    // Relabelling would change the user's files.
    ("create_host_path selinux", Skip),
];

#[derive(Debug, Clone, PartialEq)]
pub enum Mount {
    Bind {
        source: PathBuf,
        read_only: bool,
    },
    /// One with no key gets one when the service is settled.
    Volume {
        key: Option<String>,
        read_only: bool,
        nocopy: bool,
    },
    Tmpfs {
        options: Vec<String>,
    },
    /// By its key in [`Declared::contents`].
    Content(String),
}

/// What one part of a project declares for another.
#[derive(Default)]
pub struct Declared {
    volumes: BTreeSet<String>,
    /// Secrets and configs, by kind and name.
    files: BTreeMap<String, Mount>,
    pub contents: BTreeMap<String, String>,
    /// A service, and a name that another calls it by.
    pub links: BTreeSet<(String, String)>,
}

impl Mount {
    pub fn volume(&self) -> Option<String> {
        if let Self::Volume { key, .. } = self { key.clone() } else { None }
    }
}

pub fn declare_volumes(reader: &mut Reader, all: &Node) -> Result<()> {
    for (name, node) in all.entries()? {
        reader.apply(VOLUME, &mut (), &node)?;
        reader.declared.volumes.insert(node.name(name)?);
    }
    Ok(())
}

pub fn declare_files(reader: &mut Reader, kind: &str, all: &Node) -> Result<()> {
    for (name, node) in all.entries()? {
        reader.apply(FILE, &mut (), &node)?;
        let key = format!("{kind}.{}", node.name(name)?);
        let mount = if let Some(file) = node.get("file") {
            bind(reader, &file, &file.text()?, true)?
        } else {
            let content = match node.read("environment", Node::text)? {
                Some(variable) => node.document.variables.get(&variable).cloned(),
                None => node.read("content", Node::text)?,
            };
            let content = (content.filter(|content| !content.is_empty()))
                .ok_or_else(|| node.refuse("it needs a file, content, or a variable that .env sets"))?;
            reader.spend(content.len()).map_err(|reason| node.refuse(reason))?;
            reader.declared.contents.insert(key.clone(), content);
            Mount::Content(key.clone())
        };
        reader.declared.files.insert(key, mount);
    }
    Ok(())
}

pub fn files(reader: &mut Reader, draft: &mut Draft, kind: &str, all: &Node) -> Result<()> {
    for node in all.items() {
        let mut source = node.clone();
        if node.value.is_object() {
            node.only("source target uid gid mode")?;
            source = node.require("source")?;
        }
        let name = source.text()?;
        let mount = (reader.declared.files.get(&format!("{kind}.{name}")).cloned()).ok_or_else(|| {
            source.refuse(format_args!("{name:?} is not under the top-level key \"{kind}s\""))
        })?;
        if let Mount::Bind { source: file, .. } = &mount {
            reader.files.insert(file.clone());
            files::open_without_links(reader.workspace, file, OFlags::PATH)
                .map_err(|error| source.refuse(format_args!("can't mount {file:?}: {error}")))?;
        }
        let target = node.read("target", Node::text)?.unwrap_or(name);
        let target = Path::new(if kind == "secret" { "/run/secrets" } else { "/" }).join(target);
        add(draft, &node, &target.to_string_lossy(), mount)?;
    }
    Ok(())
}

pub fn volumes(reader: &mut Reader, draft: &mut Draft, all: &Node) -> Result<()> {
    for node in all.items() {
        if is_time_zone(&node) {
            reader.ignore(&node, "a service sees none of the host's files; set TZ for a time zone");
            continue;
        }
        let (target, mount) =
            if node.value.is_object() { long(reader, &node)? } else { short(reader, &node)? };
        add(draft, &node, &target, mount)?;
    }
    Ok(())
}

fn is_time_zone(mount: &Node) -> bool {
    let short = mount.value.as_str().and_then(|text| text.split_once(':')).map(|(source, _)| source);
    let source = short.or(mount.value["source"].as_str());
    source.is_some_and(|source| TIME_ZONE.iter().any(|zone| Path::new(source).starts_with(zone)))
}

fn short(reader: &Reader, node: &Node) -> Result<(String, Mount)> {
    let text = node.text()?;
    let (source, target, options) = match text.split(':').collect::<Vec<_>>()[..] {
        [target] => (None, target, ""),
        [source, target] if !source.is_empty() => (Some(source), target, ""),
        [source, target, options] if !source.is_empty() => (Some(source), target, options),
        _ => return Err(node.refuse("write it like \"./src:/app/src\" or \"data:/data:ro\"")),
    };
    let (mut read_only, mut nocopy) = (false, false);
    for option in options.split(',') {
        match option {
            "ro" | "rw" => read_only = option == "ro",
            "nocopy" => nocopy = true,
            "" | "z" | "Z" | "cached" | "delegated" | "consistent" | "private" | "rprivate" => {}
            "shared" | "rshared" | "slave" | "rslave" => return Err(node.refuse(PROPAGATION)),
            _ => return Err(node.refuse(format_args!("there is no option {option:?}; use ro, rw or nocopy"))),
        }
    }
    let mount = match source {
        Some(path) if path.starts_with(['.', '/', '~']) => bind(reader, node, path, read_only)?,
        key => volume(reader, node, key.map(String::from), read_only, nocopy)?,
    };
    Ok((target.into(), mount))
}

fn long(reader: &mut Reader, node: &Node) -> Result<(String, Mount)> {
    node.only("type source target read_only consistency bind volume tmpfs")?;
    let read_only = node.read("read_only", Node::boolean)?.unwrap_or_default();
    let mount = match node.require("type")?.one_of("bind volume tmpfs")?.as_str() {
        "bind" => {
            node.read("bind", |options| reader.apply(BIND, &mut (), options))?;
            let source = node.require("source")?;
            bind(reader, &source, &source.text()?, read_only)?
        }
        "volume" => {
            let nocopy = node.read("volume", |options| {
                options.only("nocopy")?;
                options.read("nocopy", Node::boolean)
            })?;
            volume(reader, node, node.read("source", Node::text)?, read_only, nocopy == Some(Some(true)))?
        }
        _ => {
            let mut options = Vec::from_iter(read_only.then(|| "ro".to_owned()));
            if let Some(tmpfs) = node.get("tmpfs") {
                tmpfs.only("size mode")?;
                options.extend(tmpfs.read("size", Node::size)?.map(|size| format!("size={size}")));
                options.extend(tmpfs.read("mode", mode)?.map(|mode| format!("mode={mode:o}")));
            }
            Mount::Tmpfs { options }
        }
    };
    Ok((node.require("target")?.text()?, mount))
}

fn mode(node: &Node) -> Result<u32> {
    node.parse("a mode like 0755", |text| match text.strip_prefix('0') {
        Some(_) => u32::from_str_radix(text, 8).ok(),
        None => text.parse().ok(),
    })
}

pub fn tmpfs(_: &mut Reader, draft: &mut Draft, all: &Node) -> Result<()> {
    for node in all.items() {
        let text = node.text()?;
        let (target, options) = text.split_once(':').unwrap_or((&text, ""));
        let options: Vec<String> = options.split_terminator(',').map(String::from).collect();
        let allowed = |option: &str| match option.split_once('=') {
            Some((name, _)) => matches!(name, "size" | "mode" | "uid" | "gid"),
            None => matches!(option, "ro" | "rw" | "exec" | "noexec" | "nosuid" | "nodev" | "noatime"),
        };
        if let Some(option) = options.iter().find(|option| !allowed(option)) {
            return Err(
                node.refuse(format_args!("{option:?} is not allowed; use size, mode, uid, gid, ro or exec"))
            );
        }
        add(draft, &node, target, Mount::Tmpfs { options })?;
    }
    Ok(())
}

fn bind(reader: &Reader, node: &Node, written: &str, read_only: bool) -> Result<Mount> {
    if written.starts_with('/') && written.ends_with("/docker.sock") {
        return Err(node.refuse("Docker's socket is outside the workspace, and gives control of the host"));
    }
    let source = node.resolve(&node.document.directory, written)?;
    match files::open_without_links(reader.workspace, &source, OFlags::PATH) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(node.refuse(format_args!("can't mount {source:?}: {error}")))
        }
        _ => Ok(Mount::Bind { source, read_only }),
    }
}

fn volume(reader: &Reader, node: &Node, key: Option<String>, read_only: bool, nocopy: bool) -> Result<Mount> {
    match key {
        Some(key) if !reader.declared.volumes.contains(&key) => Err(node.refuse(format_args!(
            "{key:?} is not under the top-level key \"volumes\"; add it there, or begin a path with \"./\""
        ))),
        key => Ok(Mount::Volume { key, read_only, nocopy }),
    }
}

fn add(draft: &mut Draft, node: &Node, target: &str, mount: Mount) -> Result<()> {
    let path: PathBuf = Path::new(target).components().collect();
    let plain = path.is_absolute() && path.components().all(|part| part != Component::ParentDir);
    if !plain || path.parent().is_none() || target.contains(':') {
        return Err(node.refuse(format_args!("its target {target:?} must be a full path, like \"/app\"")));
    }
    if let Some(reserved) = RESERVED_TARGETS.iter().find(|reserved| path.starts_with(reserved)) {
        return Err(node.refuse(format_args!("nothing can be mounted in {reserved}")));
    }
    draft.settings.mounts.insert(path.to_string_lossy().into(), mount);
    if draft.settings.mounts.len() > MOUNTS {
        return Err(node.refuse(format_args!("a service can have at most {MOUNTS} mounts")));
    }
    Ok(())
}

/// The key of a volume that has no name.
pub fn anonymous_volume(service: &str, target: &str) -> String {
    let digest = Sha256::digest(format!("{service}:{target}"));
    let digits = hex(&digest[..6]);
    format!("anonymous-{digits}")
}

/// Takes out the binds, and names each anonymous volume so that it is labelled, packed and removed like
/// the others.
pub fn settle(service: &str, mounts: &mut BTreeMap<String, Mount>) -> Vec<Bind> {
    let mut binds = Vec::new();
    mounts.retain(|target, mount| {
        match mount {
            Mount::Bind { source, read_only } => {
                binds.push(Bind { source: source.clone(), target: target.clone(), read_only: *read_only });
                return false;
            }
            Mount::Volume { key: key @ None, .. } => *key = Some(anonymous_volume(service, target)),
            _ => {}
        }
        true
    });
    binds
}
