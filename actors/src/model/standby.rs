//! What is stored about the warm pool.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Checkout, Name};

/// Marks a session that was made ahead, and that nobody has claimed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standby {
    /// Tells the daemon that made it from every later one.
    pub daemon: u64,
    pub stamp: Stamp,
}

/// A digest of the settings, the code and the host's files that go into a session.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp(pub u64);

/// What a standby gets from whoever claims it.
#[derive(Debug, Clone, PartialEq)]
pub struct Claimant {
    pub agent: Option<String>,
    pub name: Option<Name>,
    pub key: String,
}

/// The last session that was asked for on one repository, with one profile.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RepoUse {
    pub profile: String,
    pub checkout: Checkout,
    pub submodules: bool,
    pub at: Timestamp,
}
