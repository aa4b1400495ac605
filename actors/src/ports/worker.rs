use async_trait::async_trait;
use futures_util::stream::BoxStream;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{
    model::Result,
    protocol::{
        Admission, AnswerRequest, ExecCommand, ExecOutput, InterruptTurn, KillAgent, StartTurn, Upstream,
        WorkerEvent, WorkerStatus,
    },
};

/// The worker in one container. It is untrusted: whatever it sends is bounded in size before it gets
/// here. Failure to reach it is `WorkerUnavailable`.
#[async_trait]
pub trait Worker: Send + Sync {
    /// Returns as soon as the worker listens, without polling. It has no deadline of its own.
    async fn ready(&self) -> Result<WorkerStatus>;

    async fn status(&self) -> Result<WorkerStatus>;

    async fn start_turn(&self, turn: &StartTurn) -> Result<Admission>;

    async fn interrupt(&self, turn: &InterruptTurn) -> Result<()>;

    async fn answer(&self, answer: &AnswerRequest) -> Result<()>;

    async fn kill_agent(&self, agent: &KillAgent) -> Result<()>;

    /// Raw bytes to a port. If nothing answers there, it is `UpstreamUnavailable`.
    async fn connect_tunnel(&self, upstream: &Upstream) -> Result<Connection>;

    /// Begins an install if one is due, and gives the status as it then is.
    async fn install(&self, plan: &crate::protocol::InstallPlan) -> Result<WorkerStatus>;

    async fn interrupt_install(&self) -> Result<()>;

    /// Runs a command to its end, with no deadline. Dropping the future kills the command.
    async fn exec(&self, command: &ExecCommand, stdin: &[u8]) -> Result<ExecOutput>;

    /// A connection that speaks exec frames, for one command.
    async fn connect_exec(&self) -> Result<Connection>;

    fn feed(&self) -> Box<dyn Feed>;
}

/// The read-only side of a worker, which is all that the stream actor gets.
#[async_trait]
pub trait Feed: Send + Sync {
    /// Live events numbered above `after`. A heartbeat is an empty batch. It never reconnects or times out.
    fn follow(&self, after: u64) -> BoxStream<'static, Result<Batch>>;

    /// Lets the worker drop events up to `seq`, because they are stored.
    async fn acknowledge(&self, seq: u64) -> Result<()>;

    /// Events above `after` from the spool of a worker that is gone. It ends with `WorkerUnavailable` if
    /// the spool is missing or damaged; a last line that was only half written is not damage.
    fn salvage(&self, after: u64) -> BoxStream<'static, Result<Batch>>;
}

/// About a mebibyte of events at most, unless it is one large event.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Batch {
    pub events: Vec<WorkerEvent>,
    /// Their size in the spool.
    pub bytes: u64,
}

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// Bulk bytes travel on one of these, never through a mailbox.
pub type Connection = Box<dyn Duplex>;
