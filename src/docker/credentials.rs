//! Registry logins, as `docker login` stores them in its config. Credential helpers are not run.

use std::{collections::BTreeMap, env, path::PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use bollard::auth::DockerCredentials;
use serde::Deserialize;

use super::reference::DOCKER_HUB;

#[derive(Deserialize)]
struct Config {
    auths: BTreeMap<String, DockerCredentials>,
}

/// Without a usable login the pull is anonymous, and the registry says whether that will do.
pub async fn for_registry(registry: &str) -> Option<DockerCredentials> {
    let directory = match env::var_os("DOCKER_CONFIG") {
        Some(directory) if !directory.is_empty() => PathBuf::from(directory),
        _ => env::home_dir()?.join(".docker"),
    };
    find(&tokio::fs::read(directory.join("config.json")).await.ok()?, registry)
}

fn find(config: &[u8], registry: &str) -> Option<DockerCredentials> {
    let Config { auths } = serde_json::from_slice(config).ok()?;
    let (address, mut login) = auths.into_iter().find(|(address, _)| host(address) == host(registry))?;
    if let Some(encoded) = login.auth.take().filter(|encoded| !encoded.is_empty()) {
        let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
        let (username, password) = decoded.split_once(':')?;
        (login.username, login.password) = (Some(username.into()), Some(password.into()));
    }
    Some(DockerCredentials { serveraddress: Some(address), ..login })
}

fn host(address: &str) -> &str {
    let address = address.split_once("://").map_or(address, |(_, rest)| rest);
    match address.split_once('/').map_or(address, |(host, _)| host) {
        "index.docker.io" => DOCKER_HUB,
        host => host,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let config = serde_json::json!({"auths": {
            "https://index.docker.io/v1/": {"auth": BASE64_STANDARD.encode("hub:a:b")},
            "example.com:5000": {"auth": BASE64_STANDARD.encode("me:c")},
        }});
        let login = |registry| {
            let login = find(config.to_string().as_bytes(), registry)?;
            Some(format!("{} {}", login.username?, login.password?))
        };
        assert_eq!(login(DOCKER_HUB).as_deref(), Some("hub a:b"));
        assert_eq!(login("example.com:5000").as_deref(), Some("me c"));
        assert_eq!(login("example.com"), None);
    }
}
