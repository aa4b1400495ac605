use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Gauge, Pick, Report, Share};
use crate::{
    limits,
    model::{Code, Result, SessionId},
    runtime::{PATIENT, message, public_message},
    size::Size,
};

public_message! {
    /// Report usage against the line, and for each session, as of the last sample.
    "view" View {} -> EnforcerView
}

public_message! {
    /// Take a sample now, and reply once whatever it calls for has been reclaimed.
    "sample" SampleNow {} -> EnforcerView, within PATIENT
}

public_message! {
    /// Change the memory budget until the config is read again, and then do as `sample` does.
    "budget" SetBudget {
        /// Such as "24g", or a number of bytes. The config's memory_budget, if not given.
        #[schemars(example = &"24g")]
        size: Option<Budget>,
    } -> EnforcerView, within PATIENT
}

public_message! {
    /// Say what a pass would reclaim now and why, and what keeps the rest. Nothing is reclaimed.
    "plan" Plan {
        /// Suppose this budget, such as "24g".
        budget: Option<Budget>,
    } -> Report
}

message! {
    /// Refuses a new session if memory is over the line and nothing can be reclaimed.
    #[derive(Clone)]
    pub Admit {} -> ()
}

message! {
    /// Answered once there is room for a standby.
    #[derive(Clone)]
    pub AwaitRoom {} -> (), within PATIENT
}

message! {
    /// A session has finished a turn and all that follows it, so it may now be a candidate.
    pub TurnEnded {} -> ()
}

message! { pub Took { pick: Pick } -> () }

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a size like \"24g\", or a number of bytes")]
pub enum Budget {
    Bytes(u64),
    Text(String),
}

impl Budget {
    pub fn bytes(self) -> Result<u64> {
        let Size(bytes) = match self {
            Self::Bytes(bytes) => Size(bytes),
            Self::Text(text) => {
                text.parse().map_err(|why| Code::InvalidRequest.error(format_args!("{text:.40?}: {why}")))?
            }
        };
        if bytes < limits::LEAST_MEMORY {
            return Err(Code::InvalidRequest.error(format_args!(
                "a budget of {bytes} bytes holds no container; give more, with a unit, like \"24g\""
            )));
        }
        Ok(bytes)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EnforcerView {
    /// Null if there is no sample.
    pub usage: Option<Gauge>,
    #[schemars(with = "Option<String>")]
    pub sampled_at: Option<Timestamp>,
    /// Standbys too.
    pub sessions: BTreeMap<SessionId, Share>,
    /// Containers whose memory could not be read. They add nothing to a budget's usage.
    pub unmeasured: usize,
    /// Why new sessions are refused, if they are.
    pub refusing: Option<String>,
    /// Why the last sample or pass failed.
    pub problem: Option<String>,
    pub reclaimed: Reclaimed,
    /// The last one that took something or left usage over the line.
    pub last_pass: Option<Report>,
}

/// By tier, since the daemon started.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reclaimed {
    pub standbys: u64,
    pub agents: u64,
    pub stacks: u64,
}
