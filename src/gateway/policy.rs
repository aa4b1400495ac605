//! The published rules, made ready for use, and read again whenever their file is replaced.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufReader},
    net::{Ipv4Addr, SocketAddr},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use berth_actors::network::Network;
use hickory_resolver::{
    Hosts, TokioResolver,
    config::{LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig, ResolverOpts},
    net::runtime::TokioRuntimeProvider,
    system_conf::parse_resolv_conf,
};
use hyper_util::client::proxy::matcher::Matcher;

use super::files::{RULES, Rules};

pub struct Policy {
    pub profiles: BTreeMap<String, Network>,
    /// A malformed proxy is an error, and never a reason to connect directly.
    pub upstream: Result<Matcher, String>,
    pub resolver: TokioResolver,
    /// Held open so that no later file can have its inode.
    source: File,
}

pub struct Policies {
    path: PathBuf,
    latest: Mutex<Option<Arc<Policy>>>,
}

impl Policies {
    pub fn new(directory: &Path) -> Self {
        Self { path: directory.join(RULES), latest: Mutex::default() }
    }

    pub fn current(&self) -> io::Result<Arc<Policy>> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let source = File::open(&self.path)?;
        if let Some(policy) = &*latest
            && policy.source.metadata()?.ino() == source.metadata()?.ino()
        {
            return Ok(policy.clone());
        }
        let rules: Rules = serde_json::from_reader(BufReader::new(&source))?;
        let resolver = resolver(&rules)?;
        let upstream = Matcher::builder().http(rules.http_proxy).https(rules.https_proxy).no(rules.no_proxy);
        let upstream = upstream.build_strict().map_err(|error| error.to_string());
        Ok(latest.insert(Arc::new(Policy { profiles: rules.profiles, upstream, resolver, source })).clone())
    }
}

/// Static glibc would load the image's NSS modules, so names are resolved without it.
fn resolver(rules: &Rules) -> io::Result<TokioResolver> {
    let asking = |servers: &[SocketAddr]| {
        let servers = servers.iter().map(|address| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            server
        });
        (ResolverConfig::from_name_servers(servers.collect()), ResolverOpts::default())
    };
    let (config, mut options) = match &rules.dns[..] {
        // A resolv.conf that names no server means the local one.
        [] => parse_resolv_conf(&rules.resolv_conf)
            .unwrap_or_else(|_| asking(&[(Ipv4Addr::LOCALHOST, 53).into()])),
        servers => asking(servers),
    };
    options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    options.use_hosts_file = ResolveHosts::Never;
    let builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
    let mut resolver = builder.with_options(options).build().map_err(io::Error::other)?;
    let mut hosts = Hosts::default();
    hosts.read_hosts_conf(rules.hosts.as_bytes())?;
    resolver.set_hosts(Arc::new(hosts));
    Ok(resolver)
}
