//! Checks a Compose file that an agent can edit, and renders it for the real Compose.
//!
//! Compose never sees the file. It gets JSON that is built only from values that a rule here has read, with
//! nothing left in it to interpolate, include or look up. Everything here blocks on the disk.

mod build;
mod environment;
mod files;
mod interpolate;
mod limits;
mod mounts;
mod network;
mod node;
mod project;
mod reader;
mod render;
mod service;
mod staging;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use berth_actors::model::Result;
pub use build::Build;
pub use files::open_without_links;
pub use mounts::anonymous_volume;
pub use render::{Placement, built_image, encode};

/// What the session's profile adds to the allow-list.
#[derive(Debug, Clone, Copy, Default)]
pub struct Allowed {
    pub build: bool,
}

/// Every path in it is relative to the workspace.
#[derive(Debug, Clone, PartialEq)]
pub struct Checked {
    pub services: BTreeMap<String, Service>,
    /// The keys of the volumes that the services use.
    pub volumes: BTreeSet<String>,
    /// What the file asks for and doesn't get.
    pub notices: Vec<String>,
    /// Every file that was read or looked for.
    pub files: BTreeSet<PathBuf>,
    /// The text of each secret and config that is not a file.
    contents: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Service {
    pub image: Image,
    /// The TCP ports that it says it listens on. None is published.
    pub ports: Vec<Port>,
    /// Its other names on the network.
    pub aliases: BTreeSet<String>,
    pub binds: Vec<Bind>,
    settings: service::Settings,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Image {
    /// With a tag or a digest.
    Named(String),
    Built(Build),
    /// What this other service builds.
    BuiltBy(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub container: u16,
    /// The host's port that the file asked for.
    pub published: Option<u16>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Bind {
    /// Empty for the workspace itself. It may not exist, and it had no link in it only when it was checked.
    pub source: PathBuf,
    pub target: String,
    pub read_only: bool,
}

/// `file` is relative to `workspace`. A refusal is one line with the file, the key and the reason.
pub fn check(workspace: &Path, file: &Path, allowed: &Allowed) -> Result<Checked> {
    project::read(reader::Reader::new(workspace, *allowed), file)
}
