//! What a standby is made of, and how to tell that it is out of date.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use super::policy::Kind;
use crate::{
    clock,
    enforcer::AwaitRoom,
    engine::{FindImage, StampHostFiles},
    model::{
        Checkout, Code, Lease, LeaseSource, RepoUse, Result, SessionRecord, SessionSpec, Stamp, Standby,
    },
    ports::HostFiles,
    repos::{self, StampRefs},
    settings::{HOST_IMAGE, Profile},
    world::World,
};

/// Long enough for the first sample after a start.
const ROOM_WITHIN: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Recipe {
    Empty { profile: String },
    Repo(RepoUse),
}

impl Recipe {
    /// A borrowed directory has none, since a container's mounts can't be changed.
    pub fn of(profile: &str, source: &LeaseSource, submodules: bool) -> Option<Self> {
        let profile = profile.into();
        match source {
            LeaseSource::Empty => Some(Self::Empty { profile }),
            LeaseSource::Repo(checkout) => Some(Self::Repo(RepoUse {
                profile,
                checkout: checkout.clone(),
                submodules,
                at: clock::now(),
            })),
            LeaseSource::Borrowed(_) => None,
        }
    }

    pub(super) fn profile(&self) -> &str {
        match self {
            Self::Empty { profile } | Self::Repo(RepoUse { profile, .. }) => profile,
        }
    }

    pub(super) fn repo_use(&self) -> Option<&RepoUse> {
        match self {
            Self::Empty { .. } => None,
            Self::Repo(used) => Some(used),
        }
    }

    pub(super) fn checkout(&self) -> Option<&Checkout> {
        self.repo_use().map(|used| &used.checkout)
    }

    pub(super) fn kind(&self) -> Kind {
        Kind { profile: self.profile().into(), repo: self.checkout().map(|checkout| checkout.remote.clone()) }
    }

    fn source(&self) -> LeaseSource {
        self.checkout().cloned().map_or(LeaseSource::Empty, LeaseSource::Repo)
    }

    /// Covers all that a session made now would get, but for what its image's name means. That would take
    /// a call to Docker, so the pool follows Docker's events instead.
    pub async fn stamp(&self, world: &World) -> Result<Stamp> {
        let settings = world.settings();
        let profile = settings.profile(self.profile())?;
        let mut digest = DefaultHasher::new();
        format!("{:?}", Profile { warm: None, ..profile.clone() }).hash(&mut digest);
        settings.memory_for(profile, &world.host).hash(&mut digest);
        let files = HostFiles {
            paths: profile.mounts.iter().chain(&profile.credentials).cloned().collect(),
            programs: (profile.image == HOST_IMAGE).then(|| settings.programs(None)),
        };
        if files != HostFiles::default() {
            world.engine.insist(StampHostFiles { files }).await?.hash(&mut digest);
        }
        if let Some(Checkout { remote, commit, submodules, reference: _ }) = self.checkout() {
            // A clone has the other branches and the tags too, and the session may not be able to fetch.
            let refs = world.repos.insist(StampRefs { remote: remote.clone() }).await?;
            (refs, commit, format!("{submodules:?}")).hash(&mut digest);
        }
        Ok(Stamp(digest.finish()))
    }

    /// The same with the remote's latest. Only its lender can bring that of a lent repository.
    pub(super) async fn prefetched(&self, world: &World) -> Result<Self> {
        let Some(used) = self.repo_use().filter(|used| !used.checkout.remote.is_lent()) else {
            return Ok(self.clone());
        };
        crate::disk::admit(world).await?;
        let request = repos::Request::again(used, world.host.daemon_user);
        let keep = async |checkout| Ok(Self::Repo(RepoUse { checkout, ..used.clone() }));
        repos::with_checkout(&world.repos, request, keep).await
    }

    /// The record of a new standby, if one may be made.
    pub(super) async fn prepare(&self, world: &World, daemon: u64) -> Result<SessionRecord> {
        let no_room = |_| Code::LimitExceeded.error("memory is short; see `berth send /enforcer view`");
        tokio::time::timeout(ROOM_WITHIN, world.enforcer.insist(AwaitRoom {})).await.map_err(no_room)??;
        crate::disk::admit(world).await?;
        // Before it is made, so that a change from here on makes the standby look outdated.
        let standby = Some(Standby { daemon, stamp: self.stamp(world).await? });
        let image = world.settings().profile(self.profile())?.image.clone();
        let user = world.host.managed_user();
        let found = world.engine.insist(FindImage { name: image.clone(), user }).await?;
        if found.is_none() && image != HOST_IMAGE {
            return Err(Code::UnknownImage
                .error(format_args!("the image {image} is not here yet; the first session pulls it")));
        }
        let id = world.unused_id().await?;
        // With no agent of its own, its container gets every agent's program.
        let spec = SessionSpec { agent: None, image, profile: self.profile().into(), user };
        let blank = SessionRecord::new(id.clone(), spec, Lease::new(id, self.source()), clock::now());
        Ok(SessionRecord { standby, ..blank })
    }
}
