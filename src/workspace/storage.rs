//! Measures the state directory. Containers write most of it, so the walk follows no link and crosses no mount.

use std::{
    collections::HashSet,
    ffi::CStr,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
};

use async_trait::async_trait;
use berth_actors::{
    model::{Result, SessionId},
    ports::{Footprint, Records, Space, Storage},
};
use rustix::{
    fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, openat2, statat, statvfs},
    io::Errno,
    path::Arg,
};

use super::{blocking, dep_caches, entries_named, unavailable};
use crate::layout::StateDir;

/// Each level holds a descriptor and a stack frame.
const DEPTH: usize = 200;
const BLOCK_BYTES: u64 = 512;

pub struct LocalStorage(pub StateDir);

#[derive(Default)]
struct Tally {
    /// The files with several names that were counted.
    linked: HashSet<(u64, u64)>,
    incomplete: bool,
}

impl Tally {
    fn of(&mut self, path: &Path) -> u64 {
        path.into_with_c_str(|path| Ok(self.entry(CWD, path, 0))).unwrap_or_default()
    }

    fn entry(&mut self, parent: BorrowedFd<'_>, name: &CStr, depth: usize) -> u64 {
        let mut bytes = 0;
        let walked = self.add(parent, name, depth, &mut bytes);
        self.incomplete |= walked.is_err_and(|errno| errno != Errno::NOENT);
        bytes
    }

    fn add(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &CStr,
        depth: usize,
        bytes: &mut u64,
    ) -> Result<(), Errno> {
        let stat = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let is_directory = FileType::from_raw_mode(stat.st_mode).is_dir();
        if is_directory || stat.st_nlink == 1 || self.linked.insert((stat.st_dev, stat.st_ino)) {
            *bytes += stat.st_blocks as u64 * BLOCK_BYTES;
        }
        if !is_directory {
            return Ok(());
        }
        let resolve = match depth {
            // The operator may have given a part of the state a disk of its own.
            0 => ResolveFlags::NO_SYMLINKS,
            DEPTH => return Err(Errno::NAMETOOLONG),
            _ => ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV,
        };
        let directory = openat2(parent, name, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), resolve)?;
        for child in Dir::read_from(&directory)? {
            let child = child?;
            if ![c".", c".."].contains(&child.file_name()) {
                *bytes += self.entry(directory.as_fd(), child.file_name(), depth + 1);
            }
        }
        Ok(())
    }
}

fn footprint(state: &StateDir) -> Result<Footprint> {
    let (mut tally, mut footprint) = (Tally::default(), Footprint::default());
    for (id, entry) in entries_named::<SessionId>(&state.workspaces())? {
        footprint.sessions.entry(id).or_default().workspace = tally.of(&entry.path());
    }
    for (id, _) in entries_named::<SessionId>(&state.sessions())? {
        let session = footprint.sessions.entry(id.clone()).or_default();
        session.home = [state.home(&id), state.runs(&id), state.own_dep_cache(&id)]
            .iter()
            .map(|part| tally.of(part))
            .sum();
        session.archive = tally.of(&state.archive(&id));
    }
    footprint.database = tally.of(&state.database()) + tally.of(&state.database().with_extension("db-wal"));
    footprint.repo_caches = tally.of(&state.repos());
    footprint.dependency_caches = tally.of(&state.dep_caches());
    Ok(Footprint { incomplete: tally.incomplete, ..footprint })
}

#[async_trait]
impl Storage for LocalStorage {
    async fn space(&self) -> Result<Space> {
        // It is on the way of every open, and takes less time than handing it to another thread would.
        let path = self.0.workspaces();
        let disk = statvfs(&path).map_err(|errno| unavailable("examine", &path, errno))?;
        Ok(Space { free: disk.f_bavail * disk.f_frsize, size: disk.f_blocks * disk.f_frsize })
    }

    async fn footprint(&self) -> Result<Footprint> {
        let state = self.0.clone();
        blocking(move || footprint(&state)).await
    }

    async fn cache_bytes(&self) -> Result<u64> {
        let state = self.0.clone();
        blocking(move || Ok(Tally::default().of(&state.repos()) + Tally::default().of(&state.dep_caches())))
            .await
    }

    async fn prune_dependency_caches(&self, records: &dyn Records) -> Result<Vec<String>> {
        dep_caches::prune(self.0.clone(), records).await
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn a_file_is_counted_once_by_its_blocks_and_no_link_is_followed() {
        let scratch = tempfile::tempdir().unwrap();
        let (inside, outside) = (scratch.path().join("inside"), scratch.path().join("outside"));
        for directory in [&inside, &outside] {
            fs::create_dir(directory).unwrap();
            fs::write(
                directory.join("file"),
                std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 20).collect::<Vec<_>>(),
            )
            .unwrap();
        }
        fs::hard_link(inside.join("file"), inside.join("again")).unwrap();
        symlink(&outside, inside.join("link")).unwrap();
        fs::File::create(inside.join("sparse")).unwrap().set_len(1 << 30).unwrap();

        let mut tally = Tally::default();
        assert_eq!(tally.of(&inside.canonicalize().unwrap()) >> 20, 1);
        assert_eq!(tally.of(&scratch.path().join("absent")), 0);
        assert!(!tally.incomplete);

        fs::create_dir_all(inside.join("d/".repeat(DEPTH))).unwrap();
        tally.of(&inside.canonicalize().unwrap());
        assert!(tally.incomplete);
    }
}
