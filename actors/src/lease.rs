//! `/sessions/<id>/lease`: the only actor that touches the session's directories.
//!
//! Stopping it releases nothing. Only `release` does.

use std::{path::PathBuf, sync::Arc};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    model::{Code, Lease, LeaseState, Ownership, Result, SessionId},
    ports::Directory,
    runtime::{Actor, Context, Handler, PATIENT, Reply, Route, Task, message, public_message},
    session::Change,
    settings::Host,
    world::Family,
};

/// The right to touch one session's directories. Only this module can make one.
pub struct LeasePermit(SessionId);

impl LeasePermit {
    pub fn session(&self) -> &SessionId {
        &self.0
    }
}

pub struct LeaseActor {
    family: Family,
    directory: Arc<dyn Directory>,
    /// Concurrent releases share one attempt and its result.
    release: Option<(Task, Vec<Reply<ReleaseReport>>)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LeaseView {
    pub id: SessionId,
    pub ownership: Ownership,
    pub root: PathBuf,
    pub released: bool,
}

impl LeaseView {
    pub fn of(lease: &Lease, host: &Host) -> Self {
        Self {
            id: lease.id().clone(),
            ownership: lease.ownership(),
            root: lease.root(&host.lease_base),
            released: lease.is_released(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReleaseReport {
    pub lease_id: SessionId,
    pub ownership: Ownership,
    pub already_released: bool,
    /// Always empty for a borrowed lease.
    pub destructive_operations: Vec<String>,
    #[schemars(with = "String")]
    pub released_at: Timestamp,
}

public_message! {
    /// Say where the directory is and who owns it.
    "describe" Describe {} -> LeaseView
}

message! { pub Acquire {} -> (), within PATIENT }
message! { pub Release { discard: bool } -> ReleaseReport, within PATIENT }
message! {
    /// Removes the home and the rest, once the lease is released.
    pub ForgetSession {} -> (), within PATIENT
}
message! { Released { result: Result<ReleaseReport> } -> () }

impl Actor for LeaseActor {
    const KIND: &'static str = "lease";
    type Args = Family;

    async fn start(family: Family, _: &mut Context<Self>) -> Result<Self> {
        let directory = family.world.workspaces.directory(LeasePermit(family.id.clone()));
        Ok(Self { family, directory, release: None })
    }

    fn status(&self) -> Value {
        json!({ "releasing": self.release.is_some() })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![Route::to::<Describe>()]
    }
}

impl Handler<Describe> for LeaseActor {
    async fn handle(&mut self, _: Describe, reply: Reply<LeaseView>, _: &mut Context<Self>) -> Result<()> {
        reply.send(
            self.family.load().await.map(|record| LeaseView::of(&record.lease, &self.family.world.host)),
        );
        Ok(())
    }
}

impl Handler<Acquire> for LeaseActor {
    async fn handle(&mut self, _: Acquire, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let (family, directory) = (self.family.clone(), self.directory.clone());
        cx.background(reply.send_when(async move {
            let record = family.load().await?;
            if record.lease.state == LeaseState::Acquiring {
                directory.acquire(&record).await?;
                family.commit(Change::LeaseAcquired).await?;
            }
            Ok(())
        }));
        Ok(())
    }
}

async fn release(family: Family, directory: Arc<dyn Directory>, discard: bool) -> Result<ReleaseReport> {
    let record = family.load().await?;
    let lease = &record.lease;
    let report = |already_released, destructive_operations, released_at| ReleaseReport {
        lease_id: lease.id().clone(),
        ownership: lease.ownership(),
        already_released,
        destructive_operations,
        released_at,
    };
    match lease.state {
        LeaseState::Released { at } => return Ok(report(true, Vec::new(), at)),
        LeaseState::Active if lease.ownership() == Ownership::Managed && record.opened && !discard => {
            return Err(
                Code::UnsavedWork.error("the workspace may hold work; copy it out, and pass --discard")
            );
        }
        _ => {}
    }
    let cleared = family.commit(Change::LeaseReleasing).await?;
    match directory.release(&cleared.lease).await {
        Ok(operations) => {
            let at = Timestamp::now();
            family.commit(Change::LeaseReleased { at }).await?;
            Ok(report(false, operations, at))
        }
        Err(error) => {
            family.commit(Change::LeaseKept).await?;
            Err(error)
        }
    }
}

impl Handler<Release> for LeaseActor {
    async fn handle(
        &mut self,
        Release { discard }: Release,
        reply: Reply<ReleaseReport>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let (_, waiting) = self.release.get_or_insert_with(|| {
            let attempt = release(self.family.clone(), self.directory.clone(), discard);
            (cx.task(async { Released { result: attempt.await } }), Vec::new())
        });
        waiting.push(reply);
        Ok(())
    }
}

impl Handler<Released> for LeaseActor {
    async fn handle(
        &mut self,
        Released { result }: Released,
        _: Reply<()>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        if let Some((_, waiting)) = self.release.take() {
            waiting.into_iter().for_each(|reply| reply.send(result.clone()));
        }
        Ok(())
    }
}

impl Handler<ForgetSession> for LeaseActor {
    async fn handle(&mut self, _: ForgetSession, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let directory = self.directory.clone();
        cx.background(reply.send_when(async move { directory.forget().await }));
        Ok(())
    }
}
