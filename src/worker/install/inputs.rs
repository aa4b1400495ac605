//! What an install's result depends on: the image, the commands and the lock files.

use std::{
    collections::VecDeque,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use berth_actors::model::hex;
use sha2::{Digest, Sha256};

use crate::{chores::installed::holds_dependencies, workspace::read_beneath};

/// Beside every `*.lock`, `*.lockfile` and `*.lock.json`.
const LOCK_FILES: &[&str] = &[
    "package-lock.json",
    "npm-shrinkwrap.json",
    "pnpm-lock.yaml",
    "bun.lockb",
    "pylock.toml",
    "go.sum",
    "conda-lock.yml",
    "Package.resolved",
];
/// They stand in for a lock file that a project doesn't keep.
const MANIFESTS: &[&str] = &[
    "package.json",
    "pyproject.toml",
    "setup.py",
    "setup.cfg",
    "Cargo.toml",
    "Gemfile",
    "composer.json",
    "pom.xml",
];

// These keep the look before each turn short, whatever is in the workspace.
const DEPTH: usize = 3;
const ENTRIES: usize = 50_000;
const BYTES: u64 = 128 << 20;

/// Blocks.
pub fn digest(workspace: &Path, image: &str, commands: &[String]) -> String {
    let mut hash = Sha256::new();
    let mut add = |part: &[u8]| {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    };
    add(image.as_bytes());
    commands.iter().for_each(|command| add(command.as_bytes()));
    let mut files = lock_files(workspace);
    if files.is_empty() {
        files = MANIFESTS.iter().map(PathBuf::from).collect();
    }
    let mut room = BYTES;
    for file in files {
        add(file.as_os_str().as_bytes());
        match read_beneath(workspace, &file, room) {
            Ok(Some(content)) => {
                room -= content.len() as u64;
                add(&content);
            }
            Err(error) if error.kind() == std::io::ErrorKind::FileTooLarge => break,
            Ok(None) | Err(_) => {}
        }
    }
    hex(&hash.finalize())
}

fn is_lock_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_for_pip = path.to_string_lossy().contains("requirements") || name.starts_with("constraints");
    LOCK_FILES.contains(&&*name)
        || [".lock", ".lockfile", ".lock.json"].iter().any(|end| name.ends_with(end))
        || (is_for_pip && name.ends_with(".txt"))
}

/// Shallowest first. It enters no link, no hidden directory and no directory of dependencies.
fn lock_files(workspace: &Path) -> Vec<PathBuf> {
    let (mut found, mut directories, mut room) = (Vec::new(), VecDeque::from([PathBuf::new()]), ENTRIES);
    while let Some(directory) = directories.pop_front() {
        let listing = fs::read_dir(workspace.join(&directory)).into_iter().flatten().take(room).flatten();
        let mut entries: Vec<_> = listing.collect();
        room -= entries.len();
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        for entry in entries.iter().filter(|entry| !entry.file_name().as_bytes().starts_with(b".")) {
            let path = directory.join(entry.file_name());
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                found.extend(is_lock_file(&path).then_some(path));
            } else if path.iter().count() <= DEPTH && !holds_dependencies(&entry.path()) {
                directories.push_back(path);
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_image_the_commands_and_lock_files_change_the_digest() {
        let directory = tempfile::tempdir().unwrap();
        let workspace = &directory.path().canonicalize().unwrap();
        let of = |image, commands: &[&str]| {
            digest(workspace, image, &commands.iter().map(ToString::to_string).collect::<Vec<_>>())
        };
        assert_ne!(of("a", &["make"]), of("b", &["make"]));
        assert_ne!(of("a", &["a", "b"]), of("a", &["ab"]));
        for (file, counts) in [
            ("package.json", true),
            ("src/main.js", false),
            ("package-lock.json", true),
            ("package.json", false),
            ("package-lock.json", true),
            ("apps/web/yarn.lock", true),
            ("requirements/dev.txt", true),
            ("node_modules/left-pad/yarn.lock", false),
            ("env/pyvenv.cfg", false),
            ("env/lib/requirements.txt", false),
            (".git/index.lock", false),
        ] {
            let (before, path) = (of("a", &["make"]), workspace.join(file));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, fs::read_to_string(&path).unwrap_or_default() + "x").unwrap();
            assert_eq!(of("a", &["make"]) != before, counts, "{file}");
        }
    }
}
