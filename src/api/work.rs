//! A session's work as a patch or a bundle.

use axum::{
    body::Body,
    extract::{
        Path, Query, State,
        rejection::{PathRejection, QueryRejection},
    },
    response::{IntoResponse, Response},
};
use berth_actors::{
    chore::Artifact,
    lease::{Diff, Export, LeaseActor},
    model::{Code, Result},
    runtime::{AddressBook, Handler, Message},
    session::Show,
    sessions,
};
use http::{HeaderValue, StatusCode, header};
use serde::Deserialize;
use tokio_util::io::ReaderStream;

use super::{Failure, despite_retirement};

const READ_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct DiffOptions {
    #[serde(default)]
    stat: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ExportOptions {
    /// Commits that the receiver has, with commas between.
    #[serde(default)]
    have: String,
}

async fn ask_lease<M: Message>(
    book: &AddressBook,
    selector: &str,
    message: impl Fn() -> M,
) -> Result<M::Reply>
where
    LeaseActor: Handler<M>,
{
    despite_retirement(|| async {
        let session = sessions::find(book, selector).await?;
        // Its children exist once it answers.
        session.insist(Show {}).await?;
        let lease = book.find::<LeaseActor>(&format!("{}/lease", session.path()));
        lease.ok_or_else(|| Code::ActorStopped.error("the session has stopped"))?.call(message()).await
    })
    .await
}

fn body_of(artifact: Option<Artifact>) -> Body {
    artifact.map_or_else(Body::empty, |Artifact(file)| {
        Body::from_stream(ReaderStream::with_capacity(tokio::fs::File::from_std(file.into()), READ_BYTES))
    })
}

pub(super) async fn diff(
    State(book): State<AddressBook>,
    selector: Result<Path<String>, PathRejection>,
    options: Result<Query<DiffOptions>, QueryRejection>,
) -> Result<Response, Failure> {
    let Path(selector) = selector.map_err(Failure::bad_request)?;
    let stat = options.map_err(Failure::bad_request)?.stat;
    let patch = ask_lease(&book, &selector, || Diff { stat }).await?;
    Ok(([(header::CONTENT_TYPE, "text/x-diff")], body_of(patch)).into_response())
}

pub(super) async fn export(
    State(book): State<AddressBook>,
    selector: Result<Path<String>, PathRejection>,
    options: Result<Query<ExportOptions>, QueryRejection>,
) -> Result<Response, Failure> {
    let Path(selector) = selector.map_err(Failure::bad_request)?;
    let Query(options) = options.map_err(Failure::bad_request)?;
    let have = options.have.split_terminator(',').map(str::parse).collect::<Result<Vec<_>>>()?;
    let (delivered, bundle) = ask_lease(&book, &selector, || Export { have: have.clone() }).await?;

    let status = if bundle.is_some() { StatusCode::OK } else { StatusCode::NO_CONTENT };
    let mut response =
        (status, [(header::CONTENT_TYPE, "application/x-git-bundle")], body_of(bundle)).into_response();
    let fields = [
        ("berth-branch", Some(delivered.branch)),
        ("berth-commit", Some(delivered.commit.to_string())),
        ("berth-left-out", delivered.left_out),
    ];
    for (name, text) in fields {
        // The reason comes from a container, so only plain characters get into the header.
        let plain = text.map(|text| text.replace(|character| !matches!(character, ' '..='~'), "?"));
        if let Some(value) = plain.and_then(|text| HeaderValue::try_from(text).ok()) {
            response.headers_mut().insert(name, value);
        }
    }
    Ok(response)
}
