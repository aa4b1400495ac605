//! Image names. The engine has the last word on their grammar.

use berth_actors::model::{Code, Error, Result};

pub const DOCKER_HUB: &str = "docker.io";

/// A name that stays one piece of text in a URL or a message.
#[derive(Debug, Clone, Copy)]
pub struct Reference<'a>(&'a str);

impl<'a> Reference<'a> {
    pub fn parse(name: &'a str) -> Result<Self> {
        let well_formed = name.len() <= 512
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/:@[]".contains(&byte))
            && name
                .split('/')
                .all(|part| part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '['));
        if well_formed { Ok(Self(name)) } else { Err(malformed(name)) }
    }

    pub fn as_str(self) -> &'a str {
        self.0
    }

    /// An id names an image on this engine only, so it can't be pulled.
    pub fn is_id(self) -> bool {
        let is_hex = |text: &str| text.bytes().all(|byte| byte.is_ascii_hexdigit());
        self.0.strip_prefix("sha256:").map_or(self.0.len() == 64 && is_hex(self.0), is_hex)
    }

    /// With neither a tag nor a digest, the engine would pull every tag.
    pub fn pinned(self) -> String {
        let last = self.0.rsplit_once('/').map_or(self.0, |(_, last)| last);
        if last.contains([':', '@']) { self.0.to_owned() } else { format!("{}:latest", self.0) }
    }

    pub fn registry(self) -> &'a str {
        match self.0.split_once('/') {
            Some((first, _)) if first.contains(['.', ':']) || first == "localhost" => first,
            _ => DOCKER_HUB,
        }
    }
}

pub fn malformed(name: &str) -> Error {
    Code::UnknownImage.error(format_args!(
        "{name:?} is not an image name: use `host`, or a lowercase name such as debian:12 or \
         registry.example.com/team/image:tag"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_means_one_tag_on_one_registry() {
        for (name, pinned, registry) in [
            ("debian", "debian:latest", DOCKER_HUB),
            ("team/app:1.2", "team/app:1.2", DOCKER_HUB),
            ("localhost/app", "localhost/app:latest", "localhost"),
            ("127.0.0.1:5000/a/b", "127.0.0.1:5000/a/b:latest", "127.0.0.1:5000"),
            ("example.com/app@sha256:ab", "example.com/app@sha256:ab", "example.com"),
        ] {
            let reference = Reference::parse(name).unwrap();
            assert_eq!((reference.pinned().as_str(), reference.registry()), (pinned, registry));
            assert!(!reference.is_id());
        }
        assert!(Reference("sha256:0a1b").is_id() && Reference(&"f".repeat(64)).is_id());
    }

    #[test]
    fn a_name_that_could_change_a_url_is_malformed() {
        for name in ["", "a/../b", "/a", "a//b", "a/", "a?all=1", "a#b", "a%2fb", "a b", "a\n", "-a", "é"] {
            let error = Reference::parse(name).unwrap_err();
            assert_eq!(error.code, Code::UnknownImage, "{name:?}");
            assert!(!error.message.contains('\n'));
        }
    }
}
