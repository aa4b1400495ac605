//! The way out to the network: an HTTP proxy in a container of its own, and the relay that leads to it.
//!
//! ```text
//! agent ── loopback ── relay ── Unix socket ── gateway ── the host's network
//! ```

mod callers;
mod files;
#[cfg(test)]
mod fuzz;
mod neighbours;
mod policy;
mod proxy;
pub mod relay;
mod route;
mod wire;

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
pub use files::{Files, Pass};
use rustix::process::{Resource, Rlimit};
use tokio::{
    net::{UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
    time::Instant,
};

use self::callers::Callers;
pub(crate) use self::wire::{read_until, splice};
use crate::{layout::inside, socket};

const TICK: Duration = Duration::from_millis(250);
/// Spares a restart when one session closely follows another.
const UNWANTED_FOR: Duration = Duration::from_secs(3);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The build that this gateway serves for
    #[arg(long)]
    build: String,
}

pub fn command_line(build: &str) -> Vec<String> {
    vec![inside::BINARY.into(), "gateway".into(), format!("--build={build}")]
}

/// Docker restarts a gateway that fails, and leaves one that exits with 0.
pub fn run(Args { build }: Args) -> ExitCode {
    let files = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
    match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(serve(&build))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("berth gateway: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn serve(build: &str) -> anyhow::Result<()> {
    let (policy, sockets) = (Path::new(inside::GATEWAY_POLICY), Path::new(inside::GATEWAY));
    let mut terminate = signal(SignalKind::terminate())?;
    let callers = Arc::new(Callers::new(policy.into()));
    let mut door: Option<Door> = None;
    let mut last_needed = Instant::now();
    let mut tick = tokio::time::interval(TICK);
    tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            _ = terminate.recv() => return Ok(()),
            _ = tick.tick() => {}
            Some(connection) = async { door.as_ref()?.accept().await.into() } => {
                last_needed = Instant::now();
                callers.admit(connection);
                continue;
            }
        }
        let wanted = fs::read_to_string(policy.join(files::WANTED)).ok();
        let is_wanted = wanted.as_deref() == Some(build);
        let has_door = door.as_ref().is_some_and(|door| door.is_in_place(sockets));
        if is_wanted && !has_door {
            door = Some(Door::take(sockets, build).with_context(|| format!("can't listen in {sockets:?}"))?);
        }
        // Until a successor has taken the socket, nobody else answers.
        if is_wanted || (has_door && wanted.is_some()) || callers.any() {
            last_needed = Instant::now();
        } else if last_needed.elapsed() > if has_door { UNWANTED_FOR } else { 2 * TICK } {
            return Ok(());
        }
    }
}

struct Door {
    listener: UnixListener,
    inode: u64,
}

impl Door {
    /// By rename, so that there is no moment at which a relay finds nobody.
    fn take(directory: &Path, build: &str) -> io::Result<Self> {
        let draft = directory.join(format!("{build}.draft"));
        let listener = socket::bind(&draft)?;
        listener.set_nonblocking(true)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o666))?;
        let inode = draft.metadata()?.ino();
        fs::rename(draft, directory.join(files::SOCKET))?;
        Ok(Self { listener: UnixListener::from_std(listener)?, inode })
    }

    fn is_in_place(&self, directory: &Path) -> bool {
        directory.join(files::SOCKET).metadata().is_ok_and(|found| found.ino() == self.inode)
    }

    async fn accept(&self) -> UnixStream {
        socket::accept(|| self.listener.accept()).await
    }
}
