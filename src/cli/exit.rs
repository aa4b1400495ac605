//! Exit codes.

use berth_actors::model::Outcome;

pub const SUCCESS: u8 = 0;
pub const FAILURE: u8 = 1;
pub const MISUSE: u8 = 2;
/// Docker's code for a failure that is not the workload's.
const OWN_FAILURE: u8 = 125;
/// What a shell reports for SIGINT.
pub const INTERRUPTED: u8 = 130;
/// What a shell reports for SIGPIPE.
pub const CLOSED_PIPE: u8 = 141;

/// Commands that pass on a workload's code can't use the `usual` ones for themselves.
pub fn of_own_failure(subcommand: Option<&str>, usual: u8) -> u8 {
    if matches!(subcommand, Some("run" | "prompt" | "exec" | "shell")) { OWN_FAILURE } else { usual }
}

pub fn of_turn(outcome: Outcome, exit_code: Option<i32>) -> u8 {
    let own = exit_code.and_then(|code| u8::try_from(code).ok()).filter(|&code| code != SUCCESS);
    match outcome {
        Outcome::Completed => SUCCESS,
        Outcome::Failed => own.unwrap_or(FAILURE),
        Outcome::Interrupted => own.unwrap_or(INTERRUPTED),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_completed_turn_exits_with_zero() {
        assert_eq!(of_turn(Outcome::Completed, None), 0);
        assert_eq!(of_turn(Outcome::Failed, Some(7)), 7);
        assert_eq!(of_turn(Outcome::Interrupted, Some(137)), 137);
        for code in [None, Some(0), Some(256), Some(-1)] {
            assert_eq!((of_turn(Outcome::Failed, code), of_turn(Outcome::Interrupted, code)), (1, 130));
        }
    }
}
