//! `/disk`: what Berth takes of the disk, what it can give back, and whether there is room for more.

use std::{cmp::Reverse, sync::Arc};

use futures_util::future::join_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    engine::MeasureVolumes,
    limits::MIB,
    model::{Code, Name, Result, SessionId, SessionState},
    pool::{ForgetRepos, Retire},
    ports::{Footprint, SessionFootprint, Space},
    repos::Collect,
    runtime::{Actor, Context, Handler, PATIENT, Reply, Route, public_message},
    world::World,
};

pub const PATH: &str = "/disk";

pub struct Disk {
    world: Arc<World>,
}

/// Sizes are in bytes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DiskView {
    #[serde(flatten)]
    pub space: Space,
    pub min_free_disk: u64,
    /// The largest first.
    pub sessions: Vec<SessionDisk>,
    /// The workspaces and homes of the pool's standbys.
    pub standbys: u64,
    /// Records and transcripts.
    pub database: u64,
    pub repo_caches: u64,
    pub dependency_caches: u64,
    /// Whether a directory or the volumes could not be measured, so that some figure is too low.
    pub incomplete: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SessionDisk {
    pub id: SessionId,
    pub name: Option<Name>,
    pub state: SessionState,
    #[serde(flatten)]
    pub footprint: SessionFootprint,
    pub total: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pruned {
    pub standbys: Vec<SessionId>,
    /// The names of those that were removed.
    pub repo_caches: Vec<String>,
    pub dependency_caches: Vec<String>,
    /// In bytes.
    pub freed: u64,
}

public_message! {
    /// Measure what each session and each cache takes of the disk.
    "df" Measure {} -> DiskView, within PATIENT
}

public_message! {
    /// Remove the repositories' standbys, and the caches that no session is using. They can be made again,
    /// and hold no work.
    "prune" Prune {} -> Pruned, within PATIENT
}

/// Unless it is set, a small disk keeps a twentieth free and any other 1 GiB.
fn floor(min_free_disk: Option<u64>, space: Space) -> u64 {
    min_free_disk.unwrap_or((space.size / 20).min(1024 * MIB))
}

/// Refuses a new session or standby when the disk is nearly full, so that running turns keep room for their output.
pub(crate) async fn admit(world: &World) -> Result<()> {
    check_room(world.settings().min_free_disk, world.storage.space().await?)
}

pub fn check_room(min_free_disk: Option<u64>, space: Space) -> Result<()> {
    let floor = floor(min_free_disk, space);
    if space.free >= floor {
        return Ok(());
    }
    Err(Code::LimitExceeded.error(format_args!(
        "the disk that holds Berth's state is too full, with {} MiB free where min_free_disk is {} MiB; see `berth df`, and make \
         room with `berth prune`, `berth archive` or `berth rm`",
        space.free / MIB,
        floor.div_ceil(MIB)
    )))
}

async fn measure(world: Arc<World>) -> Result<DiskView> {
    let (footprint, volumes) = tokio::join!(world.storage.footprint(), world.engine.call(MeasureVolumes {}));
    let (mut footprint, space) = (footprint?, world.storage.space().await?);
    let incomplete = footprint.incomplete || volumes.is_err();
    for (id, bytes) in volumes.unwrap_or_default() {
        footprint.sessions.entry(id).or_default().volumes += bytes;
    }
    let (mut sessions, mut standbys) = (Vec::new(), 0);
    for record in world.records.all().await? {
        let footprint = footprint.sessions.remove(&record.id).unwrap_or_default();
        let total = footprint.workspace + footprint.home + footprint.archive + footprint.volumes;
        if record.is_standby() {
            standbys += total;
            continue;
        }
        sessions.push(SessionDisk {
            state: record.state(),
            id: record.id,
            name: record.name,
            footprint,
            total,
        });
    }
    sessions.sort_by_key(|session| Reverse(session.total));
    Ok(DiskView {
        space,
        min_free_disk: floor(world.settings().min_free_disk, space),
        sessions,
        standbys,
        database: footprint.database,
        repo_caches: footprint.repo_caches,
        dependency_caches: footprint.dependency_caches,
        incomplete,
    })
}

/// Each has a clone and an install, and keeps both of its caches in use. Gives those that went, with their sizes.
async fn prune_standbys(world: &World) -> Result<Vec<(SessionId, u64)>> {
    let standbys = world.records.standbys().await?.into_iter();
    let ids: Vec<_> =
        standbys.filter(|record| record.lease.remote().is_some()).map(|record| record.id).collect();
    let mut footprint = if ids.is_empty() { Footprint::default() } else { world.storage.footprint().await? };
    world.pool.insist(ForgetRepos {}).await?;
    // One that can't go yet, as during an outage, is no reason to keep the caches of others.
    join_all(ids.iter().map(|id| world.pool.insist(Retire { id: id.clone() }))).await;
    let mut gone = Vec::new();
    for id in ids {
        if world.records.get(&id).await?.is_none() {
            let parts = footprint.sessions.remove(&id).unwrap_or_default();
            gone.push((id, parts.workspace + parts.home));
        }
    }
    Ok(gone)
}

async fn prune(world: Arc<World>) -> Result<Pruned> {
    let (standbys, sizes): (Vec<SessionId>, Vec<u64>) = prune_standbys(&world).await?.into_iter().unzip();
    let before = world.storage.cache_bytes().await?;
    let repo_caches = world.repos.call(Collect { unused_days: Some(0) }).await?;
    let dependency_caches = world.storage.prune_dependency_caches(&*world.records).await?;
    let freed = before.saturating_sub(world.storage.cache_bytes().await?) + sizes.iter().sum::<u64>();
    Ok(Pruned { standbys, repo_caches, dependency_caches, freed })
}

impl Actor for Disk {
    const KIND: &'static str = "disk";
    type Args = Arc<World>;

    async fn start(world: Self::Args, _: &mut Context<Self>) -> Result<Self> {
        Ok(Self { world })
    }

    fn status(&self) -> Value {
        json!({ "min_free_disk": self.world.settings().min_free_disk })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![Route::to::<Measure>(), Route::to::<Prune>()]
    }
}

impl Handler<Measure> for Disk {
    async fn handle(&mut self, _: Measure, reply: Reply<DiskView>, cx: &mut Context<Self>) -> Result<()> {
        cx.background(reply.send_when(measure(self.world.clone())));
        Ok(())
    }
}

impl Handler<Prune> for Disk {
    async fn handle(&mut self, _: Prune, reply: Reply<Pruned>, cx: &mut Context<Self>) -> Result<()> {
        cx.background(reply.send_when(prune(self.world.clone())));
        Ok(())
    }
}
