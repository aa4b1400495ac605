//! The `[previews]` section.

use std::net::{IpAddr, SocketAddr};

use berth_actors::settings::PreviewSettings;
use http::uri::Authority;

use super::reader::{Parsed, Value};

pub fn previews(value: &Value) -> Parsed<PreviewSettings> {
    value.table(|table| {
        let default = PreviewSettings::default();
        let (address, port) = table.get("address", address)?.unwrap_or((default.address, default.port));
        Ok(PreviewSettings { address, port, url: table.get("url", url)? })
    })
}

fn address(value: &Value) -> Parsed<(IpAddr, Option<u16>)> {
    let text = value.text()?;
    let with_port = text.parse::<SocketAddr>().ok().filter(|address| address.port() != 0);
    (with_port.map(|address| (address.ip(), Some(address.port()))))
        .or_else(|| Some((text.parse().ok()?, None)))
        .ok_or_else(|| {
            value.problem(format_args!(
                "{text:?} is not an address; write it like \"127.0.0.1:8600\" or \"127.0.0.1\""
            ))
        })
}

fn url(value: &Value) -> Parsed<String> {
    let text = value.text()?;
    let url = text.trim_end_matches('/');
    let domain = ["http://*.", "https://*."].iter().find_map(|start| url.strip_prefix(start));
    if domain.is_some_and(|domain| !domain.contains(['*', '@']) && domain.parse::<Authority>().is_ok()) {
        return Ok(url.into());
    }
    Err(value.problem(format_args!(
        "{text:?} is not a domain's URL; write it like \"https://*.preview.example.com\", with no path"
    )))
}

#[cfg(test)]
mod tests {
    use super::{super::reader::document, *};

    #[test]
    fn a_bad_address_or_url_is_refused_with_an_example() {
        let addresses = ["localhost:80", "8600", "127.0.0.1:0"].map(|it| format!("address = {it:?}"));
        let urls = ["example.com", "https://example.com", "https://*.a/b", "http://*.*.a", "http://*."];
        for line in addresses.into_iter().chain(urls.map(|it| format!("url = {it:?}"))) {
            assert!(
                document(&line, previews).is_err_and(|it| it.message.contains("write it like")),
                "{line}"
            );
        }
        assert!(
            document("address = '::1'", previews).is_ok_and(|it| it.address.is_ipv6() && it.port.is_none())
        );
    }
}
