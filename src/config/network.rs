//! A profile's `network`, and the `[gateway]` and `[api]` sections.

use std::net::{IpAddr, SocketAddr};

use berth_actors::{
    network::Network,
    settings::{ApiSettings, GatewaySettings},
    suggest::hint,
};
use http::Uri;

use super::reader::{Parsed, Value};

pub fn network(value: &Value) -> Parsed<Network> {
    match value.raw().as_str() {
        None => {
            value.list(|entry| entry.text()?.parse().map_err(|why| entry.problem(why))).map(Network::Allow)
        }
        Some("public") => Ok(Network::default()),
        Some("none") => Ok(Network::None),
        Some("bridge") => Ok(Network::Bridge),
        Some(other) => Err(value.problem(format_args!(
            "{other:?} is no kind of network, and hosts go in a list; {}",
            hint(other, ["public", "none", "bridge"])
        ))),
    }
}

pub fn gateway(value: &Value) -> Parsed<GatewaySettings> {
    value.table(|table| {
        Ok(GatewaySettings {
            proxy: table.get("proxy", proxy)?,
            no_proxy: table.get("no_proxy", |all| all.list(Value::text))?,
            dns: table.get("dns", |all| all.list(name_server))?.unwrap_or_default(),
        })
    })
}

pub fn api(value: &Value) -> Parsed<ApiSettings> {
    value.table(|table| {
        Ok(ApiSettings {
            listen: table.get("listen", listen_address)?,
            token_file: table.get("token_file", super::values::host_path)?,
        })
    })
}

fn listen_address(value: &Value) -> Parsed<SocketAddr> {
    let text = value.text()?;
    text.trim().replace("localhost:", "127.0.0.1:").parse().map_err(|_| {
        value.problem(format_args!("{text:?} is not an address and a port; write it like \"127.0.0.1:7420\""))
    })
}

/// The value may hold a password, so it is never quoted.
fn proxy(value: &Value) -> Parsed<String> {
    let url = value.text()?;
    if url.is_empty() || url.parse::<Uri>().is_ok_and(|uri| uri.scheme_str() == Some("http")) {
        return Ok(url);
    }
    Err(value.problem("this is not an HTTP proxy; write it like \"http://proxy.example.com:3128\""))
}

fn name_server(value: &Value) -> Parsed<SocketAddr> {
    let text = value.text()?;
    text.parse().or_else(|_| text.parse().map(|address: IpAddr| (address, 53).into())).map_err(|_| {
        value.problem(format_args!(
            "{text:?} is not an address; write it like \"10.0.0.53\" or \"127.0.0.1:5353\""
        ))
    })
}
