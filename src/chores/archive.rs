//! Packs the directories of a session into one file, and back. `tar -xf` opens that file too.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read, Seek},
    os::unix::fs::{MetadataExt, OpenOptionsExt, fchown},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::layout::ARCHIVE_FILE;

/// The part that holds a directory for each volume. It comes first in an archive.
pub const VOLUMES: &str = "volumes";
const DRAFT: &str = "draft";
const CREATE: [&str; 5] = [
    "--create",
    "--format=posix",
    "--pax-option=delete=atime,delete=ctime",
    "--sparse",
    "--warning=no-file-ignored",
];
const EXTRACT: [&str; 6] = [
    "--extract",
    "--same-owner",
    "--same-permissions",
    "--delay-directory-restore",
    // Makes it read to the very end, where the checksum is.
    "--ignore-zeros",
    "--warning=no-timestamp",
];

/// Packs every directory in `parts`.
pub fn pack(parts: &Path, archive: &Path) -> Result<()> {
    let packed = check_depth(parts).and_then(|()| write(parts, archive));
    discard_draft(archive);
    packed.context("can't pack the session, so its files stay as they are")
}

pub fn discard_draft(archive: &Path) {
    let _ = fs::remove_file(archive.join(DRAFT));
}

/// Tar packs a path of any length, but can't unpack one that is too long for the kernel.
fn check_depth(parts: &Path) -> Result<()> {
    let mut pending = vec![parts.to_owned()];
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let path = entry.path();
            ensure!(path.as_os_str().len() < 4096, "a path is too long to be unpacked; shorten {path:?}");
            pending.extend(entry.file_type()?.is_dir().then_some(path));
        }
    }
    Ok(())
}

fn write(parts: &Path, archive: &Path) -> Result<()> {
    let mut names =
        fs::read_dir(parts)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort_by_key(|name| name != VOLUMES);
    discard_draft(archive);
    let (directory, path) = (File::open(archive)?, archive.join(DRAFT));
    let draft = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
    let owner = directory.metadata()?;
    fchown(&draft, Some(owner.uid()), Some(owner.gid()))?;

    let mut tar = Tar::start(parts, |tar| tar.args(CREATE).arg("--").args(names).stdout(Stdio::piped()))?;
    let compress = |mut stream| -> io::Result<()> {
        let mut encoder = zstd::Encoder::new(&draft, zstd::DEFAULT_COMPRESSION_LEVEL)?;
        encoder.include_checksum(true)?;
        io::copy(&mut stream, &mut encoder)?;
        encoder.finish()?.sync_all()
    };
    let written = compress(tar.child.stdout.take().expect("stdout is piped"));
    let ended = tar.finish();
    written.context("free some space on the state directory's disk")?;
    ended?;
    fs::rename(path, archive.join(ARCHIVE_FILE))?;
    Ok(directory.sync_all()?)
}

/// The keys of the volumes in an archive, which must be mounted before it is unpacked.
pub fn packed_volumes(file: &Path) -> io::Result<BTreeSet<String>> {
    let mut keys = BTreeSet::new();
    for entry in tar::Archive::new(zstd::Decoder::new(File::open(file)?)?).entries()? {
        let entry = entry?;
        let Ok(within) = entry.path()?.strip_prefix(VOLUMES).map(Path::to_owned) else { break };
        if entry.header().entry_type().is_dir() && within.iter().count() == 1 {
            keys.extend(within.file_name().map(|key| key.to_string_lossy().into_owned()));
        }
    }
    Ok(keys)
}

fn entries(directory: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect()
}

/// Fills the directories in `parts`, which must be empty.
pub fn unpack(archive: &Path, parts: &Path) -> Result<()> {
    read(&archive.join(ARCHIVE_FILE), parts).context("can't unpack the session, so its archive is kept")
}

fn read(file: &Path, parts: &Path) -> Result<()> {
    let mut directories = entries(parts)?;
    if let Some(place) = directories.iter().position(|directory| directory.ends_with(VOLUMES)) {
        let volumes = entries(&directories.remove(place))?;
        directories.extend(volumes);
    }
    for directory in &directories {
        ensure!(fs::read_dir(directory)?.next().is_none(), "its directories are not empty");
    }
    let mut stream = zstd::Decoder::new(File::open(file)?)?;
    let mut tar = Tar::start(parts, |tar| tar.args(EXTRACT).stdin(Stdio::piped()))?;
    let copied = io::copy(&mut stream, &mut tar.child.stdin.take().expect("stdin is piped"));
    let ended = tar.finish();
    match copied {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            return Err(error).context("it is damaged, and should be restored from a backup");
        }
        copied => ended.and(copied.map_err(Into::into))?,
    };
    directories.iter().try_for_each(|directory| Ok(rustix::fs::syncfs(File::open(directory)?)?))
}

struct Tar {
    child: Child,
    /// A pipe could fill up while we are busy with the other one.
    complaints: File,
}

impl Tar {
    fn start(parts: &Path, configure: impl FnOnce(&mut Command) -> &mut Command) -> Result<Self> {
        let complaints = File::from(rustix::fs::memfd_create("tar", rustix::fs::MemfdFlags::CLOEXEC)?);
        let mut command = Command::new("tar");
        // In this locale, names pass through as bytes.
        command.env("LC_ALL", "C").env_remove("TAR_OPTIONS").current_dir(parts);
        command.args(["--file=-", "--numeric-owner"]).stderr(complaints.try_clone()?);
        Ok(Self {
            child: configure(&mut command).spawn().context("install GNU tar on the host")?,
            complaints,
        })
    }

    fn finish(mut self) -> Result<()> {
        let status = self.child.wait()?;
        let mut complaints = Vec::new();
        self.complaints.rewind()?;
        self.complaints.take(4096).read_to_end(&mut complaints)?;
        let complaints = String::from_utf8_lossy(&complaints);
        let reason =
            complaints.lines().next().map_or_else(|| format!("tar ended with {status}"), str::to_owned);
        ensure!(status.success(), "{reason}; put that right, and try again");
        Ok(())
    }
}
