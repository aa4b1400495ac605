//! `berth serve`: gathers what the tree needs, runs it, and ends with it.
//!
//! No path through here touches a session's container. Exiting, cleanly or not, leaves every session running.

mod hooks;
mod journal;
mod logging;
mod state;
mod systemd;

use std::{
    fs::{self, Permissions},
    os::unix::{fs::PermissionsExt, net::UnixListener},
    path::Path,
    sync::Arc,
};

use anyhow::Context;
use async_trait::async_trait;
use berth_actors::{
    model::{Code, Result, User},
    ports::ConfigSource,
    root::{AwaitAdoption, Outside, Reload, Root, Stop},
    runtime::{Addr, AddressBook, Tree},
    settings::{Host, Settings},
};
use rustix::process::{Resource, Rlimit};
use state::Installation;
pub(crate) use state::identify;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{
    api::{ControlSocket, Listeners, TcpPort},
    config,
    docker::{DockerEngine, Setup},
    git::{GitCaches, HostGit},
    places::Places,
    previews::PreviewListener,
    socket,
    store::Sqlite,
    workspace::LocalWorkspaces,
};

pub fn serve(places: Places) -> anyhow::Result<()> {
    logging::install();
    // Checkouts get ordinary modes, and the socket is closed to others from the moment it exists.
    rustix::process::umask(0o022.into());
    // Each live session holds a few descriptors, and the usual soft limit is 1,024.
    let files = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let runtime = tokio::runtime::Runtime::new().context("can't start the daemon's threads")?;
    let result = runtime.block_on(run(places));
    // Whatever is still blocking is finished by the next start.
    runtime.shutdown_background();
    result
}

async fn run(places: Places) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let hangup = signal(SignalKind::hangup())?;
    let activated = systemd::listener()?;
    let Prepared { settings, default_warm, installation, database, tcp } = match prepare(&places) {
        Ok(prepared) => prepared,
        Err(error) => match activated {
            Some(listener) => systemd::refuse_to_start(ControlSocket::new(listener)?, error).await,
            None => return Err(error.into()),
        },
    };
    let Installation { state, id, build, worker_binary, lock } = installation;
    // Held until the process is gone, since its last write may come after this function returns.
    std::mem::forget(lock);
    let owns_socket = activated.is_none();
    let control = ControlSocket::new(activated.map_or_else(|| listen(&places.socket), Ok)?)?;
    let gate = Arc::new(Listeners { control, tcp, database: database.clone(), histograms: Arc::default() });

    let daemon_user =
        User { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() };
    let setup = Setup { state: state.clone(), install: id, build: build.clone(), worker_binary, daemon_user };
    let caches = Arc::new(GitCaches::new(Arc::new(HostGit), state.clone(), daemon_user));
    let outside = Outside {
        database: database.clone(),
        records: database.clone(),
        engine: Arc::new(DockerEngine::new(setup)),
        hooks: Arc::new(hooks::ShellHooks::default()),
        secrets: Arc::new(config::HostSecrets),
        workspaces: Arc::new(LocalWorkspaces::new(state.clone(), daemon_user, caches.clone())),
        caches,
        storage: Arc::new(crate::workspace::LocalStorage(state.clone())),
        gate: gate.clone(),
        entrance: Arc::new(PreviewListener::new(&state)),
        timings: gate.histograms.clone(),
        config: Arc::new(ConfigFile(places.clone())),
        settings,
        default_warm,
        host: Host { memory: config::host_memory(), daemon_user, lease_base: state.workspaces(), build },
    };

    let result = async {
        let mut tree = Tree::<Root>::start(AddressBook::default(), outside).await?;
        let attending = attend(tree.root().clone(), hangup, &places.socket);
        tokio::select! {
            ended = tree.ended() => return ended,
            () = attending => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tree.root().tell(Stop {});
        tree.ended().await
    };
    let result = result.await;
    systemd::stopping();
    if owns_socket {
        let _ = fs::remove_file(&places.socket);
    }
    gate.control.drain().await;
    if let Err(error) = database.checkpoint().await {
        tracing::warn!(cause = %error, "the database's log stays beside it until the next start");
    }
    tracing::info!("stopped; sessions keep running");
    Ok(result?)
}

struct Prepared {
    settings: Settings,
    default_warm: usize,
    installation: Installation,
    database: Arc<Sqlite>,
    tcp: Option<TcpPort>,
}

/// What can go wrong here needs a person: starting again would not help.
fn prepare(places: &Places) -> Result<Prepared> {
    let settings = config::load(&places.config)?;
    let default_warm = config::default_warm()?;
    let installation = Installation::claim(&places.state)?;
    let database = Sqlite::open(&installation.state.database())?;
    let token_file = settings.api.token_file.clone().unwrap_or_else(|| installation.state.api_token());
    let tcp = settings.api.listen.map(|address| TcpPort::open(address, token_file)).transpose()?;
    Ok(Prepared { settings, default_warm, installation, database: Arc::new(database), tcp })
}

/// Runs for as long as the daemon does.
async fn attend(root: Addr<Root>, mut hangup: Signal, socket: &Path) {
    if let Err(error) = root.call(AwaitAdoption {}).await {
        tracing::warn!(cause = %error, "some sessions are still being adopted");
    }
    tracing::info!(?socket, "ready");
    systemd::ready();
    let reloading = async {
        while hangup.recv().await.is_some() {
            // The root logs the outcome.
            let _ = root.call(Reload {}).await;
        }
    };
    tokio::join!(reloading, systemd::feed_watchdog(&root));
}

fn listen(path: &Path) -> anyhow::Result<UnixListener> {
    let listener = socket::bind(path).with_context(|| format!("can't listen at {path:?}"))?;
    fs::set_permissions(path, Permissions::from_mode(0o660))
        .with_context(|| format!("can't set the mode of {path:?}"))?;
    Ok(listener)
}

struct ConfigFile(Places);

#[async_trait]
impl ConfigSource for ConfigFile {
    async fn examine(&self) -> Vec<berth_actors::model::Finding> {
        crate::doctor::examine(&self.0).await
    }

    async fn load(&self) -> Result<Settings> {
        let path = self.0.config.clone();
        tokio::task::spawn_blocking(move || config::load(&path))
            .await
            .map_err(|error| Code::Internal.error(error))?
    }
}
