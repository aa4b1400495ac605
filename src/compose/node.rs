//! A value of a Compose file that knows its key, and so can be refused by name.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    rc::Rc,
    time::Duration,
};

use berth_actors::{
    model::{Code, Error, Name, Result},
    suggest::hint,
};
use serde_json::Value;

use super::{files, interpolate::Variables};

const PART_LETTERS: usize = 160;
const REASON_LETTERS: usize = 800;

/// One file, parsed and interpolated.
pub struct Document {
    pub file: PathBuf,
    /// What its paths are relative to.
    pub directory: PathBuf,
    pub variables: Rc<Variables>,
    pub root: Value,
}

#[derive(Clone)]
pub struct Node<'a> {
    pub document: &'a Document,
    pub value: &'a Value,
    key: String,
}

/// One short line, whatever the file has in it.
pub fn remark(file: &Path, key: &str, reason: impl Display) -> String {
    let parts = [
        shown(&file.to_string_lossy(), PART_LETTERS),
        shown(key, PART_LETTERS),
        shown(&reason.to_string(), REASON_LETTERS),
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
}

pub fn refusal(file: &Path, key: &str, reason: impl Display) -> Error {
    Code::InvalidConfig.error(remark(file, key, reason))
}

fn shown(text: &str, most: usize) -> String {
    let letters = text.chars().map(|letter| if letter.is_control() { '\u{fffd}' } else { letter });
    letters.take(most).chain(text.chars().nth(most).map(|_| '…')).collect()
}

/// Cut short, since the key of every value beneath it would hold a copy.
pub fn child_key(parent: &str, name: &str) -> String {
    let name = &name[..name.floor_char_boundary(PART_LETTERS)];
    if parent.is_empty() { name.into() } else { format!("{parent}.{name}") }
}

impl Document {
    pub fn node(&self) -> Node<'_> {
        Node { document: self, value: &self.root, key: String::new() }
    }
}

impl<'a> Node<'a> {
    pub fn remark(&self, reason: impl Display) -> String {
        remark(&self.document.file, &self.key, reason)
    }

    pub fn refuse(&self, reason: impl Display) -> Error {
        refusal(&self.document.file, &self.key, reason)
    }

    /// Whether it is null, false or empty.
    pub fn asks_nothing(&self) -> bool {
        match self.value {
            Value::Null | Value::Bool(false) => true,
            Value::String(text) => text.is_empty() || text == "false",
            Value::Array(items) => items.is_empty(),
            Value::Object(entries) => entries.is_empty(),
            _ => false,
        }
    }

    fn child(&self, name: &str, value: &'a Value) -> Self {
        Self { document: self.document, value, key: child_key(&self.key, name) }
    }

    /// A null counts as absent.
    pub fn get(&self, name: &str) -> Option<Self> {
        self.value.get(name).filter(|value| !value.is_null()).map(|value| self.child(name, value))
    }

    pub fn read<T>(&self, name: &str, read: impl FnOnce(&Self) -> Result<T>) -> Result<Option<T>> {
        self.get(name).as_ref().map(read).transpose()
    }

    pub fn require(&self, name: &str) -> Result<Self> {
        self.get(name).ok_or_else(|| self.refuse(format_args!("it needs the key {name:?}")))
    }

    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>> {
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Object(entries) => {
                Ok(entries.iter().map(|(name, value)| (name.as_str(), self.child(name, value))).collect())
            }
            _ => Err(self.refuse("it must be a mapping of keys to values")),
        }
    }

    /// The entries of a mapping whose keys are Compose's own, less the extensions.
    pub fn fields(&self) -> Result<Vec<(&'a str, Self)>> {
        Ok(self.entries()?.into_iter().filter(|(name, _)| !name.starts_with("x-")).collect())
    }

    /// Refuses every key but these, which are separated by spaces.
    pub fn only(&self, known: &str) -> Result<()> {
        match self.fields()?.into_iter().find(|(name, _)| !known.split(' ').any(|known| known == *name)) {
            Some((name, node)) => Err(node.unknown(name, known.split(' '))),
            None => Ok(()),
        }
    }

    pub fn unknown<S: AsRef<str>>(&self, name: &str, known: impl IntoIterator<Item = S>) -> Error {
        self.refuse(format_args!(
            "Berth allows no such key here; {}",
            hint(&shown(name, PART_LETTERS), known)
        ))
    }

    /// A single value counts as a list of one.
    pub fn items(&self) -> Vec<Self> {
        let item =
            |(index, value)| Self { document: self.document, value, key: format!("{}[{index}]", self.key) };
        match self.value {
            Value::Null => Vec::new(),
            Value::Array(items) => items.iter().enumerate().map(item).collect(),
            _ => vec![self.clone()],
        }
    }

    /// From a mapping, or a list of `NAME=value`.
    pub fn pairs(&self) -> Result<Vec<(String, Option<String>, Self)>> {
        if self.value.is_object() {
            let pair = |(name, node): (&str, Self)| {
                let value = (!node.value.is_null()).then(|| node.text()).transpose()?;
                Ok((name.into(), value, node))
            };
            return self.entries()?.into_iter().map(pair).collect();
        }
        let pair = |node: Self| {
            let text = node.text()?;
            Ok(match text.split_once('=') {
                Some((name, value)) => (name.into(), Some(value.into()), node),
                None => (text, None, node),
            })
        };
        self.items().into_iter().map(pair).collect()
    }

    pub fn text(&self) -> Result<String> {
        match self.value {
            Value::String(text) if text.contains('\0') => Err(self.refuse("it can't hold a NUL character")),
            Value::String(text) => Ok(text.clone()),
            Value::Number(_) | Value::Bool(_) => Ok(self.value.to_string()),
            _ => Err(self.refuse("it must be a single value; put it in quotes if it has \": \" in it")),
        }
    }

    pub fn texts(&self) -> Result<Vec<String>> {
        self.items().iter().map(Self::text).collect()
    }

    /// Interpolation leaves text where a number or a boolean is meant, so every kind is read from text.
    pub fn parse<T>(&self, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        let text = self.text()?;
        parse(text.trim())
            .ok_or_else(|| self.refuse(format_args!("{:?} is not {expected}", shown(&text, PART_LETTERS))))
    }

    pub fn boolean(&self) -> Result<bool> {
        self.parse("true or false", |text| match text.to_lowercase().as_str() {
            "true" | "yes" | "on" | "y" => Some(true),
            "false" | "no" | "off" | "n" => Some(false),
            _ => None,
        })
    }

    pub fn integer(&self) -> Result<i64> {
        self.parse("a whole number", |text| text.parse().ok())
    }

    pub fn size(&self) -> Result<u64> {
        self.parse("a size like \"512m\"", |text| {
            text.parse().ok().map(|berth_actors::size::Size(bytes)| bytes)
        })
    }

    pub fn duration(&self) -> Result<Duration> {
        self.parse("a duration like \"1m30s\"", |text| humantime::parse_duration(text).ok())
    }

    /// The choices are separated by spaces.
    pub fn one_of(&self, choices: &str) -> Result<String> {
        let expected = format!("one of: {}", choices.replace(' ', ", "));
        self.parse(&expected, |text| choices.split(' ').find(|choice| *choice == text).map(String::from))
    }

    /// Checks the name of a service or a volume, which becomes part of names in Docker.
    pub fn name(&self, name: &str) -> Result<String> {
        name.parse::<Name>().map(|_| name.into()).map_err(|error| self.refuse(error))
    }

    pub fn path(&self) -> Result<PathBuf> {
        self.resolve(&self.document.directory, &self.text()?)
    }

    pub fn resolve(&self, directory: &Path, written: &str) -> Result<PathBuf> {
        files::resolve(directory, Path::new(written)).ok_or_else(|| {
            self.refuse(format_args!(
                "{:?} is outside the workspace; name a path in it, like \"./src\"",
                shown(written, PART_LETTERS)
            ))
        })
    }
}
