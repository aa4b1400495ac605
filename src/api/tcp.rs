//! The API on a TCP port, for those who hold the token.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    net::SocketAddr,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use axum::{
    Json,
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use berth_actors::model::{Code, Result, User, hex};
use http::{StatusCode, header};
use sha2::{Digest, Sha256};
use tokio::{net::TcpListener, sync::Semaphore};

use crate::workspace::blocking;

const SHORTEST_TOKEN: usize = 32;
const FILE_BYTES: u64 = 4096;
/// Anyone may connect, so strangers must not be able to use up the descriptors that sessions need.
const CONNECTIONS: usize = 512;

pub struct TcpPort {
    pub(super) listener: TcpListener,
    pub(super) seats: Arc<Semaphore>,
    pub(super) token_file: Arc<Path>,
}

struct Token {
    digest: [u8; 32],
    /// Whoever holds the token acts as the file's owner.
    owner: User,
}

impl TcpPort {
    /// Makes the token if its file is absent.
    pub fn open(address: SocketAddr, token_file: PathBuf) -> Result<Self> {
        make_token(&token_file).map_err(|error| unusable(&token_file, error))?;
        read_token(&token_file)?;
        let listener = std::net::TcpListener::bind(address)
            .and_then(|listener| {
                listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener))
            })
            .map_err(|error| {
                Code::InvalidConfig
                    .error(format_args!("can't listen at {address}: {error}; change api.listen"))
            })?;
        tracing::info!(address = %listener.local_addr().unwrap_or(address), "the API listens on TCP");
        Ok(Self { listener, seats: Arc::new(Semaphore::new(CONNECTIONS)), token_file: token_file.into() })
    }
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> berth_actors::model::Error {
    Code::InvalidConfig.error(format_args!("can't use {path:?} for the API's token: {cause}"))
}

fn make_token(path: &Path) -> io::Result<()> {
    if fs::exists(path)? {
        return Ok(());
    }
    let mut secret = [0; SHORTEST_TOKEN];
    getrandom::fill(&mut secret).map_err(io::Error::other)?;
    let token = hex(&secret);
    // Whole or not at all, and readable only by its owner.
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    writeln!(draft, "{token}")?;
    draft.as_file().sync_all()?;
    Ok(draft.persist_noclobber(path).map(drop)?)
}

fn read_token(path: &Path) -> Result<Token> {
    let read = || -> io::Result<_> {
        let (file, mut bytes) = (File::open(path)?, Vec::new());
        (&file).take(FILE_BYTES).read_to_end(&mut bytes)?;
        Ok((bytes, file.metadata()?))
    };
    let (bytes, metadata) = read().map_err(|error| unusable(path, error))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    if metadata.mode() & 0o007 != 0 {
        return Err(unusable(path, "it is open to every user; run `chmod o= FILE`"));
    }
    if text.trim().len() < SHORTEST_TOKEN {
        return Err(unusable(
            path,
            format_args!("it has under {SHORTEST_TOKEN} characters; remove the file, and a new one is made"),
        ));
    }
    Ok(Token {
        digest: Sha256::digest(text.trim()).into(),
        owner: User { uid: metadata.uid(), gid: metadata.gid() },
    })
}

/// The file is read for each request, so a new token takes effect at once.
pub(super) async fn authorize(
    State(token_file): State<Arc<Path>>,
    mut request: Request,
    next: Next,
) -> Response {
    let credentials =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let offered = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    // Digests are compared, so the time that it takes says nothing of the token.
    if let Some(offered) = offered.map(|(_, token)| Sha256::digest(token.trim())) {
        match blocking(move || read_token(&token_file)).await {
            Ok(Token { digest, owner }) if digest == *offered => {
                request.extensions_mut().insert(owner);
                return next.run(request).await;
            }
            Ok(_) => {}
            Err(error) => tracing::error!(cause = %error, "the API refuses every caller on TCP"),
        }
    }
    let refusal =
        Code::PermissionDenied.error("send the token in api.token_file as `Authorization: Bearer TOKEN`");
    (
        StatusCode::UNAUTHORIZED,
        [(header::WWW_AUTHENTICATE, "Bearer"), (header::CONNECTION, "close")],
        Json(refusal),
    )
        .into_response()
}
