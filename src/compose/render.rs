//! The project as Compose gets it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use berth_actors::limits::CONTAINER_PIDS;
use serde_json::{Map, Value, json};

use super::{Bind, Build, Checked, Image, Service, mounts::Mount, staging};

/// A registry that can't exist, so that no built image is pulled, or takes the name of one that was.
pub const BUILT_IMAGES: &str = "berth.invalid/";
const CPU_PERIOD_MICROSECONDS: u64 = 100_000;
const SMALLEST_CPU_SHARE: f64 = 0.01;

/// Where a project runs, and within what.
pub struct Placement<'a> {
    pub project: &'a str,
    /// For each container, volume and built image.
    pub labels: BTreeMap<String, String>,
    /// It must exist.
    pub network: &'a str,
    /// The most that each service gets.
    pub memory: u64,
    pub cores: usize,
    /// Replaces what the file gives for the same names.
    pub environment: BTreeMap<String, String>,
    /// Paths in the workspace that stay read-only, however they are mounted.
    pub guarded: &'a [PathBuf],
    /// What Docker is to mount for a path in the workspace.
    pub source: &'a dyn Fn(&Path) -> PathBuf,
    /// See [`Checked::stage_builds`].
    pub builds: &'a Path,
}

pub fn built_image(project: &str, service: &str) -> String {
    format!("{BUILT_IMAGES}{project}:{service}")
}

/// For Compose's stdin, with nothing left to interpolate. Compose takes keys as they are.
pub fn encode(project: &Value) -> Vec<u8> {
    fn escaped(value: &Value) -> Value {
        match value {
            Value::String(text) => text.replace('$', "$$").into(),
            Value::Array(items) => items.iter().map(escaped).collect(),
            Value::Object(entries) => {
                entries.iter().map(|(key, value)| (key.clone(), escaped(value))).collect()
            }
            other => other.clone(),
        }
    }
    // Compose reads it as YAML, which forbids some characters that JSON allows and takes others for line ends.
    let mut text = String::new();
    for letter in escaped(project).to_string().chars() {
        match letter {
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
                text.push_str(&format!("\\u{:04x}", u32::from(letter)));
            }
            _ => text.push(letter),
        }
    }
    text.into()
}

impl Checked {
    /// Adds a notice for each service that asks to write where the guarded paths won't let it.
    pub fn note_guarded(&mut self, guarded: &[PathBuf]) {
        for (name, service) in &self.services {
            if service.guarded_binds(guarded) != service.binds {
                self.notices.push(format!(
                    "{name} gets each mount that shows .git read-only; to let it write, mount subdirectories, or open \
                     the session with --writable-git"
                ));
            }
        }
    }

    pub fn render(&self, placement: &Placement) -> Value {
        let services = self.services.iter().map(|(name, service)| (name, service.render(name, placement)));
        let volumes = (self.volumes.iter()).map(|key| {
            (key, json!({"name": format!("{}_{key}", placement.project), "labels": placement.labels}))
        });
        let configs = self.contents.iter().map(|(key, content)| (key, json!({"content": content})));
        json!({
            "name": placement.project,
            "services": services.collect::<Value>(),
            "networks": {"default": {"name": placement.network, "external": true}},
            "volumes": volumes.collect::<Value>(),
            "configs": configs.collect::<Value>(),
        })
    }
}

impl Service {
    fn render(&self, name: &str, placement: &Placement) -> Value {
        let (settings, limits) = (&self.settings, &self.settings.limits);
        let memory = limits.memory.unwrap_or(u64::MAX).min(placement.memory);
        let cpus = limits.cpus.unwrap_or(f64::MAX).min(placement.cores as f64).max(SMALLEST_CPU_SHARE);
        let mut environment = settings.env_files.clone();
        for (name, value) in &settings.environment {
            match value {
                Some(value) => environment.insert(name.clone(), value.clone()),
                None => environment.remove(name),
            };
        }
        environment.extend(placement.environment.clone());

        let mut service = json!({
            "init": true,
            "environment": environment,
            "depends_on": settings.depends_on,
            "labels": placement.labels,
            "networks": {"default": {"aliases": self.aliases}},
            "cap_drop": ["ALL"],
            "cap_add": settings.capabilities(),
            "security_opt": ["no-new-privileges:true"],
            "logging": {"driver": "json-file", "options": {"max-size": "1m", "max-file": "2"}},
            "mem_limit": memory.to_string(),
            "memswap_limit": memory.to_string(),
            "pids_limit": limits.pids.unwrap_or(i64::MAX).min(CONTAINER_PIDS),
            "cpu_period": CPU_PERIOD_MICROSECONDS,
            "cpu_quota": (cpus * CPU_PERIOD_MICROSECONDS as f64) as u64,
        });
        for (key, value) in settings.plain.clone().into_iter().chain(self.mounts(placement)) {
            service[key] = value;
        }
        if let Some(size) = limits.shared_memory {
            service["shm_size"] = size.min(memory).to_string().into();
        }
        match &self.image {
            Image::Named(image) => service["image"] = image.as_str().into(),
            Image::BuiltBy(builder) => {
                service["image"] = built_image(placement.project, builder).into();
                service["pull_policy"] = "never".into();
            }
            Image::Built(build) => {
                service["image"] = built_image(placement.project, name).into();
                service["pull_policy"] = "never".into();
                service["build"] = build.render(&placement.builds.join(name), placement);
            }
        }
        service
    }

    fn mounts(&self, placement: &Placement) -> Map<String, Value> {
        let bind = |bind: Bind| {
            json!({
                "type": "bind",
                "source": (placement.source)(&bind.source).to_string_lossy(),
                "target": bind.target,
                "read_only": bind.read_only,
                "bind": {"create_host_path": false},
            })
        };
        let mut volumes: Vec<Value> = self.guarded_binds(placement.guarded).into_iter().map(bind).collect();
        let (mut tmpfs, mut configs) = (Vec::new(), Vec::new());
        for (target, mount) in &self.settings.mounts {
            match mount {
                Mount::Volume { key, read_only, nocopy } => volumes.push(json!({
                    "type": "volume",
                    "source": key,
                    "target": target,
                    "read_only": read_only,
                    "volume": {"nocopy": nocopy},
                })),
                Mount::Tmpfs { options } if options.is_empty() => tmpfs.push(json!(target)),
                Mount::Tmpfs { options } => tmpfs.push(format!("{target}:{}", options.join(",")).into()),
                Mount::Content(key) => configs.push(json!({"source": key, "target": target})),
                Mount::Bind { .. } => {}
            }
        }
        let lists = [("volumes", volumes), ("tmpfs", tmpfs), ("configs", configs)];
        lists.into_iter().map(|(key, list)| (key.into(), list.into())).collect()
    }

    /// Its binds, with those that show any of a guarded path made read-only. A second mount over that path
    /// would not do: a link in the image or in another mount can make it land elsewhere.
    pub fn guarded_binds(&self, guarded: &[PathBuf]) -> Vec<Bind> {
        let mut binds = self.binds.clone();
        for Bind { source, read_only, .. } in &mut binds {
            *read_only |= guarded.iter().any(|path| source.starts_with(path) || path.starts_with(&source));
        }
        binds
    }
}

impl Build {
    fn render(&self, place: &Path, placement: &Placement) -> Value {
        let mut args = self.args.clone();
        // Otherwise `RUN --mount=type=cache` would share a directory with other sessions' builds.
        args.insert("BUILDKIT_CACHE_MOUNT_NS".into(), placement.project.into());
        json!({
            "context": place.join(staging::CONTEXT).to_string_lossy(),
            "dockerfile": place.join(staging::DOCKERFILE).to_string_lossy(),
            "args": args,
            "target": self.target.as_deref().unwrap_or_default(),
            "no_cache": self.no_cache,
            "labels": placement.labels,
        })
    }
}
