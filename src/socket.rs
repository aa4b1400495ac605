//! Unix sockets at paths of any length. An address holds only 107 bytes, so these go through
//! `/proc/self/fd`.

use std::{
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::net::UnixListener,
    },
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::fs::{FileType, Mode, OFlags};

/// One socket file, held open so that it can't be swapped for a link to another.
#[derive(Debug)]
pub struct PinnedSocket(OwnedFd);

impl PinnedSocket {
    /// Refuses anything but a socket at `path`, a symlink included.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        if FileType::from_raw_mode(rustix::fs::fstat(&file)?.st_mode) != FileType::Socket {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a socket"));
        }
        Ok(Self(file))
    }

    /// A short path to connect to. It is valid only while `self` lives.
    pub fn address(&self) -> PathBuf {
        descriptor_path(&self.0)
    }
}

/// Listens at `path`, in place of any socket that a dead process left there.
pub fn bind(path: &Path) -> io::Result<UnixListener> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let parent = rustix::fs::open(parent, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let address = descriptor_path(&parent).join(name);
    match std::fs::remove_file(&address) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => UnixListener::bind(address),
    }
}

/// The next connection of any listener.
pub async fn accept<C, A, F: Future<Output = io::Result<(C, A)>>>(mut attempt: impl FnMut() -> F) -> C {
    loop {
        match attempt().await {
            Ok((connection, _)) => return connection,
            // Out of descriptors or memory, which passes.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

fn descriptor_path(file: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
