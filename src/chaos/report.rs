//! What a campaign found.

use std::time::Duration;

use serde::Serialize;

use super::Violation;

#[derive(Debug, Serialize)]
pub struct Report {
    pub seed: u64,
    pub faults: u64,
    /// Prompts that were acknowledged.
    pub turns: u64,
    pub sessions: u64,
    /// How often a session was put to sleep for its memory.
    pub reclaims: u64,
    pub seconds: u64,
    pub recoveries: Vec<Recoveries>,
    /// Of one daemon, early and late in its life.
    pub resources: Vec<Resources>,
    pub violations: Vec<Violation>,
    /// Empty unless there is a violation.
    pub history: Vec<String>,
}

/// From one kind of fault.
#[derive(Debug, Serialize)]
pub struct Recoveries {
    pub fault: &'static str,
    pub count: usize,
    /// Those whose recovery could be timed.
    pub timed: usize,
    pub median_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    pub max_ms: Option<f64>,
}

/// What the daemon holds when it has no session.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Resources {
    pub after_faults: u64,
    /// In bytes, without mapped files.
    pub memory: u64,
    pub tasks: u64,
    pub descriptors: u64,
}

impl Recoveries {
    pub(super) fn of(fault: &'static str, times: &[Option<Duration>]) -> Self {
        let mut timed: Vec<_> = times.iter().flatten().collect();
        timed.sort();
        let at = |percent: usize| {
            let rank = (timed.len() * percent).div_ceil(100).checked_sub(1)?;
            Some(timed[rank].as_micros() as f64 / 1000.0)
        };
        let (count, median_ms, p99_ms, max_ms) = (times.len(), at(50), at(99), at(100));
        Self { fault, count, timed: timed.len(), median_ms, p99_ms, max_ms }
    }
}
