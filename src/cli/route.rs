//! The API's URLs. Nothing that a user types can lead to another route than the one meant.

use berth_actors::{
    model::{Code, CommitId, Result, SessionId},
    ports::LogRequest,
    sessions,
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

const API: &str = "http://berth/v1";

/// An actor's path, percent-encoded, and empty for the root.
#[derive(Debug, Clone)]
pub struct ActorPath(String);

/// A session's id, a prefix of it, or its name.
#[derive(Debug, Clone)]
pub struct Session(ActorPath);

impl ActorPath {
    pub const ROOT: Self = Self(String::new());

    pub fn sessions() -> Self {
        Self(sessions::PATH.into())
    }

    pub fn parse(path: &str) -> Result<Self> {
        let segments: Option<String> = path.trim_matches('/').split_terminator('/').map(segment).collect();
        segments.filter(|_| !path.is_empty()).map(Self).ok_or_else(|| {
            Code::UnknownActor.error(format_args!("there is no actor at {path:?}; `berth tree` lists them"))
        })
    }

    pub fn url(&self) -> String {
        format!("{API}/actors{}", self.0)
    }

    pub fn message_url(&self, message: &str) -> Result<String> {
        segment(message).map(|message| self.url() + &message).ok_or_else(|| {
            Code::UnknownMessage
                .error(format_args!("there is no message {message:?}; `berth messages PATH` lists them"))
        })
    }
}

impl Session {
    pub fn parse(selector: &str) -> Result<Self> {
        segment(selector).map(|selector| Self(ActorPath(format!("{}{selector}", sessions::PATH)))).ok_or_else(
            || {
                Code::UnknownSession
                    .error(format_args!("there is no session {selector:?}; `berth ls` lists them"))
            },
        )
    }

    pub fn actor(&self) -> &ActorPath {
        &self.0
    }

    pub fn events_url(&self, since: u64, follow: bool) -> String {
        format!("{API}{}/events?since={since}&follow={follow}", self.0.0)
    }

    pub fn lease(&self) -> ActorPath {
        ActorPath(format!("{}/lease", self.0.0))
    }

    pub fn stack(&self) -> ActorPath {
        ActorPath(format!("{}/stack", self.0.0))
    }

    pub fn logs_url(&self, LogRequest { service, tail, after, follow }: &LogRequest) -> String {
        let options = [
            service.as_ref().map(|name| format!("&service={}", utf8_percent_encode(name, NON_ALPHANUMERIC))),
            tail.map(|lines| format!("&tail={lines}")),
            after.map(|time| format!("&after={time}")),
        ];
        format!("{API}{}/logs?follow={follow}{}", self.0.0, options.into_iter().flatten().collect::<String>())
    }

    pub fn diff_url(&self, stat: bool) -> String {
        format!("{API}{}/diff?stat={stat}", self.0.0)
    }

    pub fn export_url(&self, have: &[CommitId]) -> String {
        let have: Vec<_> = have.iter().map(CommitId::as_str).collect();
        format!("{API}{}/export?have={}", self.0.0, have.join(","))
    }

    pub fn exec_url(&self) -> String {
        format!("{API}{}/exec", self.0.0)
    }
}

impl From<&SessionId> for Session {
    fn from(id: &SessionId) -> Self {
        Self(ActorPath(format!("{}/{id}", sessions::PATH)))
    }
}

pub fn trace_url(path: &str, recursive: bool) -> String {
    format!("{API}/trace?path={}&recursive={recursive}", utf8_percent_encode(path, NON_ALPHANUMERIC))
}

pub fn upload_url(repo: &str) -> String {
    format!("{API}/uploads?repo={}", utf8_percent_encode(repo, NON_ALPHANUMERIC))
}

/// Encoding can't protect dots, which URL parsers resolve anyway, or a slash, which the daemon decodes.
fn segment(text: &str) -> Option<String> {
    let is_plain = !matches!(text, "" | "." | "..") && !text.contains('/');
    is_plain.then(|| format!("/{}", utf8_percent_encode(text, NON_ALPHANUMERIC)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selector_is_one_segment_or_is_refused() {
        for selector in ["", ".", "..", "a/lease", "/", "../store"] {
            assert_eq!(Session::parse(selector).unwrap_err().code, Code::UnknownSession, "{selector:?}");
        }
        for selector in ["a?b", "a#b", "%2e%2e", ".\n.", "a\\b", "é b"] {
            let url = reqwest::Url::parse(&Session::parse(selector).unwrap().exec_url()).unwrap();
            let segments: Vec<_> = url.path_segments().unwrap().collect();
            let ["v1", "sessions", encoded, "exec"] = segments[..] else { panic!("{url}") };
            assert_eq!(percent_encoding::percent_decode_str(encoded).decode_utf8().unwrap(), selector);
        }
    }

    #[test]
    fn outer_slashes_of_a_path_are_optional() {
        let url = |path| ActorPath::parse(path).and_then(|path| path.message_url("status"));
        assert_eq!(url("/").unwrap(), "http://berth/v1/actors/status");
        assert_eq!(url("sessions/a/").unwrap(), "http://berth/v1/actors/sessions/a/status");
        for path in ["", "/sessions//lease", "/sessions/..", "./store"] {
            assert_eq!(url(path).unwrap_err().code, Code::UnknownActor, "{path:?}");
        }
        assert_eq!(ActorPath::ROOT.message_url("a/b").unwrap_err().code, Code::UnknownMessage);
    }
}
