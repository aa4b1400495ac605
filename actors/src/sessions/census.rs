//! Compares the records with what Docker and the disk really have.

use std::{
    collections::{BTreeMap, HashMap, btree_map::Entry},
    sync::{Arc, atomic::Ordering},
};

use super::{Args, AwaitAdoption, Census, Sessions, path_of, session_path};
use crate::{
    clock,
    container::{ContainerActor, Look, Orphan},
    engine::FindImage,
    model::{
        ContainerId, Cursor, Lease, LeaseSource, LeaseState, Packed, Phase, Result, RunningContainer,
        SessionId, SessionRecord, SessionSpec,
    },
    ports::{Found, Liveness, Sighting},
    runtime::{AddressBook, Context, Handler, Policy, Reply, message},
    session::{Change, RetireIfStale, Session, Stored},
    settings::{DEFAULT_PROFILE, HOST_IMAGE},
    stack,
    store::{Create, RecoverClaim},
    world::World,
};

#[derive(Debug, PartialEq)]
enum Finding {
    /// A live session, which should have actors.
    Live(SessionId),
    /// The record's container was not seen running. Only a fresh look can tell whether it died.
    Missing(SessionId, ContainerId),
    /// It is later than its record, so it may hold work.
    Ahead(Sighting),
    Orphan(Sighting),
}

/// `records` were read after `sightings` were listed. A record is stored before its container is made
/// and deleted after it is gone, so a container with no record is truly an orphan.
fn compare(
    records: &BTreeMap<SessionId, SessionRecord>,
    sightings: &[Sighting],
    spared: &[ContainerId],
) -> Vec<Finding> {
    let by_id: HashMap<_, _> = sightings.iter().map(|sighting| (&sighting.id, sighting.liveness)).collect();
    let mut findings = Vec::new();
    for sighting in sightings {
        match records.get(&sighting.session) {
            Some(record)
                if sighting.generation > record.generation && sighting.liveness != Liveness::Created =>
            {
                findings.push(Finding::Ahead(sighting.clone()));
            }
            Some(record) if record.is_live() => {}
            _ if !spared.contains(&sighting.id) => findings.push(Finding::Orphan(sighting.clone())),
            _ => {}
        }
    }
    for record in records.values().filter(|record| record.is_live()) {
        if record.crash_loop.is_none() && !record.is_standby() {
            findings.push(Finding::Live(record.id.clone()));
        }
        if let Phase::Awake { container } = &record.phase
            && by_id.get(&container.id) != Some(&Liveness::Running)
        {
            findings.push(Finding::Missing(record.id.clone(), container.id.clone()));
        }
    }
    findings
}

async fn take(Args { world, spared, .. }: &Args, sightings: &[Sighting]) -> Result<Vec<Finding>> {
    let mut records: BTreeMap<_, _> =
        world.records.live().await?.into_iter().map(|record| (record.id.clone(), record)).collect();
    for sighting in sightings {
        if let Entry::Vacant(entry) = records.entry(sighting.session.clone())
            && let Some(record) = world.records.get(&sighting.session).await?
        {
            entry.insert(record);
        }
    }
    let spared = spared.get_or_init(|| {
        sightings.iter().filter(|_| world.records.is_new()).map(|found| found.id.clone()).collect()
    });
    Ok(compare(&records, sightings, spared))
}

message! { FoundStray { id: SessionId } -> () }
message! { Compared { findings: Result<Vec<Finding>> } -> () }

impl Handler<Census> for Sessions {
    async fn handle(
        &mut self,
        Census { sightings }: Census,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let (world, book, me) = (self.args.world.clone(), cx.book().clone(), cx.me().clone());
        cx.background(async move {
            // After a failure, the next census tries again.
            for id in stack::sweep(&world, &book).await.unwrap_or_default() {
                me.tell(FoundStray { id });
            }
        });
        let args = self.args.clone();
        self.census = Some(cx.task(async move { Compared { findings: take(&args, &sightings).await } }));
        Ok(())
    }
}

impl Handler<FoundStray> for Sessions {
    async fn handle(
        &mut self,
        FoundStray { id }: FoundStray,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let name = format!("orphans/{id}");
        cx.spawn::<stack::Stray>(&name, Policy::TEMPORARY, (self.args.world.clone(), id)).await.map(drop)
    }
}

impl Handler<Compared> for Sessions {
    async fn handle(
        &mut self,
        Compared { findings }: Compared,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.census = None;
        match findings {
            Ok(findings) => {
                for finding in findings {
                    self.act_on(finding, cx).await?;
                }
                if !self.args.swept.swap(true, Ordering::Relaxed) {
                    cx.background(retire_stale_workers(self.args.world.clone(), cx.book().clone()));
                }
            }
            Err(error) => tracing::error!(cause = %error, "the records can't be read, so nothing is swept"),
        }
        self.adoption.drain(..).for_each(|reply| cx.me().forward(AwaitAdoption {}, reply));
        Ok(())
    }
}

impl Sessions {
    async fn act_on(&mut self, finding: Finding, cx: &mut Context<Self>) -> Result<()> {
        let world = self.args.world.clone();
        match finding {
            Finding::Live(id) => drop(self.ensure(&id, cx).await?),
            // A session whose actors are still starting looks for itself.
            Finding::Missing(id, container) => {
                if let Some(actor) =
                    cx.book().find::<ContainerActor>(&format!("{}/container", path_of(cx.book(), &id)))
                {
                    actor.tell(Look { container });
                }
            }
            Finding::Ahead(Sighting { id, session, generation, image, .. }) => {
                let adopt = Change::Adopt { generation, container: RunningContainer { id, image } };
                if let Ok(record) = world.commit(&session, adopt).await {
                    self.ensure(&session, cx).await?.tell(Stored { record });
                }
            }
            Finding::Orphan(sighting) => {
                let name = format!("orphans/{:.12}", sighting.id);
                cx.spawn::<Orphan>(&name, Policy::TEMPORARY, (world, sighting)).await?;
            }
        }
        Ok(())
    }
}

async fn retire_stale_workers(world: Arc<World>, book: AddressBook) {
    let mut images = HashMap::new();
    for SessionRecord { id, spec, .. } in world.records.live().await.unwrap_or_default() {
        let key = (spec.image.clone(), spec.user);
        if !images.contains_key(&key) {
            let current = world.engine.insist(FindImage { name: spec.image, user: spec.user }).await;
            images.insert(key.clone(), current.ok().flatten());
        }
        if let Some(session) = book.find::<Session>(&session_path(&id)) {
            session.tell(RetireIfStale { image: images[&key].clone() });
        }
    }
}

/// Gives a record to every session directory that lacks one. No directory is deleted for that.
pub(super) async fn recover_directories(world: &World) -> Result<()> {
    for found in world.workspaces.unrecorded(world.records.ids().await?).await? {
        tracing::warn!(session = %found.id, "recovered a session that the database did not know");
        world.store.insist(Create { record: recovered(found, world) }).await?;
    }
    Ok(())
}

/// A restored database may take a session for the standby that it once was, which the pool would remove.
pub(super) async fn recover_claims(world: &World) -> Result<()> {
    for SessionRecord { id, .. } in world.records.standbys().await? {
        if world.workspaces.last_generation(&id).await?.is_some() {
            let note = world.workspaces.note(&id).await?;
            let (agent, name) = note.map(|note| (note.spec.agent, note.name)).unwrap_or_default();
            tracing::warn!(session = %id, "recovered a session that the database took for a standby");
            world.store.insist(RecoverClaim { id, agent, name }).await?;
        }
    }
    Ok(())
}

fn recovered(Found { id, note, root_owner, has_archive }: Found, world: &World) -> SessionRecord {
    let now = clock::now();
    let mut record = note.unwrap_or_else(|| {
        // Which agent it had is unknown, and guessing could run prose as a script.
        let user = root_owner.unwrap_or(world.host.managed_user());
        let spec =
            SessionSpec { agent: None, image: HOST_IMAGE.into(), profile: DEFAULT_PROFILE.into(), user };
        SessionRecord::new(id.clone(), spec, Lease::new(id, LeaseSource::Empty), now)
    });
    record.lease.state = LeaseState::Active;
    // An archive is there only while it is the whole copy, even if some of the root is there too.
    record.lease.packed = has_archive.then(|| Packed { unsaved: vec!["whatever its archive holds".into()] });
    record.pending.clear();
    // Generation 0 puts any container that it still has ahead of it.
    SessionRecord {
        open_key: None,
        standby: None,
        opened: true,
        recovered: true,
        pinned: false,
        phase: if has_archive { Phase::Archived } else { Phase::Asleep },
        generation: 0,
        cursor: Cursor::Drained,
        last_seq: 0,
        updated_at: now,
        ..record
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{Exit, ImageId},
        session::tests::{awake, record},
    };

    fn sighting(generation: u64, liveness: Liveness) -> Sighting {
        let (id, image) = (ContainerId(format!("c{generation}")), ImageId("i".into()));
        Sighting { id, session: record().id, generation, image, liveness }
    }

    fn findings(record: Option<SessionRecord>, seen: &Sighting, may_sweep: bool) -> Vec<Finding> {
        let records = record.into_iter().map(|record| (record.id.clone(), record)).collect();
        let spared = (!may_sweep).then(|| seen.id.clone());
        let mut findings = compare(&records, std::slice::from_ref(seen), spared.as_slice());
        findings.retain(|finding| !matches!(finding, Finding::Live(_)));
        findings
    }

    #[test]
    fn a_container_is_swept_only_if_no_record_can_account_for_it() {
        let running = sighting(1, Liveness::Running);
        let asleep = SessionRecord { phase: Phase::Asleep, ..record() };
        assert_eq!(findings(Some(awake()), &running, true), []);
        assert_eq!(findings(Some(record()), &running, true), []);
        assert_eq!(findings(Some(asleep.clone()), &running, true), [Finding::Orphan(running.clone())]);
        assert_eq!(findings(None, &running, true), [Finding::Orphan(running.clone())]);
        assert_eq!(findings(None, &running, false), []);

        let later = sighting(2, Liveness::Running);
        assert_eq!(findings(Some(asleep), &later, true), [Finding::Ahead(later.clone())]);
    }

    #[test]
    fn a_recorded_container_that_is_not_running_gets_a_look() {
        let exited = sighting(1, Liveness::Exited(Exit::Vanished));
        assert_eq!(
            findings(Some(awake()), &exited, true),
            [Finding::Missing(record().id, exited.id.clone())]
        );
    }
}
