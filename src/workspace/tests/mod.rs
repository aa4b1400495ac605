mod borrowing;
mod leases;
mod removal;

use std::{
    collections::BTreeMap,
    env, fs,
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
};

use berth_actors::model::{Lease, LeaseSource, Result, SessionId, User};
use rustix::process::{getegid, geteuid};

use super::{LocalWorkspaces, guard};
use crate::{
    git::{GitCaches, HostGit},
    layout::StateDir,
};

struct Fixture {
    _scratch: tempfile::TempDir,
    top: PathBuf,
    state: StateDir,
    workspaces: LocalWorkspaces,
    id: SessionId,
    lease: Lease,
    root: PathBuf,
}

impl Fixture {
    fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        // The space is escaped in the table of mounts.
        let state = StateDir::new(top.join("lib/the state"));
        fs::create_dir_all(state.workspaces()).unwrap();
        fs::create_dir_all(state.sessions()).unwrap();
        let id = SessionId::from_random(u64::MAX);
        let lease = Lease::new(id.clone(), LeaseSource::Empty);
        let caches = GitCaches::new(std::sync::Arc::new(HostGit), state.clone(), me()).into();
        let (root, workspaces) =
            (lease.root(&state.workspaces()), LocalWorkspaces::new(state.clone(), me(), caches));
        Self { _scratch: scratch, top, state, workspaces, id, lease, root }
    }

    fn clear(&self) -> Result<Option<guard::Removable>> {
        guard::lease_root(&self.id, &self.lease, &self.state.workspaces(), &self.root)
    }

    fn remove_root(&self) -> Result<()> {
        Ok(super::removal::remove(&self.clear()?.expect("the root exists"))?)
    }

    /// A directory with a file in it, outside the state.
    fn project(&self, name: &str) -> PathBuf {
        write(&self.top.join(name).join("file"), "precious");
        self.top.join(name)
    }
}

fn me() -> User {
    User { uid: geteuid().as_raw(), gid: getegid().as_raw() }
}

fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// Content, owner, mode and times of everything under `top`, as far as it may be read.
fn snapshot(top: &Path) -> BTreeMap<PathBuf, String> {
    let (mut all, mut pending) = (BTreeMap::new(), vec![top.to_owned()]);
    while let Some(path) = pending.pop() {
        let Ok(stat) = fs::symlink_metadata(&path) else { continue };
        if stat.is_dir() {
            pending.extend(fs::read_dir(&path).into_iter().flatten().map(|entry| entry.unwrap().path()));
        }
        let content = (stat.is_file().then(|| fs::read(&path).ok()), fs::read_link(&path).ok());
        let times = (stat.mtime(), stat.mtime_nsec(), stat.ctime(), stat.ctime_nsec());
        all.insert(path, format!("{:?}", (stat.mode(), stat.uid(), stat.gid(), times, content)));
    }
    all
}

fn git_command(directory: &Path, arguments: &str) -> Command {
    let mut git = Command::new("git");
    git.env_clear().env("PATH", env::var_os("PATH").unwrap()).env("GIT_CONFIG_NOSYSTEM", "1");
    git.args(["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "protocol.file.allow=always"]);
    git.current_dir(directory).args(arguments.split(' '));
    git
}

fn git(directory: &Path, arguments: &str) -> String {
    succeed(&mut git_command(directory, arguments))
}

fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("can't run {command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{command:?}: {stdout}{}", String::from_utf8_lossy(&output.stderr));
    stdout
}

/// Runs the current test again in a process that `command` starts, where it runs `body`.
fn in_child(mut command: Command, body: impl FnOnce()) {
    const MARK: &str = "BERTH_TEST_CHILD";
    if env::var_os(MARK).is_some() {
        return body();
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let report = succeed(command.args(["--exact", &test]).env(MARK, "1"));
    assert!(report.contains(" 1 passed"), "{report}");
}

/// The child has a mount namespace of its own, so its mounts end with it.
fn with_own_mounts(body: impl FnOnce()) {
    let mut unshare = Command::new("unshare");
    unshare.arg("-Urm").arg(env::current_exe().unwrap());
    in_child(unshare, body);
}

fn without_root(body: impl FnOnce()) {
    // This name works even where the new user can't reach the build directory.
    let mut this = Command::new("/proc/self/exe");
    if me().is_root() {
        this.uid(User::UNPRIVILEGED.uid).gid(User::UNPRIVILEGED.gid).env_remove("TMPDIR");
    }
    in_child(this, body);
}
