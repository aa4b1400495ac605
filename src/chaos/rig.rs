//! A scratch installation: its own state, config, daemon and way to Docker.

use std::{
    cell::RefCell,
    env,
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use bollard::{
    Docker,
    query_parameters::{ListContainersOptions, ListNetworksOptions, ListVolumesOptions},
};
use futures_util::future::try_join_all;
use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use super::{api::Api, crash, proxy::Proxy, script::SCRIPTED_AGENT};
use crate::{
    daemon,
    docker::{self, Labelled},
    layout::StateDir,
};

/// A request that Docker had from the daemon may take effect after the daemon is gone.
const STRAGGLERS_WITHIN: Duration = Duration::from_millis(500);

pub struct Rig {
    pub api: Api,
    /// Not through the proxy.
    pub docker: Docker,
    pub proxy: Proxy,
    pub state: StateDir,
    /// A repository that sessions clone.
    pub origin: PathBuf,
    /// A repository that sessions borrow.
    pub lent: PathBuf,
    binary: PathBuf,
    install: String,
    daemon: RefCell<Option<Child>>,
    root: TempDir,
}

impl Rig {
    /// With no daemon yet.
    pub async fn new(binary: &Path) -> Result<Self> {
        let (docker, engine_socket) = docker::connect().await?;
        let temporary = env::temp_dir();
        let root = (temporary.canonicalize())
            .and_then(|parent| tempfile::Builder::new().prefix("berth-chaos-").tempdir_in(parent))
            .with_context(|| format!("can't make a directory in {temporary:?}; set TMPDIR to another"))?;
        let proxy = Proxy::start(&root.path().join("docker.sock"), &engine_socket)
            .with_context(|| format!("can't listen in {temporary:?}; set TMPDIR to a shorter path"))?;
        let state = StateDir::new(root.path().join("state"));
        fs::create_dir(state.path())?;
        let rig = Self {
            api: Api::new(state.path().join("berth.sock"))?,
            origin: root.path().join("origin"),
            lent: root.path().join("lent"),
            binary: binary.into(),
            install: daemon::identify(&state)?,
            daemon: RefCell::default(),
            docker,
            proxy,
            state,
            root,
        };
        rig.make_repository(&rig.origin)?;
        rig.make_repository(&rig.lent)?;
        rig.configure(0)?;
        Ok(rig)
    }

    /// Neither the host's memory nor its disk has a say in what happens.
    pub fn configure(&self, warm: usize) -> Result<()> {
        let top = "chaos = true\nmemory_budget = '64g'\nmin_free_disk = '16m'";
        let config = format!("{top}\n[profiles.default]\nwarm = {warm}\n{SCRIPTED_AGENT}");
        Ok(fs::write(self.state.path().join("config.toml"), config)?)
    }

    /// Nothing of the user's own Berth, git config or keys reaches it.
    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", env::var_os("PATH").unwrap_or_default());
        command.env("HOME", self.root.path()).env("GIT_CONFIG_NOSYSTEM", "1");
        command.current_dir(self.root.path()).stdin(Stdio::null()).process_group(0);
        command
    }

    fn make_repository(&self, path: &Path) -> Result<()> {
        fs::create_dir(path)?;
        fs::write(path.join("README"), "Nothing may change this.\n")?;
        let settings = ["user.name=Chaos", "user.email=chaos@localhost", "maintenance.auto=false"];
        for arguments in [&["init"][..], &["add", "README"], &["commit", "--message", "Begin"]] {
            let mut git = self.command("git".as_ref());
            git.args(settings.iter().flat_map(|setting| ["-c", setting])).args(arguments).current_dir(path);
            let output = git.output().context("can't run git; install it, or add it to PATH")?;
            ensure!(output.status.success(), "git failed: {}", String::from_utf8_lossy(&output.stderr));
        }
        Ok(())
    }

    fn log_path(&self) -> PathBuf {
        self.root.path().join("daemon.log")
    }

    /// What every daemon has logged.
    pub fn log(&self) -> String {
        fs::read_to_string(self.log_path()).unwrap_or_default()
    }

    /// If this exists, a daemon dies at any crash point that it doesn't list, and adds that point.
    pub fn crash_list(&self) -> PathBuf {
        self.root.path().join("crashes")
    }

    pub fn start_daemon(&self) -> Result<()> {
        let log = File::options().create(true).append(true).open(self.log_path())?;
        let mut command = self.command(&self.binary);
        command.arg("serve").stdout(log.try_clone()?).stderr(log);
        command.env("BERTH_HOME", self.state.path()).env("DOCKER_HOST", self.proxy.host());
        command.env(crash::LIST_VARIABLE, self.crash_list());
        #[allow(unsafe_code)]
        // SAFETY: the closure makes one async-signal-safe system call and allocates nothing.
        unsafe {
            command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?));
        }
        self.daemon.replace(Some(command.spawn().context("can't start a daemon")?));
        Ok(())
    }

    /// It stays the daemon's until the next [`Self::reap_daemon`].
    pub fn daemon_pid(&self) -> Option<Pid> {
        self.daemon.borrow().as_ref().map(Pid::from_child)
    }

    /// How the daemon ended, if it has.
    pub fn reap_daemon(&self) -> Option<ExitStatus> {
        let status = self.daemon.borrow_mut().as_mut()?.try_wait().ok()??;
        self.daemon.take();
        Some(status)
    }

    pub async fn containers(&self) -> Result<Vec<Labelled>> {
        let filters = Some(docker::everything_of(&self.install));
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        let listed = self.docker.list_containers(Some(options)).await?;
        Ok(listed.into_iter().filter_map(Labelled::container).collect())
    }

    pub async fn networks_and_volumes(&self) -> Result<[Vec<Labelled>; 2]> {
        let filters = || Some(docker::everything_of(&self.install));
        let networks = self.docker.list_networks(Some(ListNetworksOptions { filters: filters() })).await?;
        let volumes = self.docker.list_volumes(Some(ListVolumesOptions { filters: filters() })).await?;
        let networks = networks.into_iter().filter_map(|network| Some((network.id?, network.labels?)));
        let volumes = volumes.volumes.into_iter().flatten().map(|volume| (volume.name, volume.labels));
        let labelled = |(id, labels)| Labelled::new(id, &labels);
        Ok([networks.map(labelled).collect(), volumes.map(labelled).collect()])
    }

    /// Removes all that has this installation's label, and its directory.
    pub async fn dismantle(self) -> Result<()> {
        if let Some(mut daemon) = self.daemon.take() {
            daemon.kill()?;
            daemon.wait()?;
        }
        self.proxy.cut();
        let removal = async {
            self.remove_from_docker().await?;
            tokio::time::sleep(STRAGGLERS_WITHIN).await;
            self.remove_from_docker().await
        };
        let install = &self.install;
        removal.await.with_context(|| format!("what has the label berth.install={install} may be left"))?;
        let path = self.root.path().to_owned();
        self.root.close().with_context(|| format!("can't remove {path:?}"))
    }

    async fn remove_from_docker(&self) -> Result<()> {
        let containers = self.containers().await?;
        try_join_all(containers.iter().map(|found| docker::remove_container(&self.docker, &found.id)))
            .await?;
        let [networks, volumes] = self.networks_and_volumes().await?;
        for network in networks {
            self.docker.remove_network(&network.id).await?;
        }
        for volume in volumes {
            let options = None::<bollard::query_parameters::RemoveVolumeOptions>;
            self.docker.remove_volume(&volume.id, options).await?;
        }
        Ok(())
    }
}
