//! One file of the spool: whole JSON lines with consecutive sequence numbers.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use berth_actors::limits::EVENT_BYTES;

use crate::wire::{self, BATCH_BYTES};

/// It stays open, so its events can still be served after the workload has deleted it.
pub struct Segment {
    path: PathBuf,
    file: File,
    pub first_seq: u64,
    /// The number that its next line would have.
    pub end_seq: u64,
    pub bytes: u64,
    name_is_durable: bool,
}

impl Segment {
    pub fn create(run_dir: &Path, first_seq: u64) -> io::Result<Self> {
        let path = wire::segment_path(run_dir, first_seq);
        // Anything of this name holds none of our events.
        let _ = fs::remove_file(&path);
        let file = File::options().read(true).write(true).create_new(true).open(&path)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        Ok(Self { path, file, first_seq, end_seq: first_seq, bytes: 0, name_is_durable: false })
    }

    pub fn is_intact(&self) -> bool {
        self.file.metadata().is_ok_and(|found| found.nlink() > 0 && found.len() == self.bytes)
    }

    /// Adds all of `lines`, or none.
    pub fn append(&mut self, lines: &[u8], end_seq: u64, durable: bool) -> io::Result<()> {
        let written = self.file.write_all_at(lines, self.bytes);
        if let Err(error) = written.and_then(|()| if durable { self.sync() } else { Ok(()) }) {
            // If this fails too, the segment is no longer intact and nothing will follow the torn line.
            let _ = self.file.set_len(self.bytes);
            return Err(error);
        }
        self.bytes += lines.len() as u64;
        self.end_seq = end_seq;
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        self.file.sync_data()?;
        if !self.name_is_durable {
            File::open(self.path.with_file_name("."))?.sync_all()?;
            self.name_is_durable = true;
        }
        Ok(())
    }

    /// A batch of whole lines from `offset`, or `None` if the file no longer holds any there.
    pub fn read(&self, offset: u64) -> Option<Vec<u8>> {
        let left = self.bytes.checked_sub(offset).filter(|&left| left > 0)?;
        let mut lines = Vec::new();
        // One event may be larger than a batch.
        while (lines.len() as u64) < left.min(EVENT_BYTES as u64) {
            let start = lines.len();
            lines.reserve_exact((left - start as u64).min(BATCH_BYTES as u64) as usize);
            let room = rustix::buffer::spare_capacity(&mut lines);
            rustix::io::pread(&self.file, room, offset + start as u64).ok().filter(|&read| read > 0)?;
            if let Some(end) = memchr::memrchr(b'\n', &lines[start..]) {
                lines.truncate(start + end + 1);
                return Some(lines);
            }
        }
        None
    }

    /// Where the line numbered `seq` starts.
    pub fn offset_of(&self, seq: u64) -> Option<u64> {
        let (mut offset, mut to_skip) = (0, seq - self.first_seq);
        while to_skip > 0 {
            let lines = self.read(offset)?;
            let start = offset;
            for end in memchr::memchr_iter(b'\n', &lines).take(to_skip as usize) {
                offset = start + end as u64 + 1;
                to_skip -= 1;
            }
        }
        Some(offset)
    }

    pub fn remove(self) {
        // The workload may have been first.
        let _ = fs::remove_file(self.path);
    }
}
