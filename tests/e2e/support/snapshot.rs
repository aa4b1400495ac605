use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// Everything about each entry that a change would show in. Any change of metadata moves the ctime.
pub fn snapshot(path: &Path) -> BTreeMap<PathBuf, String> {
    let meta = path.symlink_metadata().unwrap();
    let facts = (meta.ino(), meta.mode(), meta.uid(), meta.gid(), meta.ctime(), meta.ctime_nsec());
    let content = meta.is_file().then(|| fs::read(path).unwrap());
    let mut entries = BTreeMap::from([(path.to_owned(), format!("{facts:?} {content:?}"))]);
    if meta.is_dir() {
        entries.extend(fs::read_dir(path).unwrap().flat_map(|entry| snapshot(&entry.unwrap().path())));
    }
    entries
}
