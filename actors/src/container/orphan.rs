//! `/sessions/orphans/<container>`: the actor that a container gets when no record accounts for it.

use std::sync::Arc;

use serde_json::{Value, json};

use super::bring_up::destroy;
use crate::{
    model::Result,
    ports::Sighting,
    runtime::{Actor, Context, Handler, Reply, Task, message},
    world::World,
};

pub struct Orphan {
    found: Sighting,
    _removal: Task,
}

message! { Removed { result: Result<()> } -> () }

impl Actor for Orphan {
    const KIND: &'static str = "orphan";
    type Args = (Arc<World>, Sighting);

    async fn start((world, found): Self::Args, cx: &mut Context<Self>) -> Result<Self> {
        let (handle, doomed) = (world.containers.handle(&found.session), found.clone());
        Ok(Self {
            found,
            _removal: cx.task(async move { Removed { result: destroy(&*handle, &doomed).await } }),
        })
    }

    fn status(&self) -> Value {
        json!({ "container": self.found.id, "session": self.found.session })
    }
}

impl Handler<Removed> for Orphan {
    async fn handle(&mut self, removed: Removed, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        match removed.result {
            Ok(()) => {
                tracing::info!(container = %self.found.id, "removed a container that no record accounts for")
            }
            Err(error) => {
                tracing::warn!(container = %self.found.id, cause = %error, "an orphan stays for now")
            }
        }
        cx.finish();
        Ok(())
    }
}
