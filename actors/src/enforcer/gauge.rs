//! Usage against the line.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ports::Sample, size::Size};

/// Sizes are in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Gauge {
    pub basis: Basis,
    pub level: Level,
    pub used: u64,
    pub warning: u64,
    /// Above this, memory is reclaimed.
    pub line: u64,
    /// The budget, or all of the host's memory.
    pub capacity: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    /// Only Berth's containers count.
    Budget,
    /// Everything on the host counts.
    Host,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Normal,
    Warning,
    Over,
}

impl Gauge {
    pub fn of(sample: &Sample, budget: Option<u64>) -> Self {
        let ours = sample.containers.iter().filter_map(|weight| weight.bytes).sum();
        let (basis, capacity, used, percents) = match budget {
            Some(budget) => (Basis::Budget, budget, ours, [90, 100]),
            None => (Basis::Host, sample.host.total, sample.host.used, [80, 85]),
        };
        let [warning, line] = percents.map(|percent| (u128::from(capacity) * percent / 100) as u64);
        let level = match used {
            _ if used > line => Level::Over,
            _ if used >= warning => Level::Warning,
            _ => Level::Normal,
        };
        Self { basis, level, used, warning, line, capacity }
    }

    pub fn excess(&self) -> u64 {
        self.used.saturating_sub(self.line)
    }
}

impl fmt::Display for Gauge {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [used, line, capacity] = [self.used, self.line, self.capacity].map(Size);
        match self.basis {
            Basis::Budget => write!(formatter, "containers use {used} of a memory budget of {capacity}"),
            Basis::Host => write!(formatter, "the host uses {used} of {capacity}, and the line is at {line}"),
        }
    }
}
