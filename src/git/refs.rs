//! The refs of a cache, and the skeleton of a repository.

use std::{fs, io, path::Path};

use berth_actors::{
    model::{Code, CommitId, Error, GitRef, Remote, Result},
    suggest,
};

use super::{
    Git,
    call::{Call, Input},
    stderr::printable,
};

/// Where a cache has the remote's `HEAD`.
pub(super) const HEAD: &str = "refs/berth/HEAD";
/// Where it has what was fetched on request.
pub(super) const ASKED: &str = "refs/berth/asked/";

pub(super) struct Ref {
    pub name: String,
    pub id: String,
}

/// Writes what `git init` would, without the host's templates. `sample` shows which hash is in use, and
/// `config` goes on from within the `core` section.
pub(super) fn init(git_dir: &Path, branch: &str, sample: Option<&CommitId>, config: &str) -> io::Result<()> {
    for directory in ["objects/info", "objects/pack", "refs/heads", "refs/tags"] {
        fs::create_dir_all(git_dir.join(directory))?;
    }
    let format = match sample.map(|commit| commit.as_str().len()) {
        Some(64) => "[extensions]\n\tobjectformat = sha256\n[core]\n\trepositoryformatversion = 1\n",
        _ => "[core]\n\trepositoryformatversion = 0\n",
    };
    fs::write(git_dir.join("config"), format!("{format}\tfilemode = true\n{config}"))?;
    fs::write(git_dir.join("HEAD"), format!("ref: refs/heads/{branch}\n"))
}

pub(super) async fn list(git: &dyn Git, git_dir: &Path) -> Result<Vec<Ref>> {
    let list = Call::at(git_dir, &["for-each-ref", "--format=%(objectname) %(refname)"]);
    let listed = git.run(list).await?.or_fail("list refs")?;
    let lines = listed.lines().filter_map(|line| line.split_once(' '));
    Ok(lines.map(|(id, name)| Ref { name: name.into(), id: id.into() }).collect())
}

/// The object that each name stands for, if there is one. The names never reach a command line.
pub(super) async fn look_up(git: &dyn Git, at: Call, names: &[String]) -> Result<Vec<Option<CommitId>>> {
    let input = Input::Text(names.iter().map(|name| format!("{name}\n")).collect());
    let found = git.run(at.args(&["cat-file", "--batch-check=%(objectname)"]).input(input)).await?;
    Ok(found.or_fail("read the repository")?.lines().map(|line| line.parse().ok()).collect())
}

/// Whether it is a ref such as `refs/pull/1/head`, which is fetched only on request.
pub(super) fn is_beyond_a_fetch(reference: &GitRef) -> bool {
    let name = reference.as_str();
    name.starts_with("refs/") && !name.starts_with("refs/heads/") && !name.starts_with("refs/tags/")
}

/// The commits that a reference may mean in a cache, best first. As in `git clone --branch`, a branch goes
/// before a tag.
pub(super) fn meanings(reference: &GitRef) -> Vec<String> {
    let name = reference.as_str();
    let names = if is_beyond_a_fetch(reference) {
        vec![format!("{ASKED}{name}")]
    } else if name.starts_with("refs/") || name.parse::<CommitId>().is_ok() {
        vec![name.into()]
    } else {
        let is_short_id = name.bytes().all(|byte| byte.is_ascii_hexdigit());
        let refs = [format!("refs/heads/{name}"), format!("refs/tags/{name}")];
        refs.into_iter().chain(is_short_id.then(|| name.into())).collect()
    };
    names.iter().map(|name| format!("{name}^{{commit}}")).collect()
}

pub(super) async fn find(git: &dyn Git, cache: &Path, reference: &GitRef) -> Result<Option<CommitId>> {
    Ok(look_up(git, Call::at(cache, &[]), &meanings(reference)).await?.into_iter().flatten().next())
}

pub(super) async fn head(git: &dyn Git, cache: &Path, remote: &Remote) -> Result<Option<CommitId>> {
    let refs = list(git, cache).await?;
    if let Some(head) = refs.iter().find(|found| found.name == HEAD) {
        return head.id.parse().map(Some);
    }
    let Some(branch) = refs.iter().find_map(|found| found.name.strip_prefix("refs/heads/")) else {
        return Ok(None);
    };
    Err(Code::UnknownRef.error(format_args!(
        "the HEAD of {remote} names a branch that it doesn't have; pass --ref with one such as {branch:?}"
    )))
}

pub(super) async fn unknown(git: &dyn Git, cache: &Path, remote: &Remote, reference: &GitRef) -> Error {
    let (refs, name) = (list(git, cache).await.unwrap_or_default(), reference.as_str());
    let known = refs.iter().filter_map(|found| {
        found.name.strip_prefix("refs/heads/").or(found.name.strip_prefix("refs/tags/")).map(printable)
    });
    let fix = if name.parse::<CommitId>().is_ok() {
        "push that commit there first".into()
    } else if name.len() >= 4 && name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        "give the commit's full id".into()
    } else {
        let hint = Some(suggest::hint(name, known)).filter(|hint| hint.len() < 200 && !hint.ends_with(' '));
        hint.unwrap_or_else(|| "`git ls-remote` lists what it has".into())
    };
    Code::UnknownRef.error(format_args!("{remote} has no branch, tag or commit {name:?}; {fix}"))
}
