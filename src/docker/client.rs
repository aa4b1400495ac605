//! Finding the engine's socket, agreeing on an API version, and deadlines.

use std::{
    io,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use berth_actors::{
    model::{Code, Error, Result},
    ports::EngineInfo,
};
use bollard::{API_DEFAULT_VERSION, ClientVersion, Docker, errors::Error as ApiError};
use tokio::net::UnixStream;

use super::errors::Failure;
use crate::chaos::crash;

const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";
const OLDEST_API: ClientVersion = ClientVersion { major_version: 1, minor_version: 41 };
const GREETING_DEADLINE: Duration = Duration::from_secs(10);
/// Long, because an engine that starts many containers at once is slow but not gone.
pub const DEADLINE: Duration = Duration::from_secs(60);
/// bollard's timeout covers only the headers of a reply, so it is put out of the way of ours.
const HEADER_TIMEOUT_SECONDS: u64 = 24 * 60 * 60;

#[derive(Default)]
pub struct Client {
    agreed: Mutex<Option<Docker>>,
}

impl Client {
    /// Starts afresh, because the engine may have been replaced by another version.
    pub async fn connect(&self) -> Result<EngineInfo> {
        let api = self.negotiate().await?;
        let version = call_within(GREETING_DEADLINE, "tell its version", api.version())
            .await
            .map_err(|failure| Code::DockerUnavailable.error(failure.into_error()))?;
        Ok(EngineInfo {
            version: version.version.unwrap_or_default(),
            api_version: api.client_version().to_string(),
        })
    }

    pub async fn api(&self) -> Result<Docker> {
        let agreed = self.agreed.lock().unwrap_or_else(PoisonError::into_inner).clone();
        match agreed {
            Some(api) => Ok(api),
            None => self.negotiate().await,
        }
    }

    async fn negotiate(&self) -> Result<Docker> {
        let api = greet(&host()?).await?;
        *self.agreed.lock().unwrap_or_else(PoisonError::into_inner) = Some(api.clone());
        Ok(api)
    }
}

pub fn host() -> Result<String> {
    bollard::context::resolve_host(DEFAULT_HOST).map_err(|error| {
        Code::DockerUnavailable
            .error(format_args!("{error}: set DOCKER_HOST, or run `docker context use default`"))
    })
}

/// The path of the engine's socket.
pub fn socket() -> Result<String> {
    local_socket(&host()?).map(Into::into)
}

async fn greet(host: &str) -> Result<Docker> {
    let socket = local_socket(host)?;
    let greeting = async {
        Docker::connect_with_unix(socket, HEADER_TIMEOUT_SECONDS, API_DEFAULT_VERSION)?
            .negotiate_version()
            .await
    };
    let api = match call_within(GREETING_DEADLINE, "tell its version", greeting).await {
        Ok(api) => api,
        // bollard calls a socket missing even if it is only out of reach, so the kernel is asked why.
        Err(failure) => {
            return Err(match UnixStream::connect(socket).await {
                Err(error) => unreachable_socket(socket, &error),
                Ok(_) => Code::DockerUnavailable.error(failure.into_error()),
            });
        }
    };
    if api.client_version() < OLDEST_API {
        return Err(Code::DockerUnavailable.error(format_args!(
            "Docker's API {} is too old: upgrade to Docker Engine 20.10 or later",
            api.client_version()
        )));
    }
    Ok(api)
}

fn local_socket(host: &str) -> Result<&str> {
    host.strip_prefix("unix://").ok_or_else(|| {
        Code::DockerUnavailable.error(format_args!(
            "the Docker host {host:?} is not a local socket, and a remote engine can't mount this machine's \
             directories: run Berth on the engine's machine, or set DOCKER_HOST to a unix:// address"
        ))
    })
}

fn unreachable_socket(socket: &str, error: &io::Error) -> Error {
    Code::DockerUnavailable.error(match error.kind() {
        io::ErrorKind::NotFound => format!(
            "there is no Docker socket at {socket:?}: install and start Docker, or set DOCKER_HOST to its socket"
        ),
        io::ErrorKind::ConnectionRefused => {
            format!("Docker is not running at {socket:?}: start it, for example with `sudo systemctl start docker`")
        }
        io::ErrorKind::PermissionDenied => format!(
            "permission denied on the Docker socket {socket:?}: join its group with `sudo usermod -aG docker \
             $USER`, then log in again"
        ),
        _ => format!("can't connect to Docker at {socket:?}: {error}; check DOCKER_HOST and that Docker is running"),
    })
}

/// `task` completes the sentence "Docker could not ...".
pub async fn call<T>(
    task: &'static str,
    request: impl Future<Output = Result<T, ApiError>>,
) -> Result<T, Failure> {
    call_within(DEADLINE, task, request).await
}

pub async fn call_within<T>(
    deadline: Duration,
    task: &'static str,
    request: impl Future<Output = Result<T, ApiError>>,
) -> Result<T, Failure> {
    let point = crash::Point::before(|| crash::of_docker(task));
    let reply = tokio::time::timeout(deadline, request).await.unwrap_or(Err(ApiError::RequestTimeoutError));
    point.after();
    reply.map_err(|error| Failure::new(task, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn refusal(host: &str) -> String {
        let error = greet(host).await.unwrap_err();
        assert_eq!(error.code, Code::DockerUnavailable);
        error.message
    }

    #[test]
    fn a_remote_engine_is_refused() {
        for host in ["tcp://127.0.0.1:1", "ssh://me@localhost", "nonsense"] {
            assert!(local_socket(host).unwrap_err().message.contains("remote engine"), "{host}");
        }
    }

    #[tokio::test]
    async fn a_missing_socket_is_told_from_a_dead_one() {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("docker.sock");
        let host = format!("unix://{}", socket.display());
        assert!(refusal(&host).await.contains("no Docker socket"));

        // Bound but never listening, so that a process forked by another test can't keep it alive.
        let dead = tokio::net::UnixSocket::new_stream().unwrap();
        dead.bind(&socket).unwrap();
        assert!(refusal(&host).await.contains("not running"));
    }

    #[test]
    fn a_forbidden_socket_names_the_group_to_join() {
        let error = unreachable_socket("/run/docker.sock", &io::ErrorKind::PermissionDenied.into());
        assert!(error.message.contains("usermod -aG docker"));
    }
}
