//! Reads a file in a directory that a container can write.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::AsRawFd,
    path::Path,
};

use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags, open, openat2},
    io::Errno,
};

/// The kernel gives up on a `..` in a link if anything on the host is renamed meanwhile.
const RACES: usize = 100;

/// Opens a regular file, following only links that stay under `root`. `None` means that it is absent.
pub fn open_beneath(root: &Path, relative: &Path) -> io::Result<Option<File>> {
    // Pinning opens nothing, so a pipe can't block it and a device can't act on it.
    let pin = OFlags::PATH | OFlags::CLOEXEC;
    let root = openat2(CWD, root, pin | OFlags::DIRECTORY, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    let attempts = (0..RACES).map(|_| openat2(&root, relative, pin, Mode::empty(), ResolveFlags::BENEATH));
    let pinned = match attempts.into_iter().find(|attempt| !matches!(attempt, Err(Errno::AGAIN))) {
        Some(Err(Errno::NOENT)) => return Ok(None),
        Some(Err(Errno::XDEV)) => return Err(io::Error::other("it is a link that leaves the workspace")),
        attempt => File::from(attempt.unwrap_or(Err(Errno::AGAIN))?),
    };
    if !pinned.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let (path, flags) = (format!("/proc/self/fd/{}", pinned.as_raw_fd()), OFlags::NONBLOCK | OFlags::CLOEXEC);
    let opened = match open(&path, flags | OFlags::NOATIME, Mode::empty()) {
        // Only the owner and root may leave the access time alone.
        Err(Errno::PERM) => open(&path, flags, Mode::empty()),
        opened => opened,
    }?;
    Ok(Some(opened.into()))
}

/// The whole of such a file, unless it has more than `most` bytes.
pub fn read_beneath(root: &Path, relative: &Path, most: u64) -> io::Result<Option<Vec<u8>>> {
    let Some(file) = open_beneath(root, relative)? else { return Ok(None) };
    let mut bytes = Vec::new();
    if file.take(most + 1).read_to_end(&mut bytes)? as u64 > most {
        let limit = format!("it is over the limit of {} KiB", most >> 10);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, limit));
    }
    Ok(Some(bytes))
}
