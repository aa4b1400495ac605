//! The campaign's Docker proxy, in a directory of its own.

use std::ops::Deref;

use berth::chaos::proxy;
use tempfile::TempDir;

use super::{docker, eventually};

pub struct Proxy {
    proxy: proxy::Proxy,
    _directory: TempDir,
}

impl Proxy {
    pub fn start() -> Self {
        let directory = tempfile::Builder::new().prefix("berth-e2e-proxy-").tempdir().unwrap();
        let proxy = proxy::Proxy::start(&directory.path().join("docker.sock"), docker::socket()).unwrap();
        Self { proxy, _directory: directory }
    }

    pub fn restore(&self) {
        self.proxy.restore().unwrap();
    }

    #[track_caller]
    pub fn await_count(&self, method: &str, path: &str, count: usize) {
        eventually(&format!("Docker gets {count} of {method} {path}"), || self.count(method, path) >= count);
    }
}

impl Deref for Proxy {
    type Target = proxy::Proxy;

    fn deref(&self) -> &Self::Target {
        &self.proxy
    }
}
