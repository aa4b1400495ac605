//! Writes a file or a tree as a tar stream.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs::{self, File, Metadata},
    io::{self, Read, Write},
    mem::ManuallyDrop,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::fs::OFlags;
use tar::{Builder, EntryType, Header};

/// A stream that fails has no proper end, so it can't be taken for a whole one.
pub fn pack(source: &Path, follow_link: bool, mut stream: impl Write, warn: impl Fn(String)) -> Result<()> {
    let top = super::top_name(source);
    let resolved = if follow_link { source.canonicalize() } else { Ok(source.into()) };
    let mut pending = vec![(resolved.with_context(|| format!("can't read {source:?}"))?, PathBuf::from(top))];
    let mut packer = Packer { tar: ManuallyDrop::new(Builder::new(&mut stream)), linked: HashMap::new() };
    while let Some((path, name)) = pending.pop() {
        let mut add = || -> io::Result<()> {
            let found = path.symlink_metadata()?;
            if !packer.add(&path, &name, &found)? {
                warn(format!("left out {path:?}, which is a socket, a pipe or a device"));
            } else if found.is_dir() {
                let mut names = fs::read_dir(&path)?
                    .map(|entry| Ok(entry?.file_name()))
                    .collect::<io::Result<Vec<_>>>()?;
                names.sort_unstable();
                pending.extend(names.iter().rev().map(|child| (path.join(child), name.join(child))));
            }
            Ok(())
        };
        add().with_context(|| format!("can't copy {path:?}"))?;
    }
    packer.tar.finish()?;
    Ok(packer.tar.get_mut().flush()?)
}

struct Packer<W: Write> {
    /// Dropping it would end the stream properly.
    tar: ManuallyDrop<Builder<W>>,
    /// The first name of each file that has several.
    linked: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Packer<W> {
    /// Tells whether it is of a kind that can be copied.
    fn add(&mut self, path: &Path, name: &Path, found: &Metadata) -> io::Result<bool> {
        let mut header = Header::new_gnu();
        header.set_mode(found.mode() & 0o7777);
        header.set_mtime(found.mtime().max(0) as u64);
        header.set_uid(found.uid().into());
        header.set_gid(found.gid().into());
        header.set_size(0);
        if found.is_dir() {
            header.set_entry_type(EntryType::Directory);
            self.tar.append_data(&mut header, name, io::empty())?;
        } else if found.is_symlink() {
            header.set_entry_type(EntryType::Symlink);
            let target = fs::read_link(path)?;
            // The library would tidy a short target, and `a/.` does not always mean `a`.
            match header.set_link_name_literal(target.as_os_str().as_bytes()) {
                Ok(()) => self.tar.append_data(&mut header, name, io::empty())?,
                Err(_) => self.tar.append_link(&mut header, name, target)?,
            }
        } else if !found.is_file() {
            return Ok(false);
        } else if let Some(first) = self.earlier_name(name, found) {
            header.set_entry_type(EntryType::Link);
            self.tar.append_link(&mut header, name, first)?;
        } else {
            let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32;
            let file = File::options().read(true).custom_flags(flags).open(path)?;
            header.set_entry_type(EntryType::Regular);
            header.set_size(found.len());
            self.tar.append_data(&mut header, name, Exactly(file.take(found.len())))?;
        }
        Ok(true)
    }

    fn earlier_name(&mut self, name: &Path, found: &Metadata) -> Option<PathBuf> {
        match self.linked.entry((found.dev(), found.ino())) {
            Entry::Occupied(first) => return Some(first.get().clone()),
            Entry::Vacant(place) if found.nlink() > 1 => drop(place.insert(name.into())),
            Entry::Vacant(_) => {}
        }
        None
    }
}

/// The size is in the stream before the data, and the file may change meanwhile.
struct Exactly(io::Take<File>);

impl Read for Exactly {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 && !buffer.is_empty() => {
                Err(io::Error::other("it shrank while it was read"))
            }
            count => Ok(count),
        }
    }
}
