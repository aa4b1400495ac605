use std::{
    fs,
    os::unix::{
        fs::{MetadataExt, symlink},
        process::CommandExt,
    },
    sync::mpsc,
};

use berth_actors::{
    model::{Code, Lease, LeaseSource, LeaseState, SessionId, SessionRecord, SessionSpec, User},
    ports::{Directory, Found, Workspaces},
};
use futures_util::{FutureExt, future::join_all};

use super::{Fixture, git, git_command, me, snapshot, succeed, write};
use crate::workspace::{Parts, make_container_dir, remove_runs, survey};

fn record(lease: &Lease, user: User) -> SessionRecord {
    let spec = SessionSpec { agent: None, image: "host".into(), profile: "default".into(), user };
    SessionRecord::new(lease.id().clone(), spec, lease.clone(), jiff::Timestamp::UNIX_EPOCH)
}

impl Fixture {
    fn directory(&self) -> impl Directory + use<> {
        self.workspaces.directory_of(&self.id)
    }

    async fn acquire(&self) {
        self.directory().acquire(&record(&self.lease, me())).await.unwrap();
    }
}

#[tokio::test]
async fn the_containers_user_can_commit_in_a_new_workspace() {
    let fixture = Fixture::new();
    let user = if me().is_root() { User::UNPRIVILEGED } else { me() };
    fixture.directory().acquire(&record(&fixture.lease, user)).await.unwrap();
    assert_eq!(fs::metadata(fixture.state.home(&fixture.id)).unwrap().uid(), user.uid);
    for directory in fixture.state.workspaces().ancestors().take_while(|path| path.starts_with(&fixture.top))
    {
        super::set_mode(directory, 0o711);
    }
    let git = |arguments| succeed(git_command(&fixture.root, arguments).uid(user.uid).gid(user.gid));
    git("commit --allow-empty -m first");
    git("fsck --strict");
    assert_eq!(git("branch --show-current").trim(), fixture.id.branch());
}

#[tokio::test]
async fn a_half_made_root_is_replaced_but_an_active_one_never() {
    let fixture = Fixture::new();
    write(&fixture.root.join(".git/HEAD"), "re");
    write(&fixture.root.join("stray"), "");
    fixture.acquire().await;
    assert_eq!(git(&fixture.root, "status --short"), "");

    write(&fixture.root.join("work"), "precious");
    let note = fixture.workspaces.unrecorded(Vec::new()).await.unwrap().remove(0).note.unwrap();
    let error = fixture.directory().acquire(&note).await.unwrap_err();
    assert_eq!(error.code, Code::WorkspaceOwnershipViolation);
    fixture.acquire().await;
    assert!(fixture.root.join("work").exists());
}

#[tokio::test]
async fn directories_are_emptied_for_unpacking_only_if_there_is_an_archive() {
    let fixture = Fixture::new();
    fixture.acquire().await;
    let (directory, record) = (fixture.directory(), record(&fixture.lease, me()));
    directory.prepare_unpack(&record).await.unwrap_err();
    assert!(fixture.root.join(".git").exists());

    write(&fixture.state.archive(&fixture.id).join(crate::layout::ARCHIVE_FILE), "");
    assert_eq!(directory.has_archive().await, Ok(true));
    directory.prepare_unpack(&record).await.unwrap();
    assert_eq!(fs::read_dir(&fixture.root).unwrap().count(), 0);
    directory.remove_archive().await.unwrap();
    assert_eq!(directory.has_archive().await, Ok(false));
}

#[tokio::test]
async fn root_gets_no_linked_workspace_and_never_packs_less_over_an_archive() {
    let fixture = Fixture::new();
    fixture.acquire().await;
    let Fixture { state, id, lease, root, .. } = &fixture;
    assert_eq!(Parts::to_pack(state, id, lease).unwrap().iter().count(), 2);
    write(&state.archive(id).join(crate::layout::ARCHIVE_FILE), "");
    fixture.remove_root().unwrap();
    assert_eq!(Parts::to_pack(state, id, lease).err().unwrap().code, Code::WorkspaceUnavailable);

    symlink(fixture.project("project"), root).unwrap();
    for parts in [Parts::to_pack, Parts::to_unpack, Parts::to_hand_over] {
        assert_eq!(parts(state, id, lease).err().unwrap().code, Code::WorkspaceOwnershipViolation);
    }
}

#[tokio::test]
async fn concurrent_releases_remove_once_and_forgetting_leaves_nothing() {
    let fixture = Fixture::new();
    let unused = || fixture.workspaces.is_unused(&fixture.id);
    assert_eq!(unused().await, Ok(true));
    fixture.acquire().await;
    let releases = (0..50).map(|_| async { fixture.directory().release(&fixture.lease).await.unwrap() });
    assert_eq!(join_all(releases).await.concat(), [format!("remove {}", fixture.root.display())]);
    assert_eq!(unused().await, Ok(false));
    for _ in 0..2 {
        fixture.directory().forget().await.unwrap();
        assert_eq!(unused().await, Ok(true));
    }
    symlink("missing", &fixture.root).unwrap();
    assert_eq!(unused().await, Ok(false));
}

#[tokio::test]
async fn a_borrowed_directory_is_identical_afterwards() {
    let mut fixture = Fixture::new();
    let project = fixture.project("project");
    git(&project, "init");
    let before = snapshot(&project);
    fixture.lease = Lease::new(fixture.id.clone(), LeaseSource::Borrowed(survey(&project, false).unwrap()));
    fixture.acquire().await;
    assert!(!fixture.root.exists());
    assert_eq!(fixture.directory().release(&fixture.lease).await, Ok(Vec::new()));
    fixture.directory().forget().await.unwrap();
    assert_eq!(snapshot(&project), before);
}

#[tokio::test]
async fn a_call_waits_for_work_whose_caller_gave_up() {
    let fixture = Fixture::new();
    let (finish, told_to_finish) = mpsc::channel();
    let root = fixture.root.clone();
    let slow = move |_: &_| {
        told_to_finish.recv().unwrap();
        fs::create_dir(root).unwrap();
        Ok(())
    };
    assert!(fixture.workspaces.directory_of(&fixture.id).exclusively(slow).now_or_never().is_none());

    let directory = fixture.directory();
    let mut release = directory.release(&fixture.lease);
    assert!((&mut release).now_or_never().is_none());
    // Other sessions go on meanwhile.
    fixture.workspaces.directory_of(&SessionId::from_random(0)).forget().await.unwrap();
    finish.send(()).unwrap();
    assert_eq!(release.await.unwrap().len(), 1);
}

#[tokio::test]
async fn unrecorded_directories_are_found_with_what_is_known_of_them() {
    let fixture = Fixture::new();
    fixture.acquire().await;
    let [bare, torn, recorded, file] = [1, 2, 3, 4].map(|number| SessionId::from_random(number << 32));
    let base = fixture.state.workspaces();
    for name in [bare.as_str(), recorded.as_str(), "lost+found"] {
        fs::create_dir(base.join(name)).unwrap();
    }
    write(&base.join(file.as_str()), "");
    write(&fixture.state.session(&torn).join("record.json"), "{");
    let mut note = record(&fixture.lease, me());
    note.lease.state = LeaseState::Active;
    assert_eq!(
        fixture.workspaces.unrecorded(vec![recorded]).await.unwrap(),
        [
            Found { id: bare, note: None, root_owner: Some(me()), has_archive: false },
            Found { id: torn, note: None, root_owner: None, has_archive: false },
            Found { id: fixture.id.clone(), note: Some(note), root_owner: Some(me()), has_archive: false },
        ]
    );
}

#[test]
fn runs_are_removed_up_to_a_generation() {
    let Fixture { state, id, .. } = &Fixture::new();
    remove_runs(state, id, 9).unwrap();
    for generation in [1, 9, 10] {
        write(&state.run(id, generation).join("spool"), "");
    }
    remove_runs(state, id, 9).unwrap();
    assert_eq!([1, 9, 10].map(|generation| state.run(id, generation).exists()), [false, false, true]);
}

#[test]
fn a_container_dir_is_opened_up_only_for_another_user_and_never_through_a_link() {
    let fixture = Fixture::new();
    let (daemon, other) = (User { uid: 1000, gid: 1000 }, User { uid: 1001, gid: 1001 });
    let (path, link) = (fixture.top.join("private/run"), fixture.top.join("link"));
    let mode = || fs::metadata(&path).unwrap().mode() & 0o777;
    make_container_dir(&path, daemon, daemon).unwrap();
    symlink(&path, &link).unwrap();
    make_container_dir(&link, other, daemon).unwrap_err();
    assert_eq!(mode(), 0o700);
    make_container_dir(&path, other, daemon).unwrap();
    assert_eq!(mode(), 0o777);
}
