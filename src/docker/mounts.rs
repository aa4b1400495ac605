//! What a container sees of the host.
//!
//! Docker follows links in a mount's source as root, and creates a missing target. Neither may happen in a
//! borrowed directory, which can have changed in any way since it was surveyed.

use std::{
    io,
    path::{Component, Path, PathBuf},
};

use berth_actors::{
    chore::Chore,
    model::{Borrowed, Code, Lease, Result, SessionId},
    network::Network,
    ports::ContainerSpec,
    settings::HOST_IMAGE,
};
use bollard::models::{Mount, MountType};

use super::{
    Setup, blueprint,
    host_agent::{self, Search},
    host_image::HostLayout,
};
use crate::{chores, gateway::Files, layout::inside, workspace::Parts};

#[derive(Default)]
pub struct Mounts {
    pub list: Vec<Mount>,
    /// Paths in the container that the worker must find to be its user's own.
    pub owned: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    ReadOnly,
    ReadWrite,
}

#[derive(PartialEq)]
enum Presence {
    There,
    Gone,
    /// The daemon may not look, so only the worker can check it.
    Hidden,
}

impl Mounts {
    pub fn plan(setup: &Setup, session: &SessionId, spec: &ContainerSpec) -> Result<Self> {
        use Access::*;
        let state = &setup.state;
        let mut mounts = Self::default();
        mounts.bind(&setup.worker_binary, inside::BINARY, ReadOnly)?;
        mounts.bind(&state.run(session, spec.generation), inside::RUN, ReadWrite)?;
        mounts.bind(&state.home(session), inside::HOME, ReadWrite)?;
        mounts.bind(&state.dep_cache(&spec.lease, &spec.profile, spec.user), inside::DEP_CACHE, ReadWrite)?;
        mounts.bind(&spec.lease.root(&state.workspaces()), inside::WORKSPACE, ReadWrite)?;
        if let Some(borrowed) = spec.lease.borrowed() {
            mounts.guard(borrowed)?;
            host_agent::remember_borrowed(&state.borrowed(), &borrowed.root)
                .map_err(|error| blueprint::unwritable(&state.borrowed(), error))?;
        }
        if let Some(path) = spec.mounts.iter().chain(&spec.credentials).find(|path| shows_state(setup, path))
        {
            return Err(Code::ContainerRefused.error(format_args!(
                "can't mount {path:?}, because it holds Berth's own state and control socket: mount only the \
                 directories in it that the agent needs"
            )));
        }
        if let Network::Allow(_) = spec.network {
            mounts.bind(&Files::of(state).socket_dir(), inside::GATEWAY, ReadOnly)?;
            mounts.bind(&Files::of(state).pass(session), inside::PASS, ReadOnly)?;
        }
        for path in &spec.mounts {
            mounts.mirror(path, ReadOnly, "take it out of the profile's mounts")?;
        }
        if let Some(directory) = &spec.credentials {
            if presence(directory).is_ok_and(|found| found == Presence::Gone) {
                return Err(Code::ContainerRefused.error(format_args!(
                    "the profile's credentials directory {directory:?} does not exist: create it, or correct the path"
                )));
            }
            mounts.bind(directory, inside::CREDENTIALS, ReadOnly)?;
        }
        mounts.bind(&state.hosts(), "/etc/hosts", ReadOnly)?;
        if spec.image_name == HOST_IMAGE {
            mounts.share_host()?;
            for program in &spec.programs {
                mounts.add_agent(setup, program)?;
            }
        }
        Ok(mounts)
    }

    /// What a helper sees. It can write only to what its chore is meant to change.
    pub fn for_chore(setup: &Setup, session: &SessionId, lease: &Lease, chore: &Chore) -> Result<Self> {
        use Access::*;
        let state = &setup.state;
        let mut mounts = Self::default();
        mounts.bind(&setup.worker_binary, inside::BINARY, ReadOnly)?;
        match (chore, lease.borrowed()) {
            (Chore::Pack, _) => {
                mounts.parts(&Parts::to_pack(state, session, lease)?, ReadOnly)?;
                mounts.bind(&state.archive(session), inside::ARCHIVE, ReadWrite)?;
            }
            (Chore::Unpack, _) => {
                mounts.parts(&Parts::to_unpack(state, session, lease)?, ReadWrite)?;
                mounts.bind(&state.archive(session), inside::ARCHIVE, ReadOnly)?;
            }
            (Chore::HandOver { .. }, _) => {
                mounts.parts(&Parts::to_hand_over(state, session, lease)?, ReadWrite)?
            }
            (_, Some(borrowed)) => {
                mounts.bind(&borrowed.root, inside::WORKSPACE, ReadOnly)?;
                mounts.guard(&Borrowed { writable_git: false, ..borrowed.clone() })?;
            }
            (_, None) => {
                let root = lease.root(&state.workspaces());
                if !root.symlink_metadata().is_ok_and(|root| root.is_dir()) {
                    return Err(Code::WorkspaceUnavailable.error(format_args!(
                        "the workspace {root:?} is gone, or no longer a directory: put it back, or remove the session"
                    )));
                }
                let access = if matches!(chore, Chore::Commit { .. }) { ReadWrite } else { ReadOnly };
                mounts.bind(&root, inside::WORKSPACE, access)?;
            }
        }
        // Git's own config and ignore file are there. Without them a helper would commit what a turn didn't.
        let home = state.home(session);
        if !chores::needs_root(chore) && home.is_dir() {
            mounts.bind(&home, inside::HOME, ReadOnly)?;
        }
        mounts.share_host()?;
        Ok(mounts)
    }

    pub fn add_scratch(&mut self, scratch: &Path) -> Result<()> {
        self.bind(scratch, inside::RUN, Access::ReadWrite)
    }

    fn parts(&mut self, parts: &Parts, access: Access) -> Result<()> {
        parts.iter().try_for_each(|(name, path)| self.bind(path, Path::new(inside::PARTS).join(name), access))
    }

    fn share_host(&mut self) -> Result<()> {
        let shares = HostLayout::survey(Path::new("/")).shares;
        shares.iter().try_for_each(|share| self.bind(&share.source, &share.target, Access::ReadOnly))
    }

    pub fn of_gateway(setup: &Setup) -> Result<Self> {
        let (mut mounts, files) = (Self::default(), Files::of(&setup.state));
        mounts.bind(&setup.worker_binary, inside::BINARY, Access::ReadOnly)?;
        mounts.bind(&files.socket_dir(), inside::GATEWAY, Access::ReadWrite)?;
        mounts.bind(&files.policy_dir(), inside::GATEWAY_POLICY, Access::ReadOnly)?;
        Ok(mounts)
    }

    pub fn of_binary(setup: &Setup) -> Result<Self> {
        let mut mounts = Self::default();
        mounts.bind(&setup.worker_binary, inside::BINARY, Access::ReadOnly)?;
        Ok(mounts)
    }

    pub fn of_relay(setup: &Setup, session: &SessionId, run: &Path, has_gateway: bool) -> Result<Self> {
        let (mut mounts, files) = (Self::of_binary(setup)?, Files::of(&setup.state));
        mounts.bind(run, inside::RUN, Access::ReadWrite)?;
        if has_gateway {
            mounts.bind(&files.socket_dir(), inside::GATEWAY, Access::ReadOnly)?;
            mounts.bind(&files.pass(session), inside::PASS, Access::ReadOnly)?;
        }
        Ok(mounts)
    }

    /// One that the host lacks is no error here: the container may have it, or else its turn says so.
    fn add_agent(&mut self, setup: &Setup, program: &str) -> Result<()> {
        let search = Search::of_daemon(host_agent::borrowed_roots(&setup.state.borrowed()));
        let Some(install) = search.install(program) else { return Ok(()) };
        if install.parts.iter().any(|part| is_reserved(part) || shows_state(setup, part)) {
            return Ok(());
        }
        for part in &install.parts {
            if !self.shows(part) {
                self.bind(part, part, Access::ReadOnly)?;
            }
        }
        // A name is joined to the directory, and an absolute path replaces it.
        let place = Path::new(inside::AGENTS).join(program);
        if !self.shows(&place) && !is_reserved(&place) {
            let launcher = install.write_launcher(&setup.state.launchers()).map_err(|error| {
                Code::WorkspaceUnavailable.error(format_args!(
                    "can't write a launcher for {program:?}: {error}; check the state directory's free space"
                ))
            })?;
            self.bind(&launcher, place, Access::ReadOnly)?;
        }
        Ok(())
    }

    /// Whether the path is in a mount already, or in one of the links that the image has into `/usr`.
    fn shows(&self, path: &Path) -> bool {
        let targets = self.list.iter().filter_map(|mount| mount.target.as_deref());
        let mut places = targets.filter(|&target| target != inside::HOME).chain(["/bin", "/sbin", "/lib"]);
        places.any(|place| path.starts_with(place))
    }

    fn guard(&mut self, borrowed: &Borrowed) -> Result<()> {
        if presence(&borrowed.root)? == Presence::Gone {
            return Err(Code::ContainerRefused.error(format_args!(
                "the session's directory {:?} is gone: put it back, or remove the session",
                borrowed.root
            )));
        }
        self.owned.push(inside::WORKSPACE.into());

        if borrowed.has_git && !borrowed.writable_git {
            let (source, target) = (borrowed.root.join(".git"), Path::new(inside::WORKSPACE).join(".git"));
            let presence = presence(&source)?;
            if presence != Presence::Gone {
                self.bind(&source, &target, Access::ReadOnly)?;
            }
            if presence == Presence::Hidden {
                self.owned.push(target);
            }
        }

        let access = if borrowed.writable_git { Access::ReadWrite } else { Access::ReadOnly };
        for directory in &borrowed.outside_git {
            if presence(directory)? != Presence::Gone {
                self.mirror(directory, access, "borrow the main repository instead, or move it")?;
                self.owned.push(directory.clone());
            }
        }
        Ok(())
    }

    /// Shows a host path at the same place.
    fn mirror(&mut self, path: &Path, access: Access, fix: &str) -> Result<()> {
        let plain = path.is_absolute() && !path.components().any(|part| part == Component::ParentDir);
        let problem = if !plain {
            "it is not an absolute path without `..`"
        } else if is_reserved(path) {
            "Berth uses that place in the container"
        } else {
            return self.bind(path, path, access);
        };
        Err(Code::ContainerRefused.error(format_args!("can't mount {path:?}, because {problem}: {fix}")))
    }

    /// The first mount at a target wins, since Docker refuses a second.
    fn bind(&mut self, source: &Path, target: impl AsRef<Path>, access: Access) -> Result<()> {
        let target = target.as_ref();
        if !self.list.iter().any(|mount| mount.target.as_deref().map(Path::new) == Some(target)) {
            self.list.push(Mount {
                typ: Some(MountType::BIND),
                source: Some(text(source)?),
                target: Some(text(target)?),
                read_only: Some(access == Access::ReadOnly),
                ..Default::default()
            });
        }
        Ok(())
    }
}

pub fn refuse_volumes_in_workspace(image: &str, volumes: &[String]) -> Result<()> {
    let workspace = Path::new(inside::WORKSPACE);
    let mut targets = volumes.iter().map(|volume| Path::new("/").join(volume));
    match targets.find(|target| target.starts_with(workspace) && target != workspace) {
        Some(target) => Err(Code::ContainerRefused.error(format_args!(
            "the image {image:?} declares the volume {target:?}, which Docker would create in your directory: \
             use an image without it"
        ))),
        None => Ok(()),
    }
}

fn shows_state(setup: &Setup, path: &Path) -> bool {
    path.canonicalize().is_ok_and(|real| setup.state.path().starts_with(real))
}

fn is_reserved(path: &Path) -> bool {
    [inside::WORKSPACE, inside::BINARY, inside::RUN, inside::GATEWAY, inside::PASS, inside::DEP_CACHE]
        .iter()
        .any(|ours| path.starts_with(ours))
        || Path::new(inside::RUN).starts_with(path)
        || path == Path::new(inside::HOME)
}

/// Of a path that had no link in it when it was surveyed.
fn presence(path: &Path) -> Result<Presence> {
    match path.canonicalize() {
        Ok(real) if real == path => Ok(Presence::There),
        Err(error) if !path.is_symlink() => match error.kind() {
            io::ErrorKind::NotFound => Ok(Presence::Gone),
            io::ErrorKind::PermissionDenied => Ok(Presence::Hidden),
            _ => Err(Code::ContainerRefused
                .error(format_args!("can't mount {path:?}: {error}; put it back as it was, or open a new session"))),
        },
        _ => Err(Code::ContainerRefused.error(format_args!(
            "{path:?} now leads through a symlink, which Berth won't mount: put it back as it was, or open a new \
             session"
        ))),
    }
}

fn text(path: &Path) -> Result<String> {
    path.to_str().map(str::to_owned).ok_or_else(|| {
        Code::ContainerRefused
            .error(format_args!("Docker can't mount {path:?}, whose name is not UTF-8: rename it"))
    })
}

#[cfg(test)]
pub(super) mod tests {
    use std::{fs, os::unix::fs::symlink};

    use berth_actors::model::{ImageId, Lease, LeaseSource, User};

    use super::*;
    use crate::layout::StateDir;

    pub struct Fixture {
        pub setup: Setup,
        pub spec: ContainerSpec,
        borrowed: Borrowed,
        _directory: tempfile::TempDir,
    }

    impl Fixture {
        /// A linked worktree with an awkward name.
        pub fn borrowing() -> Self {
            let directory = tempfile::tempdir().unwrap();
            let base = directory.path().canonicalize().unwrap();
            let (root, outside) = (base.join("a b:c,d"), base.join("main.git"));
            fs::create_dir(&root).unwrap();
            fs::create_dir(&outside).unwrap();
            fs::create_dir(base.join("state")).unwrap();
            fs::write(root.join(".git"), "gitdir: ../main.git").unwrap();
            let user = User { uid: 1000, gid: 100 };
            let borrowed = Borrowed {
                root,
                owner: user,
                has_git: true,
                outside_git: vec![outside],
                writable_git: false,
            };
            let setup = Setup {
                state: StateDir::new(base.join("state")),
                install: "0123456789abcdef".into(),
                build: "build".into(),
                worker_binary: base.join("berth"),
                daemon_user: user,
            };
            let spec = ContainerSpec {
                generation: 2,
                image_name: "debian".into(),
                image: ImageId("sha256:1".into()),
                user,
                lease: lease(&borrowed),
                memory: 1 << 30,
                profile: "default".into(),
                network: Network::None,
                stack: None,
                mounts: Vec::new(),
                credentials: None,
                programs: Vec::new(),
            };
            Self { setup, spec, borrowed, _directory: directory }
        }

        fn plan(&self) -> Result<Mounts> {
            Mounts::plan(&self.setup, self.spec.lease.id(), &self.spec)
        }

        fn read_only(&self, target: impl AsRef<Path>) -> Option<bool> {
            let mounts = self.plan().unwrap().list;
            mounts.into_iter().find(|mount| mount.target.as_deref() == target.as_ref().to_str())?.read_only
        }
    }

    fn lease(borrowed: &Borrowed) -> Lease {
        Lease::new(SessionId::from_random(1), LeaseSource::Borrowed(borrowed.clone()))
    }

    #[test]
    fn borrowed_git_directories_are_read_only_unless_the_user_opts_in() {
        let mut fixture = Fixture::borrowing();
        let outside = fixture.borrowed.outside_git[0].clone();
        assert_eq!(fixture.read_only("/workspace"), Some(false));
        assert_eq!(fixture.read_only("/workspace/.git"), Some(true));
        assert_eq!(fixture.read_only(&outside), Some(true));
        assert_eq!(fixture.plan().unwrap().owned, ["/workspace".into(), outside.clone()]);

        fixture.spec.lease = lease(&Borrowed { writable_git: true, ..fixture.borrowed.clone() });
        assert_eq!(fixture.read_only("/workspace/.git"), None);
        assert_eq!(fixture.read_only(&outside), Some(false));
    }

    #[test]
    fn a_helper_never_writes_to_a_borrowed_directory_and_root_never_sees_it() {
        let Fixture { setup, borrowed, .. } = &Fixture::borrowing();
        let lease = lease(&Borrowed { writable_git: true, ..borrowed.clone() });
        fs::create_dir_all(setup.state.home(lease.id())).unwrap();
        let plan = |chore| Mounts::for_chore(setup, lease.id(), &lease, &chore).unwrap().list;
        let shows = |mounts: &[Mount], path: &Path| {
            mounts.iter().any(|mount| mount.source.as_deref() == path.to_str())
        };

        let commit = plan(Chore::Commit { message: String::new(), turn: None, identity: Default::default() });
        assert!(shows(&commit, &borrowed.root) && shows(&commit, &borrowed.outside_git[0]));
        assert!(commit.iter().all(|mount| mount.read_only == Some(true)));
        for mounts in [plan(Chore::Pack), plan(Chore::HandOver { owner: User::ROOT })] {
            assert!(shows(&mounts, &setup.state.home(lease.id())) && !shows(&mounts, &borrowed.root));
        }
    }

    #[test]
    fn a_vanished_git_is_left_out_and_a_linked_one_is_refused() {
        let fixture = Fixture::borrowing();
        let git = fixture.borrowed.root.join(".git");
        fs::remove_file(&git).unwrap();
        assert_eq!(fixture.read_only("/workspace/.git"), None);

        for target in ["../main.git", "nowhere"] {
            symlink(target, &git).unwrap();
            assert!(fixture.plan().err().unwrap().message.contains("symlink"), "{target}");
            fs::remove_file(&git).unwrap();
        }
    }

    #[test]
    fn nothing_may_make_docker_create_a_mount_point_in_the_workspace() {
        let mut fixture = Fixture::borrowing();
        for path in ["/workspace/tools", "/opt/../workspace/tools", "tools", "/", "/.berth", "/home/berth"] {
            fixture.spec.mounts = vec![path.into()];
            assert_eq!(fixture.plan().err().unwrap().code, Code::ContainerRefused, "{path}");
        }
        assert!(refuse_volumes_in_workspace("i", &["/workspace/node_modules".into()]).is_err());
        assert!(refuse_volumes_in_workspace("i", &["/workspace/".into(), "/workspaces/a".into()]).is_ok());
    }

    #[test]
    fn only_the_host_image_shows_the_hosts_programs_and_only_once() {
        let mut fixture = Fixture::borrowing();
        assert_eq!(fixture.read_only("/usr"), None);
        fixture.spec.image_name = HOST_IMAGE.into();
        assert_eq!(fixture.read_only("/usr"), Some(true));

        let count = fixture.plan().unwrap().list.len();
        fixture.spec.mounts = vec!["/usr/".into()];
        assert_eq!(fixture.plan().unwrap().list.len(), count);
    }
}
