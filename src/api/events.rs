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
use futures_util::stream;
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

    let as_lines = wants_json_lines(&headers);
    let body = stream::unfold(frames, move |mut frames| async move {
        let bytes = match tokio::time::timeout(HEARTBEAT, frames.recv()).await {
            Ok(Some(Frame::Events(page))) => Ok(if as_lines { page.lines } else { as_sse(&page) }),
            Ok(Some(Frame::End)) => return None,
            // An error cuts the connection, so the client can tell this from the end.
            Ok(None) => Err(io::Error::other("the viewer stopped")),
            Err(_) => Ok(Bytes::from_static(if as_lines { b"\n" } else { b":\n\n" })),
        };
        Some((bytes, frames))
    });
    let content_type = if as_lines { JSON_LINES } else { "text/event-stream" };
    Ok(([(header::CONTENT_TYPE, content_type), (header::CACHE_CONTROL, "no-cache")], Body::from_stream(body))
        .into_response())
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
