//! What a worker and the daemon's link to it agree on: file names, routes and exec frames.
//!
//! A new daemon adopts old workers, so none of this changes within a protocol version.

pub mod escapes;
pub mod exec;
pub mod terminal;

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::fs::{FileType, Mode, OFlags};

pub const SOCKET: &str = "worker.sock";
/// A FIFO that gets a byte whenever the worker starts to listen.
pub const READY: &str = "ready";

pub mod route {
    pub const HEALTH: &str = "/v1/health";
    pub const STATUS: &str = "/v1/status";
    pub const TURNS: &str = "/v1/turns";
    pub const INTERRUPT: &str = "/v1/interrupt";
    pub const ANSWER: &str = "/v1/answer";
    pub const KILL: &str = "/v1/kill";
    pub const INSTALL: &str = "/v1/install";
    pub const INTERRUPT_INSTALL: &str = "/v1/install/interrupt";
    /// Each `data` line of a frame is one line of the spool. A heartbeat is a frame with empty data.
    pub const EVENTS: &str = "/v1/events";
    pub const ACK: &str = "/v1/ack";
    pub const TUNNEL: &str = "/v1/tunnel";
    pub const EXEC: &str = "/v1/exec";
}

pub const HEARTBEAT: Duration = Duration::from_secs(15);
/// How much of the spool goes into one batch.
pub const BATCH_BYTES: usize = 1 << 20;

#[derive(serde::Serialize, serde::Deserialize)]
pub struct Ack {
    pub seq: u64,
}

pub fn segment_path(run_dir: &Path, first_seq: u64) -> PathBuf {
    run_dir.join(format!("spool-{first_seq:020}.jsonl"))
}

/// The first sequence number of each segment in a run directory, in order.
pub fn segments(run_dir: &Path) -> io::Result<Vec<u64>> {
    const MOST_ENTRIES: usize = 100_000;
    let first_seq =
        |name: &OsStr| name.to_str()?.strip_prefix("spool-")?.strip_suffix(".jsonl")?.parse::<u64>().ok();
    let mut found = Vec::new();
    for entry in std::fs::read_dir(run_dir)?.take(MOST_ENTRIES) {
        found.extend(first_seq(&entry?.file_name()));
    }
    found.sort_unstable();
    found.dedup();
    Ok(found)
}

/// Opens a file that a container may have swapped. The type is checked first, through a descriptor that
/// opens nothing, so no link is followed and no device is touched.
pub fn open_untrusted(path: &Path, expected: FileType, access: OFlags) -> io::Result<File> {
    let pinned = rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    if FileType::from_raw_mode(rustix::fs::fstat(&pinned)?.st_mode) != expected {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it was replaced by another kind of file"));
    }
    let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(format!("/proc/self/fd/{}", pinned.as_raw_fd()), flags, Mode::empty())?.into())
}

/// Makes a pipe count as not readable until it is next written to or closed, without reading from it.
pub fn forget_readiness(pipe: &tokio::net::unix::pipe::Receiver) {
    let _ = pipe.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
}

/// A worker's or an agent's words, made fit for one line of a message.
pub fn one_line(text: &str) -> String {
    text.trim().chars().take(500).map(|letter| if letter.is_control() { ' ' } else { letter }).collect()
}
