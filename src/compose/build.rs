//! The allow-list for `build`.

use std::{collections::BTreeMap, path::PathBuf};

use berth_actors::model::Result;
use rustix::fs::OFlags;

use super::{
    environment, files,
    interpolate::Variables,
    node::Node,
    reader::{Reader, Rule::*, Rules},
    service::{self, labels, unless},
};

const PRIVILEGE: &str = "a build gets no privilege beyond its container";
const OUTSIDE: &str = "a build reads nothing but its own context";

const RULES: Rules<Draft> = &[
    ("context", Read(context)),
    ("dockerfile", Read(|_, draft, node| node.text().map(|text| draft.dockerfile = Some(text)))),
    ("dockerfile_inline", Read(|_, draft, node| node.text().map(|text| draft.inline = Some(text)))),
    ("target", Read(|_, draft, node| node.text().map(|text| draft.target = Some(text)))),
    ("no_cache", Read(|_, draft, node| node.boolean().map(|on| draft.no_cache = on))),
    ("args", Read(args)),
    ("labels", Read(labels)),
    ("network", Read(|_, _, node| unless(node, "default", PRIVILEGE))),
    ("tags pull platforms", Ignore("it could replace an image that other sessions use")),
    ("cache_from cache_to provenance sbom", Ignore("a build uses only the engine's own cache")),
    ("shm_size ulimits extra_hosts", Ignore("a build has the engine's defaults")),
    ("privileged entitlements isolation", Refuse(PRIVILEGE)),
    ("additional_contexts secrets ssh", Refuse(OUTSIDE)),
];

#[derive(Debug, Clone, PartialEq)]
pub struct Build {
    pub(super) context: PathBuf,
    pub(super) dockerfile: Dockerfile,
    pub(super) args: Variables,
    pub(super) target: Option<String>,
    pub(super) no_cache: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Dockerfile {
    /// `None` if it is inline.
    pub path: Option<PathBuf>,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Draft {
    context: PathBuf,
    /// As written, since it is relative to a context that may come later.
    dockerfile: Option<String>,
    inline: Option<String>,
    args: BTreeMap<String, Option<String>>,
    target: Option<String>,
    no_cache: bool,
}

pub fn read(reader: &mut Reader, service: &mut service::Draft, node: &Node) -> Result<()> {
    if !reader.allowed.build {
        return Err(node.refuse(
            "a build runs outside the session's network policy; name an image, or set compose_build = true in the profile",
        ));
    }
    let draft = (service.build)
        .get_or_insert_with(|| Draft { context: node.document.directory.clone(), ..Draft::default() });
    if node.value.is_object() { reader.apply(RULES, draft, node) } else { context(reader, draft, node) }
}

fn context(reader: &mut Reader, draft: &mut Draft, node: &Node) -> Result<()> {
    if node.text().is_ok_and(|text| text.contains("://") || text.starts_with("git@")) {
        return Err(node.refuse("a context must be a directory in the workspace"));
    }
    draft.context = node.path()?;
    files::open_without_links(reader.workspace, &draft.context, OFlags::PATH | OFlags::DIRECTORY)
        .map(drop)
        .map_err(|error| node.refuse(format_args!("can't build from {:?}: {error}", draft.context)))
}

fn args(reader: &mut Reader, draft: &mut Draft, node: &Node) -> Result<()> {
    for (name, value) in environment::assignments(reader, node)? {
        if name.starts_with("BUILDKIT_") && name != "BUILDKIT_INLINE_CACHE" {
            return Err(node.refuse(format_args!("{name} would configure the builder itself")));
        }
        draft.args.insert(name, value);
    }
    Ok(())
}

impl Draft {
    pub fn complete(self, reader: &mut Reader, service: &Node) -> Result<Build> {
        let node = service.get("build").unwrap_or_else(|| service.clone());
        let node = node.get("dockerfile").unwrap_or(node);
        let dockerfile = match (self.inline, self.dockerfile) {
            (Some(_), Some(_)) => return Err(node.refuse("give either dockerfile or dockerfile_inline")),
            (Some(text), None) => Dockerfile { path: None, bytes: text.into() },
            (None, written) => {
                let path = node.resolve(&self.context, written.as_deref().unwrap_or("Dockerfile"))?;
                Dockerfile { bytes: reader.read_named(&node, &path)?, path: Some(path) }
            }
        };
        let args = self.args.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        Ok(Build { context: self.context, dockerfile, args, target: self.target, no_cache: self.no_cache })
    }
}
