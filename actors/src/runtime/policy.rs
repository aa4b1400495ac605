//! When to restart a child: data, and a pure function of it.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Restart {
    /// After any exit.
    Permanent,
    /// After a failure, but not after it finished.
    Transient,
    /// Never.
    Temporary,
}

/// No delay the first time. After that, a delay that doubles up to a ceiling.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backoff {
    pub second: Duration,
    pub ceiling: Duration,
}

impl Backoff {
    pub fn delay(self, earlier_tries: usize) -> Duration {
        match earlier_tries {
            0 => Duration::ZERO,
            tries => self.second.saturating_mul(1 << (tries - 1).min(30)).min(self.ceiling),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Policy {
    pub restart: Restart,
    /// The supervisor gives up on a child that needs more than `budget` restarts within `window`.
    pub budget: usize,
    pub window: Duration,
    pub backoff: Backoff,
}

impl Policy {
    pub const PERMANENT: Self = Self {
        restart: Restart::Permanent,
        budget: 10,
        window: Duration::from_secs(10),
        backoff: Backoff { second: Duration::from_millis(5), ceiling: Duration::from_millis(500) },
    };
    /// The window is long enough to count restarts that each took a child's whole budget.
    pub const TRANSIENT: Self =
        Self { restart: Restart::Transient, window: Duration::from_secs(60), ..Self::PERMANENT };
    pub const TEMPORARY: Self = Self { restart: Restart::Temporary, ..Self::PERMANENT };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Finished,
    Failed,
    FailedToStart,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    RestartAfter(Duration),
    Forget,
    GiveUp,
}

/// One child's recent restarts.
#[derive(Debug, Default)]
pub(super) struct History(VecDeque<Instant>);

impl History {
    pub fn judge(&mut self, policy: Policy, ending: Ending, now: Instant) -> Verdict {
        match (policy.restart, ending) {
            (Restart::Temporary, _) | (Restart::Transient, Ending::Finished) => return Verdict::Forget,
            // Nothing ages out, or a start that hangs for longer than the window would loop for ever.
            (_, Ending::FailedToStart) => {}
            _ => self.0.retain(|&restart| now.duration_since(restart) < policy.window),
        }
        if self.0.len() >= policy.budget {
            return Verdict::GiveUp;
        }
        let delay = policy.backoff.delay(self.0.len());
        self.0.push_back(now);
        Verdict::RestartAfter(delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(policy: Policy, ending: Ending, apart: Duration) -> Vec<Verdict> {
        let (mut history, start) = (History::default(), Instant::now());
        (0..11).map(|count| history.judge(policy, ending, start + apart * count)).collect()
    }

    #[test]
    fn the_first_restart_is_immediate_and_later_ones_back_off_until_the_budget_is_spent() {
        let mut expected: Vec<_> = [0, 5, 10, 20, 40, 80, 160, 320, 500, 500]
            .map(|millis| Verdict::RestartAfter(Duration::from_millis(millis)))
            .into();
        expected.push(Verdict::GiveUp);
        assert_eq!(verdicts(Policy::PERMANENT, Ending::Failed, Duration::from_millis(1)), expected);
    }

    #[test]
    fn rare_failures_cost_nothing_but_slow_failed_starts_do() {
        let apart = Duration::from_secs(11);
        assert_eq!(
            verdicts(Policy::PERMANENT, Ending::Failed, apart),
            [Verdict::RestartAfter(Duration::ZERO); 11]
        );
        assert_eq!(verdicts(Policy::PERMANENT, Ending::FailedToStart, apart)[10], Verdict::GiveUp);
    }

    #[test]
    fn the_kind_of_child_decides_which_endings_restart_it() {
        let restarts = |policy, ending| verdicts(policy, ending, Duration::ZERO)[0] != Verdict::Forget;
        assert!(restarts(Policy::PERMANENT, Ending::Finished));
        assert!(restarts(Policy::TRANSIENT, Ending::Failed));
        assert!(!restarts(Policy::TRANSIENT, Ending::Finished));
        assert!(!restarts(Policy::TEMPORARY, Ending::Failed));
    }
}
