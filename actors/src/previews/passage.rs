//! From a preview to a connection. The listener calls this itself, so `/previews` is in no request's way.

use crate::{
    model::{Endpoint, Result, SessionId},
    ports::Connection,
    runtime::AddressBook,
    session::Enter,
    sessions,
    stack::{self, ConnectService},
};

/// Where one host name leads.
#[derive(Debug, Clone, PartialEq)]
pub struct Passage {
    pub session: SessionId,
    pub endpoint: Endpoint,
    pub keep_host: bool,
}

impl Passage {
    pub async fn connect(&self, book: &AddressBook) -> Result<Connection> {
        sessions::despite_retirement(|| async {
            let (id, port) = (self.session.as_str(), self.endpoint.port.get());
            match self.endpoint.service.clone() {
                None => sessions::find(book, id).await?.insist(Enter { port }).await,
                Some(service) => stack::find(book, id).await?.insist(ConnectService { service, port }).await,
            }
        })
        .await
    }
}
