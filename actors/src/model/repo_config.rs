use std::path::PathBuf;

/// A repository's `berth.toml`. The agent can edit it, so nothing here can widen a profile.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RepoConfig {
    /// Shell commands. If there is such a list, even an empty one, it replaces the profile's.
    pub install: Option<Vec<String>>,
    /// Relative to the workspace, with no `..`. It may still be a link, or absent.
    pub compose: Option<PathBuf>,
    /// One for each key that was ignored.
    pub warnings: Vec<String>,
}
