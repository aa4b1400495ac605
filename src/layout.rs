//! Where things are: in the state directory, and inside a container.

use std::path::{Path, PathBuf};

use berth_actors::model::{Generation, Lease, SessionId, User, hex};
use sha2::{Digest, Sha256};

/// The one file in a session's archive directory.
pub const ARCHIVE_FILE: &str = "archive.tar.zst";

/// Paths inside a container.
pub mod inside {
    pub const WORKSPACE: &str = "/workspace";
    pub const HOME: &str = "/home/berth";
    pub const BINARY: &str = "/.berth/berth";
    pub const CREDENTIALS: &str = "/credentials";
    pub const DEP_CACHE: &str = "/dep-cache";
    /// On the `host` image's PATH. It has a launcher for each agent that was found on the host.
    pub const AGENTS: &str = "/.berth/agents";
    /// The worker's socket, spool and readiness pipe.
    pub const RUN: &str = "/.berth/run";
    /// The directory of the gateway's socket.
    pub const GATEWAY: &str = "/.berth/gateway";
    pub const PASS: &str = "/.berth/pass";
    /// Only in a gateway.
    pub const GATEWAY_POLICY: &str = "/.berth/policy";
    /// Holds the directories that a helper packs, unpacks or hands over.
    pub const PARTS: &str = "/.berth/parts";
    pub const ARCHIVE: &str = "/.berth/archive";
}

/// An absolute path with no symlink in it. Only the daemon's user may enter its subdirectories.
#[derive(Debug, Clone)]
pub struct StateDir(PathBuf);

impl StateDir {
    pub fn new(canonical: PathBuf) -> Self {
        Self(canonical)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn database(&self) -> PathBuf {
        self.0.join("berth.db")
    }

    pub fn api_token(&self) -> PathBuf {
        self.0.join("api.token")
    }

    /// Copies of the binary, named by content.
    pub fn binaries(&self) -> PathBuf {
        self.0.join("bin")
    }

    /// A link to the daemon's copy, for containers that Docker may start again after an upgrade.
    pub fn current_binary(&self) -> PathBuf {
        self.0.join("current-binary")
    }

    /// Lists every directory that was ever borrowed.
    pub fn borrowed(&self) -> PathBuf {
        self.0.join("borrowed")
    }

    /// Scripts that start the host's agents, named by content.
    pub fn launchers(&self) -> PathBuf {
        self.0.join("launchers")
    }

    /// Every container's `/etc/hosts`.
    pub fn hosts(&self) -> PathBuf {
        self.0.join("hosts")
    }

    /// The base of every managed lease.
    pub fn workspaces(&self) -> PathBuf {
        self.0.join("workspaces")
    }

    /// The bare cache of each remote.
    pub fn repos(&self) -> PathBuf {
        self.0.join("repos")
    }

    /// Holds each package cache that sessions share.
    pub fn dep_caches(&self) -> PathBuf {
        self.0.join("dep-caches")
    }

    /// A session's `/dep-cache`. It is shared only by clones of one remote, in one profile, run by one user.
    pub fn dep_cache(&self, lease: &Lease, profile: &str, user: User) -> PathBuf {
        let Some(remote) = lease.remote() else { return self.own_dep_cache(lease.id()) };
        let sharers = serde_json::to_vec(&(profile, remote, user.uid)).expect("these are plain data");
        let name = hex(&Sha256::digest(sharers)[..8]);
        self.dep_caches().join(name)
    }

    /// The package cache of a session that has no remote.
    pub fn own_dep_cache(&self, id: &SessionId) -> PathBuf {
        self.session(id).join("dep-cache")
    }

    pub fn sessions(&self) -> PathBuf {
        self.0.join("sessions")
    }

    /// No container can write to this directory itself, only to the home and run directories in it.
    pub fn session(&self, id: &SessionId) -> PathBuf {
        self.sessions().join(id.as_str())
    }

    pub fn home(&self, id: &SessionId) -> PathBuf {
        self.session(id).join("home")
    }

    /// The directory that holds the archive.
    pub fn archive(&self, id: &SessionId) -> PathBuf {
        self.session(id).join("archive")
    }

    pub fn stack(&self, id: &SessionId) -> PathBuf {
        self.session(id).join("stack")
    }

    pub fn runs(&self, id: &SessionId) -> PathBuf {
        self.session(id).join("run")
    }

    pub fn run(&self, id: &SessionId, generation: Generation) -> PathBuf {
        self.runs(id).join(generation.to_string())
    }
}
