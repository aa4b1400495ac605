//! Workspaces on this host's disk.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError, Weak},
};

use async_trait::async_trait;
use berth_actors::{
    model::{
        Borrowed, Code, Generation, Lease, LeaseSource, LeaseState, Ownership, RepoConfig, Result, SessionId,
        SessionRecord, User,
    },
    ports::{BorrowRequest, Directory, Found, LeasePermit, Workspaces},
};

use super::{empty_repository, entries_named, guard, if_present, removal, session_dirs, survey, unavailable};
use crate::chaos::crash;
use crate::git::GitCaches;
use crate::layout::{ARCHIVE_FILE, StateDir};

type SharedDisk = tokio::sync::Mutex<SessionDisk>;

pub struct LocalWorkspaces {
    state: StateDir,
    daemon_user: User,
    caches: Arc<GitCaches>,
    /// A restarted actor gets the same lock as the work that its predecessor left running.
    in_use: Mutex<HashMap<SessionId, Weak<SharedDisk>>>,
}

impl LocalWorkspaces {
    pub fn new(state: StateDir, daemon_user: User, caches: Arc<GitCaches>) -> Self {
        Self { state, daemon_user, caches, in_use: Mutex::default() }
    }

    pub(super) fn directory_of(&self, id: &SessionId) -> LocalDirectory {
        let mut in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        LocalDirectory(in_use.get(id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let disk = SessionDisk {
                id: id.clone(),
                state: self.state.clone(),
                daemon_user: self.daemon_user,
                caches: self.caches.clone(),
            };
            let disk = Arc::new(SharedDisk::new(disk));
            in_use.retain(|_, disk| disk.strong_count() > 0);
            in_use.insert(id.clone(), Arc::downgrade(&disk));
            disk
        }))
    }
}

#[async_trait]
impl Workspaces for LocalWorkspaces {
    async fn survey(&self, request: BorrowRequest) -> Result<Borrowed> {
        let state = self.state.clone();
        blocking(move || survey::for_caller(&state, request)).await
    }

    async fn is_unused(&self, id: &SessionId) -> Result<bool> {
        let paths = [self.state.session(id), managed_root(&self.state, id)];
        blocking(move || Ok(examine(&paths[0])?.is_none() && examine(&paths[1])?.is_none())).await
    }

    async fn unrecorded(&self, recorded: Vec<SessionId>) -> Result<Vec<Found>> {
        let state = self.state.clone();
        blocking(move || {
            let mut ids = BTreeSet::new();
            for base in [state.sessions(), state.workspaces()] {
                let entries = entries_named::<SessionId>(&base)?.into_iter();
                let directories =
                    entries.filter(|(_, entry)| entry.file_type().is_ok_and(|kind| kind.is_dir()));
                ids.extend(directories.map(|(id, _)| id));
            }
            for id in &recorded {
                ids.remove(id);
            }
            ids.into_iter().map(|id| found(&state, id)).collect()
        })
        .await
    }

    async fn last_generation(&self, id: &SessionId) -> Result<Option<Generation>> {
        let path = generation_path(&self.state, id);
        blocking(move || {
            let text =
                if_present(fs::read_to_string(&path)).map_err(|error| unavailable("read", &path, error))?;
            Ok(text.and_then(|text| text.parse().ok()))
        })
        .await
    }

    async fn note(&self, id: &SessionId) -> Result<Option<SessionRecord>> {
        let (state, id) = (self.state.clone(), id.clone());
        blocking(move || Ok(found(&state, id)?.note)).await
    }

    fn directory(&self, permit: LeasePermit) -> Arc<dyn Directory> {
        Arc::new(self.directory_of(permit.session()))
    }
}

fn found(state: &StateDir, id: SessionId) -> Result<Found> {
    let note = fs::read(note_path(state, &id))
        .ok()
        .and_then(|json| serde_json::from_slice::<SessionRecord>(&json).ok())
        .filter(|note| note.id == id && *note.lease.id() == id);
    let root = examine(&managed_root(state, &id))?.filter(fs::Metadata::is_dir);
    Ok(Found {
        has_archive: has_archive(state, &id)?,
        id,
        note,
        root_owner: root.as_ref().map(survey::owner),
    })
}

fn has_archive(state: &StateDir, id: &SessionId) -> Result<bool> {
    Ok(examine(&state.archive(id).join(ARCHIVE_FILE))?.is_some_and(|file| file.is_file()))
}

fn examine(path: &Path) -> Result<Option<fs::Metadata>> {
    if_present(fs::symlink_metadata(path)).map_err(|error| unavailable("examine", path, error))
}

fn managed_root(state: &StateDir, id: &SessionId) -> PathBuf {
    Lease::new(id.clone(), LeaseSource::Empty).root(&state.workspaces())
}

fn generation_path(state: &StateDir, id: &SessionId) -> PathBuf {
    state.session(id).join("generation")
}

fn note_path(state: &StateDir, id: &SessionId) -> PathBuf {
    state.session(id).join("record.json")
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Code::Internal.error(format_args!("work on a directory did not finish: {error}")))?
}

pub(super) struct LocalDirectory(Arc<SharedDisk>);

impl LocalDirectory {
    /// The lock travels with the work, so it is held to the end even if the caller gives up.
    pub(super) async fn exclusively<T: Send + 'static>(
        &self,
        work: impl FnOnce(&SessionDisk) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let disk = self.0.clone().lock_owned().await;
        blocking(move || work(&disk)).await
    }

    async fn change<T: Send + 'static>(
        &self,
        what: &'static str,
        work: impl FnOnce(&SessionDisk) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.exclusively(move |disk| crash::around(format_args!("disk: {what}"), || work(disk))).await
    }
}

#[async_trait]
impl Directory for LocalDirectory {
    async fn acquire(&self, record: &SessionRecord) -> Result<()> {
        let record = record.clone();
        self.change("acquire", move |disk| disk.acquire(record)).await
    }

    async fn release(&self, lease: &Lease) -> Result<Vec<String>> {
        let lease = lease.clone();
        self.change("release", move |disk| disk.release(&lease)).await
    }

    async fn note_generation(&self, generation: Generation) -> Result<()> {
        self.change("note the generation", move |disk| {
            let path = generation_path(&disk.state, &disk.id);
            fs::write(&path, generation.to_string()).map_err(|error| unavailable("write", &path, error))
        })
        .await
    }

    async fn renew_note(&self, record: &SessionRecord) -> Result<()> {
        let record = record.clone();
        self.change("renew the note", move |disk| {
            let note = note_path(&disk.state, &disk.id);
            let draft = note.with_extension("new");
            let write =
                || fs::write(&draft, serde_json::to_vec(&record)?).and_then(|()| fs::rename(&draft, &note));
            write().map_err(|error| unavailable("write", &note, error))
        })
        .await
    }

    async fn forget(&self) -> Result<()> {
        self.change("forget", |disk| session_dirs::remove_all(&disk.state, &disk.id)).await
    }

    async fn has_archive(&self) -> Result<bool> {
        self.exclusively(|disk| has_archive(&disk.state, &disk.id)).await
    }

    async fn has_root(&self, lease: &Lease) -> Result<bool> {
        let lease = lease.clone();
        self.exclusively(move |disk| Ok(examine(&lease.root(&disk.state.workspaces()))?.is_some())).await
    }

    async fn repo_config(&self, lease: &Lease) -> Result<RepoConfig> {
        let lease = lease.clone();
        self.exclusively(move |disk| crate::config::read_repo_config(&lease.root(&disk.state.workspaces())))
            .await
    }

    async fn remove_home(&self) -> Result<()> {
        self.change("remove the home", |disk| {
            disk.remove_own(StateDir::home).and(disk.remove_own(StateDir::own_dep_cache))
        })
        .await
    }

    async fn prepare_unpack(&self, record: &SessionRecord) -> Result<()> {
        let (lease, user) = (record.lease.clone(), record.spec.user);
        self.change("prepare to unpack", move |disk| disk.prepare_unpack(&lease, user)).await
    }

    async fn remove_archive(&self) -> Result<()> {
        self.change("remove the archive", |disk| disk.remove_own(StateDir::archive)).await
    }
}

pub(super) struct SessionDisk {
    id: SessionId,
    state: StateDir,
    daemon_user: User,
    caches: Arc<GitCaches>,
}

impl SessionDisk {
    fn acquire(&self, mut record: SessionRecord) -> Result<()> {
        let Self { id, state, daemon_user, .. } = self;
        if record.lease.id() != id || record.lease.state != LeaseState::Acquiring {
            return Err(Code::WorkspaceOwnershipViolation.error(format_args!(
                "refusing to set up the workspace of session {id}: the lease is not a new one of its own"
            )));
        }
        // A restored database may still say `Acquiring` of a lease that has long held work.
        if examine(&note_path(state, id))?.is_some() {
            return Ok(());
        }
        let (runs, home, user) = (state.runs(id), state.home(id), record.spec.user);
        session_dirs::make_private_dir(&runs).map_err(|error| unavailable("create", &runs, error))?;
        session_dirs::make_container_dir(&home, user, *daemon_user)
            .map_err(|error| unavailable("create", &home, error))?;

        match record.lease.source() {
            LeaseSource::Borrowed(_) => {}
            LeaseSource::Repo(checkout) => {
                self.release(&record.lease)?;
                let (root, branch) = (record.lease.root(&state.workspaces()), id.branch());
                tokio::runtime::Handle::current()
                    .block_on(self.caches.make_clone(&root, checkout, &branch, user))?;
            }
            LeaseSource::Empty => {
                // No container has seen what an earlier attempt left.
                self.release(&record.lease)?;
                let root = record.lease.root(&state.workspaces());
                empty_repository::create(&root, &id.branch(), user)
                    .map_err(|error| unavailable("create", &root, error))?;
            }
        }

        // A session recovered from a note that said `Acquiring` would have its work replaced.
        record.lease.state = LeaseState::Active;
        let note = note_path(state, id);
        let write = || fs::write(&note, serde_json::to_vec(&record)?);
        write().map_err(|error| unavailable("write", &note, error))
    }

    fn prepare_unpack(&self, lease: &Lease, user: User) -> Result<()> {
        let Self { id, state, daemon_user, .. } = self;
        if !has_archive(state, id)? {
            return Err(Code::WorkspaceUnavailable.error(format_args!(
                "session {id} has no archive: put {ARCHIVE_FILE} back in {:?}, or remove the session",
                state.archive(id)
            )));
        }
        self.release(lease)?;
        self.remove_own(StateDir::home)?;
        let root = (lease.ownership() == Ownership::Managed).then(|| lease.root(&state.workspaces()));
        root.into_iter().chain([state.home(id)]).try_for_each(|path| {
            session_dirs::make_container_dir(&path, user, *daemon_user)
                .map_err(|error| unavailable("create", &path, error))
        })
    }

    fn remove_own(&self, part: fn(&StateDir, &SessionId) -> PathBuf) -> Result<()> {
        session_dirs::remove_under(&self.state.sessions(), &part(&self.state, &self.id))
    }

    fn release(&self, lease: &Lease) -> Result<Vec<String>> {
        if lease.ownership() == Ownership::Borrowed {
            return Ok(Vec::new());
        }
        let base = self.state.workspaces();
        let Some(root) = guard::lease_root(&self.id, lease, &base, &lease.root(&base))? else {
            return Ok(Vec::new());
        };
        removal::remove(&root)?;
        Ok(vec![format!("remove {}", root.path().display())])
    }
}
