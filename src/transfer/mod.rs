//! The two ends of `berth cp`, which are the same on the host and in a container, with a tar stream between.
//!
//! Every name in the stream begins with that of the source, or with `.` if only its contents are meant.

mod pack;
#[cfg(test)]
mod tests;
mod unpack;
mod writer;

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, BufWriter},
    os::{fd::AsFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    process::ExitCode,
};

pub use self::{
    pack::pack,
    unpack::{Incoming, unpack},
};
use crate::layout::inside;

pub const BUFFER_BYTES: usize = 256 << 10;
const CONTENTS: &str = ".";

#[derive(Debug, clap::Subcommand)]
pub enum End {
    Pack {
        #[arg(long)]
        follow_link: bool,
        source: PathBuf,
    },
    Unpack {
        /// The stream is the user's own, with any names
        #[arg(long)]
        archive: bool,
        destination: PathBuf,
    },
}

/// The command that runs one end in a container.
pub fn command_line(end: &str, flag: Option<&str>, path: &str) -> Vec<String> {
    [inside::BINARY, "transfer", end].into_iter().chain(flag).chain(["--", path]).map(String::from).collect()
}

/// Lets the two sides of a pipe work at the same time. A refusal costs only speed.
pub fn widen(pipe: impl AsFd) {
    let _ = rustix::pipe::fcntl_setpipe_size(pipe, 4 * BUFFER_BYTES);
}

pub fn run(end: End) -> ExitCode {
    widen(io::stdin());
    let ended = match end {
        End::Pack { follow_link, source } => {
            // Rust's own stdout would search every byte for line ends.
            io::stdout().as_fd().try_clone_to_owned().map_err(Into::into).and_then(|stdout| {
                let stream = BufWriter::with_capacity(BUFFER_BYTES, File::from(stdout));
                pack(&source, follow_link, stream, |warning| eprintln!("{warning}"))
            })
        }
        End::Unpack { archive, destination } => unpack(
            io::stdin().lock(),
            if archive { Incoming::Archive } else { Incoming::FromUser },
            &destination,
        ),
    };
    ended.map_or_else(
        |error| {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// The name that a source has in the stream.
pub fn top_name(source: &Path) -> OsString {
    let last = source.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').find(|name| !name.is_empty());
    last.filter(|name| *name != b"..").map_or(OsStr::new(CONTENTS), OsStr::from_bytes).into()
}
