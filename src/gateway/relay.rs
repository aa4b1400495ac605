//! A container's end of the gateway: the proxy port and the forwarded ports on its loopback.
//!
//! It only moves bytes and decides nothing, so the workload gains nothing by going around it. It runs on
//! the caller's `LocalSet`.

use std::{io, net::Ipv4Addr, path::Path, rc::Rc, sync::Arc, time::Duration};

use berth_actors::network::{Destination, Host, Network, Refusal};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream, UnixStream},
    sync::Semaphore,
    task::spawn_local,
    time::{Instant, timeout},
};

use super::{
    Pass, files, neighbours,
    proxy::{self, Answer},
    wire,
};
use crate::{layout::inside, socket};

/// Above the ephemeral range, and no development server's default.
const PROXY_PORT: u16 = 61080;
/// Further connections wait their turn. Two descriptors each fit in the usual limit of 1,024.
const CONNECTIONS: usize = 400;
/// The gateway may still be starting, or be on its way back.
const GATEWAY_WITHIN: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_millis(20);
const HEAD_BYTES: usize = 8 << 10;

#[derive(Debug, Default, clap::Args)]
#[group(id = "relay")]
pub struct Args {
    /// Offer a proxy that leads to the gateway
    #[arg(long)]
    gateway: bool,
    /// A port of the host to offer on localhost
    #[arg(long, requires = "gateway")]
    forward: Vec<u16>,
    /// Offer a proxy that refuses everything in the name of this profile
    #[arg(long, conflicts_with = "gateway")]
    offline: Option<String>,
    /// Lead straight to the services on the container's network
    #[arg(long)]
    neighbours: bool,
    /// Offer the proxy to that network too
    #[arg(long, requires = "neighbours")]
    shared: bool,
}

pub const NEIGHBOURS: &str = "--neighbours";

/// The options that [`Args`] reads.
pub fn options(network: &Network, profile: &str) -> Vec<String> {
    let forwards = network.forwarded_ports().into_iter().map(|port| format!("--forward={port}"));
    match network {
        Network::Bridge => Vec::new(),
        Network::None => vec![format!("--offline={profile}")],
        Network::Allow(_) => ["--gateway".into()].into_iter().chain(forwards).collect(),
    }
}

/// A service's localhost is not the relay's, so no port is forwarded.
pub fn options_for_stack(network: &Network, profile: &str) -> Vec<String> {
    let options = options(network, profile).into_iter().filter(|option| !option.starts_with("--forward"));
    options.chain([NEIGHBOURS.into(), "--shared".into()]).collect()
}

/// The variables, as `NAME=value`, that lead programs to the relay at `host`, except for `direct` hosts.
pub fn environment(host: &str, direct: &[String]) -> Vec<String> {
    let proxies = ["HTTP", "HTTPS", "ALL"].map(|kind| format!("{kind}_PROXY=http://{host}:{PROXY_PORT}"));
    let own = "NO_PROXY=localhost,.localhost,127.0.0.1,::1,0.0.0.0,berth".to_owned();
    let direct = [&[own], direct].concat().join(",");
    let both_cases = proxies.into_iter().chain([direct]).flat_map(|line| [line.to_lowercase(), line]);
    both_cases.chain(["NODE_USE_ENV_PROXY=1".into()]).collect()
}

pub enum Report<'a> {
    Refused { destination: &'a str, reason: &'a str },
    Problem(String),
}

enum Way {
    Gateway { greeting: String },
    Offline { profile: String },
}

struct Relay {
    way: Way,
    has_neighbours: bool,
    seats: Arc<Semaphore>,
    report: Box<dyn Fn(Report)>,
}

/// Returns once every port listens.
pub async fn start(args: Args, report: impl Fn(Report) + 'static) -> io::Result<()> {
    let way = match args.offline {
        Some(profile) => Way::Offline { profile },
        None if args.gateway => {
            Way::Gateway { greeting: wire::greeting(&Pass::read(inside::PASS.as_ref())?) }
        }
        None => return Ok(()),
    };
    let seats = Arc::new(Semaphore::new(CONNECTIONS));
    let relay = Rc::new(Relay { way, has_neighbours: args.neighbours, seats, report: Box::new(report) });
    let address = if args.shared { Ipv4Addr::UNSPECIFIED } else { Ipv4Addr::LOCALHOST };
    spawn_local(relay.clone().listen(TcpListener::bind((address, PROXY_PORT)).await?, None));
    for port in args.forward {
        for address in Host::LOCAL_ADDRESSES {
            match TcpListener::bind((address, port)).await {
                Ok(listener) => drop(spawn_local(relay.clone().listen(listener, Some(port)))),
                // The kernel or Docker may have IPv6 turned off.
                Err(_) if address.is_ipv6() => {}
                Err(error) => (relay.report)(Report::Problem(format!(
                    "can't offer localhost:{port} in the container: {error}; list another port"
                ))),
            }
        }
    }
    Ok(())
}

impl Relay {
    async fn listen(self: Rc<Self>, listener: TcpListener, forwarded: Option<u16>) {
        loop {
            let client = socket::accept(|| listener.accept()).await;
            let (relay, seat) = (self.clone(), self.seats.clone().acquire_owned().await);
            spawn_local(async move {
                // The client learns of a failure from its closed connection.
                let _ = relay.carry(client, forwarded).await;
                drop(seat);
            });
        }
    }

    async fn carry(&self, mut client: TcpStream, forwarded: Option<u16>) -> io::Result<()> {
        client.set_nodelay(true)?;
        if self.has_neighbours
            && forwarded.is_none()
            && let Some(address) = neighbours::wanted_by(&client).await
        {
            proxy::serve_for(client, proxy::Way::Neighbour(address)).await;
            return Ok(());
        }
        let greeting = match &self.way {
            Way::Gateway { greeting } => greeting,
            Way::Offline { profile } => return self.refuse(client, profile).await,
        };
        let mut gateway = match reach_gateway(greeting).await {
            Ok(gateway) => gateway,
            Err(error) => {
                let problem = format!("{error}; `berth send /gateway status` says why");
                (self.report)(Report::Problem(format!("the gateway does not answer: {problem}")));
                return if forwarded.is_some() {
                    Ok(())
                } else {
                    Answer::unavailable(problem).send(&mut client).await
                };
            }
        };
        let Some(port) = forwarded else {
            let note =
                |answer: &[u8]| self.note(&String::from_utf8_lossy(&answer[..answer.len().min(HEAD_BYTES)]));
            return wire::splice(client, gateway, note).await;
        };
        gateway.write_all(format!("CONNECT localhost:{port} HTTP/1.1\r\n\r\n").as_bytes()).await?;
        let head = wire::read_until(&mut gateway, "\r\n\r\n", HEAD_BYTES).await?;
        if head.starts_with("HTTP/1.1 200 ") {
            return wire::splice(client, gateway, |_| {}).await;
        }
        self.note(&head);
        // Plain TCP can't carry the reason, so the transcript does.
        if let Some(problem) = head.lines().next().and_then(|line| line.strip_prefix("HTTP/1.1 502 ")) {
            (self.report)(Report::Problem(problem.into()));
        }
        Ok(())
    }

    async fn refuse(&self, mut client: TcpStream, profile: &str) -> io::Result<()> {
        let line = timeout(wire::LINGER, wire::read_until(&mut client, "\n", HEAD_BYTES)).await??;
        let mut words = line.split(' ');
        let mut wanted = || proxy::destination(&words.next()?.parse().ok()?, &words.next()?.parse().ok()?);
        let refused = |destination: Destination| Answer::refused(&destination, Refusal::Offline, profile);
        let answer = wanted().map_or_else(Answer::malformed, refused);
        self.note(&answer.encode());
        answer.send(&mut client).await
    }

    fn note(&self, response: &str) {
        if let Some((destination, reason)) = wire::parse_refusal(response) {
            (self.report)(Report::Refused { destination, reason });
        }
    }
}

async fn reach_gateway(greeting: &str) -> io::Result<UnixStream> {
    let (path, give_up) = (Path::new(inside::GATEWAY).join(files::SOCKET), Instant::now() + GATEWAY_WITHIN);
    loop {
        let attempt = async {
            let mut gateway = UnixStream::connect(&path).await?;
            gateway.write_all(greeting.as_bytes()).await.map(|()| gateway)
        };
        match attempt.await {
            Err(_) if Instant::now() < give_up => tokio::time::sleep(RETRY).await,
            result => return result,
        }
    }
}
