//! Cuts the scratch daemon's connections from outside, through copies of its descriptors.

use std::{fs, io, net::Shutdown, os::unix::net::UnixStream, path::Path};

use rustix::{
    net::sockopt::{socket_acceptconn, socket_peercred},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};

use crate::{socket::PinnedSocket, wire};

#[derive(Clone, Copy)]
pub enum Peer {
    Worker(Pid),
    /// All of them.
    Clients,
}

/// The host's pid of the worker that listens in this run directory.
pub fn worker_pid(run_dir: &Path) -> io::Result<Pid> {
    let socket = PinnedSocket::open(&run_dir.join(wire::SOCKET))?;
    Ok(socket_peercred(UnixStream::connect(socket.address())?)?.pid)
}

fn leads_to(socket: &UnixStream, peer: Peer) -> io::Result<bool> {
    // Of the connections that the daemon has, only those that it accepted have a name at its end.
    let is_accepted = !socket.local_addr()?.is_unnamed();
    Ok(!socket_acceptconn(socket)?
        && match peer {
            Peer::Worker(pid) => socket_peercred(socket)?.pid == pid,
            Peer::Clients => is_accepted,
        })
}

/// Gives how many there were.
pub fn cut(daemon: Pid, peer: Peer) -> io::Result<usize> {
    let (process, mut count) = (pidfd_open(daemon, PidfdFlags::empty())?, 0);
    for entry in fs::read_dir(format!("/proc/{daemon}/fd"))? {
        let entry = entry?;
        // Any of them may be closed at any moment, and most are no sockets.
        if fs::read_link(entry.path()).is_ok_and(|target| target.to_string_lossy().starts_with("socket:"))
            && let Ok(number) = entry.file_name().to_string_lossy().parse()
            && let Ok(socket) = pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).map(UnixStream::from)
            && leads_to(&socket, peer).unwrap_or(false)
        {
            count += usize::from(socket.shutdown(Shutdown::Both).is_ok());
        }
    }
    Ok(count)
}
