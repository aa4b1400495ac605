//! Git on the host: the caches of remotes, clones from them, and pushes.
//!
//! It runs only in repositories that no container has seen, and always through [`Git`].

mod cache;
mod caches;
mod call;
mod clone;
mod destination;
mod lend;
mod process;
mod push;
mod refs;
mod stderr;
mod submodules;
#[cfg(test)]
mod tests;

use std::{io, path::Path};

use berth_actors::model::{Code, Error};
pub use caches::GitCaches;
pub use call::Git;
pub use destination::Destination;
pub use lend::bundles_to_lend;
pub use process::HostGit;

fn disk_failure(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        Code::WorkspaceUnavailable.error(format_args!(
            "can't use {path:?}: {cause}; check its permissions and the free space on its disk"
        ))
    }
}
