//! One stream of what happens to every session.

use std::{io, sync::Arc};

use axum::{extract::State, response::Response};
use bytes::Bytes;
use futures_util::stream;
use http::HeaderMap;

use super::{Failure, events::Framing};
use crate::store::Sqlite;

pub(super) async fn stream(
    State(database): State<Arc<Sqlite>>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    let framing = Framing::asked_for(&headers);
    let body = stream::unfold(database.follow().await?, move |mut news| async move {
        let next = async {
            // An error cuts the connection, so a client that fell behind knows to list the sessions again.
            let json = serde_json::to_string(&news.recv().await.map_err(io::Error::other)?)?;
            Ok(Bytes::from(match framing {
                Framing::Lines => format!("{json}\n"),
                Framing::Sse => format!("data: {json}\n\n"),
            }))
        };
        Some((framing.or_heartbeat(next).await.unwrap_or_else(Ok), news))
    });
    Ok(framing.respond(body))
}
