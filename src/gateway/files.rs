//! The files through which the daemon steers gateways, so that a gateway needs no daemon.
//!
//! ```text
//! gateway/                 only the daemon's user may enter
//!   socket/gateway.sock    read-write in gateways, read-only in sessions
//!   policy/                read-only in gateways
//!     rules.json           each profile's network, the upstream proxy and the resolver's settings
//!     wanted               the build that should serve; absent when none should
//!     passes/<session>     read-only in that session's containers, and in no other's
//! ```
//!
//! A gateway or a worker of an earlier build may read these, so fields are only ever added. All of this blocks.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, DirBuilder, Permissions},
    io::{self, Write},
    net::SocketAddr,
    os::unix::fs::{DirBuilderExt, PermissionsExt, chown},
    path::{Path, PathBuf},
};

use berth_actors::{
    model::{SessionId, User},
    network::Network,
    settings::Settings,
};
use serde::{Deserialize, Serialize};

use crate::layout::StateDir;

pub const SOCKET: &str = "gateway.sock";
pub(super) const RULES: &str = "rules.json";
pub(super) const WANTED: &str = "wanted";
const PASSES: &str = "passes";

#[derive(Serialize, Deserialize)]
pub(super) struct Rules {
    pub profiles: BTreeMap<String, Network>,
    pub http_proxy: String,
    pub https_proxy: String,
    pub no_proxy: String,
    pub dns: Vec<SocketAddr>,
    /// Copied here because Docker's own copies never follow the host's.
    pub resolv_conf: String,
    pub hosts: String,
}

/// What a container shows the gateway to prove which session it belongs to.
#[derive(Serialize, Deserialize)]
pub struct Pass {
    pub session: SessionId,
    pub secret: String,
    pub profile: String,
}

impl Pass {
    pub fn read(path: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(path)?)?)
    }

    pub(super) fn path(policy: &Path, session: &SessionId) -> PathBuf {
        policy.join(PASSES).join(session.as_str())
    }
}

pub struct Files(PathBuf);

impl Files {
    pub fn of(state: &StateDir) -> Self {
        Self(state.path().join("gateway"))
    }

    pub fn socket_dir(&self) -> PathBuf {
        self.0.join("socket")
    }

    pub fn policy_dir(&self) -> PathBuf {
        self.0.join("policy")
    }

    pub fn passes(&self) -> PathBuf {
        self.policy_dir().join(PASSES)
    }

    pub fn pass(&self, session: &SessionId) -> PathBuf {
        Pass::path(&self.policy_dir(), session)
    }

    /// Containers run as various users, so what is mounted is open to all. Its parent keeps the host's out.
    fn make_dirs(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        fs::create_dir_all(self.socket_dir())?;
        fs::create_dir_all(self.passes())
    }

    pub fn hand_socket_dir_to(&self, user: User) -> io::Result<()> {
        self.make_dirs()?;
        chown(self.socket_dir(), Some(user.uid), Some(user.gid))
    }

    pub fn publish(&self, settings: &Settings) -> io::Result<()> {
        let variable = |names: &[&str]| {
            let spellings = names.iter().flat_map(|name| [name.to_lowercase(), name.to_string()]);
            spellings
                .filter_map(|name| env::var(name).ok())
                .find(|value| !value.is_empty())
                .unwrap_or_default()
        };
        let of_host = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        let own = &settings.gateway;
        let rules = Rules {
            profiles: settings.profiles.iter().map(|(name, it)| (name.clone(), it.network.clone())).collect(),
            http_proxy: own.proxy.clone().unwrap_or_else(|| variable(&["HTTP_PROXY", "ALL_PROXY"])),
            https_proxy: own.proxy.clone().unwrap_or_else(|| variable(&["HTTPS_PROXY", "ALL_PROXY"])),
            no_proxy: own.no_proxy.as_ref().map_or_else(|| variable(&["NO_PROXY"]), |hosts| hosts.join(",")),
            dns: own.dns.clone(),
            resolv_conf: of_host("/etc/resolv.conf"),
            hosts: of_host("/etc/hosts"),
        };
        self.store(&self.policy_dir().join(RULES), &serde_json::to_vec(&rules)?)
    }

    pub fn want(&self, build: Option<&str>) -> io::Result<()> {
        let path = self.policy_dir().join(WANTED);
        build.map_or_else(|| remove(&path), |build| self.store(&path, build.as_bytes()))
    }

    /// A session keeps its pass, since another of its containers may hold it.
    pub fn issue_pass(&self, session: &SessionId, profile: &str) -> io::Result<()> {
        let path = self.pass(session);
        let secret = match Pass::read(&path) {
            Ok(pass) => pass.secret,
            Err(_) => format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?),
        };
        self.store(
            &path,
            &serde_json::to_vec(&Pass { session: session.clone(), secret, profile: profile.into() })?,
        )
    }

    pub fn revoke_pass(&self, session: &SessionId) -> io::Result<()> {
        remove(&self.pass(session))
    }

    fn store(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        if fs::read(path).is_ok_and(|present| present == contents) {
            return Ok(());
        }
        self.make_dirs()?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.0)?;
        draft.write_all(contents)?;
        draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
        draft.persist(path).map(drop).map_err(|failure| failure.error)
    }
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
