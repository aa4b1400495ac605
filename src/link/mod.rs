//! The daemon's side of a worker.

use std::{
    io,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use berth_actors::{
    model::{Code, Result},
    ports::{Batch, Connection, Duplex, Feed, Worker},
    protocol::{Admission, ExecCommand, ExecOutput, InterruptTurn, KillAgent, StartTurn, WorkerStatus},
};
use futures_util::stream::{self, BoxStream};

pub fn prepare(_run_dir: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub async fn attach(_connection: impl Duplex + 'static, _command: ExecCommand) -> Result<i32> {
    unbuilt()
}

#[derive(Clone)]
pub struct WorkerLink;

impl WorkerLink {
    pub fn new(_run_dir: PathBuf) -> Self {
        Self
    }
}

fn unbuilt<T>() -> Result<T> {
    Err(Code::WorkerUnavailable.error("this build can't reach a worker yet"))
}

#[async_trait]
impl Worker for WorkerLink {
    async fn ready(&self) -> Result<WorkerStatus> {
        unbuilt()
    }
    async fn status(&self) -> Result<WorkerStatus> {
        unbuilt()
    }
    async fn start_turn(&self, _: &StartTurn) -> Result<Admission> {
        unbuilt()
    }
    async fn interrupt(&self, _: &InterruptTurn) -> Result<()> {
        unbuilt()
    }
    async fn kill_agent(&self, _: &KillAgent) -> Result<()> {
        unbuilt()
    }
    async fn exec(&self, _: &ExecCommand, _: &[u8]) -> Result<ExecOutput> {
        unbuilt()
    }
    async fn connect_exec(&self) -> Result<Connection> {
        unbuilt()
    }
    fn feed(&self) -> Box<dyn Feed> {
        Box::new(Self)
    }
}

#[async_trait]
impl Feed for WorkerLink {
    fn follow(&self, _: u64) -> BoxStream<'static, Result<Batch>> {
        Box::pin(stream::iter([unbuilt()]))
    }
    async fn acknowledge(&self, _: u64) -> Result<()> {
        unbuilt()
    }
    fn salvage(&self, after: u64) -> BoxStream<'static, Result<Batch>> {
        self.follow(after)
    }
}
