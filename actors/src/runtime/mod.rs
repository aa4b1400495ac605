//! The supervisor, written once on ractor.
//!
//! ractor runs each incarnation of an actor, links it to its parent, and reports its panic or death. This
//! module adds what ractor leaves out: restart policies, mailboxes that outlive an incarnation, detection
//! of a hung handler, and a JSON form of messages that works on any actor.

mod book;
mod children;
mod context;
mod mailbox;
mod message;
mod policy;
mod route;
mod shell;
pub mod shown;
mod stall;
#[cfg(test)]
mod tests;
mod trace;

use std::{future::Future, time::Duration};

pub use book::{AddressBook, AnyActor, Fault, RunState, Vitals};
pub use context::{Context, Task};
pub use mailbox::Addr;
pub use message::{Done, Handler, Message, Origin, PATIENT, Public, Reply};
pub(crate) use message::{message, public_message};
pub use policy::{Backoff, Policy, Restart};
pub use route::{MessageHelp, Route, Status, StatusReport};
pub use shell::Tree;
pub use trace::{Trace, TraceEntry, TraceKind};

use crate::model::{Code, Result};

pub trait Actor: Send + Sized + 'static {
    const KIND: &'static str;

    /// A start or a handler that makes no progress for this long counts as hung. Time spent waiting for
    /// another actor doesn't count, so one hang fails one actor.
    const STALL_LIMIT: Duration = Duration::from_secs(5);

    type Args: Clone + Send + Sync + 'static;

    /// Runs at the first start and at every restart.
    fn start(args: Self::Args, cx: &mut Context<Self>) -> impl Future<Output = Result<Self>> + Send;

    /// A JSON object of what it holds, for the `status` message.
    fn status(&self) -> serde_json::Value;

    /// The messages that anyone may send to it by name.
    fn routes() -> Vec<Route<Self>> {
        Vec::new()
    }

    /// A child has used up its restart budget. Unless this is overridden, the parent fails too.
    fn child_gave_up(&mut self, name: &str, failure: &str) -> impl Future<Output = Result<()>> + Send {
        let error = Code::Internal.error(format_args!("{name} keeps failing: {failure}"));
        async { Err(error) }
    }
}
