//! The checker: pure functions of what a client, Docker and the disk show. None knows the daemon's insides.

mod at_rest;
mod session;
#[cfg(test)]
mod tests;

use std::fmt::{self, Display};

pub use at_rest::{agreement, flat, untouched, vacancy};
use berth_actors::model::SessionId;
use serde::Serialize;
pub use session::{Account, Sent, Targets, session};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Property {
    /// An acknowledged prompt ran once, unless its user interrupted it or its container was a target.
    Turns,
    /// Output is complete, ordered and unique, in the transcript and for a follower.
    Output,
    /// A container is lost only to a fault that aimed at it.
    Containers,
    /// Nothing busy was reclaimed or put to sleep.
    Busy,
    /// What a turn wrote is kept, and is committed once.
    Work,
    /// Borrowed directories and source repositories are unchanged.
    UsersFiles,
    /// Once faults stop, records, containers and directories agree.
    Agreement,
    /// Nothing outlives its session, and the daemon does not grow.
    Leaks,
    /// Every request gets its answer in the end, and no session or daemon fails for good.
    Recovery,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Violation {
    pub property: Property,
    pub session: Option<SessionId>,
    pub detail: String,
}

impl Property {
    pub(super) fn broken(self, session: Option<&SessionId>, detail: impl Display) -> Violation {
        Violation { property: self, session: session.cloned(), detail: detail.to_string() }
    }
}

impl Display for Violation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let property = serde_json::json!(self.property);
        write!(formatter, "{}: ", property.as_str().unwrap_or_default())?;
        self.session.iter().try_for_each(|session| write!(formatter, "session {session}: "))?;
        formatter.write_str(&self.detail)
    }
}
