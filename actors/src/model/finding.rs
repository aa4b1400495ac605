use std::fmt::Display;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The result of one of `berth doctor`'s checks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    /// Such as "docker", "profile default" or "agent claude".
    pub check: String,
    pub status: Health,
    /// What was found and, unless all is well, how to fix it.
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Ok,
    /// Sessions start, but some feature or promise is missing.
    Warning,
    /// The config is bad, or no session could start.
    Error,
}

impl Health {
    pub fn of(self, check: impl Display, message: impl Display) -> Finding {
        Finding { check: check.to_string(), status: self, message: message.to_string() }
    }

    /// A finding that has this status only if the check failed.
    pub fn unless_ok(self, check: impl Display, result: Result<impl Display, impl Display>) -> Finding {
        match result {
            Ok(found) => Self::Ok.of(check, found),
            Err(problem) => self.of(check, problem),
        }
    }
}
