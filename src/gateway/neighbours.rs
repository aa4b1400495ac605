//! Proxy requests for a service of the session's own stack.
//!
//! `NO_PROXY` is fixed when a container is made, and services come and go after that.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use berth_actors::network::{Destination, Host};
use if_addrs::IfAddr;
use ipnet::Ipv4Net;
use tokio::{net::TcpStream, time::timeout};

use super::proxy;
use crate::tunnel;

const LINE_BYTES: usize = 8 << 10;
const LINE_WITHIN: Duration = Duration::from_secs(5);
const LINE_INTERVAL: Duration = Duration::from_millis(5);
/// Docker answers at once for a name that it knows, and some versions never do for any other.
const RESOLVE_WITHIN: Duration = Duration::from_secs(2);

/// Where the client wants to go, if that is on the stack's network. Nothing is read from it.
pub async fn wanted_by(client: &TcpStream) -> Option<SocketAddr> {
    let Destination { host, port } = timeout(LINE_WITHIN, peek(client)).await.ok()??;
    let addresses = match host {
        // BusyBox's wget, which many health checks use, ignores `NO_PROXY`.
        Host::Local | Host::Address(IpAddr::V4(Ipv4Addr::UNSPECIFIED)) => vec![client.peer_addr().ok()?.ip()],
        Host::Address(address) => vec![address],
        Host::Name(name) if !name.contains('.') => {
            timeout(RESOLVE_WITHIN, tunnel::resolve(&name)).await.ok()?.ok()?
        }
        _ => return None,
    };
    addresses.into_iter().find(is_neighbour).map(|address| SocketAddr::new(address, port))
}

async fn peek(client: &TcpStream) -> Option<Destination> {
    let mut bytes = vec![0; LINE_BYTES];
    loop {
        let length = client.peek(&mut bytes).await.ok().filter(|&length| length > 0)?;
        let mut words = bytes[..length].splitn(3, |&byte| byte == b' ');
        if let (Some(method), Some(uri), Some(_)) = (words.next(), words.next(), words.next()) {
            return proxy::destination(&method.try_into().ok()?, &uri.try_into().ok()?);
        }
        if length == LINE_BYTES {
            return None;
        }
        tokio::time::sleep(LINE_INTERVAL).await;
    }
}

fn is_neighbour(address: &IpAddr) -> bool {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces.iter().filter(|interface| !interface.is_loopback()).any(|interface| {
        match (&interface.addr, address) {
            (IfAddr::V4(own), IpAddr::V4(address)) => {
                Ipv4Net::new(own.ip, own.prefixlen).is_ok_and(|subnet| subnet.contains(address))
            }
            _ => false,
        }
    })
}
