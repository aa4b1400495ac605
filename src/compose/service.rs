//! The allow-list for a service.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use berth_actors::{model::Result, suggest::hint};
use serde_json::{Map, Value, json};

use super::{
    Port, build, environment,
    interpolate::Variables,
    limits::{self, Limits},
    mounts::{self, Mount},
    network,
    node::Node,
    project::parent,
    reader::{Reader, Rule::*, Rules},
    render::BUILT_IMAGES,
};
use crate::docker::reference::Reference;

/// What an image's entrypoint needs to set up its data and then stop being root.
const CAPABILITIES: [&str; 9] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "KILL",
    "NET_BIND_SERVICE",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];
const EXTENDS_DEPTH: usize = 10;
const LONGEST_STOP: Duration = Duration::from_secs(30);
const SHORTEST_CHECK: Duration = Duration::from_millis(100);
const LONGEST_CHECK: Duration = Duration::from_hours(24);

pub const PRIVILEGE: &str = "a service gets no privilege beyond its container";
pub const DEVICES: &str = "a service gets none of the host's devices";
const NAMESPACES: &str = "a service shares no namespace with the host or another container";
const SHARED_IMAGES: &str = "it could replace an image that other sessions use";

const RULES: Rules<Draft> = &[
    ("image", Read(image)),
    ("build", Read(build::read)),
    ("command", Read(|_, draft, node| draft.set("command", command(node)?))),
    ("entrypoint", Read(|_, draft, node| draft.set("entrypoint", command(node)?))),
    ("user", Read(|_, draft, node| draft.set("user", node.text()?))),
    (
        "group_add",
        Read(|_, draft, node| {
            draft.set("group_add", BTreeSet::from_iter(node.texts()?).into_iter().collect::<Value>())
        }),
    ),
    ("working_dir", Read(|_, draft, node| draft.set("working_dir", node.text()?))),
    ("domainname", Read(|_, draft, node| draft.set("domainname", node.text()?))),
    ("stop_signal", Read(|_, draft, node| draft.set("stop_signal", node.text()?))),
    ("init", Read(|_, draft, node| draft.set("init", node.boolean()?))),
    ("read_only", Read(|_, draft, node| draft.set("read_only", node.boolean()?))),
    ("stdin_open", Read(|_, draft, node| draft.set("stdin_open", node.boolean()?))),
    ("tty", Read(|_, draft, node| draft.set("tty", node.boolean()?))),
    ("restart", Read(restart)),
    (
        "stop_grace_period",
        Read(|_, draft, node| draft.set("stop_grace_period", millis(node.duration()?.min(LONGEST_STOP)))),
    ),
    ("healthcheck", Read(healthcheck)),
    ("depends_on", Read(depends_on)),
    ("environment", Read(environment::variables)),
    ("env_file", Read(environment::files)),
    ("volumes", Read(mounts::volumes)),
    ("tmpfs", Read(mounts::tmpfs)),
    ("secrets", Read(|reader, draft, node| mounts::files(reader, draft, "secret", node))),
    ("configs", Read(|reader, draft, node| mounts::files(reader, draft, "config", node))),
    ("ports", Read(network::ports)),
    ("expose", Read(network::expose)),
    ("networks", Read(network::join)),
    ("network_mode", Read(|_, _, node| unless(node, "bridge default", NAMESPACES))),
    ("container_name", Read(network::alias)),
    ("hostname", Read(network::hostname)),
    ("links", Read(network::links)),
    ("extra_hosts", Read(network::extra_hosts)),
    ("sysctls", Read(network::sysctls)),
    ("mem_limit", Read(limits::memory)),
    ("cpus", Read(limits::cpus)),
    ("pids_limit", Read(limits::pids)),
    ("shm_size", Read(limits::shared_memory)),
    ("ulimits", Read(limits::ulimits)),
    ("scale", Read(limits::replicas)),
    ("deploy", Read(limits::deploy)),
    ("cap_add", Read(cap_add)),
    ("cap_drop", Read(cap_drop)),
    ("security_opt", Read(security_opt)),
    ("labels", Read(labels)),
    ("ipc cgroup", Read(|_, _, node| unless(node, "private", NAMESPACES))),
    ("extends profiles attach", Skip),
    ("platform pull_policy pull_refresh_after", Ignore(SHARED_IMAGES)),
    ("logging", Ignore("Berth keeps each service's log, for `berth services`")),
    ("develop", Ignore("Berth runs no `compose watch`; mount the sources instead")),
    ("dns dns_opt dns_search mac_address", Ignore(network::OWN_NETWORK)),
    (
        "mem_reservation mem_swappiness memswap_limit oom_kill_disable oom_score_adj",
        Ignore(limits::SET_BY_BERTH),
    ),
    ("cpu_count cpu_percent cpu_period cpu_quota cpu_shares cpuset", Ignore(limits::SET_BY_BERTH)),
    ("privileged runtime isolation credential_spec annotations", Refuse(PRIVILEGE)),
    ("cgroup_parent cpu_rt_period cpu_rt_runtime storage_opt", Refuse(PRIVILEGE)),
    ("pid uts userns_mode", Refuse(NAMESPACES)),
    ("devices device_cgroup_rules gpus blkio_config", Refuse(DEVICES)),
    ("use_api_socket", Refuse("Docker's socket gives control of the host")),
    ("volumes_from external_links", Refuse("it can reach a container outside the session")),
    ("provider models", Refuse("it runs a program on the host")),
    ("post_start pre_stop", Refuse("Berth runs no hooks; put the commands in the entrypoint")),
    ("label_file", Refuse("a service has only Berth's own labels")),
];

/// A service while its keys are read. Those of a service that it extends are read into it first.
#[derive(Default)]
pub struct Draft {
    pub image: Option<String>,
    pub build: Option<build::Draft>,
    pub ports: BTreeSet<Port>,
    pub aliases: BTreeSet<String>,
    pub settings: Settings,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Settings {
    /// Keys that are rendered as they are.
    pub plain: Map<String, Value>,
    /// `None` takes away what an env file has set.
    pub environment: BTreeMap<String, Option<String>>,
    pub env_files: Variables,
    pub depends_on: BTreeMap<String, Value>,
    /// By target.
    pub mounts: BTreeMap<String, Mount>,
    pub limits: Limits,
    dropped: BTreeSet<String>,
    added: BTreeSet<String>,
}

impl Draft {
    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> Result<()> {
        self.settings.plain.insert(key.into(), value.into());
        Ok(())
    }

    pub fn set_within(&mut self, key: &str, name: &str, value: impl Into<Value>) {
        self.settings.plain.entry(key).or_insert(json!({}))[name] = value.into();
    }
}

impl Settings {
    pub fn capabilities(&self) -> Vec<&'static str> {
        let dropped = |name: &str| self.dropped.contains(name) || self.dropped.contains("ALL");
        CAPABILITIES.into_iter().filter(|name| self.added.contains(*name) || !dropped(name)).collect()
    }
}

pub fn read(reader: &mut Reader, service: &Node) -> Result<Draft> {
    let mut draft = Draft::default();
    read_into(reader, &mut draft, service, 0)?;
    Ok(draft)
}

fn read_into(reader: &mut Reader, draft: &mut Draft, service: &Node, depth: usize) -> Result<()> {
    reader.spend(service.value.to_string().len()).map_err(|reason| service.refuse(reason))?;
    if let Some(extends) = service.get("extends") {
        if depth == EXTENDS_DEPTH {
            return Err(
                extends.refuse(format_args!("it leads in a circle, or more than {EXTENDS_DEPTH} deep"))
            );
        }
        let mut name = extends.clone();
        if extends.value.is_object() {
            extends.only("service file")?;
            name = extends.require("service")?;
        }
        let other = extends.read("file", |node| {
            let file = node.path()?;
            let (bytes, directory) = (reader.read_named(node, &file)?, parent(&file));
            reader.document(file, &bytes, directory, node.document.variables.clone())
        })?;
        let (document, wanted) = (other.as_ref().unwrap_or(service.document), name.text()?);
        let base = (document.node().get("services").and_then(|services| services.get(&wanted)))
            .ok_or_else(|| name.refuse(format_args!("{:?} has no service {wanted:?}", document.file)))?;
        read_into(reader, draft, &base, depth + 1)?;
    }
    reader.apply(RULES, draft, service)
}

/// Refuses any value but the harmless ones, which are separated by spaces.
pub fn unless(node: &Node, harmless: &str, reason: &str) -> Result<()> {
    if node.asks_nothing() || node.one_of(harmless).is_ok() { Ok(()) } else { Err(node.refuse(reason)) }
}

fn millis(duration: Duration) -> String {
    format!("{}ms", duration.as_millis())
}

fn image(_: &mut Reader, draft: &mut Draft, node: &Node) -> Result<()> {
    // Without a tag, Docker would take a name like "db" as the start of any image's id.
    let pinned = node.parse("an image's name, like \"postgres:17\"", |text| {
        Reference::parse(text).ok().filter(|name| !name.is_id()).map(Reference::pinned)
    })?;
    if pinned.starts_with(BUILT_IMAGES) {
        return Err(node.refuse("the images that Berth has built belong to their own sessions"));
    }
    draft.image = Some(pinned);
    Ok(())
}

fn command(node: &Node) -> Result<Value> {
    Ok(if node.value.is_array() { node.texts()?.into() } else { node.text()?.into() })
}

fn restart(_: &mut Reader, draft: &mut Draft, node: &Node) -> Result<()> {
    let policy = node.parse("one of: no, always, on-failure, unless-stopped", |text| match text {
        "" | "false" => Some("no".to_owned()),
        "no" | "always" | "on-failure" | "unless-stopped" => Some(text.into()),
        _ => text.strip_prefix("on-failure:")?.parse::<u16>().ok().map(|_| text.into()),
    })?;
    draft.set("restart", policy)
}

fn healthcheck(_: &mut Reader, draft: &mut Draft, check: &Node) -> Result<()> {
    check.only("test interval timeout retries start_period start_interval disable")?;
    for (name, node) in check.fields()?.into_iter().filter(|(_, node)| !node.value.is_null()) {
        let value = match name {
            "test" if node.value.is_array() => {
                node.items().first().map(|kind| kind.one_of("CMD CMD-SHELL NONE")).transpose()?;
                node.texts()?.into()
            }
            "test" => json!(["CMD-SHELL", node.text()?]),
            "retries" => node.integer()?.clamp(0, i32::MAX.into()).into(),
            "disable" => node.boolean()?.into(),
            // Zero means Docker's default.
            _ if node.duration()?.is_zero() => "0s".into(),
            _ => millis(node.duration()?.clamp(SHORTEST_CHECK, LONGEST_CHECK)).into(),
        };
        draft.set_within("healthcheck", name, value);
    }
    Ok(())
}

fn depends_on(reader: &mut Reader, draft: &mut Draft, all: &Node) -> Result<()> {
    if !all.value.is_object() {
        return all.items().iter().try_for_each(|node| depend(reader, draft, &node.text()?, node));
    }
    for (name, node) in all.entries()? {
        node.only("condition restart required")?;
        depend(reader, draft, name, &node)?;
    }
    Ok(())
}

pub fn depend(reader: &Reader, draft: &mut Draft, name: &str, node: &Node) -> Result<()> {
    const CONDITIONS: &str = "service_started service_healthy service_completed_successfully";
    let required = node.read("required", Node::boolean)?.unwrap_or(true);
    match reader.services.get(name) {
        Some(true) => {}
        _ if !required => return Ok(()),
        Some(false) => {
            return Err(
                node.refuse(format_args!("{name:?} is in a profile; add that to COMPOSE_PROFILES in .env"))
            );
        }
        None => {
            let name = node.name(name)?;
            let started = reader.services.iter().filter(|(_, starts)| **starts).map(|(name, _)| name);
            return Err(node.refuse(format_args!("there is no service {name:?}; {}", hint(&name, started))));
        }
    }
    let condition = node.read("condition", |node| node.one_of(CONDITIONS))?;
    let mut dependency =
        json!({"condition": condition.as_deref().unwrap_or("service_started"), "required": required});
    if node.read("restart", Node::boolean)? == Some(true) {
        dependency["restart"] = true.into();
    }
    draft.settings.depends_on.insert(name.into(), dependency);
    Ok(())
}

fn capability(node: &Node) -> Result<String> {
    Ok(node.text()?.to_uppercase().trim_start_matches("CAP_").into())
}

/// It can only give back what `cap_drop` took.
fn cap_add(_: &mut Reader, draft: &mut Draft, all: &Node) -> Result<()> {
    for node in all.items() {
        let name = capability(&node)?;
        if !CAPABILITIES.contains(&name.as_str()) {
            return Err(
                node.refuse(format_args!("a service gets no capability but {}", CAPABILITIES.join(", ")))
            );
        }
        draft.settings.added.insert(name);
    }
    Ok(())
}

fn cap_drop(_: &mut Reader, draft: &mut Draft, all: &Node) -> Result<()> {
    for node in all.items() {
        draft.settings.dropped.insert(capability(&node)?);
    }
    Ok(())
}

fn security_opt(_: &mut Reader, _: &mut Draft, all: &Node) -> Result<()> {
    const ALWAYS_SET: &str = "no-new-privileges no-new-privileges:true no-new-privileges=true";
    all.items().iter().try_for_each(|node| unless(node, ALWAYS_SET, PRIVILEGE))
}

/// None is passed on: proxies and schedulers on the host take orders from any container's labels.
pub fn labels<T>(reader: &mut Reader, _: &mut T, all: &Node) -> Result<()> {
    for (name, _, node) in all.pairs()? {
        if ["berth.", "com.docker.compose."].iter().any(|own| name.starts_with(own)) {
            return Err(node.refuse("this label is how Berth knows its own containers"));
        }
        reader.ignore(all, "programs on the host may act on labels");
    }
    Ok(())
}
