//! Hosts and ports in one spelling, so that a list and a request can be compared.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

#[derive(Debug, Clone, PartialEq)]
pub enum Host {
    /// `localhost`, `127.0.0.1` or `::1` of the machine that Berth runs on.
    Local,
    Address(IpAddr),
    /// In lower case, with no final dot.
    Name(String),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

impl Host {
    pub const LOCAL_ADDRESSES: [IpAddr; 2] =
        [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

    fn parse(text: &str) -> Option<Self> {
        let bracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let name = bracketed.unwrap_or_else(|| text.strip_suffix('.').unwrap_or(text)).to_ascii_lowercase();
        if let Ok(address) = name.parse().map(|address: IpAddr| address.to_canonical()) {
            let is_local = Self::LOCAL_ADDRESSES.contains(&address);
            return Some(if is_local { Self::Local } else { Self::Address(address) });
        }
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Other software, such as an upstream proxy, reads "127.1" and "0x7f000001" as addresses.
        let last = name.rsplit('.').next()?;
        let is_number = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
        let is_name = bracketed.is_none() && name.len() <= 253 && name.split('.').all(is_label) && !is_number;
        is_name.then(|| if name == "localhost" { Self::Local } else { Self::Name(name) })
    }

    pub(super) fn is_below(&self, suffix: &str) -> bool {
        matches!(self, Self::Name(name) if name.strip_suffix(suffix).is_some_and(|rest| rest.ends_with('.')))
    }
}

/// `HOST` or `HOST:PORT`.
pub(super) fn parse(text: &str) -> Option<(Host, Option<u16>)> {
    if let Some(host) = Host::parse(text) {
        return Some((host, None));
    }
    let (host, port) = text.rsplit_once(':')?;
    Some((Host::parse(host)?, Some(port.parse().ok().filter(|&port| port != 0)?)))
}

impl Destination {
    pub fn parse(text: &str, default_port: Option<u16>) -> Option<Self> {
        let (host, port) = parse(text)?;
        Some(Self { host, port: port.or(default_port)? })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local => formatter.write_str("localhost"),
            Self::Address(IpAddr::V4(address)) => write!(formatter, "{address}"),
            Self::Address(IpAddr::V6(address)) => write!(formatter, "[{address}]"),
            Self::Name(name) => formatter.write_str(name),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}
