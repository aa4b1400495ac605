//! A transcript as server-sent events, or as JSON lines.

use std::{io, time::Duration};

use axum::{
    body::Body,
    extract::{
        Path, Query, State,
        rejection::{PathRejection, QueryRejection},
    },
    response::{IntoResponse, Response},
};
use berth_actors::{ports::Page, runtime::AddressBook, session::Watch, sessions, viewer::Frame};
use bytes::Bytes;
use futures_util::{Stream, stream};
use http::{HeaderMap, header};
use serde::Deserialize;
use tokio::sync::mpsc;

use super::{Failure, JSON_LINES, despite_retirement, wants_json_lines};

const HEARTBEAT: Duration = Duration::from_secs(15);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Options {
    #[serde(default)]
    since: u64,
    #[serde(default)]
    follow: bool,
}

pub(super) async fn stream(
    State(book): State<AddressBook>,
    selector: Result<Path<String>, PathRejection>,
    options: Result<Query<Options>, QueryRejection>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    let Path(selector) = selector.map_err(Failure::bad_request)?;
    let Query(Options { since, follow }) = options.map_err(Failure::bad_request)?;
    let since = match headers.get("last-event-id") {
        Some(id) => id
            .to_str()
            .ok()
            .and_then(|id| id.parse().ok())
            .ok_or_else(|| Failure::bad_request("Last-Event-ID must be an event's seq"))?,
        None => since,
    };
    let (client, frames) = mpsc::channel(1);
    despite_retirement(|| async {
        sessions::find(&book, &selector).await?.call(Watch { since, follow, client: client.clone() }).await
    })
    .await?;

    let framing = Framing::asked_for(&headers);
    let body = stream::unfold(frames, move |mut frames| async move {
        let bytes = match framing.or_heartbeat(frames.recv()).await {
            Ok(Some(Frame::Events(page))) => {
                Ok(if framing == Framing::Lines { page.lines } else { as_sse(&page) })
            }
            Ok(Some(Frame::End)) => return None,
            // An error cuts the connection, so the client can tell this from the end.
            Ok(None) => Err(io::Error::other("the viewer stopped")),
            Err(heartbeat) => Ok(heartbeat),
        };
        Some((bytes, frames))
    });
    Ok(framing.respond(body))
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Framing {
    Sse,
    Lines,
}

impl Framing {
    pub fn asked_for(headers: &HeaderMap) -> Self {
        if wants_json_lines(headers) { Self::Lines } else { Self::Sse }
    }

    pub async fn or_heartbeat<T>(self, next: impl Future<Output = T>) -> Result<T, Bytes> {
        let heartbeat = Bytes::from_static(if self == Self::Lines { b"\n" } else { b":\n\n" });
        tokio::time::timeout(HEARTBEAT, next).await.map_err(|_| heartbeat)
    }

    pub fn respond(self, body: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Response {
        let content_type = if self == Self::Lines { JSON_LINES } else { "text/event-stream" };
        ([(header::CONTENT_TYPE, content_type), (header::CACHE_CONTROL, "no-cache")], Body::from_stream(body))
            .into_response()
    }
}

/// JSON escapes every line break, so no text in an event can pose as another.
fn as_sse(page: &Page) -> Bytes {
    let mut frames = Vec::with_capacity(page.lines.len() * 5 / 4);
    let mut start = 0;
    for (seq, end) in (page.first_seq..).zip(memchr::memchr_iter(b'\n', &page.lines)) {
        frames.extend_from_slice(format!("id: {seq}\ndata: ").as_bytes());
        frames.extend_from_slice(&page.lines[start..=end]);
        frames.push(b'\n');
        start = end + 1;
    }
    frames.into()
}
