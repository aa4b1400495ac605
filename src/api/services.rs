//! The output of a session's services, as JSON lines.

use std::time::Duration;

use axum::{
    body::Body,
    extract::{
        Path, Query, State,
        rejection::{PathRejection, QueryRejection},
    },
    response::{IntoResponse, Response},
};
use berth_actors::{
    model::Result,
    ports::LogRequest,
    runtime::AddressBook,
    stack::{self, OpenLogs},
};
use futures_util::{StreamExt, stream};
use http::header;

use super::{Failure, JSON_LINES, despite_retirement};

const HEARTBEAT: Duration = Duration::from_secs(15);

pub(super) async fn logs(
    State(book): State<AddressBook>,
    selector: Result<Path<String>, PathRejection>,
    request: Result<Query<LogRequest>, QueryRejection>,
) -> Result<Response, Failure> {
    let Path(selector) = selector.map_err(Failure::bad_request)?;
    let Query(request) = request.map_err(Failure::bad_request)?;
    let lines = despite_retirement(|| async {
        stack::find(&book, &selector).await?.call(OpenLogs { request: request.clone() }).await
    })
    .await?;
    // An error cuts the connection, so the client can tell it from the end.
    let body = stream::unfold(lines, async |mut lines| {
        let json = match tokio::time::timeout(HEARTBEAT, lines.next()).await {
            Ok(line) => line?.map(|line| serde_json::to_string(&line).expect("a line is plain data")),
            Err(_) => Ok(String::new()),
        };
        Some((json.map(|json| json + "\n"), lines))
    });
    Ok(([(header::CONTENT_TYPE, JSON_LINES)], Body::from_stream(body)).into_response())
}
