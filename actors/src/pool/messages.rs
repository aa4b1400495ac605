use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::{Recipe, Stage};
use crate::{
    model::{Claimant, CommitId, SessionId, SessionRecord, Stamp, StopCause},
    runtime::{Done, PATIENT, message, public_message},
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StandbyView {
    /// Its actor is `/pool/<id>`, and it keeps the id when it is claimed.
    pub id: SessionId,
    pub profile: String,
    pub repo: Option<String>,
    pub stage: Stage,
    #[schemars(with = "String")]
    pub since: Timestamp,
}

/// One kind of standby that the pool keeps.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KindView {
    pub profile: String,
    /// Null for empty sessions.
    pub repo: Option<String>,
    pub commit: Option<CommitId>,
    pub warm: usize,
    pub ready: usize,
    /// What last went wrong in keeping them.
    pub problem: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PoolView {
    pub kinds: Vec<KindView>,
    pub standbys: Vec<StandbyView>,
    /// The opens that got a standby, and those that found none, since this actor started.
    pub hits: u64,
    pub misses: u64,
}

public_message! {
    /// Say what the pool wants, what it has, and what is in its way.
    "show" Show {} -> PoolView
}

public_message! {
    /// List the standbys, oldest first.
    "ls" ListStandbys {} -> Vec<StandbyView>
}

public_message! {
    /// Set how many standbys to keep of each kind, until the daemon stops. Kinds that kept failing get
    /// another try.
    "resize" Resize {
        /// Up to 64. If not given, the config's figure applies again.
        #[schemars(example = 3)]
        warm: Option<usize>,
        /// Every profile, if not given.
        profile: Option<String>,
    } -> PoolView
}

public_message! {
    /// Begin to prefetch now, and to replace the standbys that turn out to be outdated.
    "refresh" Refresh {} -> Done
}

public_message! {
    /// Remove a standby, and reply true once it is gone. False means that it is not the pool's, as when it
    /// was claimed.
    "retire" Retire {
        #[schemars(example = &"0123456789ab")]
        id: SessionId,
    } -> bool, within Duration::from_secs(300)
}

message! {
    /// Makes a standby the claimant's session. With no standby, or on any error, the caller starts cold.
    #[derive(Clone)]
    pub(crate) Claim { recipe: Recipe, stamp: Stamp, claimant: Claimant } -> Option<Claimed>, within PATIENT
}

pub(crate) struct Claimed {
    pub record: Arc<SessionRecord>,
    /// Whether there is nothing left for its opener to wait for.
    pub is_ready: bool,
}

message! {
    /// Makes no more standbys, and replies once the last is gone or has failed to go.
    #[derive(Clone)]
    pub Close {} -> (), within Duration::from_secs(10)
}

message! {
    /// Keeps no repository warm, and prefetches none, until it is next used.
    #[derive(Clone)]
    pub(crate) ForgetRepos {} -> ()
}

message! {
    /// A session is getting a container. No warming begins until the other end of `ended` is dropped.
    pub(crate) ColdStart { ended: oneshot::Receiver<()> } -> ()
}

message! { pub(crate) ImagesChanged {} -> () }
message! { pub(crate) StandbyStopped { id: SessionId, cause: StopCause } -> () }
