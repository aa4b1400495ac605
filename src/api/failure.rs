use axum::{
    Json,
    response::{IntoResponse, Response},
};
use berth_actors::model::{Code, Error};
use http::StatusCode;

/// An error as an HTTP response.
pub(super) struct Failure(Error);

impl Failure {
    pub fn bad_request(cause: impl std::fmt::Display) -> Self {
        Self(Code::InvalidRequest.error(cause))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        use Code::*;
        let status = match self.0.code {
            InvalidRequest | InvalidConfig | LimitExceeded | UnknownImage | ContainerRefused => {
                StatusCode::BAD_REQUEST
            }
            PermissionDenied | UploadNeeded | WorkspaceOwnershipViolation => StatusCode::FORBIDDEN,
            UnknownSession | UnknownActor | UnknownMessage | UnknownRef => StatusCode::NOT_FOUND,
            NameTaken | SessionBusy | SessionFailed | SessionArchived | UnsavedWork | DaemonRunning
            | PushRejected => StatusCode::CONFLICT,
            DockerUnavailable | DockerFailed | WorkerUnavailable | WorkspaceUnavailable | StoreFailed
            | DaemonUnavailable | ActorRestarted | ActorStopped => StatusCode::SERVICE_UNAVAILABLE,
            RemoteUnavailable | UpstreamUnavailable => StatusCode::BAD_GATEWAY,
            Timeout => StatusCode::GATEWAY_TIMEOUT,
            Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, Json(self.0)).into_response()
    }
}
