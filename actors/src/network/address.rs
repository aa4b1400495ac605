//! Which addresses are public.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Class {
    Public,
    Own,
    Loopback,
    Private,
    /// Link-local, or a cloud's metadata service elsewhere.
    Metadata,
    Reserved,
}

impl Class {
    pub fn of(address: IpAddr, own: &[IpNet]) -> Self {
        let class = match address {
            IpAddr::V4(address) => of_v4(address),
            IpAddr::V6(address) => match embedded(address) {
                Some(inner) => Self::of(inner.into(), own),
                None => of_v6(address),
            },
        };
        if class == Self::Public && own.iter().any(|net| net.contains(&address)) { Self::Own } else { class }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Public => "a public address",
            Self::Own => "an address of this host",
            Self::Loopback => "the host's loopback",
            Self::Private => "a private address",
            Self::Metadata => "a link-local or metadata address",
            Self::Reserved => "a reserved address",
        }
    }
}

fn of_v4(address: Ipv4Addr) -> Class {
    match address.octets() {
        [127, ..] => Class::Loopback,
        // Alibaba's and Azure's are outside the link-local range.
        [169, 254, ..] | [100, 100, 100, 200] | [168, 63, 129, 16] => Class::Metadata,
        [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] | [198, 18..=19, ..] => {
            Class::Private
        }
        [0 | 224.., ..] | [192, 0, 0 | 2, _] | [192, 88, 99, _] | [198, 51, 100, _] | [203, 0, 113, _] => {
            Class::Reserved
        }
        _ => Class::Public,
    }
}

fn of_v6(address: Ipv6Addr) -> Class {
    match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 1] => Class::Loopback,
        [0xfe80..=0xfebf, ..] | [0xfd00, 0xec2, ..] => Class::Metadata,
        [0xfc00..=0xfdff, ..] => Class::Private,
        // Protocol assignments, Teredo among them, and documentation.
        [0x2001, ..0x200 | 0xdb8, ..] | [0x3fff, ..0x1000, ..] => Class::Reserved,
        [0x2000..=0x3fff, ..] => Class::Public,
        _ => Class::Reserved,
    }
}

/// The IPv4 address that a mapped, NAT64 or 6to4 address stands for.
fn embedded(address: Ipv6Addr) -> Option<Ipv4Addr> {
    match address.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Some(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low))),
        _ => None,
    }
}
