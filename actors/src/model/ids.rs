use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Code, Error};

macro_rules! text_type {
    ($(#[$attribute:meta])* $name:ident($visibility:vis String)) => {
        #[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
        $(#[$attribute])*
        pub struct $name($visibility String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(&self.0)
            }
        }
    };
}

text_type! {
    /// Twelve hex digits. Safe as a file name, a container name and part of a branch name.
    #[serde(try_from = "String")]
    SessionId(String)
}

text_type! {
    /// A name that a user gave to a session.
    #[serde(try_from = "String")]
    Name(String)
}

text_type! {
    /// A full git object id. It is only hex digits, so it can never be read as an option or a revision.
    #[serde(try_from = "String")]
    CommitId(String)
}

text_type!(ContainerId(pub String));
text_type!(ImageId(pub String));

/// Counts a session's containers from 1, so that news of an old one can't affect its successor.
pub type Generation = u64;

impl SessionId {
    const DIGITS: usize = 12;

    pub fn from_random(random: u64) -> Self {
        Self(format!("{:012x}", random >> (64 - 4 * Self::DIGITS)))
    }

    /// The branch that holds a managed session's work.
    pub fn branch(&self) -> String {
        format!("berth/{self}")
    }
}

impl TryFrom<String> for SessionId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        if text.len() == Self::DIGITS && is_hex(&text) {
            return Ok(Self(text));
        }
        Err(Code::InvalidRequest.error(format_args!("{text:?} is not a session id of 12 hex digits")))
    }
}

impl TryFrom<String> for CommitId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        if matches!(text.len(), 40 | 64) && is_hex(&text) {
            return Ok(Self(text));
        }
        Err(Code::InvalidRequest.error("a commit must be given by its full id"))
    }
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let well_formed = text.len() <= 64
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if well_formed {
            return Ok(Self(text));
        }
        Err(Code::InvalidRequest.error(format_args!(
            "{text:?} is not a valid name: use up to 64 letters, digits, '.', '_' or '-', starting with a \
             letter or digit"
        )))
    }
}

macro_rules! parse_by_checking {
    ($($name:ident),*) => {$(
        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                text.to_owned().try_into()
            }
        }
    )*};
}

parse_by_checking!(SessionId, Name, CommitId);

/// In lower case, as digests and tokens are written.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_could_be_paths_or_options_are_invalid() {
        for name in ["", "..", ".a", "a/b", "/abs", "-a", "a b", "é", "a\n", &"a".repeat(65)] {
            assert_eq!(name.parse::<Name>().unwrap_err().code, Code::InvalidRequest, "{name:?}");
        }
        for name in ["a", "9", "Fix-1.2_b", &"a".repeat(64)] {
            assert_eq!(name.parse::<Name>().unwrap().as_str(), name);
        }
    }

    #[test]
    fn every_random_id_parses() {
        for random in [0, 1, u64::MAX] {
            let id = SessionId::from_random(random);
            assert_eq!(id.as_str().parse(), Ok(id.clone()));
        }
    }
}
