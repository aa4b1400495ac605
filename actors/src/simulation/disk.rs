//! Sessions' directories, and the chores that are done in them.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;

use super::{
    absent::not_simulated,
    audit::Property,
    faults::Flaw,
    world::{Handle, Link, Port, State},
};
use crate::{
    chore::{Chore, Report},
    model::{Borrowed, Code, Generation, Lease, RepoConfig, Result, SessionId, SessionRecord},
    ports::{BorrowRequest, Directory, Found, LeasePermit, Workspaces},
    protocol::WorkerEvent,
};

/// What is kept for a session beside its workspace.
#[derive(Default)]
pub struct Home {
    note: Option<SessionRecord>,
    generation: Option<Generation>,
    pub archive: Option<Vec<String>>,
    pub spools: BTreeMap<Generation, Vec<WorkerEvent>>,
}

impl State {
    fn home(&mut self, id: &SessionId) -> Result<&mut Home> {
        self.homes.get_mut(id).ok_or_else(|| Code::WorkspaceUnavailable.error("there is no home"))
    }

    fn archive(&self, id: &SessionId) -> Result<Vec<String>> {
        let archive = self.homes.get(id).and_then(|home| home.archive.clone());
        archive.ok_or_else(|| Code::WorkspaceUnavailable.error("there is no archive"))
    }

    pub fn do_chore(&mut self, id: &SessionId, chore: &Chore) -> Result<Report> {
        let work = self.workspaces.get(id).cloned();
        let work = work.ok_or_else(|| Code::WorkspaceUnavailable.error("there is no workspace"))?;
        match chore {
            Chore::Commit { turn: Some(turn), .. } => {
                return Ok(Report::Committed {
                    commit: format!("{turn:040x}").parse()?,
                    summary: String::new(),
                });
            }
            Chore::FindUnsaved { .. } => return Ok(Report::Unsaved { findings: work }),
            Chore::Pack if self.flaw == Some(Flaw::ArchiveIsEmpty) => {
                self.home(id)?.archive = Some(Vec::new())
            }
            Chore::Pack => self.home(id)?.archive = Some(work),
            Chore::Unpack => drop(self.workspaces.insert(id.clone(), self.archive(id)?)),
            _ => not_simulated(),
        }
        Ok(Report::Done)
    }

    fn remove_workspace(&mut self, id: &SessionId) -> Vec<String> {
        if self.containers.get(id).is_some_and(|container| container.worker.is_some()) {
            self.violate(
                Property::Work,
                format_args!("the workspace of {id} was removed under its container"),
            );
        }
        self.workspaces.remove(id).map(|_| "remove the workspace".into()).into_iter().collect()
    }
}

#[async_trait]
impl Workspaces for Link {
    async fn survey(&self, _: BorrowRequest) -> Result<Borrowed> {
        not_simulated()
    }

    async fn is_unused(&self, id: &SessionId) -> Result<bool> {
        self.handle(id).on_disk("is unused", |state, id| Ok(!state.homes.contains_key(id))).await
    }

    async fn unrecorded(&self, recorded: Vec<SessionId>) -> Result<Vec<Found>> {
        let list = |state: &mut State| {
            let unrecorded = state.homes.iter().filter(|(id, _)| !recorded.contains(id));
            let found = unrecorded.map(|(id, home)| Found {
                id: id.clone(),
                note: home.note.clone(),
                root_owner: None,
                has_archive: home.archive.is_some(),
            });
            Ok(found.collect())
        };
        self.ask(Port::Disk, "list the directories".into(), list).await
    }

    async fn last_generation(&self, id: &SessionId) -> Result<Option<Generation>> {
        let read =
            |state: &mut State, id: &SessionId| Ok(state.homes.get(id).and_then(|home| home.generation));
        self.handle(id).on_disk("read its generation", read).await
    }

    async fn note(&self, id: &SessionId) -> Result<Option<SessionRecord>> {
        let read =
            |state: &mut State, id: &SessionId| Ok(state.homes.get(id).and_then(|home| home.note.clone()));
        self.handle(id).on_disk("read its note", read).await
    }

    fn directory(&self, permit: LeasePermit) -> Arc<dyn Directory> {
        self.handle(permit.session())
    }
}

impl Handle {
    pub async fn on_disk<T>(
        &self,
        what: &str,
        effect: impl FnOnce(&mut State, &SessionId) -> Result<T>,
    ) -> Result<T> {
        self.link.ask(Port::Disk, format!("{} {what}", self.id), |state| effect(state, &self.id)).await
    }
}

#[async_trait]
impl Directory for Handle {
    async fn acquire(&self, record: &SessionRecord) -> Result<()> {
        self.on_disk("acquire", |state, id| {
            if state.homes.entry(id.clone()).or_default().note.is_none() {
                state.workspaces.insert(id.clone(), Vec::new());
                state.home(id)?.note = Some(record.clone());
            }
            Ok(())
        })
        .await
    }

    async fn release(&self, _: &Lease) -> Result<Vec<String>> {
        self.on_disk("release", |state, id| Ok(state.remove_workspace(id))).await
    }

    async fn note_generation(&self, generation: Generation) -> Result<()> {
        self.on_disk("note its generation", |state, id| {
            state.home(id).map(|home| home.generation = Some(generation))
        })
        .await
    }

    async fn renew_note(&self, record: &SessionRecord) -> Result<()> {
        self.on_disk("renew its note", |state, id| {
            state.home(id).map(|home| home.note = Some(record.clone()))
        })
        .await
    }

    async fn forget(&self) -> Result<()> {
        self.on_disk("remove all its files", |state, id| {
            if state.flaw != Some(Flaw::HomeStays) {
                state.homes.remove(id);
            }
            Ok(())
        })
        .await
    }

    async fn has_archive(&self) -> Result<bool> {
        self.on_disk("has an archive?", |state, id| Ok(state.archive(id).is_ok())).await
    }

    async fn has_root(&self, _: &Lease) -> Result<bool> {
        self.on_disk("has a workspace?", |state, id| Ok(state.workspaces.contains_key(id))).await
    }

    async fn repo_config(&self, _: &Lease) -> Result<RepoConfig> {
        Ok(RepoConfig::default())
    }

    async fn remove_home(&self) -> Result<()> {
        self.on_disk("remove its home", |_, _| Ok(())).await
    }

    async fn prepare_unpack(&self, _: &SessionRecord) -> Result<()> {
        self.on_disk("prepare to unpack", |state, id| {
            state.archive(id)?;
            state.remove_workspace(id);
            state.workspaces.insert(id.clone(), Vec::new());
            Ok(())
        })
        .await
    }

    async fn remove_archive(&self) -> Result<()> {
        self.on_disk("remove its archive", |state, id| {
            state.homes.get_mut(id).into_iter().for_each(|home| home.archive = None);
            Ok(())
        })
        .await
    }
}
