//! Tells whether a container made now would see other files of the host than one made earlier.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::MetadataExt,
    path::Path,
};

use berth_actors::ports::HostFiles;

use super::{
    Setup,
    host_agent::{self, Search},
    host_image::HostLayout,
};

/// A mount shows later writes to its source, but not a file that has taken the source's place, as
/// updates do. Blocks on the disk.
pub fn stamp(setup: &Setup, HostFiles { mut paths, programs }: HostFiles) -> u64 {
    if let Some(programs) = programs {
        paths.extend(HostLayout::survey(Path::new("/")).shares.into_iter().map(|share| share.source));
        let search = Search::of_daemon(host_agent::borrowed_roots(&setup.state.borrowed()));
        paths.extend(
            programs.iter().filter_map(|program| search.install(program)).flat_map(|install| install.parts),
        );
    }
    let mut digest = DefaultHasher::new();
    for path in paths {
        (path.metadata().ok().map(|found| (found.dev(), found.ino())), path).hash(&mut digest);
    }
    digest.finish()
}
