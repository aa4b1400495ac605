//! Compose's `${VARIABLE}` syntax.

use std::collections::{BTreeMap, BTreeSet};

pub type Variables = BTreeMap<String, String>;

const NESTING: usize = 16;
const MALFORMED: &str = "it has a malformed \"${\"; write ${NAME} or ${NAME:-default}, or $$ for a dollar";

pub struct Interpolation<'a> {
    /// The first that has a name gives its value.
    pub scopes: &'a [&'a Variables],
    /// The most that the result may be long.
    pub room: usize,
    /// Collects the variables that were used with no value and no default.
    pub unset: BTreeSet<String>,
}

impl Interpolation<'_> {
    pub fn expand(&mut self, template: &str) -> Result<String, String> {
        let mut text = String::new();
        self.append(template, &mut text, 0)?;
        Ok(text)
    }

    fn append(&mut self, mut template: &str, text: &mut String, depth: usize) -> Result<(), String> {
        if depth > NESTING {
            return Err(format!("its variables are nested more than {NESTING} deep"));
        }
        while let Some((before, after)) = template.split_once('$') {
            text.push_str(before);
            let expression;
            (expression, template) = match after.strip_prefix('{') {
                Some(braced) => split_at_closing_brace(braced).ok_or(MALFORMED)?,
                None => split_name(after),
            };
            if expression.is_empty() && !after.starts_with('{') {
                text.push('$');
                template = after.strip_prefix('$').unwrap_or(after);
            } else {
                self.substitute(expression, text, depth)?;
            }
            if text.len() > self.room {
                return Err("its variables expand to too much text".into());
            }
        }
        text.push_str(template);
        Ok(())
    }

    fn substitute(&mut self, expression: &str, text: &mut String, depth: usize) -> Result<(), String> {
        let (name, modifier) = split_name(expression);
        let value = self.scopes.iter().find_map(|scope| scope.get(name));
        let (value, operation) = match modifier.strip_prefix(':') {
            Some(operation) => (value.filter(|value| !value.is_empty()), operation),
            None => (value, modifier),
        };
        match (operation.split_at_checked(1), value) {
            _ if name.is_empty() => return Err(MALFORMED.into()),
            (None, Some(value)) if modifier.is_empty() => text.push_str(value),
            (None, None) if modifier.is_empty() => drop(self.unset.insert(name.into())),
            (Some(("-" | "?", _)), Some(value)) => text.push_str(value),
            (Some(("-", other)), None) | (Some(("+", other)), Some(_)) => {
                self.append(other, text, depth + 1)?
            }
            (Some(("+", _)), None) => {}
            (Some(("?", why)), None) => {
                return Err(format!(
                    "it needs a value for {name} in the .env beside the Compose file ({why:?})"
                ));
            }
            _ => return Err(MALFORMED.into()),
        }
        Ok(())
    }
}

fn split_name(text: &str) -> (&str, &str) {
    if text.starts_with(|first: char| first.is_ascii_digit()) {
        return ("", text);
    }
    text.split_at(
        text.find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').unwrap_or(text.len()),
    )
}

fn split_at_closing_brace(text: &str) -> Option<(&str, &str)> {
    let mut open = 1;
    let (end, _) = text.match_indices(['{', '}']).find(|&(_, brace)| {
        open += if brace == "{" { 1 } else { -1 };
        open == 0
    })?;
    Some((&text[..end], &text[end + 1..]))
}
