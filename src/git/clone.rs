//! Makes a session's own repository from the caches. It shares no file with anything.
//!
//! A submodule keeps its repository in its own directory, so no path is ever made from a submodule's name.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::unix::fs::lchown,
    path::Path,
};

use berth_actors::{
    model::{Checkout, Code, Result, User},
    ports::Cache,
};
use futures_util::{FutureExt, future::BoxFuture};

use super::{
    GitCaches,
    cache::is_unfinished,
    call::Call,
    disk_failure,
    refs::{self, Ref},
};
use crate::workspace::{DEFAULT_IDENTITY, blocking, if_present};

impl GitCaches {
    /// Fails if `root` exists. No container may have seen the place, because git runs there.
    pub async fn make_clone(
        &self,
        root: &Path,
        checkout: &Checkout,
        branch: &str,
        owner: User,
    ) -> Result<()> {
        fs::create_dir(root).map_err(disk_failure(root))?;
        self.fill(root, checkout, Some(branch), Some(owner).filter(|owner| owner.uid != self.daemon_user.uid))
            .await
    }

    /// With no branch, `HEAD` is detached.
    fn fill<'a>(
        &'a self,
        root: &'a Path,
        checkout: &'a Checkout,
        branch: Option<&'a str>,
        owner: Option<User>,
    ) -> BoxFuture<'a, Result<()>> {
        async move {
            self.copy_repository(root, checkout, branch, owner).await?;
            if checkout.commit.is_some() {
                let files = Call::at(&root.join(".git"), &["--work-tree"]).arg(root);
                let files = files.args(&["-c", "checkout.workers=0", "read-tree", "--reset", "-u", "HEAD"]);
                self.git.run(Call { user: owner, ..files }).await?.or_fail("check the files out")?;
            }
            for submodule in &checkout.submodules {
                let place = root.join(&submodule.path);
                // A crafted tree can have a link, or files, under the same name as a submodule.
                let is_vacant = place.canonicalize().is_ok_and(|real| real.as_os_str() == place.as_os_str())
                    && fs::read_dir(&place).is_ok_and(|mut entries| entries.next().is_none());
                if !is_vacant {
                    return Err(Code::InvalidRequest.error(format_args!(
                        "something else is where the submodule {:?} belongs; pass --no-submodules",
                        submodule.path
                    )));
                }
                self.fill(&place, &submodule.checkout, None, owner).await?;
            }
            Ok(())
        }
        .boxed()
    }

    async fn copy_repository(
        &self,
        root: &Path,
        checkout: &Checkout,
        branch: Option<&str>,
        owner: Option<User>,
    ) -> Result<()> {
        let cache = self.of(&checkout.remote);
        let (_held, _packs) = (cache.hold().await, cache.packs.read().await);
        if !cache.is_fetched() {
            return Err(Code::WorkspaceUnavailable
                .error(format_args!("the cache of {} is gone; open a new session", checkout.remote)));
        }
        // Refs before objects, so that a fetch meanwhile can't add a ref whose objects are missed.
        let refs = refs::list(&*self.git, &cache.path).await?;
        let (from, root) = (cache.path.clone(), root.to_owned());
        let (checkout, branch) = (checkout.clone(), branch.map(str::to_owned));
        blocking(move || {
            let write = || {
                write_repository(&from, &root.join(".git"), &refs, &checkout, branch.as_deref())?;
                owner.map_or(Ok(()), |owner| hand_over(&root, owner))
            };
            write().map_err(disk_failure(&root))
        })
        .await
    }
}

fn write_repository(
    cache: &Path,
    git_dir: &Path,
    refs: &[Ref],
    checkout: &Checkout,
    branch: Option<&str>,
) -> io::Result<()> {
    refs::init(git_dir, branch.unwrap_or_default(), checkout.commit.as_ref(), &config(checkout))?;
    fs::create_dir(git_dir.join("hooks"))?;
    fs::create_dir(git_dir.join("info"))?;
    copy_objects(&cache.join("objects"), &git_dir.join("objects"))?;
    if_present(fs::copy(cache.join("shallow"), git_dir.join("shallow")))?;
    fs::write(git_dir.join("packed-refs"), packed_refs(refs, checkout))?;

    let write = |name: &str, text: String| {
        let path = git_dir.join(name);
        fs::create_dir_all(path.parent().unwrap_or(git_dir))?;
        fs::write(path, text)
    };
    if let Some(commit) = &checkout.commit {
        write(&branch.map_or("HEAD".into(), |branch| format!("refs/heads/{branch}")), format!("{commit}\n"))?;
    }
    // The cache's own HEAD is what the remote's was at first, so it counts only while the two agree.
    let head = fs::read_to_string(cache.join("HEAD"))?;
    let default = head.trim_end().trim_start_matches("ref: refs/heads/");
    let id = |name: &str| refs.iter().find(|found| found.name == name).map(|found| &found.id);
    if id(refs::HEAD).is_some() && id(refs::HEAD) == id(&format!("refs/heads/{default}")) {
        write("refs/remotes/origin/HEAD", format!("ref: refs/remotes/origin/{default}\n"))?;
    }
    Ok(())
}

fn config(checkout: &Checkout) -> String {
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
    let mut config = format!(
        "\tbare = false\n\tlogallrefupdates = true\n{DEFAULT_IDENTITY}[remote \"origin\"]\n\turl = {}\n\
         \tfetch = +refs/heads/*:refs/remotes/origin/*\n",
        quoted(&checkout.remote.url_without_user())
    );
    for submodule in &checkout.submodules {
        let (name, url) = (quoted(&submodule.name), quoted(&submodule.checkout.remote.url_without_user()));
        config += &format!("[submodule {name}]\n\tactive = true\n\turl = {url}\n");
    }
    config
}

/// Each tip is also under `refs/berth/origin/`, where it marks what is not the session's own work.
fn packed_refs(refs: &[Ref], checkout: &Checkout) -> String {
    let mut all = BTreeMap::new();
    for Ref { name, id } in refs {
        match name.strip_prefix("refs/heads/") {
            Some("HEAD") => None,
            Some(branch) => all.insert(format!("refs/remotes/origin/{branch}"), id.as_str()),
            None if name.starts_with("refs/tags/") => all.insert(name.clone(), id),
            None => None,
        };
    }
    let base = checkout.commit.as_ref().map(|commit| commit.as_str());
    let tips: BTreeSet<_> = all.values().copied().chain(base).collect();
    all.extend(tips.into_iter().map(|id| (format!("refs/berth/origin/{id}"), id)));
    let lines = all.iter().map(|(name, id)| format!("{id} {name}\n"));
    std::iter::once("# pack-refs with: sorted \n".to_owned()).chain(lines).collect()
}

/// `fs::copy` shares blocks where the filesystem can, which unlike a hard link is safe to write to.
fn copy_objects(from: &Path, to: &Path) -> io::Result<()> {
    for directory in fs::read_dir(from)? {
        let directory = directory?;
        if directory.file_name() == "info" || !directory.file_type()?.is_dir() {
            continue;
        }
        let copy = to.join(directory.file_name());
        fs::create_dir_all(&copy)?;
        for file in fs::read_dir(directory.path())? {
            let file = file?;
            if !is_unfinished(&file.file_name().to_string_lossy()) {
                fs::copy(file.path(), copy.join(file.file_name()))?;
            }
        }
    }
    Ok(())
}

/// For a tree that this module has just written, and that so has no links.
fn hand_over(path: &Path, owner: User) -> io::Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| hand_over(&entry?.path(), owner))?;
    }
    lchown(path, Some(owner.uid), Some(owner.gid))
}
