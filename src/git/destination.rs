//! A repository of the user's that takes an exported branch. The CLI runs this, as the user.

use std::path::{Path, PathBuf};

use berth_actors::model::{Code, CommitId, Result};

use super::{Git, call::Call, refs};

pub struct Destination<'a> {
    git: &'a dyn Git,
    path: PathBuf,
    branch: String,
}

impl<'a> Destination<'a> {
    /// The host runs git in no repository whose git directory `is_exposed` to an agent.
    pub async fn open(
        git: &'a dyn Git,
        path: &Path,
        is_exposed: impl Fn(&Path) -> bool,
        branch: String,
    ) -> Result<Self> {
        let refuse = |cause: &dyn std::fmt::Display| {
            Code::InvalidRequest
                .error(format_args!("can't export into {path:?}: {cause}; name a git repository of yours"))
        };
        let path = path.canonicalize().map_err(|error| refuse(&error))?;
        let destination = Self { git, path, branch };
        // This reads the config, but runs nothing that it names.
        let found = git.run(destination.call(&["rev-parse", "--absolute-git-dir"])).await?;
        if is_exposed(
            &Path::new(found.stdout.trim_end_matches('\n'))
                .canonicalize()
                .unwrap_or(destination.path.clone()),
        ) {
            return Err(Code::WorkspaceOwnershipViolation.error(format_args!(
                "can't export into {:?}: it is in Berth's state or a session can write its git config, which git \
                 would run; name another repository, or use --bundle",
                destination.path
            )));
        }
        if found.success { Ok(destination) } else { Err(refuse(&found.complaint)) }
    }

    fn call(&self, arguments: &[&str]) -> Call {
        let harmless = ["-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=", "-C"];
        Call { host_config: true, ..Call::new(&harmless).arg(&self.path).args(arguments) }
    }

    fn reference(&self) -> String {
        format!("refs/heads/{}", self.branch)
    }

    async fn look_up(&self, names: impl IntoIterator<Item = String>) -> Result<Vec<CommitId>> {
        let names: Vec<_> = names.into_iter().map(|name| format!("{name}^{{commit}}")).collect();
        Ok(refs::look_up(self.git, self.call(&[]), &names).await?.into_iter().flatten().collect())
    }

    /// Commits that a bundle may leave out.
    pub async fn has(&self, base: Option<&CommitId>) -> Result<Vec<CommitId>> {
        self.look_up(base.map(CommitId::to_string).into_iter().chain([self.reference()])).await
    }

    /// Adds the branch or moves it forward. No other ref changes, nor the index or the files.
    pub async fn receive(&self, bundle: Option<&Path>, commit: &CommitId) -> Result<()> {
        if let Some(bundle) = bundle {
            self.git
                .run(self.call(&["bundle", "unbundle"]).arg(bundle))
                .await?
                .or_fail("read the session's commits")?;
        }
        let (branch, path) = (&self.branch, &self.path);
        if let Some(tip) = self.look_up([self.reference()]).await?.pop() {
            if self.is_ancestor(commit, &tip).await? {
                return Ok(());
            }
            if !self.is_ancestor(&tip, commit).await? {
                return Err(Code::PushRejected.error(format_args!(
                    "{branch} in {path:?} has diverged from the session, so it is left as it is; rename it with \
                     `git branch -m` and export again"
                )));
            }
        }
        // Unlike `update-ref`, this checks that the history is whole and that no worktree is on the branch.
        let fetch = self
            .call(&["-c", "gc.auto=0", "-c", "maintenance.auto=false", "fetch", "--no-tags", "--no-prune"])
            .args(&[
                "--no-write-fetch-head",
                "--no-recurse-submodules",
                "--",
                ".",
                &format!("{commit}:{}", self.reference()),
            ]);
        let fetched = self.git.run(fetch).await?;
        if fetched.success {
            return Ok(());
        }
        Err(Code::PushRejected.error(format_args!(
            "{path:?} did not take {branch}: {}; if it is checked out, switch to another branch and export again",
            fetched.complaint
        )))
    }

    async fn is_ancestor(&self, older: &CommitId, newer: &CommitId) -> Result<bool> {
        Ok(self
            .git
            .run(self.call(&["merge-base", "--is-ancestor", older.as_str(), newer.as_str()]))
            .await?
            .success)
    }
}
