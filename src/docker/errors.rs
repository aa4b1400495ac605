//! What a failed call to the engine means for its caller.

use berth_actors::model::{Code, Error};
use bollard::errors::Error as ApiError;

/// Faults of a container's specification that some engines report as their own.
const LASTING_FAULTS: [&str; 4] = [
    "exec format error",
    "executable file not found",
    "bind source path does not exist",
    "invalid mount config",
];
const LONGEST_REASON: usize = 1000;

#[derive(Debug)]
pub struct Failure {
    task: &'static str,
    cause: Cause,
}

#[derive(Debug)]
enum Cause {
    /// The engine said no. Once a reply has begun to stream, it can't give a status.
    Reply {
        status: Option<u16>,
        reason: String,
    },
    Garbled(String),
    NoContact(String),
}

impl Failure {
    /// `task` completes the sentence "Docker could not ...".
    pub fn new(task: &'static str, error: ApiError) -> Self {
        let cause = match error {
            // Another version has taken the engine's place, and only a new connection agrees with it.
            ApiError::DockerResponseServerError { status_code: 400, message }
                if message.starts_with("client version") =>
            {
                Cause::NoContact(one_line(&message))
            }
            ApiError::DockerResponseServerError { status_code: 502..=504, message } => {
                Cause::NoContact(one_line(&message))
            }
            ApiError::DockerResponseServerError { status_code, message } => {
                Cause::Reply { status: Some(status_code), reason: one_line(&message) }
            }
            ApiError::DockerStreamError { error } => Cause::Reply { status: None, reason: one_line(&error) },
            ApiError::RequestTimeoutError => Cause::NoContact("it did not answer in time".into()),
            ApiError::HyperLegacyError { .. }
            | ApiError::HyperResponseError { .. }
            | ApiError::IOError { .. }
            | ApiError::SocketNotFoundError(_) => {
                Cause::NoContact(anyhow::Error::new(error).root_cause().to_string())
            }
            other => Cause::Garbled(one_line(&other.to_string())),
        };
        Self { task, cause }
    }

    pub fn status(&self) -> Option<u16> {
        match self.cause {
            Cause::Reply { status, .. } => status,
            _ => None,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.status() == Some(404)
    }

    /// The engine's own words, if it answered.
    pub fn reason(&self) -> Option<&str> {
        match &self.cause {
            Cause::Reply { reason, .. } => Some(reason),
            _ => None,
        }
    }

    pub fn into_error(self) -> Error {
        let task = self.task;
        match self.cause {
            Cause::NoContact(reason) => Code::DockerUnavailable
                .error(format_args!("can't reach Docker to {task}: {reason}; check that Docker is running")),
            Cause::Reply { reason, .. } | Cause::Garbled(reason) => Code::DockerFailed
                .error(format_args!("Docker could not {task}: {reason}; try again, or see Docker's log")),
        }
    }

    /// For creating and starting, where the fault may lie in what was asked for.
    pub fn into_launch_error(self) -> Error {
        match &self.cause {
            Cause::Reply { status, reason }
                if matches!(status, Some(400 | 403)) || LASTING_FAULTS.iter().any(|fault| reason.contains(fault)) =>
            {
                Code::ContainerRefused.error(format_args!(
                    "Docker refused to {}: {reason}; check the session's directory and image, and the mounts and \
                     memory of its profile",
                    self.task
                ))
            }
            _ => self.into_error(),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.into_error()
    }
}

/// Turns "no such thing" into `None`.
pub fn found<T>(reply: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match reply {
        Err(failure) if failure.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}

/// Makes the words of a registry or a container fit to print.
pub fn one_line(text: &str) -> String {
    let words = text.split(|letter: char| letter.is_control() || letter.is_whitespace());
    let line = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    line.trim_end_matches('.').chars().take(LONGEST_REASON).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(status_code: u16, message: &str) -> ApiError {
        ApiError::DockerResponseServerError { status_code, message: message.into() }
    }

    #[test]
    fn only_what_cannot_change_is_refused() {
        for (error, code) in [
            (reply(400, "Minimum memory limit allowed is 6MB"), Code::ContainerRefused),
            (reply(500, "bind source path does not exist: /a"), Code::ContainerRefused),
            (reply(500, "exec /sbin/docker-init: exec format error"), Code::ContainerRefused),
            (reply(409, "Conflict. The container name is already in use"), Code::DockerFailed),
            (reply(404, "No such container"), Code::DockerFailed),
            (reply(500, "device or resource busy"), Code::DockerFailed),
            (reply(400, "client version 1.41 is too old"), Code::DockerUnavailable),
            (reply(503, "shutting down"), Code::DockerUnavailable),
            (ApiError::RequestTimeoutError, Code::DockerUnavailable),
            (std::io::Error::from(std::io::ErrorKind::ConnectionReset).into(), Code::DockerUnavailable),
        ] {
            let error = Failure::new("start the container", error).into_launch_error();
            assert_eq!(error.code, code, "{error}");
        }
    }

    #[test]
    fn foreign_words_become_one_bounded_line_with_no_escapes() {
        assert_eq!(one_line("denied:\r\n\x1b[2J  log in.\n"), "denied: [2J log in");
        assert_eq!(one_line(&"é".repeat(5000)).chars().count(), LONGEST_REASON);
    }
}
