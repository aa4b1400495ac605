//! The worker's socket, and the announcement that it listens.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::fs::{FileType, OFlags};
use tokio::net::{UnixListener, UnixStream};

use crate::{socket, wire};

const MODE: u32 = 0o666;

pub struct Listener {
    run_dir: PathBuf,
    socket: UnixListener,
    inode: u64,
}

impl Listener {
    pub fn bind(run_dir: &Path) -> io::Result<Self> {
        let path = run_dir.join(wire::SOCKET);
        let socket = socket::bind(&path)?;
        socket.set_nonblocking(true)?;
        // The daemon may be another user. On the host, the directory above keeps everyone else out.
        fs::set_permissions(&path, Permissions::from_mode(MODE))?;
        let inode = path.symlink_metadata()?.ino();
        let listener = Self { run_dir: run_dir.into(), socket: UnixListener::from_std(socket)?, inode };
        // This fails when nobody waits, and whoever comes later probes the socket first.
        let _ = wire::open_untrusted(&run_dir.join(wire::READY), FileType::Fifo, OFlags::WRONLY)
            .and_then(|mut ready| ready.write(b"\n"));
        Ok(listener)
    }

    /// Binds anew if the workload removed or changed the socket. After a failure the next call tries again.
    pub fn repair(&mut self) {
        let intact = (self.run_dir.join(wire::SOCKET).symlink_metadata())
            .is_ok_and(|found| found.ino() == self.inode && found.mode() & MODE == MODE);
        if !intact && let Ok(listener) = Self::bind(&self.run_dir) {
            *self = listener;
        }
    }

    pub async fn accept(&self) -> UnixStream {
        socket::accept(|| self.socket.accept()).await
    }
}

/// The kernel reports pid 0 for a peer that is outside the container's pid namespace.
pub fn is_from_outside(connection: &UnixStream) -> bool {
    connection.peer_cred().is_ok_and(|peer| peer.pid() == Some(0))
}
