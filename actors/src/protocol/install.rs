use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Secrets;

/// What a worker needs, beside the workspace's own files, to decide on an install and run it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InstallPlan {
    /// The profile's. A list in `berth.toml` replaces them.
    pub commands: Vec<String>,
    pub env: Secrets,
    pub image: String,
    /// From the last install that worked, in this container or an earlier one.
    pub marker: Option<String>,
    pub timeout: Duration,
    pub workspace: InstallSite,
    /// Install whatever the marker says. The worker remembers this key, so a repeat starts nothing.
    pub force: Option<String>,
    /// An install that is due gets only a notice, unless it is forced.
    #[serde(default)]
    pub needs_consent: bool,
}

/// Decides how much of what an install writes is kept out of the session's work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InstallSite {
    /// A managed workspace that nobody has been given yet: all of it.
    Fresh,
    /// Any other. A change may now be someone's work, or follow from it, so only the dependencies.
    Used,
    /// Nothing, since Berth doesn't change a borrowed repository.
    #[serde(other)]
    Borrowed,
}
