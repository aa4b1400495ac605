//! The daemon's side of a worker.
//!
//! The worker and its run directory are untrusted: every reply and frame has a size cap, and no file there
//! is opened before its type is known.

mod attach;
mod chore;
mod dial;
mod exec;
mod feed;
#[cfg(test)]
mod fuzz;
mod salvage;

use std::{
    fs::Permissions,
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use berth_actors::{
    model::{Code, Error, Result},
    ports::{Connection, Feed, Worker},
    protocol::{
        Admission, AnswerRequest, ExecCommand, ExecOutput, InterruptTurn, KillAgent, StartTurn, Upstream,
        WorkerStatus,
    },
};
use rustix::{
    fs::{CWD, FileType, Mode, OFlags},
    io::Errno,
};
use tokio::net::unix::pipe::Receiver;

pub use self::attach::{attach, input, signals, write_all};
use self::dial::{Dialer, Failure};
pub use self::exec::converse;
use crate::{
    tunnel,
    wire::{self, route},
};

/// Puts the readiness FIFO in an existing run directory, unless it is there.
pub fn prepare(run_dir: &Path) -> io::Result<()> {
    let path = run_dir.join(wire::READY);
    match rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0) {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(error) => return Err(error.into()),
    }
    // The container may run as another user.
    wire::open_untrusted(&path, FileType::Fifo, OFlags::RDONLY)?
        .set_permissions(Permissions::from_mode(0o666))
}

#[derive(Clone)]
pub struct WorkerLink(Arc<Dialer>);

impl WorkerLink {
    pub fn new(run_dir: PathBuf) -> Self {
        Self(Arc::new(Dialer::new(run_dir)))
    }
}

#[async_trait]
impl Worker for WorkerLink {
    async fn ready(&self) -> Result<WorkerStatus> {
        // Opened before the probe, so that no announcement falls between the two. Being a writer as well
        // keeps it from ever reporting an end.
        let announcements =
            wire::open_untrusted(&self.0.run_dir.join(wire::READY), FileType::Fifo, OFlags::RDWR)
                .and_then(Receiver::from_file);
        loop {
            match (self.0.get(route::STATUS).await, &announcements) {
                (Ok(status), _) => return Ok(status),
                // It listens already, so it won't announce itself again.
                (Err(Failure::Silent), _) => {}
                // The byte stays in the FIFO, where it wakes every other waiter too.
                (Err(Failure::Unreachable(_)), Ok(fifo)) => {
                    fifo.readable().await.map_err(unavailable)?;
                    wire::forget_readiness(fifo);
                }
                (Err(failure), _) => return Err(failure.into()),
            }
        }
    }

    async fn status(&self) -> Result<WorkerStatus> {
        Ok(self.0.get(route::STATUS).await?)
    }

    async fn start_turn(&self, turn: &StartTurn) -> Result<Admission> {
        self.0.post(route::TURNS, turn).await
    }

    async fn interrupt(&self, turn: &InterruptTurn) -> Result<()> {
        self.0.tell(route::INTERRUPT, turn).await
    }

    async fn answer(&self, answer: &AnswerRequest) -> Result<()> {
        self.0.tell(route::ANSWER, answer).await
    }

    async fn kill_agent(&self, agent: &KillAgent) -> Result<()> {
        self.0.tell(route::KILL, agent).await
    }

    async fn connect_tunnel(&self, upstream: &Upstream) -> Result<Connection> {
        Ok(Box::new(self.0.upgrade(&tunnel::route_to(upstream), tunnel::PROTOCOL).await?))
    }

    async fn install(&self, plan: &berth_actors::protocol::InstallPlan) -> Result<WorkerStatus> {
        self.0.post(route::INSTALL, plan).await
    }

    async fn interrupt_install(&self) -> Result<()> {
        self.0.tell(route::INTERRUPT_INSTALL, &()).await
    }

    async fn exec(&self, command: &ExecCommand, stdin: &[u8]) -> Result<ExecOutput> {
        exec::collect(self.connect_exec().await?, command, stdin).await
    }

    async fn connect_exec(&self) -> Result<Connection> {
        Ok(Box::new(self.0.upgrade(route::EXEC, wire::exec::PROTOCOL).await?))
    }

    fn feed(&self) -> Box<dyn Feed> {
        Box::new(feed::WorkerFeed(self.0.clone()))
    }
}

fn unavailable(cause: impl std::fmt::Display) -> Error {
    let cause = wire::one_line(&cause.to_string());
    Code::WorkerUnavailable
        .error(format_args!("can't reach the session's worker ({cause}): try again, or restart the session"))
}
