//! A whole project: its files, its top-level keys, and how its services refer to each other.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::ErrorKind,
    path::{Path, PathBuf},
    rc::Rc,
};

use berth_actors::model::Result;
use rustix::fs::OFlags;

use super::{
    Checked, Image, Service, files,
    interpolate::Variables,
    mounts, network,
    node::{Document, Node, refusal},
    reader::{Reader, Rule::*, Rules},
    service::{self, Draft},
};
use crate::layout::inside;

const SERVICES: usize = 50;
const INCLUDED_FILES: usize = 20;

const TOP_LEVEL: Rules<()> = &[
    ("services include name version", Skip),
    ("volumes", Read(|reader, _, node| mounts::declare_volumes(reader, node))),
    ("networks", Read(|reader, _, node| network::declare(reader, node))),
    ("secrets", Read(|reader, _, node| mounts::declare_files(reader, "secret", node))),
    ("configs", Read(|reader, _, node| mounts::declare_files(reader, "config", node))),
    ("models", Refuse("a model runs on the host, outside the session")),
];

pub fn read(mut reader: Reader, file: &Path) -> Result<Checked> {
    let documents = documents(&mut reader, file)?;
    let mut started = BTreeMap::new();
    for document in &documents {
        reader.apply(TOP_LEVEL, &mut (), &document.node())?;
        for (name, node) in document.node().read("services", Node::entries)?.unwrap_or_default() {
            let starts = in_active_profile(&node, &documents[0].variables)?;
            if reader.services.insert(name.into(), starts).is_some() {
                return Err(node.refuse("another file of the project defines this service too"));
            }
            if starts && started.len() == SERVICES {
                return Err(node.refuse(format_args!("a stack can have at most {SERVICES} services")));
            }
            if starts {
                started.insert(node.name(name)?, node);
            }
        }
    }
    if started.is_empty() {
        return Err(refusal(file, "services", "there is no service to start"));
    }

    let mut drafts = BTreeMap::new();
    for (name, node) in &started {
        drafts.insert(name.as_str(), service::read(&mut reader, node)?);
    }
    if let Some(name) = waits_for_ever(&drafts) {
        return Err(started[name].refuse("its depends_on leads round in a circle"));
    }
    let builders: BTreeMap<String, &str> = (drafts.iter())
        .filter_map(|(name, draft)| draft.build.as_ref().and(draft.image.clone()).map(|image| (image, *name)))
        .collect();
    let aliases = std::mem::take(&mut reader.declared.links);

    let mut services = BTreeMap::new();
    for (name, mut draft) in drafts {
        let image = match (draft.build, draft.image) {
            (Some(build), _) => Image::Built(build.complete(&mut reader, &started[name])?),
            (None, Some(image)) => match builders.get(&image) {
                Some(builder) => Image::BuiltBy(builder.to_string()),
                None => Image::Named(image),
            },
            (None, None) => return Err(started[name].refuse("it needs the key \"image\" or \"build\"")),
        };
        draft.aliases.extend(aliases.iter().filter(|(to, _)| to == name).map(|(_, alias)| alias.clone()));
        let binds = mounts::settle(name, &mut draft.settings.mounts);
        let ports = draft.ports.into_iter().collect();
        services.insert(
            name.into(),
            Service { image, ports, aliases: draft.aliases, binds, settings: draft.settings },
        );
    }
    let mounts = services.values().flat_map(|service| service.settings.mounts.values());
    Ok(Checked {
        volumes: mounts.filter_map(mounts::Mount::volume).collect(),
        services,
        notices: reader.notices,
        files: reader.files,
        contents: reader.declared.contents,
    })
}

/// The file, and then all that it includes.
fn documents(reader: &mut Reader, file: &Path) -> Result<Vec<Document>> {
    let file = files::resolve(Path::new(""), file)
        .ok_or_else(|| refusal(file, "", "it is outside the workspace"))?;
    let bytes =
        reader.read(&file).map_err(|error| refusal(&file, "", format_args!("can't read it: {error}")))?;
    let directory = parent(&file);
    let pwd: PathBuf = Path::new(inside::WORKSPACE).join(&directory).components().collect();
    let built_in = Variables::from([("PWD".into(), pwd.to_string_lossy().into())]);
    let mut variables = dot_env(reader, &directory, &built_in)?;
    variables.extend(built_in);
    variables.entry("COMPOSE_PROJECT_NAME".into()).or_insert("workspace".into());

    let mut documents = vec![reader.document(file, &bytes, directory, Rc::new(variables))?];
    let mut next = 0;
    while let Some(document) = documents.get(next) {
        let mut included: Vec<Document> = Vec::new();
        for node in document.node().get("include").iter().flat_map(Node::items) {
            let found = include(reader, &node)?;
            if documents.len() + included.len() > INCLUDED_FILES {
                return Err(node.refuse(format_args!("a project can include at most {INCLUDED_FILES} files")));
            }
            if documents.iter().chain(&included).all(|known| known.file != found.file) {
                included.push(found);
            }
        }
        documents.extend(included);
        next += 1;
    }
    Ok(documents)
}

fn include(reader: &mut Reader, node: &Node) -> Result<Document> {
    let mut path = node.clone();
    if node.value.is_object() {
        node.only("path project_directory env_file")?;
        let [only] = &node.require("path")?.items()[..] else {
            return Err(node.refuse("Berth merges no files into one; give a single path"));
        };
        path = only.clone();
    }
    let file = path.path()?;
    let bytes = reader.read_named(&path, &file)?;
    let directory = node.read("project_directory", Node::path)?.unwrap_or_else(|| parent(&file));
    let outer = &node.document.variables;
    let mut variables = Variables::new();
    match node.get("env_file") {
        None => variables = dot_env(reader, &directory, outer)?,
        Some(named) => {
            for node in named.items() {
                let file = node.path()?;
                let bytes = reader.read_named(&node, &file)?;
                reader.define(&file, &bytes, outer, &mut variables)?;
            }
        }
    }
    let inherited = outer.iter().map(|(name, value)| name.len() + value.len()).sum();
    reader.spend(inherited).map_err(|reason| node.refuse(reason))?;
    variables.extend(Variables::clone(outer));
    reader.document(file, &bytes, directory, Rc::new(variables))
}

fn dot_env(reader: &mut Reader, directory: &Path, outer: &Variables) -> Result<Variables> {
    let (file, mut variables) = (directory.join(".env"), Variables::new());
    match reader.read(&file) {
        Ok(bytes) => reader.define(&file, &bytes, outer, &mut variables)?,
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        // Python's virtual environments are often called that.
        Err(_)
            if files::open_without_links(reader.workspace, &file, OFlags::PATH | OFlags::DIRECTORY)
                .is_ok() => {}
        Err(error) => return Err(refusal(&file, "", format_args!("can't read it: {error}"))),
    }
    Ok(variables)
}

pub fn parent(file: &Path) -> PathBuf {
    file.parent().unwrap_or(file).into()
}

fn in_active_profile(service: &Node, variables: &Variables) -> Result<bool> {
    let profiles = service.read("profiles", Node::texts)?.unwrap_or_default();
    let mut active =
        variables.get("COMPOSE_PROFILES").into_iter().flat_map(|list| list.split(',').take(SERVICES));
    Ok(profiles.is_empty()
        || active.any(|active| active == "*" || profiles.iter().any(|own| own == active.trim())))
}

fn waits_for_ever<'a>(drafts: &BTreeMap<&'a str, Draft>) -> Option<&'a str> {
    let mut waiting: BTreeSet<&str> = drafts.keys().copied().collect();
    let can_start = |name: &str, waiting: &BTreeSet<&str>| {
        drafts[name].settings.depends_on.keys().all(|needed| !waiting.contains(needed.as_str()))
    };
    while let Some(name) = waiting.iter().copied().find(|name| can_start(name, &waiting)) {
        waiting.remove(name);
    }
    waiting.first().copied()
}
