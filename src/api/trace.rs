//! An actor's messages as they pass, one JSON object a line.

use std::convert::Infallible;

use axum::{
    body::Body,
    extract::{Query, State, rejection::QueryRejection},
    response::{IntoResponse, Response},
};
use berth_actors::{runtime::AddressBook, sessions::locate};
use futures_util::stream;
use http::header;
use serde::Deserialize;
use serde_json::json;

use super::{Failure, JSON_LINES, despite_retirement};
use crate::wire::HEARTBEAT;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Options {
    path: String,
    #[serde(default)]
    recursive: bool,
}

pub(super) async fn stream(
    State(book): State<AddressBook>,
    options: Result<Query<Options>, QueryRejection>,
) -> Result<Response, Failure> {
    let Query(Options { path, recursive }) = options.map_err(Failure::bad_request)?;
    let trace = despite_retirement(|| locate(&book, &path)).await?.node().trace(recursive);
    let body = stream::unfold(trace, async |trace| {
        let lines = match tokio::time::timeout(HEARTBEAT, trace.next()).await {
            Ok(entries) => entries.iter().map(|entry| format!("{}\n", json!(entry))).collect(),
            Err(_) => String::from("\n"),
        };
        Some((Ok::<_, Infallible>(lines), trace))
    });
    Ok(([(header::CONTENT_TYPE, JSON_LINES)], Body::from_stream(body)).into_response())
}
