//! Which paths are worth reporting. Every path here is relative to the workspace.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::fs::{Mode, OFlags};

use crate::config::{REPO_CONFIG, read_repo_config};

/// A later one overrides an earlier one.
const IGNORE_FILES: [&str; 2] = [".gitignore", ".ignore"];
const EXCLUDE: &str = ".git/info/exclude";
const FILE_BYTES: u64 = 256 << 10;
const CACHED_DIRECTORIES: usize = 64;

pub struct Rules {
    root: PathBuf,
    /// The text of git's own ignore file.
    exclude: String,
    /// The Compose file that `berth.toml` names.
    compose: Option<PathBuf>,
    compiled: HashMap<PathBuf, Gitignore>,
}

impl Rules {
    pub fn new(root: &Path) -> Self {
        let mut rules =
            Self { root: root.into(), exclude: String::new(), compose: None, compiled: HashMap::new() };
        rules.refresh();
        rules
    }

    /// Reads the rules that are not in an ignore file, and tells whether they changed.
    pub fn refresh(&mut self) -> bool {
        let exclude = self.read(Path::new(EXCLUDE));
        let compose = read_repo_config(&self.root).ok().and_then(|config| config.compose);
        let changed = (&exclude, &compose) != (&self.exclude, &self.compose);
        if changed {
            (self.exclude, self.compose) = (exclude, compose);
            self.forget();
        }
        changed
    }

    pub fn are_compiled(&self) -> bool {
        !self.compiled.is_empty()
    }

    pub fn forget(&mut self) {
        self.compiled = HashMap::new();
    }

    pub fn is_ignore_file(path: &Path) -> bool {
        IGNORE_FILES.iter().any(|name| path.ends_with(name))
    }

    /// Whether the session's services may depend on this file. It is reported even if it is ignored.
    pub fn is_configuration(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        path == Path::new(REPO_CONFIG)
            || self.compose.as_deref() == Some(path)
            || name.ends_with(".env")
            || name.starts_with(".env.")
            || (name.contains("compose") && (name.ends_with(".yaml") || name.ends_with(".yml")))
    }

    /// `berth.toml`, the Compose file and its `.env`.
    pub fn main_files(&self) -> Vec<PathBuf> {
        let compose = self.compose.iter().flat_map(|file| [file.clone(), file.with_file_name(".env")]);
        compose.chain([PathBuf::from(REPO_CONFIG)]).collect()
    }

    pub fn leads_to_compose_file(&self, directory: &Path) -> bool {
        self.compose.as_ref().is_some_and(|file| file.starts_with(directory))
    }

    /// It assumes that no directory above the path is ignored. The nearest rule that matches decides.
    pub fn ignores(&mut self, path: &Path, is_dir: bool) -> bool {
        if self.compiled.len() > CACHED_DIRECTORIES {
            self.compiled.retain(|directory, _| path.starts_with(directory));
        }
        for directory in path.ancestors().skip(1) {
            if !self.compiled.contains_key(directory) {
                self.compiled.insert(directory.into(), self.compile(directory));
            }
            let below = path.strip_prefix(directory).expect("it is an ancestor");
            let verdict = self.compiled[directory].matched(below, is_dir);
            if !verdict.is_none() {
                return verdict.is_ignore();
            }
        }
        false
    }

    fn compile(&self, directory: &Path) -> Gitignore {
        let exclude = if directory == Path::new("") { &*self.exclude } else { "" };
        let files = IGNORE_FILES.map(|name| self.read(&directory.join(name)));
        let mut builder = GitignoreBuilder::new(".");
        for line in exclude.lines().chain(files.iter().flat_map(|text| text.lines())) {
            // As in git, a malformed pattern matches nothing.
            let _ = builder.add_line(None, line);
        }
        builder.build().unwrap_or_else(|_| Gitignore::empty())
    }

    /// Empty unless it is a readable file.
    fn read(&self, path: &Path) -> String {
        let mut bytes = Vec::new();
        if let Ok(file) = self.open(path, OFlags::NONBLOCK).map(File::from)
            && file.metadata().is_ok_and(|found| found.is_file())
        {
            let _ = file.take(FILE_BYTES).read_to_end(&mut bytes);
        }
        String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').into()
    }

    /// Follows no symlink at any level.
    pub fn open(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let common = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        let mut opened = rustix::fs::open(&self.root, common | OFlags::DIRECTORY, Mode::empty())?;
        let mut names = path.iter().peekable();
        while let Some(name) = names.next() {
            let kind = if names.peek().is_some() { OFlags::DIRECTORY } else { flags };
            opened = rustix::fs::openat(&opened, name, common | kind, Mode::empty())?;
        }
        Ok(opened)
    }
}
