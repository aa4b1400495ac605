//! Reads a tar stream that may be hostile, and decides where each entry goes.

use std::{
    cell::Cell,
    ffi::{OsStr, OsString},
    io::{self, BufReader, Read},
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use tar::{Archive, Entry, EntryType};

use super::{
    BUFFER_BYTES, CONTENTS,
    writer::{Stamp, Writer},
};

/// The library holds all that comes before an entry's data in memory.
const HEADER_BYTES: u64 = 1 << 20;
const PATH_BYTES: usize = 4096;

#[derive(Clone, Copy)]
pub enum Incoming<'a> {
    /// Any names, to be put in a directory that exists.
    Archive,
    /// One source that the user chose.
    FromUser,
    /// One source, which must have the name that was asked for.
    FromContainer { top: &'a OsStr },
}

/// Where the source of a copy ends up.
struct Placement {
    /// The user's choice, so links on the way to it are followed. None is followed below it.
    directory: PathBuf,
    /// The source's name in the stream, and in that directory. An empty path is the directory itself.
    from: PathBuf,
    to: PathBuf,
}

pub fn unpack(stream: impl Read, incoming: Incoming, destination: &Path) -> Result<()> {
    let allowance = Cell::new(HEADER_BYTES);
    let mut archive = Archive::new(Rationed {
        stream: BufReader::with_capacity(BUFFER_BYTES, stream),
        allowance: &allowance,
    });
    let mut target = None;
    for entry in archive.entries()? {
        let mut entry = entry.context("the stream is not a whole tar archive")?;
        let kind = entry.header().entry_type();
        if kind.is_pax_global_extensions() {
            continue;
        }
        let name = relative(&entry.path_bytes())?;
        let (placement, writer) = match &mut target {
            Some(target) => target,
            none => {
                let placement = place(incoming, &name, kind, destination)?;
                let writer = Writer::open(&placement.directory)
                    .with_context(|| format!("can't copy into {:?}", placement.directory))?;
                none.insert((placement, writer))
            }
        };
        let path = placement.path_of(&name)?;
        allowance.set(u64::MAX);
        write(&mut entry, &path, placement, writer)
            .with_context(|| format!("can't write {:?}", placement.directory.join(&path)))?;
        allowance.set(HEADER_BYTES);
    }
    match target {
        Some((_, writer)) => writer.finish()?,
        None => ensure!(matches!(incoming, Incoming::Archive), "the stream is empty"),
    }
    // The sender is owed a reader until it has finished.
    allowance.set(u64::MAX);
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(())
}

fn write(
    entry: &mut Entry<impl Read>,
    path: &Path,
    placement: &Placement,
    writer: &mut Writer,
) -> Result<()> {
    let header = entry.header();
    let stamp = Stamp::new(header.mode()?, header.mtime()?);
    let link = entry.link_name_bytes().unwrap_or_default().into_owned();
    match header.entry_type() {
        EntryType::Directory => writer.directory(path, stamp)?,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            writer.file(path, stamp, entry.size(), entry)?
        }
        EntryType::Symlink => writer.symlink(path, stamp, OsStr::from_bytes(&link))?,
        EntryType::Link => writer.hard_link(path, &placement.path_of(&relative(&link)?)?)?,
        _ => bail!("only files, directories and links are copied"),
    }
    Ok(())
}

fn relative(name: &[u8]) -> Result<PathBuf> {
    ensure!(name.len() < PATH_BYTES, "the stream has a name of over {PATH_BYTES} bytes");
    let name = Path::new(OsStr::from_bytes(name));
    let parts = name.components().filter(|part| *part != Component::CurDir);
    ensure!(
        parts.clone().all(|part| matches!(part, Component::Normal(_))),
        "the stream names {name:?}, which is outside the destination"
    );
    Ok(parts.collect())
}

/// Docker's rules, which are those of `cp -a`.
fn place(incoming: Incoming, first: &Path, kind: EntryType, destination: &Path) -> Result<Placement> {
    let into = |from: &Path| Placement { directory: destination.into(), from: from.into(), to: from.into() };
    let from = match incoming {
        Incoming::Archive => return Ok(into(Path::new(""))),
        Incoming::FromUser => first,
        Incoming::FromContainer { top } => Path::new(if top == CONTENTS { OsStr::new("") } else { top }),
    };
    ensure!(first == from, "the stream begins with {first:?}, which was not asked for");
    let mut path = destination.to_owned();
    if destination.is_symlink() {
        match incoming {
            _ if kind.is_symlink() && !destination.is_dir() => {}
            // An earlier copy may have put it there.
            Incoming::FromContainer { .. } => bail!(
                "{destination:?} is a symlink; name what it points to, or end it with / if that is a directory"
            ),
            _ => {
                path = destination.canonicalize().with_context(|| format!("can't follow {destination:?}"))?
            }
        }
    }
    if destination.is_dir() {
        return Ok(into(from));
    }
    let wants_directory =
        [&b"/"[..], b"/."].iter().any(|end| destination.as_os_str().as_bytes().ends_with(end));
    ensure!(kind.is_dir() || !wants_directory, "there is no directory {destination:?}");
    let to: OsString =
        path.file_name().with_context(|| format!("there is no directory {destination:?}"))?.into();
    let parent = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    Ok(Placement { directory: parent.into(), from: from.into(), to: to.into() })
}

impl Placement {
    fn path_of(&self, name: &Path) -> Result<PathBuf> {
        let below = name.strip_prefix(&self.from).ok();
        let below = below.with_context(|| format!("the stream names {name:?}, which was not asked for"))?;
        Ok(self.to.iter().chain(below).collect())
    }
}

struct Rationed<'a, R> {
    stream: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("an entry's header is too large"))?);
        Ok(count)
    }
}
