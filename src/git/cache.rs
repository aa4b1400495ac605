//! One remote's bare cache.
//!
//! `<name>.json` names the remote, and is there for as long as anything of `<name>/` is. Git is killed
//! without warning, by a deadline or with the daemon, so every change starts by clearing what the last left.

use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use berth_actors::{
    chore::Artifact,
    model::{Code, CommitId, GitRef, ProgressSink, Remote, Result},
    ports::{Cache, Cached, Gitlink, Hold},
};
use jiff::Timestamp;
use tokio::sync::{Mutex, RwLock};

use super::{
    Git,
    call::{Call, Input, Output},
    disk_failure, refs, submodules,
};
use crate::workspace::{blocking, if_present, remove_under};

const GREETING_PATIENCE: Duration = Duration::from_secs(60);
/// Git is silent while it checks a large fetch, and while a server runs its hooks.
pub(super) const PATIENCE: Duration = Duration::from_secs(300);
/// Made when the first fetch has succeeded.
const FETCHED: &str = "berth-fetched";
/// Its time is that of the last use.
const USED: &str = "berth-used";
pub(super) const SCRATCH: &str = "berth-scratch";
/// As a pattern, `HEAD` may match nothing, as it does in a repository with no commits.
const EVERYTHING: [&str; 3] =
    ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*", "+HEAD*:refs/berth/HEAD*"];

pub(super) struct GitCache {
    pub git: Arc<dyn Git>,
    pub remote: Remote,
    pub path: PathBuf,
    /// Shared by all who need the cache to exist, and taken before the other two.
    life: Arc<RwLock<()>>,
    changing: Mutex<()>,
    /// Shared by clones and pushes, which need each pack to stay.
    pub packs: RwLock<()>,
}

impl GitCache {
    pub fn new(git: Arc<dyn Git>, base: &Path, remote: Remote) -> Self {
        let path = base.join(remote.cache_name());
        Self { git, remote, path, life: Arc::default(), changing: Mutex::default(), packs: RwLock::default() }
    }

    /// The cache that a file describes, if it is such a note.
    pub fn noted(note: &Path) -> Option<Cached> {
        let remote = serde_json::from_slice(&fs::read(note).ok()?).ok()?;
        Some(Cached { remote, last_used: last_used(&note.with_extension("")) })
    }

    pub fn is_fetched(&self) -> bool {
        self.path.join(FETCHED).exists()
    }

    /// A bundle is git's stdin, and is opened afresh through `/proc` each time that git reads it.
    fn aim(&self, call: Call, bundle: Option<&File>) -> Result<Call> {
        let Some(bundle) = bundle else { return Ok(call.args(&["--", self.remote.url()])) };
        let input = Input::File(bundle.try_clone().map_err(disk_failure(&self.path))?);
        Ok(Call { host_config: false, patience: None, input, ..call }.args(&["--", "/proc/self/fd/0"]))
    }

    /// Asks the remote first, so that one that can't be reached leaves nothing on disk.
    async fn create(&self, bundle: Option<&File>) -> Result<()> {
        let greet = Call::online(&self.path, GREETING_PATIENCE).args(&["ls-remote", "--symref"]);
        let head = self.git.run(self.aim(greet, bundle)?.arg("HEAD")).await?.or_unreachable(&self.remote)?;
        let fields = || head.lines().filter_map(|line| line.strip_suffix("\tHEAD"));
        let branch = fields().find_map(|field| field.strip_prefix("ref: refs/heads/"));
        let branch = branch.and_then(|branch| GitRef::try_from(branch.to_owned()).ok());
        let commit = fields().find_map(|field| field.parse::<CommitId>().ok());

        let (path, remote) = (self.path.clone(), self.remote.clone());
        let create = move || {
            fs::write(path.with_extension("json"), serde_json::to_vec(&remote)?)?;
            refs::init(
                &path,
                branch.as_ref().map_or("main", GitRef::as_str),
                commit.as_ref(),
                "\tbare = true\n",
            )
        };
        self.on_disk(create).await
    }

    pub async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let path = self.path.clone();
        blocking(move || work().map_err(disk_failure(&path))).await
    }

    /// Only for whoever has `changing`.
    async fn download(
        &self,
        refspecs: &[&str],
        bundle: Option<&File>,
        progress: &ProgressSink,
    ) -> Result<Output> {
        let path = self.path.clone();
        let packs_before =
            self.on_disk(move || clear_leftovers(&path).and_then(|()| count_packs(&path))).await?;
        // Every fetch is kept as a pack, since a clone copies a few large files much faster than many small.
        let fetch = Call::online(&self.path, PATIENCE)
            .args(&["-c", "fetch.unpackLimit=1", "-c", "fetch.writeCommitGraph=false", "fetch", "--progress"])
            .args(&["--prune", "--no-tags", "--update-shallow", "--no-recurse-submodules", "--no-auto-gc"])
            .reporting(format!("Fetching {}", self.remote), progress);
        let output = self.git.run(self.aim(fetch, bundle)?.args(refspecs)).await?;
        let path = self.path.clone();
        if self.on_disk(move || count_packs(&path)).await? > packs_before
            && let Err(error) = self.compact().await
        {
            tracing::warn!(cause = %error, "a cache stays larger than it need be");
        }
        Ok(output)
    }

    /// Drops no object, since a session may be about to start from a commit that no ref reaches any more.
    async fn compact(&self) -> Result<()> {
        self.git.run(Call::at(&self.path, &["pack-refs", "--all"])).await?.or_fail("pack refs")?;
        let Ok(_alone) = self.packs.try_write() else { return Ok(()) };
        let path = self.path.clone();
        blocking(move || remove_under(&path, &path.join(SCRATCH))).await?;
        let repack = Call::at(&self.path, &["repack", "-d", "-n", "-q", "--geometric=2"]);
        self.git.run(repack).await?.or_fail("repack").map(drop)
    }

    async fn fetch_one(&self, reference: &GitRef, progress: &ProgressSink) -> Result<()> {
        let _changing = self.changing.lock().await;
        let refspec = format!("+{0}:{1}{0}", reference.as_str(), refs::ASKED);
        let output = self.download(&[&refspec], None, progress).await?;
        let denials = ["couldn't find remote ref", "not our ref", "unadvertised object"];
        if !output.success && denials.iter().any(|denial| output.complaint.contains(denial)) {
            return Err(refs::unknown(&*self.git, &self.path, &self.remote, reference).await);
        }
        output.or_unreachable(&self.remote).map(drop)
    }
}

#[async_trait]
impl Cache for GitCache {
    async fn hold(&self) -> Hold {
        Box::new(self.life.clone().read_owned().await)
    }

    async fn fetch(&self, bundle: Option<Artifact>, progress: ProgressSink) -> Result<()> {
        let (_held, _changing) = (self.hold().await, self.changing.lock().await);
        let (bundle, is_first) = (bundle.map(|bundle| File::from(bundle.0)), !self.is_fetched());
        if is_first {
            self.create(bundle.as_ref()).await?;
        }
        self.download(&EVERYTHING, bundle.as_ref(), &progress).await?.or_unreachable(&self.remote)?;
        let mark = self.path.join(FETCHED);
        if is_first { self.on_disk(move || fs::write(mark, "")).await } else { Ok(()) }
    }

    async fn resolve(
        &self,
        reference: Option<&GitRef>,
        online: bool,
        progress: ProgressSink,
    ) -> Result<Option<CommitId>> {
        let Self { git, path, remote, .. } = self;
        if !self.is_fetched() {
            return Err(Code::RemoteUnavailable
                .error(format_args!("{remote} is not in the cache yet; open it once without --cached")));
        }
        let Some(reference) = reference.filter(|reference| reference.as_str() != "HEAD") else {
            return refs::head(&**git, path, remote).await;
        };
        let mut found = refs::find(&**git, path, reference).await?;
        let is_missing_id = found.is_none() && reference.as_str().parse::<CommitId>().is_ok();
        if online && (is_missing_id || refs::is_beyond_a_fetch(reference)) {
            self.fetch_one(reference, &progress).await?;
            found = refs::find(&**git, path, reference).await?;
        }
        match found {
            None => Err(refs::unknown(&**git, path, remote, reference).await),
            found => Ok(found),
        }
    }

    async fn submodules(&self, commit: &CommitId) -> Result<Vec<Gitlink>> {
        submodules::list(&*self.git, || Call::at(&self.path, &[]), commit).await
    }

    async fn stamp_refs(&self) -> Result<u64> {
        let mut digest = DefaultHasher::new();
        for refs::Ref { name, id } in refs::list(&*self.git, &self.path).await? {
            if !name.starts_with(refs::ASKED) {
                (name, id).hash(&mut digest);
            }
        }
        Ok(digest.finish())
    }

    async fn mark_used(&self) -> Result<()> {
        let mark = self.path.join(USED);
        self.on_disk(move || File::create(mark)?.set_modified(SystemTime::now())).await
    }

    async fn push(
        &self,
        branch: &GitRef,
        commit: &CommitId,
        bundle: Option<Artifact>,
        progress: ProgressSink,
    ) -> Result<()> {
        let _held = self.hold().await;
        if !self.is_fetched() {
            self.fetch(None, progress.clone()).await?;
        }
        self.push_through_scratch(branch, commit, bundle.map(|bundle| bundle.0.into()), &progress).await
    }

    async fn remove_if_unused(&self, since: Timestamp) -> Result<bool> {
        let Ok(alone) = self.life.clone().try_write_owned() else { return Ok(false) };
        let path = self.path.clone();
        blocking(move || {
            let _alone = alone;
            if last_used(&path).is_some_and(|used| used >= since) {
                return Ok(false);
            }
            let unlink = |file: PathBuf| if_present(fs::remove_file(file)).map_err(disk_failure(&path));
            // First, so that what a crash leaves is not taken for a whole cache. Without its packs, the
            // refs would make the next fetch fail.
            unlink(path.join(FETCHED))?;
            unlink(path.join(USED))?;
            unlink(path.join("packed-refs"))?;
            remove_under(&path, &path.join("refs"))?;
            remove_under(path.parent().unwrap_or(&path), &path)?;
            Ok(unlink(path.with_extension("json"))?.is_some())
        })
        .await
    }
}

fn last_used(cache: &Path) -> Option<Timestamp> {
    fs::metadata(cache.join(USED)).ok()?.modified().ok()?.try_into().ok()
}

fn count_packs(cache: &Path) -> io::Result<usize> {
    Ok(fs::read_dir(cache.join("objects/pack"))?.count())
}

/// Whether a file in `objects/pack` belongs to a fetch or a repack that has not finished.
pub(super) fn is_unfinished(name: &str) -> bool {
    name.starts_with("tmp_") || name.starts_with(".tmp-") || name.ends_with(".keep")
}

fn clear_leftovers(cache: &Path) -> io::Result<()> {
    let (refs, packs) = (cache.join("refs"), cache.join("objects/pack"));
    let mut pending = vec![cache.to_owned(), refs.clone(), packs.clone()];
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(&directory)? {
            let entry = entry?;
            let name = entry.file_name();
            let name = name.to_string_lossy();
            if entry.file_type()?.is_dir() {
                pending.extend(directory.starts_with(&refs).then(|| entry.path()));
            } else if name.ends_with(".lock")
                || directory == cache && name == "packed-refs.new"
                || directory == packs && is_unfinished(&name)
            {
                if_present(fs::remove_file(entry.path()))?;
            }
        }
    }
    Ok(())
}
