//! Reads which submodules a commit has. Its author chose every name, path and URL.

use std::collections::HashMap;

use berth_actors::{
    model::{Code, CommitId, Result},
    ports::Gitlink,
};

use super::{Git, call::Call, refs};

/// Like git, this passes over a gitlink that `.gitmodules` lacks, and one with `update = none`.
pub(super) async fn list(git: &dyn Git, at: impl Fn() -> Call, commit: &CommitId) -> Result<Vec<Gitlink>> {
    let found = refs::look_up(git, at(), &[format!("{commit}:.gitmodules")]).await?;
    let Some(Some(blob)) = found.first() else { return Ok(Vec::new()) };
    let read = at().args(&["config", "--no-includes", "--null", "--list", "--blob", blob.as_str()]);
    let config = git.run(read).await?;
    if !config.success {
        return Err(Code::InvalidRequest.error(format_args!(
            "can't read .gitmodules: {}; fix it, or pass --no-submodules",
            config.complaint
        )));
    }
    let tree = git.run(at().args(&["ls-tree", "-r", "-d", "-z", "--full-tree", commit.as_str()])).await?;
    declared(&config.stdout, &tree.or_fail("list a commit")?)
}

fn declared(config: &str, tree: &str) -> Result<Vec<Gitlink>> {
    let settings = config.split('\0').filter_map(|entry| {
        let (key, value) = entry.strip_prefix("submodule.")?.split_once('\n')?;
        Some((key.rsplit_once('.')?, value))
    });
    let names: HashMap<_, _> = settings
        .clone()
        .filter(|((_, key), _)| *key == "path")
        .map(|((name, _), path)| (path, name))
        .collect();
    let settings: HashMap<_, _> = settings.collect();

    let mut links = Vec::new();
    for (commit, path) in
        tree.split('\0').filter_map(|entry| entry.strip_prefix("160000 commit ")?.split_once('\t'))
    {
        let Some(&name) = names.get(path) else { continue };
        let Some(&url) = settings.get(&(name, "url")) else { continue };
        if settings.get(&(name, "update")) == Some(&"none") {
            continue;
        }
        // Git in the session would put the submodule's repository at `.git/modules/<name>`.
        if !is_plain(path) || !is_plain(name) {
            return Err(Code::InvalidRequest.error(format_args!(
                "the submodule {name:?} at {path:?} could lead out of the workspace; pass --no-submodules"
            )));
        }
        links.push(Gitlink {
            name: name.into(),
            path: path.into(),
            url: url.into(),
            commit: commit.parse()?,
        });
    }
    Ok(links)
}

fn is_plain(path: &str) -> bool {
    let plain = |part: &str| !matches!(part, "" | "." | "..") && !part.eq_ignore_ascii_case(".git");
    !path.contains(char::is_control) && path.split(['/', '\\']).all(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one(name: &str, path: &str, more: &str) -> Result<Vec<Gitlink>> {
        let config = format!("submodule.{name}.path\n{path}\0submodule.{name}.url\n../u\0{more}");
        declared(&config, &format!("160000 commit {}\t{path}\0", "a".repeat(40)))
    }

    #[test]
    fn names_and_paths_that_could_lead_outside_are_refused() {
        for hostile in ["..", "../a", "/a", "a/../../b", ".git/hooks", "a/.GIT", "a\\..\\b"] {
            assert_eq!(one(hostile, "a", "").unwrap_err().code, Code::InvalidRequest, "{hostile}");
            assert_eq!(one("a", hostile, "").unwrap_err().code, Code::InvalidRequest, "{hostile}");
        }
        assert_eq!(one("lib.js", "a b/c", "").unwrap()[0].name, "lib.js");
    }

    #[test]
    fn a_submodule_that_is_never_updated_is_left_out() {
        assert_eq!(one("a", "a", "submodule.a.update\nnone\0"), Ok(Vec::new()));
    }
}
