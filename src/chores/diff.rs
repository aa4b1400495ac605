//! A patch from a commit to the files as they are.

use std::{
    fs::{self, File},
    path::Path,
};

use anyhow::{Context, Result};
use berth_actors::chore::DiffBase;

use super::{git::Repository, staging};

pub fn write(
    repository: &Repository,
    base: &DiffBase,
    stat: bool,
    temporary: &Path,
    patch: File,
) -> Result<()> {
    let base = match base {
        DiffBase::Nothing => None,
        DiffBase::Head => repository.resolve("HEAD")?,
        DiffBase::Commit(id) => {
            Some(repository.resolve(&format!("{id}^{{commit}}"))?.with_context(|| {
                format!("the workspace no longer has the commit {id}: compare with another one")
            })?)
        }
    };
    let base = repository.base(base.as_ref())?;

    // New objects go to a store of our own, which reads through to the real one.
    let objects = temporary.join("objects");
    fs::create_dir_all(objects.join("info"))?;
    fs::write(
        objects.join("info/alternates"),
        repository.path_of("objects")?.as_os_str().as_encoded_bytes(),
    )?;
    let private = staging::with_private_index(repository, temporary.join("index"))?
        .redirect("GIT_OBJECT_DIRECTORY", objects);
    staging::stage_all(&private)?;

    let form = if stat { "--stat" } else { "--binary" };
    let plain = ["--no-ext-diff", "--no-textconv", "--ignore-submodules=none"];
    let arguments = ["diff-index", "--cached", "-M", form].into_iter().chain(plain).chain([&base, "--"]);
    private.git(arguments).with(|git| git.stdout(patch)).run().map(drop)
}
