//! The program in each container. It runs the agent and commands, numbers and spools every event, and
//! serves them on a Unix socket, so it never needs the daemon to make progress.
//!
//! But for the file watch, it is one thread. State changes between two awaits are atomic, and the code relies
//! on that.

mod agents;
mod events;
mod exec;
mod install;
pub(crate) mod listener;
mod pipe;
mod proxy;
mod routes;
mod spawn;
mod spool;
mod terminal;
#[cfg(test)]
mod tests;
mod watch;

use std::{cell::Cell, os::unix::fs::MetadataExt, path::PathBuf, process::ExitCode, rc::Rc, time::Duration};

use anyhow::{Context, ensure};
use berth_actors::protocol::{VERSION, WorkerStatus};
use rustix::process::DumpableBehavior;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
    task::{LocalSet, spawn_local},
};

use self::{
    agents::Agents,
    install::Installer,
    listener::Listener,
    spawn::{OomScore, Spawner},
    spool::Spool,
};
use crate::{gateway::relay, layout::inside, wire};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The build to report
    #[arg(long)]
    build: String,
    /// A path that must belong to the worker's user
    #[arg(long)]
    owned: Vec<PathBuf>,
    #[command(flatten)]
    relay: relay::Args,
}

/// A container's whole argv. The worker exits before it listens unless its user owns each of `owned`.
pub fn command_line(build: &str, owned: &[PathBuf]) -> Vec<String> {
    let mut argv = vec![inside::BINARY.into(), "worker".into(), format!("--build={build}")];
    argv.extend(owned.iter().map(|path| format!("--owned={}", path.display())));
    argv
}

pub fn run(args: Args) -> ExitCode {
    match run_until_terminated(args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("berth worker: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run_until_terminated(args: Args) -> anyhow::Result<()> {
    // A task that died alone could leave a turn open for ever. A container's death is noticed and recorded.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("berth worker: {panic}");
        std::process::abort();
    }));
    check_ownership(&args.owned)?;
    crate::dep_cache::connect();
    // Opened first, because the files of a non-dumpable process in /proc belong to root.
    let oom_score = OomScore::open().ok();
    // The workload has the same uid, and could otherwise read this process's memory and descriptors.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let config = Config {
        build: args.build,
        relay: args.relay,
        run_dir: inside::RUN.into(),
        spawner: Spawner { workspace: inside::WORKSPACE.into(), oom_score },
        watched: Some(inside::WORKSPACE.into()),
        spool: spool::Limits::default(),
        heartbeat: wire::HEARTBEAT,
        grace: Duration::from_secs(2),
        #[cfg(test)]
        admit_neighbours: false,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let mut terminate = signal(SignalKind::terminate())?;
        serve(config, async move { terminate.recv().await.unwrap_or_default() }).await
    })
}

pub(crate) fn check_ownership(paths: &[PathBuf]) -> anyhow::Result<()> {
    let user = rustix::process::geteuid().as_raw();
    for path in paths {
        let owner = path.metadata().with_context(|| format!("can't inspect {path:?}"))?.uid();
        ensure!(
            owner == user,
            "{path:?} belongs to uid {owner}, not to the session's uid {user}: restore its owner, and check \
             that Docker doesn't remap users"
        );
    }
    Ok(())
}

struct Config {
    build: String,
    relay: relay::Args,
    run_dir: PathBuf,
    spawner: Spawner,
    watched: Option<PathBuf>,
    spool: spool::Limits,
    heartbeat: Duration,
    /// How long an interrupted agent has before it is killed.
    grace: Duration,
    /// Tests call from the worker's own process.
    #[cfg(test)]
    admit_neighbours: bool,
}

/// What every connection shares.
struct Worker {
    build: String,
    heartbeat: Duration,
    spawner: Rc<Spawner>,
    spool: Rc<Spool>,
    agents: Rc<Agents>,
    installer: Rc<Installer>,
    terminals: terminal::Terminals,
    execs: Cell<u32>,
    exec_ended: Notify,
}

impl Worker {
    fn status(&self) -> WorkerStatus {
        WorkerStatus {
            protocol: Some(VERSION),
            build: Some(self.build.clone()),
            execs: Some(self.execs.get()),
            terminal_alive: Some(self.terminals.any_alive()),
            terminal_attached: Some(self.terminals.any_attached()),
            last_seq: Some(self.spool.last_seq()),
            spool_error: self.spool.error(),
            ..self.installer.add_to(self.agents.status())
        }
    }
}

async fn serve(config: Config, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let run_dir = &config.run_dir;
    let spool = Spool::create(run_dir, config.spool)
        .with_context(|| format!("can't start a spool in {run_dir:?}"))
        .map(Rc::new)?;
    proxy::start(config.relay, spool.clone()).await.context("can't offer the proxy")?;
    if let Some(root) = config.watched {
        watch::start(root, spool.clone()).context("can't start the file watch")?;
    }
    let mut listener = Listener::bind(run_dir).with_context(|| format!("can't listen in {run_dir:?}"))?;
    let spawner = Rc::new(config.spawner);
    let agents = Agents::new(spool.clone(), spawner.clone(), config.grace);
    let worker = Rc::new(Worker {
        build: config.build,
        heartbeat: config.heartbeat,
        installer: Installer::new(spool.clone(), spawner.clone(), agents.clone(), config.grace),
        agents,
        spawner,
        spool: spool.clone(),
        terminals: Default::default(),
        execs: Cell::new(0),
        exec_ended: Notify::new(),
    });
    let mut written = spool.watch();
    let mut heartbeat = tokio::time::interval(config.heartbeat);
    heartbeat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut retry = std::pin::pin!(spool.retry_failed_writes());
    let mut stop = std::pin::pin!(stop);
    loop {
        tokio::select! {
            connection = listener.accept() => {
                let admitted = listener::is_from_outside(&connection);
                #[cfg(test)]
                let admitted = admitted || config.admit_neighbours;
                if admitted {
                    spawn_local(routes::serve(worker.clone(), connection));
                }
            }
            _ = written.changed() => listener.repair(),
            () = worker.exec_ended.notified() => listener.repair(),
            _ = heartbeat.tick() => {
                listener.repair();
                spool.flush();
                release_freed_memory();
            }
            never = &mut retry => match never {},
            () = &mut stop => break,
        }
    }
    worker.agents.shut_down();
    spool.flush();
    Ok(())
}

/// glibc keeps megabytes after one large prompt or burst of output, in each of many idle workers.
fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    {
        // SAFETY: this is glibc's signature, and the function is sound for any argument.
        #[allow(unsafe_code)]
        unsafe extern "C" {
            safe fn malloc_trim(keep: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}
