//! The one way from an agent to the spool. What passes is masked, and fits in an event.

use std::rc::Rc;

use berth_actors::{
    limits::EVENT_BYTES,
    model::{Activity, GapReason, OutputStream},
    protocol::WorkerEventKind,
};
use serde_json::Value;

use super::{framing::Cutter, mask::Masks, process::Process};
use crate::{wire::one_line, worker::spool::Spool};

/// Leaves room for the rest of the event.
const ACTIVITY_BYTES: usize = EVENT_BYTES - 1024;

pub struct Recorder {
    pub spool: Rc<Spool>,
    pub masks: Masks,
}

impl Recorder {
    pub fn output(&self, process: &Process, stream: OutputStream, text: String) {
        let text = self.masks.piece(&mut process.held(stream), text);
        self.spool.record_output(process.turn.get(), stream, &text);
    }

    /// Records the output that was held back because it might have been the start of a secret.
    pub fn release(&self, process: &Process, stream: OutputStream) {
        self.spool.record_output(process.turn.get(), stream, &std::mem::take(&mut *process.held(stream)));
    }

    pub fn line(&self, mut text: String) -> String {
        self.masks.text(&mut text);
        one_line(&text)
    }

    pub fn notice(&self, text: String) {
        self.spool.record_if_room(WorkerEventKind::Notice { text: self.line(text) });
    }

    pub fn too_large(&self) {
        self.spool.record(WorkerEventKind::Gap { reason: GapReason::EventTooLarge });
    }

    pub fn activity(&self, turn: Option<u64>, mut activity: Activity) {
        self.mask(&mut activity);
        let Some(activity) = self.fit(activity) else { return };
        if activity.is_expendable() {
            self.spool.record_if_room(WorkerEventKind::Activity { turn, activity });
        } else {
            self.spool.record(WorkerEventKind::Activity { turn, activity });
        }
    }

    fn mask(&self, activity: &mut Activity) {
        match activity {
            Activity::Raw { payload } => self.masks.json(payload),
            Activity::ToolCall { name, input, .. }
            | Activity::PermissionRequested { tool: name, input, .. } => {
                self.masks.text(name);
                self.masks.json(input);
            }
            Activity::Thinking { text }
            | Activity::ToolResult { output: text, .. }
            | Activity::RateLimited { message: text, .. } => self.masks.text(text),
            Activity::Usage(_)
            | Activity::PermissionSettled { .. }
            | Activity::Conversation { .. }
            | Activity::Unknown => {}
        }
    }

    fn fit(&self, activity: Activity) -> Option<Activity> {
        let json = serde_json::to_vec(&activity).expect("an activity is plain data");
        if json.len() <= ACTIVITY_BYTES {
            return Some(activity);
        }
        self.too_large();
        let mut cut = Vec::new();
        Cutter::default().copy(&json, &mut cut);
        match activity {
            _ if cut.len() <= ACTIVITY_BYTES => serde_json::from_slice(&cut).ok(),
            Activity::PermissionRequested { id, tool, .. } => {
                Some(Activity::PermissionRequested { id, tool: one_line(&tool), input: Value::Null })
            }
            _ => None,
        }
    }
}
