//! What a client, Docker and the disk show of a whole installation.

use std::{collections::BTreeSet, fs, io, path::Path};

use anyhow::Result;
use berth_actors::{
    model::{Ownership, SessionId, SessionState},
    pool,
    session::SessionView,
    sessions,
};

use super::rig::Rig;
use crate::{docker::Labelled, gateway, layout::ARCHIVE_FILE};

#[derive(Debug, Clone, Default)]
pub struct Survey {
    pub sessions: Vec<Listed>,
    pub standbys: BTreeSet<SessionId>,
    pub containers: Vec<Labelled>,
    pub networks_and_volumes: Vec<Labelled>,
    /// The names in each of the directories that have an entry for each session.
    pub workspaces: BTreeSet<String>,
    pub session_dirs: BTreeSet<String>,
    pub passes: BTreeSet<String>,
}

#[derive(Debug, Clone)]
pub struct Listed {
    pub id: SessionId,
    pub state: SessionState,
    pub ownership: Ownership,
    pub container: Option<String>,
    pub has_archive: bool,
    /// Each holds one container's socket and spool.
    pub run_dirs: usize,
}

fn names_in(directory: &Path) -> io::Result<BTreeSet<String>> {
    match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(BTreeSet::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect(),
    }
}

impl Survey {
    pub async fn take(rig: &Rig) -> Result<Self> {
        let state = &rig.state;
        let listed = |view: SessionView| {
            io::Result::Ok(Listed {
                state: view.state,
                ownership: view.lease.ownership,
                container: view.container.map(|container| container.id.0),
                has_archive: state.archive(&view.id).join(ARCHIVE_FILE).exists(),
                run_dirs: names_in(&state.runs(&view.id))?.len(),
                id: view.id,
            })
        };
        let views = rig.api.ask(sessions::PATH, &sessions::List { states: Vec::new() }).await?;
        let standbys = rig.api.ask(pool::PATH, &pool::ListStandbys {}).await?;
        Ok(Self {
            sessions: views.into_iter().map(listed).collect::<io::Result<_>>()?,
            standbys: standbys.into_iter().map(|standby| standby.id).collect(),
            containers: rig.containers().await?,
            networks_and_volumes: rig.networks_and_volumes().await?.concat(),
            workspaces: names_in(&state.workspaces())?,
            session_dirs: names_in(&state.sessions())?,
            passes: names_in(&gateway::Files::of(state).passes())?,
        })
    }
}
