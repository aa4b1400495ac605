//! Permission requests. They wait here, so they outlast the daemon.

use berth_actors::model::{Activity, Decision};
use serde_json::Value;

use super::state::State;

/// As many as the daemon lists. Nobody could answer more.
const MOST_PENDING: usize = 100;

#[derive(Default)]
pub struct Requests {
    pending: Vec<Request>,
}

struct Request {
    id: String,
    turn: Option<u64>,
    handle: Value,
}

impl Requests {
    pub fn count(&self) -> usize {
        self.pending.len()
    }
}

impl State {
    pub fn ask(&mut self, turn: Option<u64>, handle: Value, tool: String, input: Value) {
        if self.turn.as_ref().is_some_and(|turn| turn.interrupted) {
            return self.drive(|driver, out| driver.answer(handle, Decision::Withdrawn, out));
        }
        if self.requests.count() == MOST_PENDING {
            self.recorder
                .notice(format!("a request for {tool} was denied, since {MOST_PENDING} are waiting"));
            return self.drive(|driver, out| driver.answer(handle, Decision::Deny, out));
        }
        // Random, so that a late answer can't settle a request of the session's next container.
        let id = loop {
            let id = format!("{:06x}", fastrand::u32(..1 << 24));
            if self.requests.pending.iter().all(|request| request.id != id) {
                break id;
            }
        };
        self.recorder.activity(turn, Activity::PermissionRequested { id: id.clone(), tool, input });
        self.requests.pending.push(Request { id, turn, handle });
    }

    pub fn answer(&mut self, id: &str, decision: Decision) {
        if let Some(handle) = self.settle(|request| request.id == id, decision) {
            self.drive(|driver, out| driver.answer(handle, decision, out));
        }
    }

    pub fn retract(&mut self, handle: &Value) {
        self.settle(|request| request.handle == *handle, Decision::Withdrawn);
    }

    pub fn withdraw_requests(&mut self) {
        while let Some(id) = self.requests.pending.first().map(|request| request.id.clone()) {
            self.answer(&id, Decision::Withdrawn);
        }
    }

    fn settle(&mut self, is_meant: impl Fn(&Request) -> bool, decision: Decision) -> Option<Value> {
        let place = self.requests.pending.iter().position(is_meant)?;
        let Request { id, turn, handle } = self.requests.pending.remove(place);
        self.recorder.activity(turn, Activity::PermissionSettled { id, decision });
        Some(handle)
    }
}
