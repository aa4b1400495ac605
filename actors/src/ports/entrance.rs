use std::{collections::HashMap, net::SocketAddr};

use async_trait::async_trait;

use crate::{model::Result, previews::Passage, protocol::Secret, runtime::AddressBook};

/// The listener for previews. It, its routes and its connections outlive the actor that directs it.
#[async_trait]
pub trait Entrance: Send + Sync {
    /// Listens here in place of anywhere else. Asking for the same address again changes nothing.
    fn listen(&self, address: SocketAddr, book: &AddressBook) -> Result<()>;

    /// Replaces the routes, which go by label, and cuts the connections of those that are gone.
    fn route(&self, passages: HashMap<String, Passage>);

    /// The port that this installation took, when the config named none.
    async fn remembered_port(&self) -> Option<u16>;

    async fn remember_port(&self, port: u16) -> Result<()>;

    /// 128 bits from the system's generator, as hex digits.
    fn new_token(&self) -> Result<Secret>;

    fn connections(&self) -> usize;
}
