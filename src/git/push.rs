//! Pushes a session's bundle from a scratch repository, which borrows the cache's objects and adds none.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use berth_actors::{
    limits,
    model::{Code, CommitId, GitRef, ProgressSink, Result},
};

use super::{
    cache::{GitCache, PATIENCE, SCRATCH},
    call::{Call, Input},
    refs,
    stderr::printable,
};
use crate::workspace::{blocking, if_present, remove_under};

const HEADER_BYTES: u64 = 16 << 20;

struct Scratch {
    cache: PathBuf,
    path: PathBuf,
}

impl Scratch {
    fn create(cache: PathBuf, commit: &CommitId) -> io::Result<Self> {
        let scratch = Self { path: cache.join(SCRATCH).join(limits::random_key()), cache };
        refs::init(&scratch.path, "main", Some(commit), "\tbare = true\n")?;
        fs::write(scratch.path.join("objects/info/alternates"), "../../../objects\n")?;
        if_present(fs::copy(scratch.cache.join("shallow"), scratch.path.join("shallow")))?;
        Ok(scratch)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What stays goes when the cache is next compacted.
        let _ = remove_under(&self.cache, &self.path);
    }
}

/// Gives the commits that a bundle builds on, and leaves the file at its pack. The refs that it claims are
/// of no interest, since only one commit is pushed, by its id.
fn skip_header(mut bundle: &File) -> io::Result<Vec<CommitId>> {
    bundle.rewind()?;
    let (mut header, mut length, mut needs) = (BufReader::new(bundle.take(HEADER_BYTES)), 0, Vec::new());
    loop {
        let mut line = Vec::new();
        length += header.read_until(b'\n', &mut line)? as u64;
        match &line[..] {
            [] => return Err(io::Error::other("it has no pack")),
            b"\n" => return bundle.seek(SeekFrom::Start(length)).map(|_| needs),
            [b'-', rest @ ..] => {
                let id = rest.split(u8::is_ascii_whitespace).next().unwrap_or_default();
                needs.push(String::from_utf8_lossy(id).parse().map_err(io::Error::other)?);
            }
            _ => {}
        }
    }
}

fn damaged(cause: impl std::fmt::Display) -> berth_actors::model::Error {
    Code::PushRejected
        .error(format_args!("the session's commits are malformed: {cause}; run `git fsck` in the session"))
}

impl GitCache {
    pub async fn push_through_scratch(
        &self,
        branch: &GitRef,
        commit: &CommitId,
        bundle: Option<File>,
        progress: &ProgressSink,
    ) -> Result<()> {
        let _packs = self.packs.read().await;
        let (cache, sample) = (self.path.clone(), commit.clone());
        let scratch = self.on_disk(move || Scratch::create(cache, &sample)).await?;
        if let Some(bundle) = bundle {
            let (needs, pack) =
                blocking(move || Ok((skip_header(&bundle).map_err(damaged)?, bundle))).await?;
            self.require(&scratch.path, &needs).await?;
            let check = Call::at(&scratch.path, &["index-pack", "--stdin", "--fix-thin", "--strict"]);
            let checked = self.git.run(check.input(Input::File(pack))).await?;
            if !checked.success {
                return Err(damaged(checked.complaint));
            }
        }
        self.require(&scratch.path, std::slice::from_ref(commit)).await?;

        let (remote, branch) = (&self.remote, branch.as_str());
        let push = Call::online(&scratch.path, PATIENCE)
            .args(&["push", "--porcelain", "--progress", "--no-follow-tags", "--no-recurse-submodules"])
            .args(&["--", remote.url(), &format!("{commit}:refs/heads/{branch}")]);
        let pushed = self.git.run(push.reporting(format!("Pushing to {remote}"), progress)).await?;
        let verdict = pushed.stdout.lines().find_map(|line| line.strip_prefix("!\t")?.rsplit('\t').next());
        let Some(verdict) = verdict.map(printable) else { return pushed.or_unreachable(remote).map(drop) };
        let why = if verdict.starts_with("[rejected]") {
            "it has commits there that the session lacks, and Berth never forces; merge the two yourself after \
             `berth export`"
        } else {
            &pushed.complaint
        };
        Err(Code::PushRejected.error(format_args!("{remote} did not take {branch}: {verdict}: {why}")))
    }

    async fn require(&self, scratch: &Path, commits: &[CommitId]) -> Result<()> {
        let names: Vec<_> = commits.iter().map(|commit| format!("{commit}^{{commit}}")).collect();
        let found = refs::look_up(&*self.git, Call::at(scratch, &[]), &names).await?;
        let Some((missing, _)) =
            commits.iter().zip(found).find(|(commit, found)| found.as_ref() != Some(commit))
        else {
            return Ok(());
        };
        Err(Code::UnknownRef.error(format_args!("the cache of {} lacks commit {missing}", self.remote)))
    }
}
