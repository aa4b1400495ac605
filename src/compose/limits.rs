//! Limits, which a file can lower but not raise.

use berth_actors::{limits::MIB, model::Result};
use serde_json::json;

use super::{
    node::Node,
    reader::{Reader, Rule::*, Rules},
    service::{DEVICES, Draft, labels},
};

pub const SET_BY_BERTH: &str = "Berth sets each service's share of the host";
const DOCKER_MINIMUM_MEMORY: u64 = 6 * MIB;
const OPEN_FILES: i64 = 262_144;

const DEPLOY: Rules<Draft> = &[
    ("resources", Read(|reader, draft, node| reader.apply(RESOURCES, draft, node))),
    ("replicas", Read(replicas)),
    ("labels", Read(labels)),
    ("restart_policy", Ignore("Berth reads only the key \"restart\"")),
    ("mode placement endpoint_mode update_config rollback_config", Skip),
];
const RESOURCES: Rules<Draft> = &[
    ("limits", Read(|reader, draft, node| reader.apply(LIMITS, draft, node))),
    ("reservations", Read(|reader, draft, node| reader.apply(RESERVATIONS, draft, node))),
];
const LIMITS: Rules<Draft> = &[("memory", Read(memory)), ("cpus", Read(cpus)), ("pids", Read(pids))];
const RESERVATIONS: Rules<Draft> = &[("memory cpus", Skip), ("devices generic_resources", Refuse(DEVICES))];

/// As the file gives them. To Docker, zero or less means none.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Limits {
    pub memory: Option<u64>,
    pub shared_memory: Option<u64>,
    pub cpus: Option<f64>,
    pub pids: Option<i64>,
}

pub fn deploy(reader: &mut Reader, draft: &mut Draft, node: &Node) -> Result<()> {
    reader.apply(DEPLOY, draft, node)
}

pub fn memory(_: &mut Reader, draft: &mut Draft, node: &Node) -> Result<()> {
    draft.settings.limits.memory = match node.integer() {
        Ok(..=0) => None,
        _ if node.size()? < DOCKER_MINIMUM_MEMORY => {
            return Err(node.refuse("it is below Docker's minimum of 6 MiB; give a unit, like \"512m\""));
        }
        _ => Some(node.size()?),
    };
    Ok(())
}

pub fn shared_memory(_: &mut Reader, draft: &mut Draft, node: &Node) -> Result<()> {
    draft.settings.limits.shared_memory = Some(node.size()?);
    Ok(())
}

pub fn cpus(_: &mut Reader, draft: &mut Draft, node: &Node) -> Result<()> {
    let cpus: f64 = node.parse("a number of cores", |text| text.parse().ok())?;
    draft.settings.limits.cpus = (cpus > 0.0).then_some(cpus);
    Ok(())
}

pub fn pids(_: &mut Reader, draft: &mut Draft, node: &Node) -> Result<()> {
    draft.settings.limits.pids = Some(node.integer()?).filter(|pids| *pids > 0);
    Ok(())
}

pub fn replicas(reader: &mut Reader, _: &mut Draft, node: &Node) -> Result<()> {
    match node.integer()? {
        ..=0 => return Err(node.refuse("each service has one container; give it a profile to leave it out")),
        1 => {}
        _ => reader.ignore(node, "each service has one container"),
    }
    Ok(())
}

pub fn ulimits(reader: &mut Reader, draft: &mut Draft, all: &Node) -> Result<()> {
    let bounded =
        |node: Node| node.integer().map(|count| if count < 0 { OPEN_FILES } else { count.min(OPEN_FILES) });
    for (name, node) in all.entries()? {
        if name != "nofile" {
            reader.ignore(&node, SET_BY_BERTH);
        } else if node.value.is_object() {
            node.only("soft hard")?;
            let (soft, hard) = (bounded(node.require("soft")?)?, bounded(node.require("hard")?)?);
            draft.set_within("ulimits", name, json!({"soft": soft, "hard": hard}));
        } else {
            draft.set_within("ulimits", name, bounded(node)?);
        }
    }
    Ok(())
}
