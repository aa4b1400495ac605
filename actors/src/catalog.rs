//! Every kind of actor, where it is found, and the messages that it takes by name.

use crate::{
    runtime::{Actor, MessageHelp, Route},
    *,
};

pub struct Entry {
    /// With `{name}` for a part that varies.
    pub path: &'static str,
    pub kind: &'static str,
    pub messages: fn() -> Vec<MessageHelp>,
}

fn entry<A: Actor>(path: &'static str) -> Entry {
    Entry { path, kind: A::KIND, messages: Route::<A>::list }
}

pub fn schema<T: schemars::JsonSchema>() -> serde_json::Value {
    schemars::schema_for!(T).to_value()
}

pub fn all() -> Vec<Entry> {
    vec![
        entry::<root::Root>("/"),
        entry::<api::Api>("/api"),
        entry::<disk::Disk>("/disk"),
        entry::<enforcer::Enforcer>("/enforcer"),
        entry::<enforcer::Meter>("/enforcer/meter"),
        entry::<enforcer::Reclaim>("/enforcer/reclaim"),
        entry::<engine::EngineActor>("/engine"),
        entry::<gateway::Gateway>("/gateway"),
        entry::<pool::Pool>("/pool"),
        entry::<previews::Previews>(previews::PATH),
        entry::<repos::Repos>("/repos"),
        entry::<repos::Repo>("/repos/{repo}"),
        entry::<sessions::Sessions>("/sessions"),
        entry::<session::Session>("/sessions/{session}"),
        entry::<container::ContainerActor>("/sessions/{session}/container"),
        entry::<lease::LeaseActor>("/sessions/{session}/lease"),
        entry::<stack::StackActor>("/sessions/{session}/stack"),
        entry::<stream::Stream>("/sessions/{session}/stream"),
        entry::<viewer::Viewer>("/sessions/{session}/viewers/{viewer}"),
        entry::<store::Store>("/store"),
        entry::<turns::Turns>("/turns"),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_message_has_help_and_an_example_with_each_argument_that_it_needs() {
        for message in all().into_iter().flat_map(|entry| (entry.messages)()) {
            assert!(message.description.ends_with('.'), "{}", message.name);
            for field in message.arguments["required"].as_array().into_iter().flatten() {
                assert!(message.example.get(field.as_str().unwrap()).is_some(), "{} {field}", message.name);
            }
        }
    }
}
