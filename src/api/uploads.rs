//! Takes a bundle of a local repository that the daemon doesn't read for this caller.

use axum::{
    Extension, Json,
    body::Body,
    extract::{Query, State, rejection::QueryRejection},
};
use berth_actors::{
    chore::Artifact,
    limits,
    model::{Code, Remote, User},
    repos::{self, BlankBundle, Repos, Uploaded},
    runtime::AddressBook,
};
use futures_util::TryStreamExt;
use serde::Deserialize;
use tokio::io::{self, AsyncReadExt};
use tokio_util::io::StreamReader;

use super::Failure;

#[derive(Deserialize)]
pub(super) struct Target {
    repo: String,
}

/// Replies with a ticket for the `uploads` of an `open`.
pub(super) async fn receive(
    State(book): State<AddressBook>,
    Extension(caller): Extension<User>,
    target: Result<Query<Target>, QueryRejection>,
    body: Body,
) -> Result<Json<String>, Failure> {
    let remote = Remote::parse(&target.map_err(Failure::bad_request)?.repo)?;
    if remote.path().is_none() {
        return Err(Failure::bad_request("only a local repository is uploaded; give its absolute path"));
    }
    let repos =
        book.find::<Repos>(repos::PATH).ok_or_else(|| Code::ActorStopped.error("the daemon is stopping"))?;
    let mut file = tokio::fs::File::from_std(repos.call(BlankBundle {}).await?.0.into());
    let mut body =
        StreamReader::new(body.into_data_stream().map_err(io::Error::other)).take(limits::UPLOAD_BYTES);
    io::copy_buf(&mut body, &mut file).await.map_err(|error| {
        Code::WorkspaceUnavailable.error(format_args!("can't take the upload: {error}; check the free space"))
    })?;
    if body.limit() == 0 {
        return Err(Code::LimitExceeded
            .error("an upload must be under 16 GiB; pass the repository's URL")
            .into());
    }
    let bundle = Artifact(file.into_std().await.into());
    Ok(Json(repos.call(Uploaded { remote: remote.lent_by(caller), bundle }).await?))
}
