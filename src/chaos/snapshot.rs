use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

pub type Snapshot = BTreeMap<PathBuf, String>;

/// Everything about each entry that a change would show in. Any change of metadata moves the ctime.
pub fn snapshot(path: &Path) -> io::Result<Snapshot> {
    let meta = path.symlink_metadata()?;
    let facts = (meta.ino(), meta.mode(), meta.uid(), meta.gid(), meta.ctime(), meta.ctime_nsec());
    let content = meta.is_file().then(|| fs::read(path)).transpose()?;
    let mut entries = BTreeMap::from([(path.to_owned(), format!("{facts:?} {content:?}"))]);
    if meta.is_dir() {
        for entry in fs::read_dir(path)? {
            entries.extend(snapshot(&entry?.path())?);
        }
    }
    Ok(entries)
}
