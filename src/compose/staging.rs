//! Copies each build's context to where no container can change it, so that Compose can't be led out of it
//! by a directory that turns into a link.

use std::{
    ffi::OsStr,
    fs::{self, DirBuilder, File, Permissions},
    io::{self, ErrorKind, Read},
    os::{
        fd::OwnedFd,
        unix::{
            ffi::OsStrExt,
            fs::{DirBuilderExt, PermissionsExt, symlink},
        },
    },
    path::{Path, PathBuf},
};

use berth_actors::model::{Code, Result};
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::fs::{AtFlags, Dir, FileType, OFlags, readlinkat, statat};

use super::{Build, Checked, Image, files, node::remark};

pub const CONTEXT: &str = "context";
pub const DOCKERFILE: &str = "Dockerfile";
const IGNORE_FILE: &str = ".dockerignore";
const BYTES: u64 = 2 << 30;
const ENTRIES: u64 = 200_000;
const DEPTH: usize = 64;

impl Checked {
    /// Replaces all that is in `builds`, which must be the directory that the project is rendered with.
    pub fn stage_builds(&self, workspace: &Path, builds: &Path) -> Result<()> {
        let failed = |what: &str, error| Code::WorkspaceUnavailable.error(remark(Path::new(""), what, error));
        match fs::remove_dir_all(builds) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(failed("can't clear the last build's context", error));
            }
            _ => {}
        }
        for (name, service) in &self.services {
            if let Image::Built(build) = &service.image {
                stage(build, workspace, &builds.join(name)).map_err(|error| {
                    failed(&format!("services.{name}.build: can't copy its context"), error)
                })?;
            }
        }
        Ok(())
    }
}

fn stage(build: &Build, workspace: &Path, place: &Path) -> io::Result<()> {
    let context = place.join(CONTEXT);
    DirBuilder::new().recursive(true).mode(0o700).create(&context)?;
    fs::write(place.join(DOCKERFILE), &build.dockerfile.bytes)?;
    let patterns = ignore_file(build, workspace)?;
    let mut copy = Copy { ignored: Ignored::parse(&patterns)?, to: &context, bytes: BYTES, entries: ENTRIES };
    copy.directory(&files::open_without_links(workspace, &build.context, OFlags::DIRECTORY)?, Path::new(""))?;
    // Compose opens this one by name, so it is never a copied link.
    fs::write(context.join(IGNORE_FILE), patterns)
}

fn ignore_file(build: &Build, workspace: &Path) -> io::Result<Vec<u8>> {
    let own = build.dockerfile.path.as_ref().map(|path| path.with_added_extension("dockerignore"));
    for path in own.into_iter().chain([build.context.join(IGNORE_FILE)]) {
        match files::read(workspace, &path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            read => return read.map_err(|error| at(&path, error)),
        }
    }
    Ok(Vec::new())
}

fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::other(format!("{path:?}: {error}"))
}

/// Only saves copying: Docker applies the patterns again.
struct Ignored {
    patterns: Gitignore,
    exceptions: Vec<PathBuf>,
}

impl Ignored {
    fn parse(file: &[u8]) -> io::Result<Self> {
        let (mut builder, mut exceptions) = (GitignoreBuilder::new(""), Vec::new());
        for line in encoding_rs::UTF_8.decode(file).0.lines().filter(|line| !line.starts_with('#')) {
            let (sign, pattern) = line.trim().strip_prefix('!').map_or(("", line), |pattern| ("!", pattern));
            let pattern = files::resolve(Path::new(""), Path::new(pattern.trim().trim_start_matches('/')));
            let Some(pattern) = pattern.filter(|pattern| pattern != Path::new("")) else { continue };
            let glob = pattern.to_string_lossy().replace('{', "\\{").replace('}', "\\}");
            // Unlike git's, Docker's patterns start at the root, and the last that matches a path or a parent wins.
            for beneath in ["", "/**"] {
                builder.add_line(None, &format!("{sign}/{glob}{beneath}")).map_err(io::Error::other)?;
            }
            exceptions.extend((sign == "!").then_some(pattern));
        }
        Ok(Self { patterns: builder.build().map_err(io::Error::other)?, exceptions })
    }

    fn covers(&self, path: &Path, is_directory: bool) -> bool {
        let may_match_beneath = |pattern: &PathBuf| {
            let is_glob = |part: &OsStr| part.as_bytes().iter().any(|byte| b"*?[\\".contains(byte));
            let literal: PathBuf = pattern.iter().take_while(|part| !is_glob(part)).collect();
            let deep =
                pattern.iter().count() > path.iter().count() || pattern.to_string_lossy().contains("**");
            deep && (literal.starts_with(path) || path.starts_with(&literal))
        };
        self.patterns.matched(path, is_directory).is_ignore()
            && !(is_directory && self.exceptions.iter().any(may_match_beneath))
    }
}

struct Copy<'a> {
    ignored: Ignored,
    to: &'a Path,
    bytes: u64,
    entries: u64,
}

impl Copy<'_> {
    fn directory(&mut self, directory: &OwnedFd, path: &Path) -> io::Result<()> {
        if path.iter().count() > DEPTH {
            return Err(too_large(&format!("{DEPTH} levels")));
        }
        for entry in Dir::read_from(directory)? {
            let entry = entry?;
            let name = Path::new(OsStr::from_bytes(entry.file_name().to_bytes()));
            let path = path.join(name);
            if matches!(name.to_str(), Some("." | "..")) || path == Path::new(IGNORE_FILE) {
                continue;
            }
            self.entries =
                self.entries.checked_sub(1).ok_or_else(|| too_large(&format!("{ENTRIES} files")))?;
            match self.entry(directory, name, &path) {
                Ok(Some(beneath)) => self.directory(&beneath, &path)?,
                // The session may be deleting files meanwhile.
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(at(&path, error)),
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns a directory, for its entries to be copied. Nothing that exists is opened or replaced in the copy.
    fn entry(&mut self, directory: &OwnedFd, name: &Path, path: &Path) -> io::Result<Option<OwnedFd>> {
        let mode = statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode;
        let (kind, to) = (FileType::from_raw_mode(mode), self.to.join(path));
        match kind {
            _ if self.ignored.covers(path, kind.is_dir()) => {}
            FileType::Directory => {
                fs::create_dir(&to)?;
                fs::set_permissions(&to, Permissions::from_mode(mode & 0o777 | 0o700))?;
                return files::open_in(directory, name, OFlags::DIRECTORY).map(Some);
            }
            FileType::Symlink => {
                symlink(OsStr::from_bytes(readlinkat(directory, name, Vec::new())?.as_bytes()), to)?
            }
            FileType::RegularFile => {
                let from = File::from(files::open_in(directory, name, OFlags::RDONLY | OFlags::NONBLOCK)?);
                let size = from.metadata()?.len();
                self.bytes = self.bytes.checked_sub(size).ok_or_else(|| too_large("2 GiB"))?;
                let mut copy = File::create_new(to)?;
                io::copy(&mut from.take(size), &mut copy)?;
                copy.set_permissions(Permissions::from_mode(mode & 0o777 | 0o400))?;
            }
            _ => {}
        }
        Ok(None)
    }
}

fn too_large(limit: &str) -> io::Error {
    io::Error::other(format!("the context has more than {limit}; leave some out in {IGNORE_FILE}"))
}
