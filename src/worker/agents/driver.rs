//! What differs between kinds of resident agent. A driver translates; it does no I/O, and never waits.
//!
//! One driver serves one process, which speaks JSON, a message a line. The worker does the rest: framing,
//! `raw` events, masking, size limits, the ids of permission requests, and the bounds of a turn.

use berth_actors::{
    model::{Activity, Decision},
    protocol::{self, StartTurn, THIS_SESSION},
};
use serde_json::Value;
use tokio::process::Command;

use super::{acp::Acp, claude::Claude, codex::Codex, stream_json::StreamJson};
use crate::worker::spawn::NotStarted;

pub trait Driver {
    /// Gives the program to start for this first turn. The worker pipes its stdin, and adds the launch's
    /// environment and the secrets, which win over what is set here. A handshake may be sent already.
    fn start(&mut self, turn: &StartTurn, out: &mut Outbox) -> Result<Command, NotStarted>;

    /// Begins a turn. The first call comes right after `start`, so it may have to wait for a handshake.
    fn prompt(&mut self, text: &str, out: &mut Outbox);

    /// Asks the agent to end its turn. One that has not reported `Finished` after a short grace is killed.
    /// Each pending request is then answered with `Withdrawn`.
    fn interrupt(&mut self, out: &mut Outbox);

    /// Settles a request, once. `handle` is what the driver gave in [`Report::Asks`].
    fn answer(&mut self, handle: Value, decision: Decision, out: &mut Outbox);

    /// One JSON object from the agent. Any other line becomes output without the driver.
    fn receive(&mut self, message: &Value, out: &mut Outbox);

    /// Takes text that comes in pieces out of a message before it is kept raw, as a piece can't be masked.
    fn redact(&self, _message: &mut Value) {}

    /// Whether the agent has yet to answer the messages that come before its first prompt.
    fn is_shaking_hands(&self) -> bool {
        false
    }
}

/// `None` for the shell, whose process is not resident and speaks no protocol.
pub fn new(driver: protocol::Driver) -> Option<Box<dyn Driver>> {
    match driver {
        protocol::Driver::Shell => None,
        protocol::Driver::Acp => Some(Box::<Acp>::default()),
        protocol::Driver::Codex => Some(Box::<Codex>::default()),
        protocol::Driver::Claude => Some(Box::<Claude>::default()),
        protocol::Driver::StreamJson => Some(Box::<StreamJson>::default()),
    }
}

/// What a driver wants done, in order.
#[derive(Debug, Default)]
pub struct Outbox {
    pub messages: Vec<Value>,
    pub reports: Vec<Report>,
}

impl Outbox {
    /// Writes a line to the agent.
    pub fn send(&mut self, message: Value) {
        self.messages.push(message);
    }

    pub fn report(&mut self, report: Report) {
        self.reports.push(report);
    }

    pub fn activity(&mut self, activity: Activity) {
        self.report(Report::Activity(activity));
    }
}

#[derive(Debug, PartialEq)]
pub enum Report {
    /// The agent's own words, in pieces of any size.
    Output(String),
    /// A line for the transcript, such as a warning.
    Notice(String),
    /// Any but `Raw` and those about permissions, which the worker makes.
    Activity(Activity),
    /// The agent waits for permission. The handle is whatever the driver needs in order to reply.
    Asks {
        handle: Value,
        tool: String,
        input: Value,
    },
    /// The agent no longer waits for the request with this handle.
    Retracts {
        handle: Value,
    },
    /// Outside a turn, this begins one that nobody asked for.
    Working,
    Finished {
        failure: Option<String>,
    },
    /// The process is of no more use, as after a rejected key. It is killed, and its turn fails.
    Broken {
        reason: String,
    },
    BackgroundTasks(u32),
    /// A message was over the size limit, and was cut or dropped.
    TooLarge,
}

/// The elements of what should be an array.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The text of what should be a string.
pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// Why a turn fails when its conversation can't be resumed.
pub fn failed_resume(cause: &str) -> String {
    format!(
        "the agent can't resume its conversation ({cause:.200}); to go on with a new one, run `berth send \
         {THIS_SESSION} forget_conversation`"
    )
}
