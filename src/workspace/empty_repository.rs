//! Writes what `git init` would, in a fraction of the time and on a host that may have no git.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, lchown},
    path::Path,
};

use berth_actors::model::User;

const DIRECTORIES: [&str; 7] =
    [".git", ".git/hooks", ".git/info", ".git/objects", ".git/refs", ".git/refs/heads", ".git/refs/tags"];
const CONFIG: &str =
    "[core]\n\trepositoryformatversion = 0\n\tfilemode = true\n\tbare = false\n\tlogallrefupdates = true\n";
/// Lets a commit succeed in a container that has no git config.
pub const DEFAULT_IDENTITY: &str = "[user]\n\tname = Berth\n\temail = berth@localhost\n";

/// Fails if `root` exists. Everything belongs to `owner`, since git distrusts anyone else's repository.
pub fn create(root: &Path, branch: &str, owner: User) -> io::Result<()> {
    let make_dir = |path: &Path| DirBuilder::new().mode(0o755).create(path);
    make_dir(root)?;
    let head = format!("ref: refs/heads/{branch}\n");
    let config = format!("{CONFIG}{DEFAULT_IDENTITY}");
    let files = [(".git/HEAD", head.as_str()), (".git/config", config.as_str())];
    for directory in DIRECTORIES {
        make_dir(&root.join(directory))?;
    }
    for (file, text) in files {
        fs::write(root.join(file), text)?;
    }
    if fs::metadata(root)?.uid() != owner.uid {
        // From the inside out, so that the new owner can swap nothing that is still to be changed.
        for entry in files.map(|(file, _)| file).into_iter().chain(DIRECTORIES.into_iter().rev()).chain(["."])
        {
            lchown(root.join(entry), Some(owner.uid), Some(owner.gid))?;
        }
    }
    Ok(())
}
