//! A profile's `network` setting, and what it allows. Nothing here touches a network.

mod address;
mod destination;
#[cfg(test)]
mod tests;

use std::{fmt, net::IpAddr, str::FromStr};

use address::Class;
pub use destination::{Destination, Host};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Network {
    None,
    /// Docker's default network, with no gateway in between.
    Bridge,
    /// Through the gateway. `"public"` is the list of that one word.
    Allow(Vec<Entry>),
}

/// With no port, an entry allows every port.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Entry {
    Public,
    Exact(Host, Option<u16>),
    /// Every name below this one, but not itself.
    Below(String, Option<u16>),
}

/// Where a destination that passed the first check may lead.
#[derive(Debug)]
pub struct Grant {
    named: bool,
    listed_addresses: Vec<IpAddr>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Refusal {
    Offline,
    Unlisted,
    /// Completes "it leads to ...".
    LeadsTo(&'static str),
}

impl Default for Network {
    fn default() -> Self {
        Self::Allow(vec![Entry::Public])
    }
}

impl Network {
    /// The host's ports that answer on the session's own localhost.
    pub fn forwarded_ports(&self) -> Vec<u16> {
        let Self::Allow(entries) = self else { return Vec::new() };
        let mut ports: Vec<_> = (entries.iter())
            .filter_map(|entry| if let Entry::Exact(Host::Local, port) = entry { *port } else { None })
            .collect();
        ports.sort_unstable();
        ports.dedup();
        ports
    }

    /// Comes before name resolution, because a look-up alone can carry data out.
    pub fn admit(&self, Destination { host, port }: &Destination) -> Result<Grant, Refusal> {
        let entries = match self {
            Self::None => return Err(Refusal::Offline),
            // For a container from before the profile said so.
            Self::Bridge => &[Entry::Public][..],
            Self::Allow(entries) => entries,
        };
        let (mut grant, mut covered) = (Grant { named: false, listed_addresses: Vec::new() }, false);
        for entry in entries {
            match entry {
                Entry::Exact(_, Some(only)) | Entry::Below(_, Some(only)) if only != port => {}
                Entry::Public => covered = true,
                Entry::Below(suffix, _) => covered |= host.is_below(suffix),
                Entry::Exact(listed, _) => {
                    grant.named |= listed == host;
                    if let Host::Address(address) = listed {
                        grant.listed_addresses.push(*address);
                    }
                }
            }
        }
        if covered || grant.named { Ok(grant) } else { Err(Refusal::Unlisted) }
    }
}

impl Grant {
    /// Whether the list has this very host, so that it need not be public.
    pub fn is_named(&self) -> bool {
        self.named
    }

    /// The addresses that may be dialled. `own` are those of the host and of its containers.
    pub fn filter(&self, addresses: &[IpAddr], own: &[IpNet]) -> Result<Vec<IpAddr>, Refusal> {
        let (mut allowed, mut refusal) = (Vec::new(), None);
        for address in addresses.iter().map(IpAddr::to_canonical) {
            match Class::of(address, own) {
                Class::Public => allowed.push(address),
                _ if self.listed_addresses.contains(&address) => allowed.push(address),
                Class::Own | Class::Loopback | Class::Private if self.named => allowed.push(address),
                class => refusal = refusal.or(Some(Refusal::LeadsTo(class.describe()))),
            }
        }
        refusal.filter(|_| allowed.is_empty()).map_or(Ok(allowed), Err)
    }
}

impl Refusal {
    /// One line that names the setting and the fix.
    pub fn explain(self, destination: &Destination, profile: &str) -> String {
        let setting = format!("profiles.{profile}.network");
        match self {
            Self::Offline => {
                format!("{setting} is \"none\"; set it to \"public\" or a list, and restart the session")
            }
            Self::Unlisted => format!("it is not in {setting}; add \"{destination}\" to that list"),
            Self::LeadsTo(place) => {
                format!("it leads to {place}, which {setting} does not allow; to allow it, list it there")
            }
        }
    }
}

impl FromStr for Entry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad = |why: &str| format!("{text:?} {why}");
        match text.to_ascii_lowercase().as_str() {
            "public" => return Ok(Self::Public),
            "none" | "bridge" => return Err(bad("can't be part of a list; write it alone")),
            _ => {}
        }
        let below = text.strip_prefix("*.");
        match (destination::parse(below.unwrap_or(text)), below) {
            (Some((Host::Local, None)), None) => Err(bad("needs a port, like \"localhost:11434\"")),
            (Some((host, port)), None) => Ok(Self::Exact(host, port)),
            (Some((Host::Name(suffix), port)), Some(_)) => Ok(Self::Below(suffix, port)),
            _ => Err(bad(
                "is not a host; write it like \"example.com\", \"*.example.com:443\", \"10.0.0.5\" or \"public\"",
            )),
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = match self {
            Self::Public => return formatter.write_str("public"),
            Self::Exact(host, port) => write!(formatter, "{host}").map(|()| port)?,
            Self::Below(suffix, port) => write!(formatter, "*.{suffix}").map(|()| port)?,
        };
        port.map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}

impl TryFrom<String> for Entry {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Entry> for String {
    fn from(entry: Entry) -> Self {
        match entry {
            // The dot keeps a host called "public" from being read back as the word.
            Entry::Exact(Host::Name(name), None) => name + ".",
            entry => entry.to_string(),
        }
    }
}
