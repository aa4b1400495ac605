//! Who is using a session's container at the moment, and when someone last did.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use jiff::Timestamp;

use crate::clock;

/// The session keeps one, and counts as in use for as long as a clone of it lives.
#[derive(Clone, Default)]
pub struct Presence(Arc<Mutex<Timestamp>>);

impl Presence {
    pub(super) fn others(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }

    /// Its strong count includes the session's own.
    pub(super) fn downgrade(&self) -> Weak<impl Send + Sync + use<>> {
        Arc::downgrade(&self.0)
    }

    pub(super) fn last_left(&self) -> Timestamp {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = clock::now();
    }
}
