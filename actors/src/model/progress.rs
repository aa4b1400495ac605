use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

/// How far a slow request has come. Only the latest report matters.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// What is being done, such as "Pulling debian:12".
    pub activity: String,
    pub done: u64,
    /// Zero while unknown.
    pub total: u64,
    pub unit_is_bytes: bool,
}

type Listener = Box<dyn Fn(&Progress) + Send + Sync>;

/// Carries progress to everyone who waits for a piece of work, including those who join late.
#[derive(Clone, Default)]
pub struct ProgressSink(Arc<Mutex<Vec<Listener>>>);

impl ProgressSink {
    pub fn listen(&self, listener: impl Fn(&Progress) + Send + Sync + 'static) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(Box::new(listener));
    }

    pub fn forward_to(&self, other: Self) {
        self.listen(move |progress| other.report(progress));
    }

    pub fn report(&self, progress: &Progress) {
        for listener in self.0.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            listener(progress);
        }
    }
}
