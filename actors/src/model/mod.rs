//! Plain data that actors, the store and clients share.

mod activity;
mod error;
mod event;
mod finding;
mod ids;
mod install;
mod lease;
mod plain_json;
mod preview;
mod progress;
mod record;
mod remote;
mod repo_config;
mod stack;
mod standby;

pub use activity::{Activity, Decision, PendingRequest, Usage};
pub use error::{Code, Error, Result};
pub use event::{Event, EventKind, GapReason, Outcome, OutputStream};
pub use finding::{Finding, Health};
pub use ids::{CommitId, ContainerId, Generation, ImageId, Name, SessionId, hex};
pub use install::{FinishedInstall, InstallRecord};
pub use lease::{Borrowed, Lease, LeaseSource, LeaseState, Ownership, Packed, User};
pub use plain_json::PlainJson;
pub use preview::{Endpoint, Preview};
pub use progress::{Progress, ProgressSink};
pub use record::{
    After, Cursor, Exit, FinishedTurn, PendingTurn, Phase, PostTurn, PostTurnStage, RunningContainer,
    SessionRecord, SessionSpec, SessionState, Slot, StopCause,
};
pub use remote::{Checkout, GitRef, Remote, Submodule};
pub use repo_config::RepoConfig;
pub use stack::{Applied, StackRecord, StackState};
pub use standby::{Claimant, RepoUse, Stamp, Standby};
