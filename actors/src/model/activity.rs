//! What an agent does in a turn, in the same terms for every driver. Its own words are `output` events.

use std::ops::AddAssign;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::PlainJson;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Activity {
    /// One message just as the agent sent it. The events that were made from it follow.
    Raw {
        #[serde(deserialize_with = "PlainJson::field")]
        payload: Value,
    },
    Thinking {
        text: String,
    },
    ToolCall {
        id: String,
        name: String,
        #[serde(deserialize_with = "PlainJson::field")]
        input: Value,
    },
    ToolResult {
        id: String,
        output: String,
        is_error: bool,
    },
    /// What was used since the last such event, so that they add up.
    Usage(Usage),
    RateLimited {
        message: String,
        #[schemars(with = "Option<String>")]
        resets_at: Option<Timestamp>,
    },
    /// The agent waits until `berth answer` settles it. The id is short, and unique within the container.
    PermissionRequested {
        id: String,
        tool: String,
        #[serde(deserialize_with = "PlainJson::field")]
        input: Value,
    },
    PermissionSettled {
        id: String,
        decision: Decision,
    },
    /// The agent's own name for its conversation, sent once there is one that it could resume.
    Conversation {
        id: String,
    },
    /// A type that only a newer build knows.
    #[serde(other)]
    Unknown,
}

impl Activity {
    /// Whether a full spool or transcript may give it up.
    pub fn is_expendable(&self) -> bool {
        matches!(
            self,
            Self::Raw { .. } | Self::Thinking { .. } | Self::ToolCall { .. } | Self::ToolResult { .. }
        )
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Usage {
    /// Cached ones included.
    pub input_tokens: u64,
    pub cached_input_tokens: u64,
    pub output_tokens: u64,
    /// In US dollars, as the agent reckons it. Null if it doesn't say.
    pub cost: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    Allow,
    Deny,
    /// The agent, its turn or its container ended first.
    Withdrawn,
}

/// A request that waits for `berth answer`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PendingRequest {
    pub id: String,
    pub turn: u64,
    pub tool: String,
    /// The event that has the tool's input.
    pub seq: u64,
}

impl AddAssign for Usage {
    /// The figures are the agent's, so none of them may lower a total or make it unfit for JSON.
    fn add_assign(&mut self, more: Self) {
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.cached_input_tokens = self.cached_input_tokens.saturating_add(more.cached_input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
        if let Some(cost) = more.cost.filter(|cost| *cost >= 0.0) {
            self.cost = Some((self.cost.unwrap_or(0.0) + cost).min(f64::MAX));
        }
    }
}
