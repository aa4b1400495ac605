//! Makes and removes the package caches that sessions share.
//!
//! A session is live in the database before its cache is made. So a prune that holds the lock while it reads the
//! database either sees that session, or has moved the old cache aside before the new one is made.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    path::Path,
};

use berth_actors::{
    limits,
    model::{Result, User},
    ports::Records,
};

use super::{
    blocking, entries_named, make_container_dir, remove_under, session_dirs::make_private_dir, unavailable,
};
use crate::layout::StateDir;

fn lock(state: &StateDir, lock: fn(&File) -> io::Result<()>) -> io::Result<File> {
    make_private_dir(&state.dep_caches())?;
    File::open(state.dep_caches()).and_then(|directory| lock(&directory).map(|()| directory))
}

/// Blocks.
pub fn make_dep_cache(state: &StateDir, cache: &Path, user: User, daemon_user: User) -> io::Result<()> {
    let _no_prune = lock(state, File::lock_shared)?;
    make_container_dir(cache, user, daemon_user)
}

pub(super) async fn prune(state: StateDir, records: &dyn Records) -> Result<Vec<String>> {
    let (base, locking) = (state.dep_caches(), state.clone());
    let alone = blocking(move || {
        lock(&locking, File::lock).map_err(|error| unavailable("lock", &locking.dep_caches(), error))
    })
    .await?;
    let mut needing = records.all().await?;
    // An install that won't run again may have left files that point into the cache, as Yarn's do.
    needing.retain(|record| record.is_live() || record.install.marker.is_some());
    let in_use: HashSet<_> =
        needing.iter().map(|one| state.dep_cache(&one.lease, &one.spec.profile, one.spec.user)).collect();
    blocking(move || {
        let mut unused = entries_named::<String>(&base)?;
        unused.retain(|(_, entry)| !in_use.contains(&entry.path()));
        let mut moved = Vec::new();
        for (name, entry) in unused {
            // No session has such a name, so whatever a crash leaves goes with the next prune.
            let aside = base.join(format!("pruned-{}", limits::random_key()));
            fs::rename(entry.path(), &aside).map_err(|error| unavailable("move", &entry.path(), error))?;
            moved.push((name, aside));
        }
        drop(alone);
        moved.into_iter().map(|(name, aside)| remove_under(&base, &aside).map(|()| name)).collect()
    })
    .await
}
