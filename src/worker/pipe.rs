//! The reading end of a child's stdout or stderr.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    process::Stdio,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec},
    fs::OFlags,
    pipe::PipeFlags,
};
use tokio::{io::Interest, net::unix::pipe::Receiver};

use crate::wire;

const DEFAULT_CAPACITY: usize = 64 << 10;

/// It tells how much is waiting without reading it. So an idle pipe needs no buffer, and "all that the
/// process wrote before it exited" is a known amount, however fast its children go on writing.
pub struct Pipe(Receiver);

impl Pipe {
    pub fn open() -> io::Result<(Self, Stdio)> {
        let (ours, theirs) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        rustix::fs::fcntl_setfl(&ours, OFlags::NONBLOCK)?;
        Ok((Self(Receiver::from_owned_fd_unchecked(ours)?), theirs.into()))
    }

    pub fn buffered(&self) -> usize {
        rustix::io::ioctl_fionread(self).unwrap_or(0) as usize
    }

    /// Waits for bytes and counts them. `None` once it is empty and every writer has gone.
    pub async fn filled(&self) -> Option<usize> {
        loop {
            let readiness = self.0.ready(Interest::READABLE).await.ok()?;
            match self.buffered() {
                0 if readiness.is_read_closed() => return None,
                0 => wire::forget_readiness(&self.0),
                count => return Some(count),
            }
        }
    }

    /// Whether nothing more can ever be read.
    pub fn is_spent(&self) -> bool {
        let mut probe = [PollFd::new(self, PollFlags::IN)];
        rustix::event::poll(&mut probe, Some(&Timespec::default())).is_ok()
            && probe[0].revents() == PollFlags::HUP
    }

    /// Takes what is there now.
    pub fn take(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.buffered().max(1));
        // An error means that nothing is there.
        let _ = rustix::io::read(self, rustix::buffer::spare_capacity(&mut bytes));
        bytes
    }

    /// Pipe memory is rationed per user across all containers, so only a pipe that filled up gets more.
    pub fn grow_if_full(&self, buffered: usize) {
        if buffered == DEFAULT_CAPACITY {
            let _ = rustix::pipe::fcntl_setpipe_size(self, 1 << 20);
        }
    }

    /// Keeps the remaining writers from blocking or getting SIGPIPE.
    pub async fn discard(self) {
        while self.filled().await.is_some() {
            self.take();
            tokio::task::yield_now().await;
        }
    }
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
