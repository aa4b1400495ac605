use std::fmt::Display;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure as a client sees it: a code for programs, and one line with the cause and the fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize, JsonSchema)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
    #[serde(
        default,
        skip_serializing_if = "Option::is_none",
        deserialize_with = "super::PlainJson::optional_field"
    )]
    pub details: Option<Box<serde_json::Value>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidRequest,
    InvalidConfig,
    PermissionDenied,
    LimitExceeded,
    UnknownSession,
    UnknownActor,
    UnknownMessage,
    UnknownImage,
    UnknownRef,
    /// The remote can't be reached, refused the host's credentials, or is no repository.
    RemoteUnavailable,
    PushRejected,
    /// The daemon doesn't read a local repository for this caller, who must upload it.
    UploadNeeded,
    NameTaken,
    SessionBusy,
    SessionFailed,
    SessionArchived,
    UnsavedWork,
    /// The engine can't be reached. This may pass.
    DockerUnavailable,
    /// The engine failed in a way that another try may not repeat.
    DockerFailed,
    /// The container can't be made as specified, so another try is pointless.
    ContainerRefused,
    WorkerUnavailable,
    /// Nothing answers on a port of a session or of a service.
    UpstreamUnavailable,
    WorkspaceUnavailable,
    WorkspaceOwnershipViolation,
    StoreFailed,
    DaemonUnavailable,
    DaemonRunning,
    /// The actor restarted before it replied. The message may or may not have taken effect.
    ActorRestarted,
    /// The actor has stopped for good and never saw the message.
    ActorStopped,
    Timeout,
    /// Also stands for any code that only a newer build knows.
    #[serde(other)]
    Internal,
}

impl Code {
    pub fn error(self, message: impl Display) -> Error {
        Error { code: self, message: message.to_string(), details: None }
    }
}

impl Error {
    /// Whether the same request could succeed later with nobody changing anything.
    pub fn is_transient(&self) -> bool {
        use Code::*;
        matches!(
            self.code,
            DockerUnavailable
                | DockerFailed
                | WorkerUnavailable
                | StoreFailed
                | ActorRestarted
                | ActorStopped
                | Timeout
        )
    }
}
