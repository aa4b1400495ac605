//! A stack's network. Docker's own address pools hold only about 30, so Berth picks small subnets itself.

use std::{collections::HashMap, net::Ipv4Addr};

use berth_actors::{
    model::{Code, Result, SessionId},
    network::Network,
    ports::StackSite,
};
use bollard::{
    models::{Ipam, IpamConfig, NetworkCreateRequest},
    query_parameters::ListNetworksOptions,
};
use ipnet::{IpNet, Ipv4Net};

use super::DockerStack;
use crate::docker::{client::call, errors::found, identity::Role};

const POOL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 212, 0, 0), 14);
const PREFIX: u8 = 26;
const TRIES: usize = 10;

/// The search starts from the session's id, so two creations of one network collide and only one succeeds.
fn free_subnet(session: &SessionId, taken: &[IpNet]) -> Option<IpNet> {
    let mut subnets: Vec<_> = POOL.subnets(PREFIX).ok()?.map(IpNet::V4).collect();
    let start = u64::from_str_radix(session.as_str(), 16).ok()? % subnets.len() as u64;
    subnets.rotate_left(start as usize);
    subnets.into_iter().find(|subnet| !taken.iter().any(|it| it.contains(subnet) || subnet.contains(it)))
}

fn host_addresses() -> Vec<IpNet> {
    if_addrs::get_if_addrs().unwrap_or_default().iter().map(|interface| interface.ip().into()).collect()
}

impl DockerStack {
    /// A profile that changes to or from `bridge` gets another network.
    pub(super) fn network_name(&self, site: &StackSite) -> String {
        let kind = if site.profile.network == Network::Bridge { "open" } else { "internal" };
        format!("{}-{kind}", self.project())
    }

    pub(super) async fn ensure_network(&self, site: &StackSite) -> Result<String> {
        let (api, name) = (self.client.api().await?, self.network_name(site));
        let mut tries = 0;
        loop {
            let networks = call("list networks", api.list_networks(None)).await?;
            if networks.iter().any(|network| network.name.as_ref() == Some(&name)) {
                return Ok(name);
            }
            let ranges = networks.into_iter().filter_map(|network| network.ipam?.config).flatten();
            let taken: Vec<_> =
                ranges.filter_map(|range| range.subnet?.parse().ok()).chain(host_addresses()).collect();
            let subnet = free_subnet(&self.session, &taken).ok_or_else(|| {
                Code::LimitExceeded.error(format_args!(
                    "Docker's networks cover all of {POOL}; archive or remove sessions that have services"
                ))
            })?;
            tries += 1;
            match call("create a network", api.create_network(self.request(site, subnet))).await {
                Ok(_) => return Ok(name),
                // Someone took the subnet or the name just now.
                Err(failure) if failure.status().is_some() && tries < TRIES => {}
                Err(failure) => return Err(failure.into()),
            }
        }
    }

    fn request(&self, site: &StackSite, subnet: IpNet) -> NetworkCreateRequest {
        let is_internal = site.profile.network != Network::Bridge;
        // Otherwise the host has an address there, and offers all that it listens on.
        let no_host = [("com.docker.network.bridge.inhibit_ipv4".into(), "true".into())];
        let range = IpamConfig { subnet: Some(subnet.to_string()), ..Default::default() };
        NetworkCreateRequest {
            name: self.network_name(site),
            driver: Some("bridge".into()),
            internal: Some(is_internal),
            enable_ipv6: Some(false),
            options: is_internal.then(|| HashMap::from(no_host)),
            ipam: Some(Ipam { config: Some(vec![range]), ..Default::default() }),
            labels: Some(self.labels(Role::Network)),
            ..Default::default()
        }
    }

    pub(super) async fn remove_networks(&self) -> Result<()> {
        let api = self.client.api().await?;
        let filters = Some(self.setup.install().in_stack(&self.session, Role::Network));
        let networks =
            call("list networks", api.list_networks(Some(ListNetworksOptions { filters }))).await?;
        for network in networks.into_iter().filter_map(|network| network.id) {
            found(call("remove a network", api.remove_network(&network)).await)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_overlaps_nothing_and_is_the_same_until_it_is_taken() {
        let session = SessionId::from_random(u64::MAX);
        let first = free_subnet(&session, &[]).unwrap();
        assert_eq!(first.to_string(), "10.215.255.192/26");
        assert_eq!(free_subnet(&session, &["172.17.0.0/16".parse().unwrap()]), Some(first));
        let taken = ["10.215.255.200/32", "10.212.0.0/16"].map(|range| range.parse().unwrap());
        assert_eq!(free_subnet(&session, &taken).unwrap().to_string(), "10.213.0.0/26");
        assert_eq!(free_subnet(&session, &["10.0.0.0/8".parse().unwrap()]), None);
    }
}
