//! Which actors may take another fault. One that used up its restart budget would be given up, by design.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use berth_actors::runtime::{Policy, RunState, Vitals};
use tokio::time::Instant;

/// The rest of a budget is for restarts that a fault elsewhere, or a starved machine, brings about.
const SHARE: usize = Policy::PERMANENT.budget / 2;

#[derive(Default)]
pub struct Pace {
    /// When each recovered, which for a hang is long after the fault.
    recent: HashMap<String, Vec<Instant>>,
    recovering: HashSet<String>,
}

fn window(actor: &Vitals) -> Duration {
    match actor.kind.as_str() {
        "session" | "repo" => Policy::TRANSIENT.window,
        _ => Policy::PERMANENT.window,
    }
}

impl Pace {
    pub fn allows(&self, actor: &Vitals, now: Instant) -> bool {
        let recent = self.recent.get(&actor.path).into_iter().flatten();
        actor.state == RunState::Running
            && !self.recovering.contains(&actor.path)
            && recent.filter(|&&time| now - time < window(actor)).count() < SHARE
    }

    pub fn began(&mut self, path: &str) {
        self.recovering.insert(path.into());
    }

    pub fn ended(&mut self, path: &str, now: Instant) {
        self.recovering.remove(path);
        self.recent.entry(path.into()).or_default().push(now);
        self.recent.retain(|_, times| {
            times.retain(|&time| now - time < Policy::TRANSIENT.window);
            !times.is_empty()
        });
    }
}
