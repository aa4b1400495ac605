//! What Berth answers in a server's place. It is plain text, so nothing in it can act in a browser.

use std::fmt::Display;

use axum::response::{IntoResponse, Response};
use berth_actors::{model::Code, previews::Passage};
use http::{HeaderValue, Method, StatusCode, header};

use crate::wire;

pub enum Page {
    Unknown,
    NotAPath,
    Crowded,
    Silent,
    Dead(String),
}

impl Page {
    pub fn dead(passage: &Passage, cause: impl Display) -> Self {
        let Passage { session, endpoint, .. } = passage;
        let (port, cause) = (endpoint.port, wire::one_line(&cause.to_string()));
        Self::Dead(match &endpoint.service {
            None => format!(
                "Berth can't reach port {port} of session {session}: {cause}.\n\n\
                 Start a server on that port, as with `berth exec {session} -- COMMAND`."
            ),
            Some(service) => format!(
                "Berth can't reach port {port} of the service {service} in session {session}: {cause}.\n\n\
                 `berth services {session}` shows whether it runs."
            ),
        })
    }

    pub fn unreachable(passage: &Passage, error: berth_actors::model::Error) -> Self {
        if error.code == Code::UnknownSession { Self::Unknown } else { Self::dead(passage, error) }
    }

    pub fn answering(self, method: &Method) -> Response {
        let (status, text) = match &self {
            Self::Unknown => (
                StatusCode::NOT_FOUND,
                "Berth has no preview at this address. `berth preview` lists those that it has.",
            ),
            Self::NotAPath => (StatusCode::BAD_REQUEST, "A preview is no proxy: ask it for a path."),
            Self::Crowded => {
                (StatusCode::SERVICE_UNAVAILABLE, "This preview has too many connections; close some.")
            }
            Self::Silent => (StatusCode::GATEWAY_TIMEOUT, "The server took the request and never answered."),
            Self::Dead(text) => (StatusCode::BAD_GATEWAY, text.as_str()),
        };
        let headers = [(header::X_CONTENT_TYPE_OPTIONS, "nosniff"), (header::CACHE_CONTROL, "no-store")];
        let mut response = (status, headers, format!("{text}\n")).into_response();
        // A tab that was opened too early comes to life by itself.
        if status == StatusCode::BAD_GATEWAY && method == Method::GET {
            response.headers_mut().insert(header::REFRESH, HeaderValue::from(3));
        }
        response
    }
}
