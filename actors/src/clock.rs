//! The wall clock. Actors read it only here, so that a simulation can put it in step with tokio's.

use jiff::Timestamp;

#[expect(clippy::disallowed_methods)]
pub fn now() -> Timestamp {
    #[cfg(test)]
    if let Some(now) = crate::simulation::now() {
        return now;
    }

    Timestamp::now()
}
