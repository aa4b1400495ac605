//! `/repos`: one actor for each remote in use.

use serde_json::{Value, json};

use crate::{
    chore::Artifact,
    model::{Code, CommitId, Remote, Result},
    runtime::{Actor, Context, Handler, PATIENT, Reply, message},
};

pub struct Repos;

message! {
    /// Moves `branch` on the remote forward to `commit`. The bundle holds that branch, and may be left out
    /// if the cache has the commit. `UnknownRef` means that only a full bundle will do.
    pub Push { remote: Remote, branch: String, commit: CommitId, bundle: Option<Artifact> } -> (), within PATIENT
}

impl Actor for Repos {
    const KIND: &'static str = "repos";
    type Args = ();

    async fn start((): (), _: &mut Context<Self>) -> Result<Self> {
        Ok(Self)
    }

    fn status(&self) -> Value {
        json!({})
    }
}

impl Handler<Push> for Repos {
    async fn handle(&mut self, push: Push, reply: Reply<()>, _: &mut Context<Self>) -> Result<()> {
        reply.send(Err(Code::RemoteUnavailable.error(format_args!("{} has no cache", push.remote))));
        Ok(())
    }
}
