use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use berth_actors::{
    chore::Artifact,
    model::{Checkout, Code, CommitId, GitRef, ProgressSink, Remote, Result, Submodule, User},
    ports::{Cache, Caches},
};
use jiff::Timestamp;

use super::{
    Git, GitCaches, HostGit,
    cache::GitCache,
    call::{Call, Output},
};
use crate::layout::StateDir;

/// The real git, kept from the config of whoever runs the tests.
#[derive(Default)]
struct Recorder(Mutex<Vec<String>>);

#[async_trait]
impl Git for Recorder {
    async fn run(&self, call: Call) -> Result<Output> {
        let arguments: Vec<_> = call.arguments.iter().map(|argument| argument.to_str().unwrap()).collect();
        let config = if call.host_config { "host" } else { "bare" };
        self.0.lock().unwrap().push(format!("{config}: {}", arguments.join(" ")));
        HostGit.run(Call { host_config: false, ..call }).await
    }
}

struct Fixture {
    _scratch: tempfile::TempDir,
    top: PathBuf,
    source: PathBuf,
    recorder: Arc<Recorder>,
    caches: GitCaches,
    cache: Arc<GitCache>,
}

fn git(directory: &Path, line: &str) -> String {
    let mut command = Command::new("git");
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("GIT_CONFIG_NOSYSTEM", "1");
    command.args(["-c", "user.name=T", "-c", "user.email=t@localhost"]).args(line.split(' '));
    let output = command.current_dir(directory).output().unwrap();
    assert!(output.status.success(), "git {line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

fn commit(repository: &Path, text: &str) -> CommitId {
    fs::write(repository.join("file"), text).unwrap();
    git(repository, "add file");
    git(repository, "commit -m change");
    git(repository, "rev-parse HEAD").parse().unwrap()
}

fn me() -> User {
    User { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() }
}

fn named(name: &str) -> GitRef {
    name.to_owned().try_into().unwrap()
}

impl Fixture {
    fn new(init: &str) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        let (state, source) = (StateDir::new(top.join("state")), top.join("source"));
        fs::create_dir_all(state.repos()).unwrap();
        git(&top, &format!("{init} source"));
        let recorder = Arc::new(Recorder::default());
        let caches = GitCaches::new(recorder.clone(), state, me());
        let cache = caches.of(&Remote::parse(source.to_str().unwrap()).unwrap());
        Self { _scratch: scratch, top, source, recorder, caches, cache }
    }

    async fn fetch(&self) -> Option<CommitId> {
        self.cache.fetch(None, ProgressSink::default()).await.unwrap();
        self.cache.resolve(None, true, ProgressSink::default()).await.unwrap()
    }

    fn checkout(&self, commit: Option<CommitId>) -> Checkout {
        Checkout { remote: self.cache.remote.clone(), reference: None, commit, submodules: Vec::new() }
    }

    async fn work(&self) -> PathBuf {
        let (root, checkout) = (self.top.join("work"), self.checkout(self.fetch().await));
        self.caches.make_clone(&root, &checkout, "berth/a", me()).await.unwrap();
        root
    }

    async fn push(&self, work: &Path, range: &str) -> Result<()> {
        git(work, &format!("bundle create ../bundle {range}"));
        let bundle = Artifact(File::open(self.top.join("bundle")).unwrap().into());
        let commit = git(work, "rev-parse HEAD").parse().unwrap();
        self.cache.push(&named("berth/a"), &commit, Some(bundle), ProgressSink::default()).await
    }
}

#[tokio::test]
async fn a_fetch_a_clone_and_a_push_run_exactly_these_commands() {
    let fixture = Fixture::new("init");
    commit(&fixture.source, "one");
    let work = fixture.work().await;
    let tip = commit(&work, "two");
    fixture.push(&work, "HEAD~..berth/a").await.unwrap();

    let cache = fixture.cache.path.to_str().unwrap();
    let tidy = |line: &String| {
        let scratch = line.split(' ').find(|word| word.contains("scratch")).unwrap_or("SCRATCH");
        line.replace(scratch, "SCRATCH").replace(cache, "CACHE").replace(fixture.top.to_str().unwrap(), "")
    };
    let safe = "-c core.hooksPath=/dev/null -c protocol.ext.allow=never";
    let (list, look) =
        ("for-each-ref --format=%(objectname) %(refname)", "cat-file --batch-check=%(objectname)");
    assert_eq!(
        fixture.recorder.0.lock().unwrap().iter().map(tidy).collect::<Vec<_>>(),
        [
            format!("host: --git-dir CACHE {safe} ls-remote --symref -- /source HEAD"),
            format!(
                "host: --git-dir CACHE {safe} -c fetch.unpackLimit=1 -c fetch.writeCommitGraph=false fetch \
                 --progress --prune --no-tags --update-shallow --no-recurse-submodules --no-auto-gc -- /source \
                 +refs/heads/*:refs/heads/* +refs/tags/*:refs/tags/* +HEAD*:refs/berth/HEAD*"
            ),
            "bare: --git-dir CACHE pack-refs --all".into(),
            "bare: --git-dir CACHE repack -d -n -q --geometric=2".into(),
            format!("bare: --git-dir CACHE {list}"),
            format!("bare: --git-dir CACHE {list}"),
            "bare: --git-dir /work/.git --work-tree /work -c checkout.workers=0 read-tree --reset -u HEAD"
                .into(),
            format!("bare: --git-dir SCRATCH {look}"),
            "bare: --git-dir SCRATCH index-pack --stdin --fix-thin --strict".into(),
            format!("bare: --git-dir SCRATCH {look}"),
            format!(
                "host: --git-dir SCRATCH {safe} push --porcelain --progress --no-follow-tags \
                 --no-recurse-submodules -- /source {tip}:refs/heads/berth/a"
            ),
        ]
    );
    assert_eq!(git(&fixture.source, "rev-parse berth/a"), tip.as_str());
    assert!(!git(&fixture.cache.path, "cat-file --batch-all-objects --batch-check").contains(tip.as_str()));
    assert_eq!(fs::read_dir(fixture.cache.path.join("berth-scratch")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_push_never_forces_and_says_why_it_failed() {
    let fixture = Fixture::new("init");
    commit(&fixture.source, "one");
    let work = fixture.work().await;
    commit(&work, "two");
    let pushed = commit(&work, "three");
    assert_eq!(fixture.push(&work, "HEAD~..berth/a").await.unwrap_err().code, Code::UnknownRef);
    fixture.push(&work, "berth/a").await.unwrap();

    git(&work, "commit --amend -m other");
    let diverged = fixture.push(&work, "berth/a").await.unwrap_err();
    assert!(diverged.code == Code::PushRejected && diverged.message.contains("never forces"), "{diverged}");

    git(&work, &format!("reset --hard {pushed}"));
    commit(&work, "four");
    git(&fixture.source, "config receive.hideRefs refs/heads/berth");
    let denied = fixture.push(&work, "berth/a").await.unwrap_err();
    assert!(denied.code == Code::PushRejected && denied.message.contains("hidden ref"), "{denied}");
    assert_eq!(git(&fixture.source, "rev-parse berth/a"), pushed.as_str());
}

#[tokio::test]
async fn a_malformed_commit_is_never_pushed() {
    let fixture = Fixture::new("init");
    let base = commit(&fixture.source, "one");
    let work = fixture.work().await;
    let tree = git(&work, "rev-parse HEAD^{tree}");
    fs::write(work.join("bad"), format!("tree {tree}\nparent {base}\nauthor x\ncommitter x\n\n")).unwrap();
    let bad = git(&work, "hash-object -w --literally -t commit bad");
    git(&work, &format!("update-ref HEAD {bad}"));
    let error = fixture.push(&work, "berth/a").await.unwrap_err();
    assert!(error.code == Code::PushRejected && error.message.contains("malformed"), "{error}");
    assert_eq!(git(&fixture.source, "branch --list berth/a"), "");
}

#[tokio::test]
async fn a_fetch_gets_past_what_a_killed_one_left_and_the_cache_stays_packed() {
    let fixture = Fixture::new("init -b main");
    commit(&fixture.source, "first");
    fixture.fetch().await;
    let leftovers = ["refs/heads/main.lock", "packed-refs.lock", "shallow.lock", "objects/pack/tmp_pack_a"];
    leftovers.iter().for_each(|name| fs::write(fixture.cache.path.join(name), "").unwrap());
    for round in 0..16 {
        let tip = commit(&fixture.source, &round.to_string());
        assert_eq!(fixture.fetch().await, Some(tip));
    }
    assert!(leftovers.iter().all(|name| !fixture.cache.path.join(name).exists()));
    let counts = git(&fixture.cache.path, "count-objects -v");
    let packs: u32 = counts.lines().find_map(|line| line.strip_prefix("packs: ")).unwrap().parse().unwrap();
    assert!(counts.starts_with("count: 0") && packs <= 5, "{counts}");
}

#[tokio::test]
async fn a_cache_is_removed_only_when_neither_held_nor_used_lately() {
    let fixture = Fixture::new("init");
    assert_eq!(fixture.fetch().await, None);
    fixture.cache.mark_used().await.unwrap();
    assert_eq!(fixture.cache.remove_if_unused(Timestamp::UNIX_EPOCH).await, Ok(false));
    let hold = fixture.cache.hold().await;
    assert_eq!(fixture.cache.remove_if_unused(Timestamp::MAX).await, Ok(false));
    drop(hold);
    assert_eq!(fixture.caches.list().await.unwrap()[0].remote, fixture.cache.remote);
    assert_eq!(fixture.cache.remove_if_unused(Timestamp::MAX).await, Ok(true));
    assert_eq!(fs::read_dir(fixture.top.join("state/repos")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_sha256_clone_is_whole_and_shares_no_file() {
    let fixture = Fixture::new("init -b trunk --object-format=sha256");
    let tip = commit(&fixture.source, "one");
    git(&fixture.source, "tag -a v1 -m v1");
    let work = fixture.work().await;
    for pack in fs::read_dir(work.join(".git/objects/pack")).unwrap() {
        assert_eq!(pack.unwrap().metadata().unwrap().nlink(), 1);
    }
    fixture.cache.remove_if_unused(Timestamp::MAX).await.unwrap();
    git(&work, "fsck --strict");
    for name in ["origin/HEAD", "origin/trunk", "v1^{}", "berth/a", &format!("refs/berth/origin/{tip}")] {
        assert_eq!(git(&work, &format!("rev-parse {name}")), tip.as_str());
    }
    assert_eq!(git(&work, "status --short --branch"), "## berth/a");
}

#[tokio::test]
async fn a_submodule_is_never_written_through_a_link() {
    let fixture = Fixture::new("init");
    let outside = fixture.top.join("outside");
    fs::create_dir(&outside).unwrap();
    std::os::unix::fs::symlink(&outside, fixture.source.join("link")).unwrap();
    git(&fixture.source, "add link");
    commit(&fixture.source, "one");
    let mut checkout = fixture.checkout(fixture.fetch().await);
    checkout.submodules.push(Submodule { name: "a".into(), path: "link".into(), checkout: checkout.clone() });
    let refusal = fixture.caches.make_clone(&fixture.top.join("work"), &checkout, "a", me()).await;
    assert_eq!(refusal.unwrap_err().code, Code::InvalidRequest);
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
}

#[tokio::test]
async fn a_lent_bundle_stands_in_for_the_remote_even_with_no_commits() {
    let fixture = Fixture::new("init");
    let lent = fixture.caches.of(&fixture.cache.remote.clone().lent_by(User::UNPRIVILEGED));
    let import = async || {
        let bundles = super::bundles_to_lend(&*fixture.recorder, fixture.cache.remote.clone(), None, true);
        let (_, bundle) = bundles.await.unwrap().remove(0);
        lent.fetch(Some(Artifact(bundle.into())), ProgressSink::default()).await.unwrap();
        lent.resolve(None, false, ProgressSink::default()).await.unwrap()
    };
    assert_eq!(import().await, None);
    for text in ["one", "two"] {
        let tip = commit(&fixture.source, text);
        assert_eq!(import().await, Some(tip));
    }
}
