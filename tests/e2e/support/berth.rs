//! One installation of Berth, in a temporary directory.

use std::{
    env,
    ffi::OsString,
    fs::{self, File, Permissions},
    os::unix::{fs::PermissionsExt, net::UnixStream, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::Mutex,
    thread,
};

use rustix::{
    net::sockopt::socket_peercred,
    process::{Pid, kill_process},
};
use tempfile::TempDir;

use super::{
    DEADLINE, Finished, Process, Session, Signal, Value, docker, eventually, eventually_some, poll, programs,
    string, unique,
};

pub const BINARY: &str = env!("CARGO_BIN_EXE_berth");
pub const CHAOS: &str = "chaos = true\n";

/// Dropping it kills its daemon and removes its containers, its images and its directory.
pub struct Berth {
    /// What later commands and daemons run. A test may change it between daemons, as an upgrade would.
    pub binary: PathBuf,
    /// The `DOCKER_HOST` of later commands and daemons.
    pub docker_host: String,
    /// `BERTH_HOME`.
    pub home: PathBuf,
    pooled: bool,
    root: TempDir,
    daemon: Mutex<Option<Child>>,
    containers: Mutex<Vec<String>>,
    images: Mutex<Vec<String>>,
}

pub struct Setup {
    binary: PathBuf,
    docker_host: String,
    config: Option<String>,
    home: String,
    pooled: bool,
}

impl Setup {
    pub fn binary(self, binary: impl Into<PathBuf>) -> Self {
        Self { binary: binary.into(), ..self }
    }

    pub fn docker_host(self, host: impl Into<String>) -> Self {
        Self { docker_host: host.into(), ..self }
    }

    /// Adds to a config that allows chaos.
    pub fn config(self, toml: &str) -> Self {
        Self { config: Some(format!("{CHAOS}{toml}")), ..self }
    }

    /// As on a fresh machine: not even `BERTH_HOME` exists.
    pub fn no_config(self) -> Self {
        Self { config: None, ..self }
    }

    /// With the warm pool on, as it is for users. Otherwise only a profile's own `warm` makes standbys.
    pub fn pooled(self) -> Self {
        Self { pooled: true, ..self }
    }

    /// The last part of `BERTH_HOME`.
    pub fn home_name(self, name: &str) -> Self {
        Self { home: name.into(), ..self }
    }

    /// With no daemon running.
    pub fn create(self) -> Berth {
        let temporary = env::temp_dir().canonicalize().unwrap();
        let root = tempfile::Builder::new().prefix("berth-e2e-").tempdir_in(temporary).unwrap();
        fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
        let berth = Berth {
            binary: self.binary,
            docker_host: self.docker_host,
            home: root.path().join(self.home),
            pooled: self.pooled,
            root,
            daemon: Mutex::default(),
            containers: Mutex::default(),
            images: Mutex::default(),
        };
        berth.dir("user");
        if let Some(config) = self.config {
            berth.write_config(&config);
        }
        berth
    }

    pub fn start(self) -> Berth {
        let berth = self.create();
        berth.serve();
        berth
    }
}

impl Berth {
    pub fn setup() -> Setup {
        let docker_host = format!("unix://{}", docker::socket().display());
        Setup {
            binary: BINARY.into(),
            docker_host,
            config: Some(CHAOS.into()),
            home: "state".into(),
            pooled: false,
        }
    }

    /// A running daemon that allows chaos.
    pub fn start() -> Self {
        Self::setup().start()
    }

    /// Replaces the whole config file. Unless it mentions a budget, it gets one as its first line, so that
    /// whatever else fills this machine reclaims nothing.
    pub fn write_config(&self, toml: &str) {
        let budget = if toml.contains("memory_budget") { "" } else { "memory_budget = '1t'\n" };
        let toml = format!("{budget}{toml}");
        fs::create_dir_all(&self.home).unwrap();
        fs::write(self.home.join("config.toml"), toml).unwrap();
    }

    /// A directory for the test's own files, outside `BERTH_HOME`.
    pub fn dir(&self, name: &str) -> PathBuf {
        let path = self.root.path().join(name);
        fs::create_dir_all(&path).unwrap();
        path
    }

    /// A way to the control socket that is short enough to connect to, however long `home` is.
    pub fn connect(&self) -> std::io::Result<UnixStream> {
        use std::os::fd::AsRawFd;
        let home = File::open(&self.home)?;
        UnixStream::connect(format!("/proc/self/fd/{}/berth.sock", home.as_raw_fd()))
    }

    /// All that Berth gets: nothing of the user's own Berth, Docker logins or service manager reaches it.
    pub fn environment(&self) -> [(&'static str, OsString); 8] {
        let user = self.root.path().join("user");
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = [self.root.path().join("bin")].into_iter().chain(env::split_paths(&inherited));
        [
            ("PATH", env::join_paths(path).unwrap()),
            ("DOCKER_CONFIG", user.join(".docker").into()),
            ("GIT_CONFIG_GLOBAL", user.join(".gitconfig").into()),
            ("GIT_CONFIG_NOSYSTEM", "1".into()),
            ("HOME", user.into()),
            ("DOCKER_HOST", self.docker_host.clone().into()),
            ("BERTH_WARM", if self.pooled { "" } else { "0" }.into()),
            ("BERTH_HOME", self.home.clone().into()),
        ]
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(arguments).env_clear().envs(self.environment()).current_dir(self.root.path());
        command
    }

    #[track_caller]
    pub fn spawn(&self, arguments: &[&str]) -> Process {
        Process::spawn(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn cli(&self, arguments: &[&str]) -> Finished {
        self.spawn(arguments).finish()
    }

    #[track_caller]
    pub fn cli_with_input(&self, arguments: &[&str], input: impl Into<Vec<u8>>) -> Finished {
        Process::spawn_with_input(&mut self.command(arguments), input.into()).finish()
    }

    /// As a user whom file modes bind: this one, or in place of root, nobody.
    #[track_caller]
    pub fn cli_unprivileged(&self, arguments: &[&str]) -> Finished {
        const NOBODY: u32 = 65534;
        if !super::is_root() {
            return self.cli(arguments);
        }
        // The checkout may be closed to others. `cp` writes the copy, so no fork of ours holds it open.
        let copy = self.dir("nobody").join("berth");
        Process::spawn(Command::new("cp").args([&self.binary, &copy])).finish().ok();
        let mut command = Command::new(copy);
        command.args(arguments).env_clear().envs(self.environment()).current_dir(self.root.path());
        Process::spawn(command.uid(NOBODY).gid(NOBODY)).finish()
    }

    /// Asserts that no session, container or directory of one exists.
    #[track_caller]
    pub fn assert_empty(&self) {
        assert_eq!(self.sessions(), [] as [Value; 0]);
        assert_eq!(self.containers(), [""; 0]);
        for base in ["workspaces", "sessions"] {
            let left: Vec<_> = fs::read_dir(self.home.join(base)).unwrap().collect();
            assert!(left.is_empty(), "{left:?}");
        }
    }

    /// Runs the command with `--json` after its first word.
    #[track_caller]
    pub fn cli_json(&self, arguments: &[&str]) -> Finished {
        self.cli(&[&arguments[..1], &["--json"], &arguments[1..]].concat())
    }

    /// The stdout of a command that must succeed.
    #[track_caller]
    pub fn text(&self, arguments: &[&str]) -> String {
        self.cli(arguments).text()
    }

    /// The same with `--json`, parsed.
    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        self.cli_json(arguments).json()
    }

    #[track_caller]
    pub fn send(&self, path: &str, message: &str, arguments: Value) -> Value {
        self.json(&["send", path, message, &arguments.to_string()])
    }

    /// Opens a session with the shell agent.
    #[track_caller]
    pub fn open(&self) -> Session<'_> {
        self.open_with(&["--agent", "shell"])
    }

    #[track_caller]
    pub fn open_with(&self, options: &[&str]) -> Session<'_> {
        self.session(&self.text(&[&["new"], options].concat()))
    }

    pub fn session(&self, id: &str) -> Session<'_> {
        Session { berth: self, id: id.into() }
    }

    #[track_caller]
    pub fn sessions(&self) -> Vec<Value> {
        serde_json::from_value(self.json(&["ls"])).unwrap()
    }

    #[track_caller]
    pub fn tree(&self) -> Vec<Value> {
        serde_json::from_value(self.json(&["tree"])).unwrap()
    }

    #[track_caller]
    pub fn actor_paths(&self) -> Vec<String> {
        self.tree().iter().map(|actor| string(&actor["path"])).collect()
    }

    /// The actor's row in the tree.
    #[track_caller]
    pub fn actor(&self, path: &str) -> Option<Value> {
        self.tree().into_iter().find(|actor| actor["path"] == path)
    }

    /// Starts `berth serve` as a child and waits until it answers.
    #[track_caller]
    pub fn serve(&self) {
        self.spawn_daemon();
        eventually("the daemon listens", || {
            let exit = self.daemon.lock().unwrap().as_mut().unwrap().try_wait().unwrap();
            assert_eq!(exit, None, "the daemon exited");
            self.connect().is_ok()
        });
        self.cli(&["send", "/", "ping"]).ok();
    }

    /// Starts `berth serve` as a child, and does not wait.
    #[track_caller]
    pub fn spawn_daemon(&self) {
        let mut daemon = self.daemon.lock().unwrap();
        assert!(daemon.is_none(), "the last daemon was neither stopped nor killed");
        let log = File::options().create(true).append(true).open(self.root.path().join("serve.log")).unwrap();
        let mut command = self.command(&["serve"]);
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        *daemon = Some(command.spawn().unwrap());
    }

    /// Of the child, or else of the daemon that a command started on this installation's socket.
    pub fn daemon_pid(&self) -> Option<Pid> {
        let mut daemon = self.daemon.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let child = daemon.as_mut().and_then(|child| child.try_wait().ok()?.is_none().then_some(child));
        child
            .map(|child| Pid::from_child(child))
            .or_else(|| Some(socket_peercred(self.connect().ok()?).ok()?.pid))
    }

    #[track_caller]
    pub fn signal_daemon(&self, signal: Signal) {
        kill_process(self.daemon_pid().expect("no daemon is running"), signal).unwrap();
    }

    /// Waits for the child daemon to exit, and gives its code unless a signal ended it.
    #[track_caller]
    pub fn await_exit(&self) -> Option<i32> {
        let status = eventually_some("the daemon exits", || {
            self.daemon.lock().unwrap().as_mut().expect("the daemon is not a child").try_wait().unwrap()
        });
        self.daemon.lock().unwrap().take();
        status.code()
    }

    /// SIGKILL. Returns once the daemon, if there was one, is gone.
    pub fn kill(&self) {
        if let Some(pid) = self.daemon_pid() {
            kill_process(pid, Signal::KILL).ok();
        }
        if let Some(mut child) = self.daemon.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).take() {
            child.wait().ok();
        }
        poll(DEADLINE, || self.connect().err());
    }

    /// `berth stop`, which the child daemon must obey with exit code 0.
    #[track_caller]
    pub fn stop(&self) {
        self.cli(&["stop"]).ok();
        assert_eq!(self.await_exit(), Some(0));
    }

    /// What every daemon of this installation has logged.
    pub fn log(&self) -> String {
        let read = |path: PathBuf| fs::read_to_string(path).unwrap_or_default();
        read(self.root.path().join("serve.log")) + &read(self.home.join("daemon.log"))
    }

    /// The full ids of this installation's agent containers, running or not. They are known by a file that
    /// each mounts from `home`, which works even when the database is lost.
    #[track_caller]
    pub fn containers(&self) -> Vec<String> {
        self.mounting("hosts")
    }

    /// The same of its gateways.
    #[track_caller]
    pub fn gateways(&self) -> Vec<String> {
        self.mounting("gateway/policy")
    }

    #[track_caller]
    fn mounting(&self, path: &str) -> Vec<String> {
        let filter = format!("volume={}", self.home.join(path).display());
        let listed = docker::cli(&["ps", "--all", "--quiet", "--no-trunc", "--filter", &filter]);
        assert!(listed.code == 0 || thread::panicking(), "{listed}");
        listed.stdout.lines().map(Into::into).collect()
    }

    /// `docker create` with no network. The container is removed with this installation.
    #[track_caller]
    pub fn create_container(&self, arguments: &[&str]) -> String {
        let id = docker::text(&[&["create", "--network", "none"], arguments].concat());
        self.containers.lock().unwrap().push(id.clone());
        id
    }

    /// Has this image, which the test is about to make, removed with this installation.
    pub fn own_image(&self, name: &str) {
        self.images.lock().unwrap().push(name.into());
    }

    /// Imports a new image that has a static busybox and nothing else: no libc, no /etc and no /tmp.
    pub fn busybox_image(&self) -> String {
        let name = unique("berth-e2e");
        self.import_busybox(&name);
        name
    }

    /// Each import has a layer, and so an id, of its own.
    pub fn import_busybox(&self, name: &str) {
        let busybox = programs::busybox();
        let mut archive = tar::Builder::new(Vec::new());
        archive.append_dir("bin", self.root.path()).unwrap();
        archive.append_dir(unique("layer"), self.root.path()).unwrap();
        archive.append_path_with_name(&busybox, "bin/busybox").unwrap();
        let applets = Process::spawn(Command::new(&busybox).arg("--list")).finish().text();
        for applet in applets.lines().filter(|&applet| applet != "busybox") {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(tar::EntryType::Symlink);
            header.set_size(0);
            archive.append_link(&mut header, Path::new("bin").join(applet), "busybox").unwrap();
        }
        self.own_image(name);
        let archive = archive.into_inner().unwrap();
        Process::spawn_with_input(Command::new("docker").args(["import", "-", name]), archive).finish().ok();
    }

    fn remove_containers(&mut self) {
        let mut containers = [self.containers(), self.gateways()].concat();
        containers.append(self.containers.get_mut().unwrap());
        if !containers.is_empty() {
            Command::new("docker").args(["rm", "--force", "--volumes"]).args(containers).output().ok();
        }
    }
}

impl Drop for Berth {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            eprintln!("--- the daemon's log\n{}", self.log());
        }
        self.remove_containers();
        if self.root.path().join("bin/docker-compose").exists() {
            self.remove_stacks();
        }
        Command::new("chmod").args(["-R", "u+rwX"]).arg(self.root.path()).output().ok();
        fs::remove_dir_all(&self.root).ok();
        // The engine may have been creating one for the daemon that was just killed.
        self.remove_containers();
        for image in self.images.get_mut().unwrap() {
            Command::new("docker").args(["rmi", image]).output().ok();
        }
    }
}
