//! What the actors need from the outside world.

mod engine;
mod worker;
mod workspaces;

pub use engine::{Container, ContainerSpec, Engine, EngineEvent, EngineInfo, Liveness, Sighting};
pub use worker::{Batch, Connection, Duplex, Feed, Worker};
pub use workspaces::{BorrowRequest, Directory, Found, Workspaces};

use crate::model::SessionId;

/// The right to touch one session's containers.
pub struct ContainerPermit(SessionId);
impl ContainerPermit {
    pub fn session(&self) -> &SessionId {
        &self.0
    }
}

/// The right to touch one session's directories.
pub struct LeasePermit(SessionId);
impl LeasePermit {
    pub fn session(&self) -> &SessionId {
        &self.0
    }
}
