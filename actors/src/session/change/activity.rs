//! What the record keeps of an agent's activity: its cost, its conversation and its open requests.

use jiff::Timestamp;

use super::Draft;
use crate::{
    limits,
    model::{Activity, Decision, EventKind, PendingRequest},
};

/// Bounds what a hostile agent can put in the record.
const PENDING_REQUESTS: usize = 100;

impl Draft {
    pub(super) fn record_activity(&mut self, time: Timestamp, turn: u64, activity: &Activity) {
        let is_short = |text: &String| text.len() <= limits::KEY_BYTES;
        let record = &mut self.record;
        match activity {
            Activity::Unknown => return,
            Activity::Usage(usage) => record.usage += *usage,
            Activity::Conversation { id } if !is_short(id) || record.conversation.as_ref() == Some(id) => {
                return;
            }
            Activity::Conversation { id } => record.conversation = Some(id.clone()),
            Activity::PermissionRequested { id, tool, .. }
                if is_short(id) && record.requests.len() < PENDING_REQUESTS =>
            {
                let tool = tool.chars().take(limits::KEY_BYTES).collect();
                record.requests.push(PendingRequest { id: id.clone(), turn, tool, seq: record.last_seq + 1 });
            }
            Activity::PermissionSettled { id, .. } => record.requests.retain(|request| request.id != *id),
            _ => {}
        }
        self.emit_at(time, EventKind::Activity { turn, activity: activity.clone() });
    }

    pub(super) fn withdraw_requests(&mut self) {
        for PendingRequest { id, turn, .. } in std::mem::take(&mut self.record.requests) {
            self.emit(EventKind::Activity {
                turn,
                activity: Activity::PermissionSettled { id, decision: Decision::Withdrawn },
            });
        }
    }
}
