//! Keeps what an install wrote from counting as the session's work.
//!
//! A directory of dependencies goes into git's `info/exclude`. Any other file could be edited by hand, so
//! it is listed with a digest, and left out only for as long as it matches that.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::Write,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use berth_actors::model::hex;
use sha2::{Digest, Sha256};

use super::git::{Repository, as_path, records};
use crate::workspace::{if_present, read_beneath};

/// In the git directory. Each record is a digest and then a path.
const LIST: &str = "berth-installed";
const DIGEST_LENGTH: usize = 64;
/// A file beyond either counts as work.
const FILES: usize = 2000;
const FILE_BYTES: u64 = 64 << 20;

const DIRECTORY_NAMES: [&str; 4] = ["node_modules", "bower_components", "__pycache__", ".pnpm-store"];
/// By which a Python or conda environment and a build cache, such as Cargo's, declare themselves.
const DIRECTORY_TAGS: [&str; 3] = ["pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"];

type Paths = BTreeSet<PathBuf>;

/// The session's own unstaged changes, from before an install.
pub struct Changes(Paths);

impl Changes {
    pub fn of(workspace: &Path) -> Result<Self> {
        let repository = Repository::open(workspace)?;
        Ok(Self(&unstaged(&repository)? - &untouched(&repository)?))
    }
}

pub fn holds_dependencies(directory: &Path) -> bool {
    DIRECTORY_NAMES.iter().any(|name| directory.ends_with(name))
        || directory.extension().is_some_and(|end| end == "egg-info")
        || DIRECTORY_TAGS.iter().any(|tag| directory.join(tag).exists())
}

/// With `earlier`, every change that is not among them is taken to be the install's.
pub fn set_aside(workspace: &Path, earlier: Option<Changes>) -> Result<()> {
    let repository = Repository::open(workspace)?;
    exclude_dependencies(&repository)?;
    let Some(Changes(earlier)) = earlier else { return Ok(()) };
    write_list(&repository, &(&unstaged(&repository)? - &earlier))
}

/// The unstaged changes that are still exactly as an install left them.
pub(super) fn untouched(repository: &Repository) -> Result<Paths> {
    let Some(list) = if_present(fs::read(repository.git_dir.join(LIST)))? else { return Ok(Paths::new()) };
    let listed = records(&list).filter_map(|record| record.split_at_checked(DIGEST_LENGTH));
    let same = listed
        .filter(|(then, path)| digest(repository, as_path(path)).is_some_and(|now| now.as_bytes() == *then));
    Ok(&same.map(|(_, path)| as_path(path).into()).collect::<Paths>() & &unstaged(repository)?)
}

/// A file that has once been work stays so, even if it later gets the install's content back.
pub(super) fn forget_touched(repository: &Repository) -> Result<()> {
    write_list(repository, &untouched(repository)?)
}

fn unstaged(repository: &Repository) -> Result<Paths> {
    let listing = repository.git(["ls-files", "-z", "--others", "--modified", "--exclude-standard"]).run()?;
    Ok(records(&listing.stdout).map(|path| as_path(path).into()).collect())
}

fn digest(repository: &Repository, path: &Path) -> Option<String> {
    let hash = match fs::read_link(repository.root.join(path)) {
        Ok(target) => Sha256::new_with_prefix("link").chain_update(target.as_os_str().as_bytes()),
        Err(_) => Sha256::new_with_prefix("file")
            .chain_update(read_beneath(&repository.root, path, FILE_BYTES).ok()??),
    };
    Some(hex(&hash.finalize()))
}

fn write_list(repository: &Repository, paths: &Paths) -> Result<()> {
    let mut list = Vec::new();
    for (digest, path) in paths.iter().take(FILES).filter_map(|path| Some((digest(repository, path)?, path)))
    {
        list.extend([digest.as_bytes(), path.as_os_str().as_bytes(), b"\0"].concat());
    }
    let file = repository.git_dir.join(LIST);
    if list.is_empty() {
        return Ok(if_present(fs::remove_file(file)).map(drop)?);
    }
    let draft = file.with_extension("draft");
    fs::write(&draft, list)?;
    Ok(fs::rename(draft, file)?)
}

/// Not one that git tracks a file in, since that project keeps its dependencies on purpose.
fn exclude_dependencies(repository: &Repository) -> Result<()> {
    let (changed, tracked) = (unstaged(repository)?, repository.git(["ls-files", "-z"]).run()?.stdout);
    let kept: BTreeSet<_> = records(&tracked).flat_map(|path| as_path(path).ancestors()).collect();
    let directories: BTreeSet<_> = changed.iter().flat_map(|path| path.ancestors().skip(1)).collect();
    let (mut patterns, mut last) = (String::new(), None);
    // In this order a directory comes just before all that is in it.
    for directory in directories.difference(&kept) {
        if let Some(name) = directory.to_str().filter(|name| !name.is_empty() && !name.contains('\n'))
            && !last.is_some_and(|last| directory.starts_with(last))
            && holds_dependencies(&repository.root.join(directory))
        {
            let escape = |letter| r"\*?[".contains(letter).then_some('\\').into_iter().chain([letter]);
            patterns += &format!("\n/{}/", name.chars().flat_map(escape).collect::<String>());
            last = Some(directory);
        }
    }
    if !patterns.is_empty() {
        fs::create_dir_all(repository.git_dir.join("info"))?;
        let mut exclude =
            File::options().create(true).append(true).open(repository.git_dir.join("info/exclude"))?;
        writeln!(exclude, "\n# Made by an install{patterns}")?;
    }
    Ok(())
}
