//! Stacks that Docker has and the records don't account for.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Sighted;
use crate::{
    model::{Result, SessionId},
    runtime::{Actor, AddressBook, Context, Handler, Reply, Task, message},
    world::World,
};

/// Has each stack that runs against its record looked at, and gives those that have no record.
pub(crate) async fn sweep(world: &World, book: &AddressBook) -> Result<Vec<SessionId>> {
    let mut strays = Vec::new();
    // A record is stored before its stack is made, and deleted after that is gone.
    for (id, is_running) in world.stacks.0.list_stacks().await? {
        match world.records.get(&id).await? {
            None if !world.records.is_new() => strays.push(id),
            Some(record) if is_running && !record.stack.is_up() => {
                super::find(book, id.as_str()).await?.tell(Sighted {});
            }
            _ => {}
        }
    }
    Ok(strays)
}

/// `/sessions/orphans/<session>`: removes a stack that has no session. Its named volumes may hold work, so
/// they stay.
pub(crate) struct Stray {
    id: SessionId,
    _removal: Task,
}

message! { Removed { result: Result<()> } -> () }

impl Actor for Stray {
    const KIND: &'static str = "orphan";
    type Args = (Arc<World>, SessionId);

    async fn start((world, id): Self::Args, cx: &mut Context<Self>) -> Result<Self> {
        let handle = world.stacks.handle(&id);
        Ok(Self { id, _removal: cx.task(async move { Removed { result: handle.dismantle(true).await } }) })
    }

    fn status(&self) -> Value {
        json!({ "session": self.id })
    }
}

impl Handler<Removed> for Stray {
    async fn handle(&mut self, removed: Removed, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        match removed.result {
            Ok(()) => tracing::info!(session = %self.id, "removed a stack that no record accounts for"),
            Err(error) => tracing::warn!(session = %self.id, cause = %error, "an orphan stays for now"),
        }
        cx.finish();
        Ok(())
    }
}
