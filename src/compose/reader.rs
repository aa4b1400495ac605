//! What one check has read so far, and how a table of rules is applied to a mapping.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    rc::Rc,
};

use berth_actors::model::{PlainJson, Result};
use serde_json::Value;
use serde_saphyr::options::NonFiniteFloatPolicy;

use super::{
    Allowed, files,
    interpolate::{Interpolation, Variables},
    mounts::Declared,
    node::{Document, Node, child_key, refusal, remark},
};
use crate::config::dotenv;

/// Of text, over all files, counted each time that it is read, expanded or inherited.
const TEXT_BYTES: usize = 4 << 20;
/// What reading even an empty file counts as.
const READ_BYTES: usize = 4 << 10;
const YAML_NODES: usize = 20_000;
const YAML_DEPTH: usize = 16;
const NOTICES: usize = 50;
const TOO_MUCH: &str = "with its aliases, variables and other files, the project is more than 4 MiB of text";

pub struct Reader<'a> {
    pub workspace: &'a Path,
    pub allowed: Allowed,
    pub notices: Vec<String>,
    pub files: BTreeSet<PathBuf>,
    pub declared: Declared,
    /// Each service's name, and whether it is started.
    pub services: BTreeMap<String, bool>,
    room: usize,
}

pub enum Rule<T> {
    Read(fn(&mut Reader, &mut T, &Node) -> Result<()>),
    /// It changes nothing that a session could notice.
    Skip,
    /// Left out, with this reason in a notice.
    Ignore(&'static str),
    Refuse(&'static str),
}

/// Each rule follows the keys that it is for, separated by spaces. No other key is allowed.
pub type Rules<T> = &'static [(&'static str, Rule<T>)];

impl<'a> Reader<'a> {
    pub fn new(workspace: &'a Path, allowed: Allowed) -> Self {
        Self {
            workspace,
            allowed,
            notices: Vec::new(),
            files: BTreeSet::new(),
            declared: Declared::default(),
            services: BTreeMap::new(),
            room: TEXT_BYTES,
        }
    }

    pub fn apply<T>(&mut self, rules: Rules<T>, into: &mut T, mapping: &Node) -> Result<()> {
        for (name, node) in mapping.fields()? {
            let Some((_, rule)) = rules.iter().find(|(keys, _)| keys.split(' ').any(|key| key == name))
            else {
                let useful = rules.iter().filter(|(_, rule)| matches!(rule, Rule::Read(_) | Rule::Skip));
                return Err(node.unknown(name, useful.flat_map(|(keys, _)| keys.split(' '))));
            };
            match rule {
                Rule::Read(read) if !node.value.is_null() => read(self, into, &node)?,
                Rule::Ignore(reason) if !node.asks_nothing() => self.ignore(&node, reason),
                Rule::Refuse(reason) if !node.asks_nothing() => return Err(node.refuse(reason)),
                _ => {}
            }
        }
        Ok(())
    }

    pub fn ignore(&mut self, node: &Node, reason: &str) {
        self.notice(node.remark(format_args!("ignored, because {reason}")));
    }

    pub fn notice(&mut self, notice: String) {
        if self.notices.len() < NOTICES && !self.notices.contains(&notice) {
            self.notices.push(notice);
        }
    }

    pub fn spend(&mut self, bytes: usize) -> Result<(), &'static str> {
        self.room = self.room.checked_sub(bytes).ok_or(TOO_MUCH)?;
        Ok(())
    }

    pub fn read(&mut self, file: &Path) -> io::Result<Vec<u8>> {
        self.files.insert(file.into());
        self.spend(READ_BYTES).map_err(io::Error::other)?;
        let bytes = files::read(self.workspace, file)?;
        self.spend(bytes.len()).map_err(io::Error::other)?;
        Ok(bytes)
    }

    /// The file that a key names.
    pub fn read_named(&mut self, node: &Node, file: &Path) -> Result<Vec<u8>> {
        self.read(file).map_err(|error| node.refuse(format_args!("can't read {file:?}: {error}")))
    }

    /// Adds the lines of an env file to `defined`. Their values may use `outer` and the lines before them.
    pub fn define(
        &mut self,
        file: &Path,
        bytes: &[u8],
        outer: &Variables,
        defined: &mut Variables,
    ) -> Result<()> {
        let lines = dotenv::parse_templates(bytes)
            .map_err(|mistake| refusal(file, &format!("line {}", mistake.line), mistake.message))?;
        for (name, template) in lines {
            let value = self.expand(file, &name, &template, &[outer, defined])?;
            defined.insert(name, value);
        }
        Ok(())
    }

    pub fn document(
        &mut self,
        file: PathBuf,
        bytes: &[u8],
        directory: PathBuf,
        variables: Rc<Variables>,
    ) -> Result<Document> {
        let mut root = parse(bytes).map_err(|reason| refusal(&file, "", reason))?;
        self.interpolate(&file, "", &mut root, &variables)?;
        Ok(Document { file, directory, variables, root })
    }

    fn interpolate(
        &mut self,
        file: &Path,
        key: &str,
        value: &mut Value,
        variables: &Variables,
    ) -> Result<()> {
        self.spend(size_of::<Value>()).map_err(|reason| refusal(file, key, reason))?;
        match value {
            Value::String(text) => *text = self.expand(file, key, text, &[variables])?,
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.interpolate(file, &format!("{key}[{index}]"), item, variables)?;
                }
            }
            Value::Object(entries) => {
                for (name, entry) in entries {
                    self.spend(name.len()).map_err(|reason| refusal(file, key, reason))?;
                    self.interpolate(file, &child_key(key, name), entry, variables)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn expand(&mut self, file: &Path, key: &str, template: &str, scopes: &[&Variables]) -> Result<String> {
        let mut interpolation = Interpolation { scopes, room: self.room, unset: BTreeSet::new() };
        let text = interpolation.expand(template).map_err(|reason| refusal(file, key, reason))?;
        self.spend(text.len()).map_err(|reason| refusal(file, key, reason))?;
        for name in interpolation.unset {
            self.notice(remark(file, "", format_args!("${name} is not set in .env, so it is empty")));
        }
        Ok(text)
    }
}

fn parse(bytes: &[u8]) -> Result<Value, String> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed || text.contains('\0') {
        return Err("this is not text; save the file as UTF-8".into());
    }
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_nodes: YAML_NODES,
            max_depth: YAML_DEPTH,
            max_total_scalar_bytes: TEXT_BYTES,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 2 * YAML_NODES },
        // `restart: no` and `PIN: 0123` are text.
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        reject_unsupported_tags: true,
        with_snippet: false,
    };
    let parsed = serde_saphyr::from_str_with_options(&text.replace("\r\n", "\n"), options);
    parsed.map(|PlainJson(root)| root).map_err(|error| {
        let error = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        format!("can't be read as YAML: {error}")
    })
}
