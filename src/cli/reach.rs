//! Finds the daemon's socket, and sticks to it.

use std::{
    cell::OnceCell,
    error::Error as _,
    fs, io, iter,
    os::unix::{fs::MetadataExt, net::UnixStream},
    path::{Path, PathBuf},
};

use berth_actors::model::{Code, Error, Result};
use reqwest::{RequestBuilder, Response};

use crate::{places::Places, socket::PinnedSocket};

/// Why one attempt at a request gave no result.
pub enum Setback {
    /// The daemon that answered before is not listening, so it saw nothing.
    Unsent,
    /// The connection broke, perhaps after the request took effect.
    Lost,
    Refused(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<reqwest::Error> for Setback {
    fn from(_: reqwest::Error) -> Self {
        Self::Lost
    }
}

impl From<Setback> for Error {
    fn from(setback: Setback) -> Self {
        match setback {
            Setback::Unsent => Code::DaemonUnavailable
                .error("the daemon went away and has not come back; start it with `berth serve`"),
            Setback::Lost => Code::DaemonUnavailable.error(
                "the daemon went away before it replied; check with `berth ls` whether the request took effect",
            ),
            Setback::Refused(error) => error,
        }
    }
}

pub struct Sockets {
    candidates: Vec<PathBuf>,
    reached: OnceCell<PathBuf>,
}

impl Sockets {
    pub fn new() -> Result<Self> {
        Ok(Self { candidates: Places::sockets()?, reached: OnceCell::new() })
    }

    /// Whether any daemon listens. One that refuses this user is an error.
    pub fn any_listens(&self) -> Result<bool> {
        for path in &self.candidates {
            match PinnedSocket::open(path).and_then(|socket| UnixStream::connect(socket.address())) {
                Ok(_) => return Ok(true),
                Err(error) => expect_absent(path, &error)?,
            }
        }
        Ok(false)
    }

    pub async fn send(
        &self,
        request: impl Fn(&reqwest::Client) -> RequestBuilder,
    ) -> Result<Response, Setback> {
        for path in self.reached.get().map_or(&self.candidates[..], std::slice::from_ref) {
            match send_to(path, &request).await {
                Ok(response) => {
                    self.reached.get_or_init(|| path.clone());
                    return Ok(response?);
                }
                // A restarting daemon may have bound its socket and not yet set its mode.
                Err(_) if self.reached.get().is_some() => return Err(Setback::Unsent),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.reached.get_or_init(|| path.clone());
                    return Err(Setback::Unsent);
                }
                Err(error) => expect_absent(path, &error)?,
            }
        }
        let tried: Vec<_> = self.candidates.iter().map(|path| path.display().to_string()).collect();
        Err(Setback::Refused(Code::DaemonUnavailable.error(format_args!(
            "no daemon is running at {}; start one with `berth serve`, or let `berth run` or `berth new` start it",
            tried.join(" or ")
        ))))
    }
}

/// The outer error means that no connection was made. The socket is pinned afresh, as a daemon rebinds it.
async fn send_to(
    path: &Path,
    request: impl Fn(&reqwest::Client) -> RequestBuilder,
) -> io::Result<reqwest::Result<Response>> {
    let socket = PinnedSocket::open(path)?;
    let http = reqwest::Client::builder().unix_socket(socket.address()).no_proxy().build();
    match request(&http.map_err(io::Error::other)?).send().await {
        Err(error) if error.is_connect() => {
            let mut causes = iter::successors(error.source(), |&cause| cause.source());
            let kind = causes.find_map(|cause| cause.downcast_ref()).map(io::Error::kind);
            Err(kind.map_or_else(|| io::Error::other(error), Into::into))
        }
        response => Ok(response),
    }
}

fn expect_absent(path: &Path, error: &io::Error) -> Result<()> {
    use io::ErrorKind::*;
    let socket = path.display();
    match error.kind() {
        NotFound | ConnectionRefused | ConnectionReset => Ok(()),
        PermissionDenied => {
            Err(Code::PermissionDenied.error(format_args!("you may not use {socket}; {}", way_in(path))))
        }
        _ => Err(Code::DaemonUnavailable
            .error(format_args!("can't connect to {socket}: {error}; fix that path, or set BERTH_HOME"))),
    }
}

fn way_in(socket: &Path) -> String {
    const GROUP_WRITE: u32 = 0o020;
    match fs::metadata(socket) {
        // Joining root's group would grant far more than the socket.
        Ok(file) if file.mode() & GROUP_WRITE != 0 && file.gid() != 0 => {
            let gid = file.gid().to_string();
            let groups = fs::read_to_string("/etc/group").unwrap_or_default();
            let entry = groups.lines().find(|entry| entry.split(':').nth(2) == Some(&gid));
            let group = entry.and_then(|entry| entry.split(':').next()).unwrap_or(&gid);
            format!("join its group with `sudo usermod -aG {group} $USER`, and log in again")
        }
        _ => "run as its owner, or set BERTH_HOME to a directory of your own".into(),
    }
}
