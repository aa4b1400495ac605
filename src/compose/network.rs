//! Names and ports. Every service is on the session's one network, and no port is published.

use std::{net::IpAddr, ops::RangeInclusive};

use berth_actors::model::Result;

use super::{
    Port,
    mounts::OWN_NAMES,
    node::Node,
    reader::{Reader, Rule::*, Rules},
    service::{Draft, depend, labels, unless},
};

pub const OWN_NETWORK: &str = "Berth sets up the session's network";
const SHARED: &str = "it could be a network that others use; take this key out";
const ADDRESSES: &str = "Berth picks the addresses; reach services by name";
/// Of each service. They are only hints for previews, so a longer range is cut short.
const PORTS: usize = 100;
/// These are per network namespace, and size nothing that the service's memory limit doesn't cover.
const SYSCTLS: &str = "net.core.somaxconn net.ipv4.ip_unprivileged_port_start net.ipv4.tcp_keepalive_intvl \
     net.ipv4.tcp_keepalive_probes net.ipv4.tcp_keepalive_time net.ipv4.tcp_syncookies net.ipv6.conf.all.disable_ipv6";

const DECLARATION: Rules<()> = &[
    ("driver", Read(|_, _, node| unless(node, "bridge default overlay", OWN_NETWORK))),
    ("labels", Read(labels)),
    ("attachable enable_ipv4", Skip),
    ("internal enable_ipv6 ipam", Ignore(OWN_NETWORK)),
    ("name", Ignore(OWN_NAMES)),
    ("external", Refuse(SHARED)),
    ("driver_opts", Refuse(OWN_NETWORK)),
];
const MEMBERSHIP: Rules<Draft> = &[
    (
        "aliases",
        Read(|reader, draft, all| all.items().iter().try_for_each(|node| alias(reader, draft, node))),
    ),
    ("priority gw_priority", Skip),
    ("ipv4_address ipv6_address link_local_ips mac_address", Refuse(ADDRESSES)),
    ("driver_opts interface_name", Refuse(OWN_NETWORK)),
];

pub fn declare(reader: &mut Reader, all: &Node) -> Result<()> {
    let networks = all.entries()?;
    if networks.len() > 1 {
        reader.notice(all.remark("these become one network, on which every service reaches every other"));
    }
    networks.iter().try_for_each(|(_, node)| reader.apply(DECLARATION, &mut (), node))
}

pub fn join(reader: &mut Reader, draft: &mut Draft, all: &Node) -> Result<()> {
    if !all.value.is_object() {
        return all.texts().map(drop);
    }
    all.entries()?.iter().try_for_each(|(_, node)| reader.apply(MEMBERSHIP, draft, node))
}

fn host_name(node: &Node, name: &str) -> Result<String> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if !plain || !(1..=253).contains(&name.len()) {
        return Err(node.refuse("a host's name has only letters, digits, \".\", \"_\" and \"-\""));
    }
    Ok(name.into())
}

/// Also for `container_name`, which would let only one session run the file.
pub fn alias(_: &mut Reader, draft: &mut Draft, node: &Node) -> Result<()> {
    if !node.asks_nothing() {
        draft.aliases.insert(host_name(node, &node.text()?)?);
    }
    Ok(())
}

pub fn hostname(reader: &mut Reader, draft: &mut Draft, node: &Node) -> Result<()> {
    alias(reader, draft, node)?;
    draft.set("hostname", node.text()?)
}

pub fn links(reader: &mut Reader, draft: &mut Draft, all: &Node) -> Result<()> {
    for node in all.items() {
        let text = node.text()?;
        let (service, alias) = text.split_once(':').unwrap_or((&text, &text));
        if !draft.settings.depends_on.contains_key(service) {
            depend(reader, draft, service, &node)?;
        }
        reader.declared.links.insert((service.into(), host_name(&node, alias)?));
    }
    Ok(())
}

pub fn extra_hosts(reader: &mut Reader, draft: &mut Draft, all: &Node) -> Result<()> {
    for (name, address, node) in all.pairs()? {
        let (name, address) = match &address {
            Some(address) => (name.as_str(), address.as_str()),
            None => name.split_once(':').unwrap_or((&name, "")),
        };
        match address.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => draft.set_within("extra_hosts", &host_name(&node, name)?, address.to_string()),
            Err(_) if address == "host-gateway" => reader.ignore(&node, "a service has no route to the host"),
            Err(_) => return Err(node.refuse("write it like \"name=192.0.2.1\"")),
        }
    }
    Ok(())
}

pub fn sysctls(_: &mut Reader, draft: &mut Draft, all: &Node) -> Result<()> {
    for (name, value, node) in all.pairs()? {
        if !SYSCTLS.split(' ').any(|known| known == name) {
            return Err(node.unknown(&name, SYSCTLS.split(' ')));
        }
        let number: Option<u32> = value.and_then(|value| value.parse().ok());
        let number = number.ok_or_else(|| node.refuse("its value must be a whole number"))?;
        if name.ends_with("disable_ipv6") && number != 1 {
            return Err(
                node.refuse("a link-local IPv6 address would lead to the host, so this can only be 1")
            );
        }
        draft.set_within("sysctls", &name, number.to_string());
    }
    Ok(())
}

pub fn ports(reader: &mut Reader, draft: &mut Draft, all: &Node) -> Result<()> {
    if !all.asks_nothing() {
        reader.notice(all.remark(
            "nothing is published on the host; the session reaches the service by name, and you by `berth preview`",
        ));
    }
    expose(reader, draft, all)
}

pub fn expose(_: &mut Reader, draft: &mut Draft, all: &Node) -> Result<()> {
    const FORM: &str = "a port, like 3000 or \"8080:80\"";
    for node in all.items() {
        let (container, published, tcp) = if node.value.is_object() {
            node.only("target published protocol host_ip mode name app_protocol")?;
            let published = node.read("published", Node::text)?.and_then(|text| range(&text));
            let tcp = node.read("protocol", Node::text)?.is_none_or(|protocol| protocol == "tcp");
            (node.require("target")?.parse(FORM, range)?, published, tcp)
        } else {
            node.parse(FORM, |text| {
                let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
                let mut parts = ports.rsplit(':').map(range);
                Some((parts.next()??, parts.next().flatten(), protocol.eq_ignore_ascii_case("tcp")))
            })?
        };
        let mut published = published.into_iter().flatten();
        let room = if tcp { PORTS.saturating_sub(draft.ports.len()) } else { 0 };
        draft
            .ports
            .extend(container.take(room).map(|container| Port { container, published: published.next() }));
    }
    Ok(())
}

fn range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty() && *range.start() > 0)
}
