//! Connections to the session's ports, for previews.

use super::Session;
use crate::{
    container::{Target, Tunnel},
    model::{Code, Result, SessionState},
    ports::Connection,
    runtime::{Context, Handler, Reply, message},
};

message! {
    /// Hands out a connection to a port. It wakes nothing, and doesn't count as use of the session.
    #[derive(Clone)]
    pub Enter { port: u16 } -> Connection
}

impl Handler<Enter> for Session {
    async fn handle(
        &mut self,
        Enter { port }: Enter,
        reply: Reply<Connection>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        match Target::of(&self.record) {
            Some(target) => self.family.container.forward(Tunnel { target, port }, reply),
            None => reply.send(Err(Code::UpstreamUnavailable.error(match self.record.state() {
                SessionState::Archived => "the session is archived",
                SessionState::Failed => "the session has failed",
                SessionState::Starting => "the session is still starting",
                _ => "the session is asleep, which ended its processes",
            }))),
        }
        Ok(())
    }
}
