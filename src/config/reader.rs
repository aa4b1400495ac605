//! Reads TOML so that every complaint has a place and a key, and no key goes unnoticed.

use std::{collections::BTreeMap, fmt::Display};

use berth_actors::suggest::hint;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

pub type Parsed<T> = Result<T, Problem>;

pub struct Problem {
    /// In bytes from the start of the text.
    pub offset: usize,
    pub message: String,
}

pub struct Value<'a> {
    /// Dotted, from the top of the file.
    key: String,
    value: &'a Spanned<DeValue<'a>>,
}

/// Learns which keys exist from being asked for them.
pub struct Table<'a> {
    whole: &'a Value<'a>,
    entries: &'a DeTable<'a>,
    known: Vec<&'static str>,
    ignored: Vec<&'static str>,
}

pub fn document<T>(text: &str, read: impl FnOnce(&Value) -> Parsed<T>) -> Parsed<T> {
    let table = DeTable::parse(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let cause = match text.get(offset..).and_then(|rest| rest.chars().next()) {
            // Pasted text brings no-break spaces and curly quotes, which look right.
            Some(odd) if !odd.is_ascii() => {
                format!("retype the character U+{:04X} in plain ASCII", odd as u32)
            }
            _ => error.message().replace('\n', "; "),
        };
        Problem { offset, message: format!("this is not valid TOML: {cause}") }
    })?;
    read(&Value {
        key: String::new(),
        value: &Spanned::new(table.span(), DeValue::Table(table.into_inner())),
    })
}

impl<'a> Value<'a> {
    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn raw(&self) -> &DeValue<'a> {
        self.value.get_ref()
    }

    pub fn problem(&self, message: impl Display) -> Problem {
        Problem { offset: self.value.span().start, message: format!("{}: {message}", self.key) }
    }

    /// It never quotes the value, which may be a secret.
    pub fn expected(&self, what: &str) -> Problem {
        self.problem(format_args!("expected {what}, not this {}", self.raw().type_str()))
    }

    pub fn boolean(&self) -> Parsed<bool> {
        self.raw().as_bool().ok_or_else(|| self.expected("true or false without quotes"))
    }

    pub fn text(&self) -> Parsed<String> {
        let text = self.raw().as_str().ok_or_else(|| self.expected("text in quotes"))?;
        if text.contains('\0') {
            return Err(self.problem("it holds a NUL character; remove that"));
        }
        Ok(text.into())
    }

    pub fn list<T>(&self, read: impl Fn(&Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let items =
            self.value.get_ref().as_array().ok_or_else(|| self.expected("a list like [\"a\", \"b\"]"))?;
        items.iter().map(|value| read(&Self { key: self.key.clone(), value })).collect()
    }

    /// A table whose keys the operator chooses.
    pub fn map<T>(
        &self,
        check_name: impl Fn(&str) -> Result<(), String>,
        read: impl Fn(&Self) -> Parsed<T>,
    ) -> Parsed<BTreeMap<String, T>> {
        let mut map = BTreeMap::new();
        for (name, value) in self.entries()? {
            let (name, value) = (name.get_ref(), self.child(name.get_ref(), value));
            check_name(name).map_err(|message| value.problem(message))?;
            map.insert(name.to_string(), read(&value)?);
        }
        Ok(map)
    }

    /// A table with fixed keys. Any that `read` does not ask for is an error.
    pub fn table<T>(&self, read: impl FnOnce(&mut Table) -> Parsed<T>) -> Parsed<T> {
        let mut table =
            Table { whole: self, entries: self.entries()?, known: Vec::new(), ignored: Vec::new() };
        let result = read(&mut table)?;
        let allowed = [&table.known[..], &table.ignored].concat();
        let unknown = table.entries.iter().filter(|(name, _)| !allowed.contains(&name.get_ref().as_ref()));
        match unknown.min_by_key(|(name, _)| name.span().start) {
            None => Ok(result),
            Some((name, value)) => {
                let hint = hint(&name.get_ref().to_lowercase(), &table.known);
                Err(self.child(name.get_ref(), value).problem(format_args!("there is no such key; {hint}")))
            }
        }
    }

    fn entries(&self) -> Parsed<&'a DeTable<'a>> {
        self.value
            .get_ref()
            .as_table()
            .ok_or_else(|| self.expected(&format!("a section like [{}]", self.key)))
    }

    fn child(&self, name: &str, value: &'a Spanned<DeValue<'a>>) -> Self {
        let dot = if self.key.is_empty() { "" } else { "." };
        Self { key: format!("{}{dot}{}", self.key, name.escape_debug()), value }
    }
}

impl<'a> Table<'a> {
    /// Lets a key pass unread, and says whether it is there. No hint offers it.
    pub fn ignore(&mut self, key: &'static str) -> bool {
        self.ignored.push(key);
        self.entries.contains_key(key)
    }

    pub fn get<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(&Value<'a>) -> Parsed<T>,
    ) -> Parsed<Option<T>> {
        self.known.push(key);
        self.entries.get(key).map(|value| read(&self.whole.child(key, value))).transpose()
    }
}
