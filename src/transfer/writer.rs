//! Makes files below one directory, and nowhere else.
//!
//! Each step is relative to an open directory and follows no link. Nothing that exists is opened for writing: a
//! new file takes its place, so a hard link leads nowhere either, and a copy that fails leaves the old file whole.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Read, Write},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use berth_actors::limits;
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, Timespec, Timestamps},
    io::Errno,
};

use super::BUFFER_BYTES;

const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub struct Stamp {
    mode: Mode,
    times: Timestamps,
}

impl Stamp {
    /// A file belongs to whoever copies it, so it gets no setuid or setgid bit.
    pub fn new(mode: u32, modified: u64) -> Self {
        let time = Timespec { tv_sec: modified.try_into().unwrap_or(i64::MAX), tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        Self { mode: Mode::from_raw_mode(mode & 0o777), times }
    }

    fn apply(&self, file: impl AsFd) -> io::Result<()> {
        fs::fchmod(&file, self.mode)?;
        Ok(fs::futimens(&file, &self.times)?)
    }
}

pub struct Writer {
    root: OwnedFd,
    /// The way to the last entry. A directory gets its stamp when it is left, as it may be read-only.
    open: Vec<(OsString, OwnedFd, Option<Stamp>)>,
    buffer: Vec<u8>,
}

impl Writer {
    pub fn open(directory: &Path) -> io::Result<Self> {
        let root = fs::open(directory, DIRECTORY | OFlags::PATH, Mode::empty())?;
        Ok(Self { root, open: Vec::new(), buffer: vec![0; BUFFER_BYTES] })
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.enter(Path::new(""))
    }

    /// The root itself is left as it is.
    pub fn directory(&mut self, path: &Path, stamp: Stamp) -> io::Result<()> {
        self.enter(path)?;
        if let Some((_, directory, slot)) = self.open.last_mut() {
            // Someone else's directory keeps its mode, and may still take files.
            *slot = fs::fchmod(directory, stamp.mode | Mode::RWXU).ok().map(|()| stamp);
        }
        Ok(())
    }

    pub fn file(&mut self, path: &Path, stamp: Stamp, size: u64, mut data: impl Read) -> io::Result<()> {
        let mut buffer = std::mem::take(&mut self.buffer);
        let written = self.replace(path, |directory, draft| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file = File::from(fs::openat(directory, draft, flags, Mode::RUSR | Mode::WUSR)?);
            let mut left = size;
            while left > 0 {
                let piece = &mut buffer[..left.min(BUFFER_BYTES as u64) as usize];
                data.read_exact(piece)
                    .map_err(|_| io::Error::other("the stream ended in the middle of it"))?;
                file.write_all(piece)?;
                left -= piece.len() as u64;
            }
            stamp.apply(&file)
        });
        self.buffer = buffer;
        written
    }

    pub fn symlink(&mut self, path: &Path, stamp: Stamp, target: &OsStr) -> io::Result<()> {
        self.replace(path, |directory, draft| {
            fs::symlinkat(target, directory, draft)?;
            Ok(fs::utimensat(directory, draft, &stamp.times, AtFlags::SYMLINK_NOFOLLOW)?)
        })
    }

    pub fn hard_link(&mut self, path: &Path, original: &Path) -> io::Result<()> {
        let (parent, name) = split(original)?;
        let holder =
            parent.iter().try_fold(self.root.try_clone()?, |above, name| descend(above.as_fd(), name))?;
        self.replace(path, |directory, draft| {
            Ok(fs::linkat(&holder, name, directory, draft, AtFlags::empty())?)
        })
    }

    fn replace(
        &mut self,
        path: &Path,
        make: impl FnOnce(BorrowedFd, &str) -> io::Result<()>,
    ) -> io::Result<()> {
        let (parent, name) = split(path)?;
        self.enter(parent)?;
        let directory = self.current();
        match fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)
            .map(|old| FileType::from_raw_mode(old.st_mode))
        {
            Ok(FileType::RegularFile | FileType::Symlink) | Err(Errno::NOENT) => {}
            Ok(_) => return Err(io::Error::other("a directory or a special file is in the way")),
            Err(error) => return Err(error.into()),
        }
        let draft = format!(".berth-cp-{}", limits::random_key());
        let made =
            make(directory, &draft).and_then(|()| Ok(fs::renameat(directory, &draft, directory, name)?));
        // Even a rename that succeeds leaves it, if both names are of one file.
        let _ = fs::unlinkat(directory, &draft, AtFlags::empty());
        made
    }

    fn current(&self) -> BorrowedFd<'_> {
        self.open.last().map_or(&self.root, |(_, directory, _)| directory).as_fd()
    }

    /// Makes this the current directory, and creates what is missing of it.
    fn enter(&mut self, path: &Path) -> io::Result<()> {
        let shared = self.open.iter().zip(path).take_while(|((open, ..), name)| open == name).count();
        for (_, directory, stamp) in self.open.drain(shared..).rev() {
            stamp.map_or(Ok(()), |stamp| stamp.apply(directory))?;
        }
        for name in path.iter().skip(shared) {
            match fs::mkdirat(self.current(), name, Mode::from_raw_mode(0o755)) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => return Err(error.into()),
            }
            self.open.push((name.into(), descend(self.current(), name)?, None));
        }
        Ok(())
    }
}

fn descend(above: BorrowedFd, name: &OsStr) -> io::Result<OwnedFd> {
    fs::openat(above, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty()).map_err(|error| match error {
        Errno::NOTDIR | Errno::LOOP => {
            io::Error::other(format!("{name:?} is a file or a symlink, not a directory"))
        }
        error => error.into(),
    })
}

fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    path.parent()
        .zip(path.file_name())
        .ok_or_else(|| io::Error::other("a file can't replace the destination"))
}
