//! From a destination to a connection: judge the name, resolve it, judge the addresses, and dial those.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use berth_actors::network::{Destination, Host, Refusal};
use futures_util::{FutureExt, future::select_ok};
use hickory_resolver::proto::rr::Name;
use http::{HeaderValue, Uri};
use if_addrs::IfAddr;
use ipnet::IpNet;
use rustix::net::sockopt;
use tokio::{net::TcpStream, time::timeout};

use super::{policy::Policy, proxy::Answer, wire};

const RESOLVE_WITHIN: Duration = Duration::from_secs(15);
/// Behind an upstream proxy there is often no resolver for outside names.
const RESOLVE_FOR_UPSTREAM_WITHIN: Duration = Duration::from_secs(2);
const DIAL_WITHIN: Duration = Duration::from_secs(20);
/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(250);
const ADDRESSES_TRIED: usize = 8;
const KEEPALIVE: Duration = Duration::from_secs(60);

pub enum Peer {
    Origin,
    Upstream { authorization: Option<HeaderValue> },
}

/// `scheme` chooses between the upstream proxies.
pub async fn open(
    policy: &Policy,
    profile: &str,
    destination: &Destination,
    scheme: &str,
) -> Result<(TcpStream, Peer), Answer> {
    let Destination { host, port } = destination;
    let refused = |refusal: Refusal| Answer::refused(destination, refusal, profile);
    let failed = |error: io::Error| Answer::unreachable(destination, error);

    let network = policy.profiles.get(profile).ok_or_else(|| {
        let reason = format_args!("the config no longer has profiles.{profile}; put it back and reload");
        Answer::forbidden(wire::refusal(destination, reason))
    })?;
    let grant = network.admit(destination).map_err(refused)?;
    let upstream = match (host, &policy.upstream) {
        (Host::Local, _) => None,
        (_, Err(problem)) => {
            return Err(Answer::unreachable(destination, format_args!("upstream proxy: {problem}")));
        }
        (_, Ok(matcher)) => {
            format!("{scheme}://{destination}").parse().ok().and_then(|uri| matcher.intercept(&uri))
        }
    };

    let patience = if upstream.is_some() { RESOLVE_FOR_UPSTREAM_WITHIN } else { RESOLVE_WITHIN };
    let addresses = match resolve(policy, host, patience).await {
        Ok(addresses) => addresses,
        // Only the upstream proxy can tell where it leads. A name with no dot is never a public one.
        Err(_) if upstream.is_some() && (grant.is_named() || host.to_string().contains('.')) => Vec::new(),
        Err(error) => return Err(failed(error)),
    };
    let own = own_addresses().map_err(failed)?;
    let allowed = grant.filter(&addresses, &own).map_err(refused)?;
    let Some(upstream) = upstream else {
        return Ok((dial(&allowed, *port).await.map_err(failed)?, Peer::Origin));
    };

    // The upstream proxy may pick any of them.
    for address in addresses {
        grant.filter(&[address], &own).map_err(refused)?;
    }
    let connection = dial_upstream(policy, upstream.uri())
        .await
        .map_err(|error| Answer::unreachable(destination, format_args!("upstream proxy: {error}")))?;
    Ok((connection, Peer::Upstream { authorization: upstream.basic_auth().cloned() }))
}

async fn dial_upstream(policy: &Policy, uri: &Uri) -> io::Result<TcpStream> {
    let Destination { host, port } = (uri.authority().filter(|_| uri.scheme_str() == Some("http")))
        .and_then(|authority| Destination::parse(authority.as_str(), Some(80)))
        .ok_or_else(|| io::Error::other("only an http://HOST:PORT proxy works; set gateway.proxy to one"))?;
    dial(&resolve(policy, &host, RESOLVE_WITHIN).await?, port).await
}

async fn resolve(policy: &Policy, host: &Host, patience: Duration) -> io::Result<Vec<IpAddr>> {
    let name = match host {
        Host::Local => return Ok(Host::LOCAL_ADDRESSES.into()),
        Host::Address(address) => return Ok(vec![*address]),
        // Search domains would send a listed name to a host that is not listed.
        Host::Name(name) if name.contains('.') => format!("{name}."),
        Host::Name(name) => name.clone(),
    };
    // Given as text, it could have no underscore.
    let name = Name::from_ascii(name).map_err(io::Error::other)?;
    match timeout(patience, policy.resolver.lookup_ip(name)).await {
        Ok(Ok(found)) => Ok(found.iter().collect()),
        Ok(Err(error)) if error.is_no_records_found() => Err(io::Error::other("there is no such host")),
        Ok(Err(error)) => Err(io::Error::other(format!("its name did not resolve: {error}"))),
        Err(_) => Err(io::Error::other("the name server did not answer; check resolv.conf or gateway.dns")),
    }
}

/// The host's addresses, and the whole of Docker's networks, which can have public IPv6 prefixes.
fn own_addresses() -> io::Result<Vec<IpNet>> {
    let own = if_addrs::get_if_addrs()?.into_iter().map(|interface| {
        let prefix = match &interface.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        let is_dockers = ["docker", "br-"].iter().any(|start| interface.name.starts_with(start));
        IpNet::new(interface.ip(), prefix).ok().filter(|_| is_dockers).unwrap_or(interface.ip().into())
    });
    Ok(own.collect())
}

pub async fn dial(addresses: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    // The families take turns, so that a broken one costs one head start.
    let (v4, v6): (Vec<_>, Vec<_>) = addresses.iter().copied().partition(IpAddr::is_ipv4);
    let ordered = (0..addresses.len()).flat_map(|index| [v4.get(index), v6.get(index)]).flatten();
    let attempts: Vec<_> = (ordered.take(ADDRESSES_TRIED).zip(0..))
        .map(|(&address, place)| {
            async move {
                if place > 0 && !address.is_loopback() {
                    tokio::time::sleep(STAGGER * place).await;
                }
                TcpStream::connect(SocketAddr::new(address, port)).await
            }
            .boxed()
        })
        .collect();
    if attempts.is_empty() {
        return Err(io::Error::other("it has no address"));
    }
    let (connection, _) = timeout(DIAL_WITHIN, select_ok(attempts)).await??;
    connection.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&connection, true)?;
    sockopt::set_tcp_keepidle(&connection, KEEPALIVE)?;
    Ok(connection)
}
