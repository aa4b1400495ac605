//! Keeps secrets out of the spool.

use std::{cmp::Reverse, mem};

use berth_actors::protocol::Secrets;
use serde_json::Value;

const MASK: &str = "***";
const SHORTEST: usize = 8;
const SECRET_WORDS: [&str; 7] = ["KEY", "TOKEN", "SECRET", "PASS", "CREDENTIAL", "AUTH", "COOKIE"];

/// Every secret that this worker was given, since an old one may still be in a file. Longest first.
#[derive(Default)]
pub struct Masks(Vec<String>);

impl Masks {
    pub fn learn(&mut self, secrets: &Secrets) {
        for (name, value) in secrets {
            // A value of several lines, such as a private key, is often printed a line at a time.
            for line in value.expose().lines().map(str::trim) {
                if looks_secret(name, line) && !self.0.iter().any(|known| known == line) {
                    self.0.push(line.into());
                }
            }
        }
        self.0.sort_by_key(|secret| Reverse(secret.len()));
    }

    pub fn text(&self, text: &mut String) {
        for secret in &self.0 {
            if text.contains(secret) {
                *text = text.replace(secret, MASK);
            }
        }
    }

    pub fn json(&self, value: &mut Value) {
        match value {
            _ if self.0.is_empty() => {}
            Value::String(text) => self.text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.json(item)),
            Value::Object(fields) => {
                for (mut name, mut field) in mem::take(fields) {
                    self.text(&mut name);
                    self.json(&mut field);
                    fields.insert(name, field);
                }
            }
            _ => {}
        }
    }

    /// Masks the next piece of a stream. An end that may be the start of a secret waits in `held`.
    pub fn piece(&self, held: &mut String, piece: String) -> String {
        let mut text = if held.is_empty() { piece } else { mem::take(held) + &piece };
        self.text(&mut text);
        let earliest = text.len().saturating_sub(self.0.first().map_or(0, String::len));
        let start = (earliest..text.len()).find(|&start| {
            text.get(start..).is_some_and(|end| self.0.iter().any(|secret| secret.starts_with(end)))
        });
        *held = text.split_off(start.unwrap_or(text.len()));
        text
    }
}

/// An env_file also holds settings, and masking "production" or a path would only garble the output.
fn looks_secret(name: &str, value: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let names_place = ["_FILE", "_PATH", "_DIR", "_URL"].iter().any(|end| name.ends_with(end));
    let names_secret =
        !names_place && !name.contains("AUTHOR_") && SECRET_WORDS.iter().any(|word| name.contains(word));
    let has_password = value.split_once("://").is_some_and(|(_, rest)| rest.contains('@'));
    let is_random = value
        .split(|letter: char| !letter.is_ascii_alphanumeric())
        .any(|run| run.len() >= 16 && run.contains(char::is_numeric) && run.contains(char::is_alphabetic));
    value.len() >= SHORTEST && (names_secret || has_password || is_random)
}

#[cfg(test)]
mod tests {
    use berth_actors::protocol::Secret;

    use super::*;

    fn masks(secrets: &[(&str, &str)]) -> Masks {
        let mut masks = Masks::default();
        masks.learn(&secrets.iter().map(|&(name, value)| (name.into(), Secret::new(value))).collect());
        masks
    }

    #[test]
    fn a_secret_is_masked_wherever_a_read_splits_it() {
        let (masks, text) = (masks(&[("A_KEY", "sk-sk-é12345")]), "é sk-sk-sk-é12345 sk-\n");
        for (split, _) in text.char_indices() {
            let held = &mut String::new();
            let shown = masks.piece(held, text[..split].into()) + &masks.piece(held, text[split..].into());
            assert_eq!((shown.as_str(), held.as_str()), ("é sk-*** sk-\n", ""));
        }
    }

    #[test]
    fn settings_and_short_values_are_left_alone() {
        for (name, value, is_masked) in [
            ("NODE_ENV", "production", false),
            ("ANTHROPIC_MODEL", "claude-sonnet-4-5-20250929", false),
            ("TOKEN_FILE", "/credentials/token", false),
            ("GIT_AUTHOR_NAME", "Build Agent", false),
            ("API_KEY", "true", false),
            ("db_password", "correct horse", true),
            ("DATABASE_URL", "postgres://app:hunter2@db/app", true),
            ("GH", "ghp_0123456789abcdefABCDEF", true),
        ] {
            let mut text = value.to_owned();
            masks(&[(name, value)]).text(&mut text);
            assert_eq!(text == MASK, is_masked, "{name}");
        }
    }
}
