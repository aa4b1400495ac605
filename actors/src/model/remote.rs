//! Where a repository comes from, and what of it a session starts with.

use std::{
    fmt,
    path::{Component, Path, PathBuf},
};

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::{Code, CommitId, Error, Result, User, hex};

const NETWORK_SCHEMES: [&str; 5] = ["https", "http", "ssh", "git+ssh", "git"];
const TOKEN_PREFIXES: [&str; 5] = ["ghp_", "gho_", "ghs_", "github_pat_", "glpat-"];

/// An absolute path or a URL that git can't take for an option or a command, and that holds no password.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Remote {
    url: String,
    /// The user who uploads this local repository, because the daemon doesn't read it for them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lender: Option<u32>,
}

/// A branch, a tag or a commit id, with nothing that git could take for an option or an expression.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct GitRef(String);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Checkout {
    pub remote: Remote,
    /// As it was asked for. `None` is the remote's `HEAD`.
    pub reference: Option<GitRef>,
    /// `None` if the repository has no commits.
    pub commit: Option<CommitId>,
    pub submodules: Vec<Submodule>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Submodule {
    pub name: String,
    /// Relative to the repository that holds it.
    pub path: String,
    pub checkout: Checkout,
}

/// A network URL, cut around its user and its host.
struct Parts<'a> {
    /// With its "://", or empty for the form `host:path`.
    scheme: &'a str,
    user: Option<&'a str>,
    host: &'a str,
    /// With the '/' or ':' that ends the host.
    path: &'a str,
}

impl<'a> Parts<'a> {
    fn of(url: &'a str) -> Option<Self> {
        let (scheme, rest) = url.split_at(url.find("://").map_or(0, |at| at + 3));
        let end = if scheme.is_empty() {
            let bracket = rest.find("]:").map(|at| at + 1);
            bracket.or(rest.find(':')).filter(|&colon| !rest[..colon].contains('/'))?
        } else {
            rest.find('/').unwrap_or(rest.len())
        };
        let (authority, path) = rest.split_at(end);
        let (user, host) = authority.rsplit_once('@').map_or((None, authority), |(u, h)| (Some(u), h));
        Some(Self { scheme, user, host, path })
    }
}

impl Remote {
    /// No refusal quotes the text, which may hold a secret.
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |why: &str| Err(Code::InvalidRequest.error(format_args!("the repository {why}")));
        let url = match text.strip_prefix("file://") {
            Some(rest) => {
                let path = percent_decode_str(rest.strip_prefix("localhost").unwrap_or(rest));
                path.decode_utf8().ok().filter(|path| path.starts_with('/')).unwrap_or_default()
            }
            None => text.into(),
        };
        if url.starts_with('-') || url.len() > 4096 || url.contains(char::is_control) {
            return invalid("can't start with a dash, hold control characters or be over 4096 bytes long");
        }
        if url.starts_with('/') {
            let path: PathBuf = Path::new(&*url).components().collect();
            return Ok(Self { url: path.display().to_string(), lender: None });
        }
        let known = |parts: &Parts| match parts.scheme.strip_suffix("://") {
            Some(scheme) => NETWORK_SCHEMES.contains(&scheme),
            None => !parts.path.starts_with("::"),
        };
        let Some(Parts { scheme, user, host, path }) = Parts::of(&url).filter(known) else {
            return invalid("must be an absolute path, host:path, or an https, http, ssh, git or file URL");
        };
        let is_token = |user: &str| TOKEN_PREFIXES.iter().any(|prefix| user.starts_with(prefix));
        if user.is_some_and(|user| user.contains(':') || is_token(user))
            || scheme.starts_with("http") && path.contains(['?', '#'])
        {
            return invalid(
                "URL holds a password or token, which Berth would have to store; leave it out and give it \
                 to a git credential helper (see `git help credentials`)",
            );
        }
        let dashed = [user.unwrap_or_default(), host, path.trim_start_matches(':')];
        if host.is_empty() || dashed.iter().any(|part| part.starts_with('-')) {
            return invalid("URL needs a host, and its user, host and path can't start with a dash");
        }
        let slashes = path.get(2..).map_or(0, |path| path.len() - path.trim_end_matches('/').len());
        Ok(Self { url: url[..url.len() - slashes].into(), lender: None })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// The URL as a session may see it.
    pub fn url_without_user(&self) -> String {
        Parts::of(&self.url)
            .filter(|_| self.path().is_none())
            .map_or_else(|| self.url.clone(), |url| [url.scheme, url.host, url.path].concat())
    }

    /// Where it is on this host, unless it is reached over a network.
    pub fn path(&self) -> Option<&Path> {
        self.url.starts_with('/').then(|| Path::new(&self.url))
    }

    /// Whether only the user who opened the session can reach it.
    pub fn is_lent(&self) -> bool {
        self.lender.is_some()
    }

    pub fn lent_by(self, user: User) -> Self {
        Self { lender: Some(user.uid), ..self }
    }

    /// Names its cache and its actor: something readable, and a digest that tells remotes apart.
    pub fn cache_name(&self) -> String {
        use sha2::{Digest, Sha256};
        let last = self.url.trim_end_matches(".git").rsplit(['/', ':']).find(|part| !part.is_empty());
        let readable = last.unwrap_or_default().chars().take(40);
        let readable: String = readable.map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
        let lender = self.lender.map(|uid| uid.to_string()).unwrap_or_default();
        let digest = Sha256::digest(format!("{lender}\n{}", self.url));
        let digest = hex(&digest[..10]);
        format!("{readable}-{digest}").trim_start_matches('-').into()
    }

    /// The remote that a URL in this repository's `.gitmodules` means.
    pub fn submodule(&self, url: &str) -> Result<Self> {
        let remote = if url.starts_with("./") || url.starts_with("../") {
            Self::parse(&self.join(url)?)?
        } else {
            Self::parse(url)?
        };
        if remote.path().is_some() && self.path().is_none() {
            return Err(Code::InvalidRequest.error("a repository from the network may not name a local path"));
        }
        Ok(remote)
    }

    fn join(&self, relative: &str) -> Result<String> {
        let path = Parts::of(&self.url).filter(|_| self.path().is_none()).map_or(&*self.url, |url| url.path);
        let path = path.strip_prefix(':').unwrap_or(path);
        let mut joined = PathBuf::from(path);
        for component in Path::new(relative).components() {
            match component {
                Component::ParentDir if !joined.pop() => {
                    return Err(Code::InvalidRequest.error("its relative URL climbs above the host"));
                }
                Component::Normal(name) => joined.push(name),
                _ => {}
            }
        }
        let host = &self.url[..self.url.len() - path.len()];
        let slash = if path.is_empty() && !host.ends_with(':') { "/" } else { "" };
        Ok(format!("{host}{slash}{}", joined.display()))
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.url_without_user())
    }
}

impl GitRef {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<CommitId> for GitRef {
    fn from(commit: CommitId) -> Self {
        Self(commit.to_string())
    }
}

impl TryFrom<String> for GitRef {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let bad_part = |part: &str| part.is_empty() || part.starts_with('.') || part.ends_with(".lock");
        let malformed = text.len() > 1024
            || text.starts_with(['-', '+'])
            || text.ends_with('.')
            || text == "@"
            || text.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
            || text.contains("..")
            || text.contains("@{")
            || text.split('/').any(bad_part);
        if malformed {
            return Err(Code::InvalidRequest
                .error(format_args!("{text:?} is not a valid ref: name a branch, a tag or a commit id")));
        }
        Ok(Self(text))
    }
}

impl Checkout {
    /// Its own remote, and those of its submodules at any depth.
    pub fn remotes(&self) -> Vec<&Remote> {
        let below = self.submodules.iter().flat_map(|submodule| submodule.checkout.remotes());
        std::iter::once(&self.remote).chain(below).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn remote(text: &str) -> Remote {
        Remote::parse(text).unwrap()
    }

    #[test]
    fn each_spelling_is_normalised_and_shown_without_its_user() {
        for (text, url, shown) in [
            ("/a/./b/", "/a/b", "/a/b"),
            ("/a@b:c", "/a@b:c", "/a@b:c"),
            ("file:///a%20b/", "/a b", "/a b"),
            ("git@host:a/b.git", "git@host:a/b.git", "host:a/b.git"),
            ("me@[::1]:a", "me@[::1]:a", "[::1]:a"),
            ("ssh://me@host:22/a/", "ssh://me@host:22/a", "ssh://host:22/a"),
            ("https://me@host/a", "https://me@host/a", "https://host/a"),
        ] {
            assert_eq!((remote(text).url(), &*remote(text).to_string()), (url, shown));
        }
    }

    #[test]
    fn options_helpers_and_secrets_are_refused_and_never_quoted() {
        for text in [
            "",
            "a/b",
            "--upload-pack=secret",
            "ext::secret",
            "hg::https://secret/a",
            "ftp://secret/a",
            "file://secret/a",
            "file:///a%0Asecret",
            "ssh://-oProxyCommand=secret/a",
            "me@-secret:a",
            "host:-secret",
            "https://me:secret@host/a",
            "https://ghp_secret@host/a",
            "https://host/a?token=secret",
        ] {
            let error = Remote::parse(text).unwrap_err();
            assert_eq!(
                (error.code, error.message.contains("secret")),
                (Code::InvalidRequest, false),
                "{text}"
            );
        }
    }

    #[test]
    fn a_relative_submodule_stays_on_its_host() {
        for (base, url, joined) in [
            ("https://host/a/b.git", "../c.git", "https://host/a/c.git"),
            ("git@host:a/b", "../../c/d", "git@host:c/d"),
            ("/a/b", "./c", "/a/b/c"),
        ] {
            assert_eq!(remote(base).submodule(url).unwrap().url(), joined);
        }
        for url in ["../../../other/a", "/etc", "file:///etc", "ext::a"] {
            assert_eq!(remote("https://host/a/b").submodule(url).unwrap_err().code, Code::InvalidRequest);
        }
    }

    #[test]
    fn each_lender_has_a_cache_of_their_own() {
        let name = remote("/src/my app/.git").cache_name();
        assert!(name.starts_with("my-app-"), "{name}");
        assert_ne!(remote("/src/my app/.git").lent_by(User::ROOT).cache_name(), name);
    }

    #[test]
    fn a_ref_is_never_an_option_or_an_expression() {
        for text in ["", "-a", "+a", "a..b", "a^", "a~1", "a:b", "a b", "@{1}", "/a", "a/", "a/.b", "a\n"] {
            assert_eq!(GitRef::try_from(text.to_owned()).unwrap_err().code, Code::InvalidRequest, "{text:?}");
        }
        for text in ["main", "feature/é", "v1.0", "refs/pull/1/head", "abc123"] {
            assert_eq!(GitRef::try_from(text.to_owned()).unwrap().as_str(), text);
        }
    }
}
