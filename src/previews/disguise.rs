//! Makes a request look as if the browser were at `http://localhost:PORT`, which every development server
//! trusts, and undoes that in the response.
//!
//! Another site's `Origin` is left alone, so a server's defence against forged requests still works.

use http::{HeaderMap, HeaderName, HeaderValue, header, uri::Authority};

const LOOPBACK: [&str; 4] = ["localhost", "127.0.0.1", "[::1]", "0.0.0.0"];
/// From a reverse proxy. A framework that believed these would find them at odds with the new `Origin`.
const TELLTALES: [&str; 5] =
    ["forwarded", "x-forwarded-host", "x-forwarded-port", "x-forwarded-proto", "x-forwarded-scheme"];

/// `shown` is the host name that the browser asked for.
pub fn request(headers: &mut HeaderMap, shown: &str, port: u16) {
    let local = if port == 80 { "localhost".into() } else { format!("localhost:{port}") };
    headers.insert(header::HOST, local.parse().expect("it is plain ASCII"));
    for name in [header::ORIGIN, header::REFERER] {
        edit(headers, name, |url| {
            let (authority, _, rest) = split(url)?;
            authority.host().eq_ignore_ascii_case(shown).then(|| format!("http://{local}{rest}"))
        });
    }
    for name in TELLTALES {
        headers.remove(name);
    }
}

pub fn response(headers: &mut HeaderMap, port: u16) {
    edit(headers, header::LOCATION, |url| {
        let (authority, default_port, rest) = split(url)?;
        let is_own =
            LOOPBACK.contains(&authority.host()) && authority.port_u16().unwrap_or(default_port) == port;
        is_own.then(|| match rest.as_bytes() {
            // Without the dot, a browser would read a host's name there.
            [b'/', b'/' | b'\\' | b'\t', ..] => format!("/.{rest}"),
            [b'/', ..] => rest.into(),
            _ => format!("/{rest}"),
        })
    });
    edit(headers, header::SET_COOKIE, |cookie| {
        let is_local = |part: &str| {
            ["domain=localhost", "domain=.localhost"].iter().any(|it| part.trim().eq_ignore_ascii_case(it))
        };
        let kept = cookie.split(';').enumerate().filter(|&(place, part)| place == 0 || !is_local(part));
        Some(kept.map(|(_, part)| part).collect::<Vec<_>>().join(";"))
    });
}

/// An HTTP URL's authority, its scheme's port, and all that follows.
fn split(url: &str) -> Option<(Authority, u16, &str)> {
    let (default_port, url) = match url.split_once("://")? {
        ("http", url) => (80, url),
        ("https", url) => (443, url),
        _ => return None,
    };
    let (authority, rest) = url.split_at(url.find(['/', '?', '#']).unwrap_or(url.len()));
    Some((authority.parse().ok()?, default_port, rest))
}

fn edit(headers: &mut HeaderMap, name: HeaderName, change: impl Fn(&str) -> Option<String>) {
    let header::Entry::Occupied(mut entry) = headers.entry(name) else { return };
    for value in entry.iter_mut() {
        let changed = str::from_utf8(value.as_bytes()).ok().and_then(&change);
        if let Some(changed) = changed.and_then(|text| HeaderValue::try_from(text).ok()) {
            *value = changed;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(name: &'static str, value: &str, edit: impl Fn(&mut HeaderMap)) -> String {
        let mut headers = HeaderMap::from_iter([(HeaderName::from_static(name), value.parse().unwrap())]);
        edit(&mut headers);
        headers.get(name).map_or("removed", |value| value.to_str().unwrap()).into()
    }

    #[test]
    fn only_the_previews_own_origin_becomes_localhost() {
        for (name, value, expected) in [
            ("host", "a.localhost:20000", "localhost:3000"),
            ("origin", "http://a.localhost:20000", "http://localhost:3000"),
            ("origin", "https://A.localhost", "http://localhost:3000"),
            ("referer", "http://a.localhost:20000/b?c", "http://localhost:3000/b?c"),
            ("origin", "http://b.localhost:20000", "http://b.localhost:20000"),
            ("origin", "http://a.localhost.example", "http://a.localhost.example"),
            ("origin", "null", "null"),
            ("x-forwarded-host", "a.localhost", "removed"),
        ] {
            assert_eq!(edited(name, value, |headers| request(headers, "a.localhost", 3000)), expected);
        }
    }

    #[test]
    fn redirects_and_cookies_for_localhost_stay_with_the_preview() {
        for (name, value, expected) in [
            ("location", "http://localhost:3000/a?b#c", "/a?b#c"),
            ("location", "https://127.0.0.1:3000", "/"),
            ("location", "http://[::1]:3000?a", "/?a"),
            ("location", "http://localhost:3000//other.example", "/.//other.example"),
            ("location", "http://localhost:30001/", "http://localhost:30001/"),
            ("location", "https://other.example:3000/", "https://other.example:3000/"),
            ("location", "/a?to=http://localhost:3000/", "/a?to=http://localhost:3000/"),
            ("set-cookie", "domain=localhost; Domain=localhost; Path=/", "domain=localhost; Path=/"),
        ] {
            assert_eq!(edited(name, value, |headers| response(headers, 3000)), expected);
        }
    }
}
