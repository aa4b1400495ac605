//! The coming and going of a session's services.

use super::Draft;
use crate::{
    model::{Applied, EventKind, StackState},
    ports::ServiceView,
    stack::machine,
};

#[derive(Debug, Clone)]
pub enum StackChange {
    Networked,
    /// The Compose file was read.
    Checked {
        refusal: Option<String>,
    },
    /// A stack that is down should be up, even if its session sleeps.
    Wanted,
    Applying,
    Applied {
        applied: Applied,
        notices: Vec<String>,
    },
    /// One of these is in trouble.
    Seen {
        services: Vec<ServiceView>,
    },
    /// Every container is to be replaced.
    Renew,
    Stop {
        reason: String,
    },
    Stopped,
}

impl Draft {
    pub(super) fn change_stack(&mut self, change: StackChange) {
        let (may_run, is_wanted) = (machine::may_run(&self.record), machine::is_wanted(&self.record));
        let (stack, mut said) = (&mut self.record.stack, Vec::new());
        match change {
            StackChange::Checked { refusal } if refusal != stack.refusal => {
                said.extend(refusal.iter().map(|reason| format!("the services stay as they are: {reason}")));
                stack.refusal = refusal;
            }
            StackChange::Wanted if may_run && stack.state == StackState::Down => stack.state = StackState::Up,
            StackChange::Applying if is_wanted => (stack.state, stack.applied) = (StackState::Up, None),
            StackChange::Applied { applied, notices } if stack.state == StackState::Up => {
                said = notices;
                said.extend(
                    applied.failure.iter().map(|cause| format!("the services did not come up: {cause}")),
                );
                stack.applied = Some(applied);
                stack.ailing.clear();
            }
            StackChange::Seen { services } => {
                for (name, text) in machine::new_ailments(&self.record, &services) {
                    self.record.stack.ailing.push(name);
                    said.push(text);
                }
            }
            StackChange::Networked => stack.has_network = true,
            StackChange::Renew => stack.epoch += 1,
            StackChange::Stop { reason } if stack.state == StackState::Up => {
                said.push(format!("the services are stopped: {reason}"));
                stack.state = StackState::Stopping;
            }
            StackChange::Stopped => (stack.state, stack.applied) = (StackState::Down, None),
            _ => {}
        }
        said.into_iter().for_each(|text| self.emit(EventKind::Notice { text }));
    }
}
