//! The paths for the next event.

use std::{collections::BTreeSet, path::Path};

use berth_actors::protocol::WorkerEventKind;

pub const PATHS: usize = 200;
const BYTES: usize = 32 << 10;

#[derive(Default)]
pub struct Changes {
    paths: BTreeSet<String>,
    bytes: usize,
    pub truncated: bool,
}

impl Changes {
    /// Configuration has room of its own, so that a flood of other files doesn't hide it.
    pub fn add(&mut self, path: &Path, is_configuration: bool) {
        let path = path.to_string_lossy();
        if self.paths.contains(&*path) {
            return;
        }
        let scale = if is_configuration { 2 } else { 1 };
        if self.paths.len() >= PATHS * scale || self.bytes + path.len() > BYTES * scale {
            self.truncated = true;
            return;
        }
        self.bytes += path.len();
        self.paths.insert(path.into_owned());
    }

    pub fn take(&mut self) -> Option<WorkerEventKind> {
        let Self { paths, truncated, .. } = std::mem::take(self);
        (truncated || !paths.is_empty())
            .then(|| WorkerEventKind::FilesChanged { paths: paths.into_iter().collect(), truncated })
    }
}
