//! What must hold of a whole installation once the faults have stopped.

use std::collections::BTreeSet;

use berth_actors::{
    limits::MIB,
    model::{Ownership, SessionId, SessionState},
};

use super::{Property, Violation};
use crate::{
    chaos::{
        Resources,
        snapshot::Snapshot,
        survey::{Listed, Survey},
    },
    docker::Purpose,
};

/// Pools of connections and of threads fill as they are first used, and an allocator keeps what it once had.
const SPARE_TASKS: u64 = 8;
const SPARE_DESCRIPTORS: u64 = 12;
const SPARE_MEMORY: u64 = 16 * MIB;

/// `open` are the sessions that were opened and not removed.
pub fn agreement(survey: &Survey, open: &BTreeSet<SessionId>) -> Vec<Violation> {
    let listed: BTreeSet<_> = survey.sessions.iter().map(|session| session.id.clone()).collect();
    let lost = open.difference(&listed).map(|id| Property::Agreement.broken(Some(id), "it is not listed"));
    let unasked = listed.difference(open).map(|id| Property::Leaks.broken(Some(id), "nobody has it open"));
    let mut found: Vec<_> = lost.chain(unasked).collect();
    for session in &survey.sessions {
        let details = discrepancies(survey, session);
        found.extend(details.iter().map(|detail| Property::Agreement.broken(Some(&session.id), detail)));
    }

    let known: BTreeSet<_> = listed.iter().chain(&survey.standbys).map(SessionId::as_str).collect();
    let in_docker = survey.containers.iter().chain(&survey.networks_and_volumes);
    let in_docker =
        in_docker.filter_map(|thing| Some((thing.session.as_ref()?.as_str(), "something in Docker")));
    let on_disk = [
        (&survey.workspaces, "a workspace"),
        (&survey.session_dirs, "a directory"),
        (&survey.passes, "a pass"),
    ];
    let on_disk = on_disk.into_iter().flat_map(|(names, what)| names.iter().map(move |name| (&**name, what)));
    for (name, what) in in_docker.chain(on_disk).filter(|(name, _)| !known.contains(name)) {
        found.push(Property::Leaks.broken(None, format!("{what} is left of {name}, which has no record")));
    }

    let running = |purpose| {
        survey.containers.iter().filter(|found| found.purpose == purpose && found.is_running).count()
    };
    if running(Purpose::Agent) > 0 && running(Purpose::Gateway) != 1 {
        found.push(Property::Agreement.broken(None, format!("{} gateways run", running(Purpose::Gateway))));
    }
    found
}

fn discrepancies(survey: &Survey, session: &Listed) -> Vec<String> {
    let Listed { id, state, container, has_archive, run_dirs, .. } = session;
    let in_docker = survey.containers.iter().filter(|found| found.session.as_ref() == Some(id));
    let in_docker: Vec<_> = in_docker.map(|found| (&found.id, found.is_running)).collect();
    let recorded: Vec<_> = container.iter().map(|id| (id, true)).collect();
    let is_archived = *state == SessionState::Archived;
    let has_workspace = survey.workspaces.contains(id.as_str());
    let checks = [
        (!matches!(state, SessionState::Starting | SessionState::Busy), "it has nothing to do".into()),
        (in_docker == recorded, format!("its container is {container:?}, and Docker has {in_docker:?}")),
        (
            has_workspace == (session.ownership == Ownership::Managed && !is_archived),
            format!("it has {} workspace of its own", if has_workspace { "a" } else { "no" }),
        ),
        (survey.session_dirs.contains(id.as_str()), "it has no directory".into()),
        (*has_archive == is_archived, format!("it has {} archive", if *has_archive { "an" } else { "no" })),
        (*run_dirs == recorded.len(), format!("it has {run_dirs} run directories")),
    ];
    let broken = checks.into_iter().filter(|(holds, _)| !holds);
    broken.map(|(_, detail)| format!("it is {state:?}, but {detail}")).collect()
}

/// With no session and no pool there is nothing left, not even a gateway.
pub fn vacancy(survey: &Survey) -> Vec<Violation> {
    let in_docker = survey.containers.iter().chain(&survey.networks_and_volumes);
    let mut found = agreement(survey, &BTreeSet::new());
    found.extend(survey.standbys.iter().map(|id| Property::Leaks.broken(Some(id), "it is still a standby")));
    found.extend(in_docker.filter(|thing| thing.session.is_none()).map(|thing| {
        Property::Leaks.broken(None, format!("Docker still has {:.12} ({:?})", thing.id, thing.purpose))
    }));
    found
}

pub fn untouched(before: &Snapshot, after: &Snapshot) -> Option<Violation> {
    let mut paths = before.keys().chain(after.keys());
    let changed = paths.rfind(|path| before.get(*path) != after.get(*path))?;
    Some(Property::UsersFiles.broken(None, format!("{changed:?} was changed, added or removed")))
}

pub fn flat(first: Resources, last: Resources) -> Vec<Violation> {
    let figures = [
        ("bytes of memory", first.memory, last.memory, SPARE_MEMORY),
        ("tasks", first.tasks, last.tasks, SPARE_TASKS),
        ("descriptors", first.descriptors, last.descriptors, SPARE_DESCRIPTORS),
    ];
    let grown = figures.into_iter().filter(|(_, first, last, spare)| *last > first + spare);
    let detail = |(what, first, last, _)| format!("the daemon grew from {first} to {last} {what}");
    grown.map(|figure| Property::Leaks.broken(None, detail(figure))).collect()
}
