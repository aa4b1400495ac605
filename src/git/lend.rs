//! The CLI's half of opening a local repository that the daemon doesn't read for this user.

use std::{collections::HashSet, env, fs::File, io::Write, path::Path};

use berth_actors::model::{Code, GitRef, Remote, Result};

use super::{
    Git,
    caches::{is_repository, no_repository},
    call::Call,
    disk_failure, refs, submodules,
};

/// A bundle of the repository, and one of each local repository that its submodules come from.
pub async fn bundles_to_lend(
    git: &dyn Git,
    remote: Remote,
    reference: Option<GitRef>,
    with_submodules: bool,
) -> Result<Vec<(Remote, File)>> {
    let (mut bundles, mut seen) = (Vec::<(Remote, File)>::new(), HashSet::new());
    let mut pending = vec![(remote, reference)];
    while let Some((remote, reference)) = pending.pop() {
        let Some(path) = remote.path() else { continue };
        if !is_repository(path) {
            return Err(no_repository(path));
        }
        if bundles.iter().all(|(bundled, _)| *bundled != remote) {
            bundles.push((remote.clone(), bundle(git, &remote, path).await?));
        }
        let names = match reference.filter(|reference| reference.as_str() != "HEAD") {
            Some(reference) => refs::meanings(&reference),
            None => vec!["HEAD".into()],
        };
        // The daemon reports a ref that is unknown.
        let commit = refs::look_up(git, within(path), &names).await?.into_iter().flatten().next();
        let Some(commit) = commit.filter(|_| with_submodules) else { continue };
        if !seen.insert((remote.clone(), commit.clone())) {
            continue;
        }
        for link in submodules::list(git, || within(path), &commit).await? {
            let beside = link.beside(&remote).filter(|beside| beside.path().is_some_and(is_repository));
            pending.push((beside.map_or_else(|| remote.submodule(&link.url), Ok)?, Some(link.commit.into())));
        }
    }
    Ok(bundles)
}

fn within(repository: &Path) -> Call {
    Call { host_config: true, ..Call::new(&["-C"]).arg(repository) }
}

async fn bundle(git: &dyn Git, remote: &Remote, path: &Path) -> Result<File> {
    let ask = async |call| git.run(call).await?.or_fail(&format!("read {remote}"));
    if ask(within(path).args(&["rev-parse", "--is-shallow-repository"])).await?.trim() == "true" {
        return Err(Code::InvalidRequest.error(format_args!(
            "{remote} is shallow, so git can't bundle it for another user's daemon; run `git fetch \
             --unshallow` there, or pass its URL"
        )));
    }
    let tips = ["--ignore-missing", "--branches", "--tags", "--remotes", "HEAD", "--"];
    let is_empty = ask(within(path).args(&["rev-list", "--max-count=1"]).args(&tips)).await?.is_empty();

    let temporary = env::temp_dir();
    let mut file = tempfile::tempfile().map_err(disk_failure(&temporary))?;
    if is_empty {
        // Git reads such a bundle, but refuses to write one.
        file.write_all(b"# v2 git bundle\n\n").map_err(disk_failure(&temporary))?;
    } else {
        let output = Some(file.try_clone().map_err(disk_failure(&temporary))?);
        ask(Call { output, ..within(path).args(&["bundle", "create", "-"]).args(&tips) }).await?;
    }
    Ok(file)
}
