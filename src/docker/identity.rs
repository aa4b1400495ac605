//! The names and labels that mark what is ours, and reading them back from what the engine reports.

use std::collections::HashMap;

use berth_actors::{
    model::{ContainerId, Exit, Generation, ImageId, SessionId},
    ports::{EngineEvent, GatewaySighting, Holder, Liveness, Sighting},
};
use bollard::models::{
    ContainerInspectResponse, ContainerStateStatusEnum, ContainerSummary, ContainerSummaryStateEnum,
    EventMessage,
};

const INSTALL: &str = "berth.install";
pub const SESSION: &str = "berth.session";
pub const GENERATION: &str = "berth.generation";
pub const ROLE: &str = "berth.role";
pub const AGENT: &str = "agent";
pub const GATEWAY: &str = "gateway";
const BUILD: &str = "berth.build";
/// A container's side of the gateway's socket.
const GATEWAY_SIDE: &str = "berth.gateway";
pub const GATEWAY_CLIENT: (&str, &str) = (GATEWAY_SIDE, "client");
const HELPER: &str = "helper";
/// On all that a stack has.
const STACK: &str = "berth.stack";

/// What a container, a network or a volume is to its stack.
#[derive(Clone, Copy)]
pub enum Role {
    Service,
    Relay,
    Pin,
    Network,
}

impl Role {
    fn label(self) -> &'static str {
        match self {
            Self::Service => "service",
            Self::Relay => "relay",
            Self::Pin => "pin",
            Self::Network => "network",
        }
    }
}

pub type Labels = HashMap<String, String>;
pub type Filters = HashMap<String, Vec<String>>;

#[derive(Clone, Copy)]
pub struct Install<'a>(pub &'a str);

impl Install<'_> {
    pub fn container_name(self, session: &SessionId) -> String {
        format!("berth-{}-{session}", self.0)
    }

    pub fn agent_labels(self, session: &SessionId, generation: Generation) -> Labels {
        [(INSTALL, self.0), (SESSION, session.as_str()), (GENERATION, &generation.to_string()), (ROLE, AGENT)]
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .into()
    }

    pub fn helper_name(self, session: &SessionId) -> String {
        format!("{}-{HELPER}", self.container_name(session))
    }

    pub fn helper_labels(self, session: &SessionId) -> Labels {
        [(INSTALL, self.0), (SESSION, session.as_str()), (ROLE, HELPER)]
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .into()
    }

    /// Whose memory a container's is. None for a user's own container that only inherited the labels.
    pub fn holder(self, summary: ContainerSummary) -> Option<(ContainerId, Holder)> {
        let (id, labels) = (ContainerId(summary.id.clone()?), summary.labels.as_ref()?);
        let holder = match labels.get(ROLE)?.as_str() {
            AGENT => Holder::Agent(self.listed(summary)?.session),
            GATEWAY | HELPER => Holder::Berth,
            _ => Holder::Stack(labels.get(SESSION)?.parse().ok()?),
        };
        Some((id, holder))
    }

    pub fn agents(self) -> Filters {
        self.with_label(ROLE, AGENT)
    }

    pub fn everything(self) -> Filters {
        [("label".into(), vec![format!("{INSTALL}={}", self.0)])].into()
    }

    pub fn session_of(self, labels: &Labels) -> Option<SessionId> {
        labels.get(INSTALL).filter(|install| *install == self.0).and(labels.get(SESSION))?.parse().ok()
    }

    pub fn belongings(self, session: &SessionId) -> Filters {
        self.with_label(SESSION, session.as_str())
    }

    pub fn stack_labels(self, session: &SessionId, role: Role) -> Labels {
        let project = self.container_name(session);
        [(INSTALL, self.0), (SESSION, session.as_str()), (ROLE, role.label()), (STACK, &project)]
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .into()
    }

    pub fn stacks(self) -> Filters {
        [("label".into(), vec![format!("{INSTALL}={}", self.0), STACK.into()])].into()
    }

    pub fn in_stack(self, session: &SessionId, role: Role) -> Filters {
        let labels = self.stack_labels(session, role).into_iter();
        [("label".into(), labels.map(|(key, value)| format!("{key}={value}")).collect())].into()
    }

    pub fn gateway_name(self, build: &str) -> String {
        format!("berth-{}-gateway-{build}", self.0)
    }

    pub fn gateway_labels(self, build: &str) -> Labels {
        [(INSTALL, self.0), (ROLE, GATEWAY), (BUILD, build), (GATEWAY_SIDE, "server")]
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .into()
    }

    pub fn gateways(self) -> Filters {
        self.with_label(ROLE, GATEWAY)
    }

    pub fn running_gateway_clients(self) -> Filters {
        let mut filters = self.with_label(GATEWAY_CLIENT.0, GATEWAY_CLIENT.1);
        filters.insert("status".into(), ["running", "paused", "restarting"].map(Into::into).into());
        filters
    }

    pub fn gateways_and_clients(self) -> Filters {
        [("label".into(), vec![format!("{INSTALL}={}", self.0), GATEWAY_SIDE.into()])].into()
    }

    pub fn listed_gateway(self, summary: ContainerSummary) -> Option<GatewaySighting> {
        use ContainerSummaryStateEnum::*;
        let build = summary.labels?.remove(BUILD)?;
        summary.names?.iter().find(|name| name.trim_start_matches('/') == self.gateway_name(&build))?;
        let running = matches!(summary.state?, RUNNING | PAUSED | RESTARTING | STOPPING);
        Some(GatewaySighting { id: ContainerId(summary.id?), build, running })
    }

    fn with_label(self, key: &str, value: &str) -> Filters {
        [("label".into(), vec![format!("{INSTALL}={}", self.0), format!("{key}={value}")])].into()
    }

    pub fn listed(self, summary: ContainerSummary) -> Option<Sighting> {
        use ContainerSummaryStateEnum::*;
        let labels = summary.labels?;
        let (session, generation) = summary.names?.iter().find_map(|name| self.recognise(name, &labels))?;
        let liveness = match summary.state? {
            CREATED => Liveness::Created,
            RUNNING | PAUSED | RESTARTING | STOPPING => Liveness::Running,
            _ => Liveness::Exited(Exit::Vanished),
        };
        Some(Sighting {
            id: ContainerId(summary.id?),
            session,
            generation,
            image: ImageId(summary.image_id?),
            liveness,
        })
    }

    pub fn inspected(self, details: ContainerInspectResponse) -> Option<Sighting> {
        let (session, generation) = self.recognise(&details.name?, &details.config?.labels?)?;
        let state = details.state?;
        let liveness = if state.running == Some(true) {
            Liveness::Running
        } else if state.status == Some(ContainerStateStatusEnum::CREATED) {
            Liveness::Created
        } else {
            let code = state.exit_code.and_then(|code| code.try_into().ok()).unwrap_or(-1);
            Liveness::Exited(Exit::Code { code, out_of_memory: state.oom_killed == Some(true) })
        };
        Some(Sighting {
            id: ContainerId(details.id?),
            session,
            generation,
            image: ImageId(details.image?),
            liveness,
        })
    }

    pub fn event(self, message: EventMessage) -> Option<EngineEvent> {
        let actor = message.actor?;
        let attributes = actor.attributes?;
        let (session, _) = self.recognise(attributes.get("name")?, &attributes)?;
        let container = ContainerId(actor.id?);
        match message.action?.as_str() {
            "die" => Some(EngineEvent::Died { session, container }),
            "oom" => Some(EngineEvent::OutOfMemory { session, container }),
            _ => None,
        }
    }

    /// The name counts too: `docker commit` hands an agent's labels on to the user's own containers.
    fn recognise(self, name: &str, labels: &Labels) -> Option<(SessionId, Generation)> {
        let session = labels.get(SESSION)?.parse().ok()?;
        let generation = labels.get(GENERATION)?.parse().ok()?;
        let ours = labels.get(INSTALL)? == self.0
            && is_agent(labels)
            && name.trim_start_matches('/') == self.container_name(&session);
        ours.then_some((session, generation))
    }
}

pub fn has_role(labels: &Labels, role: Role) -> bool {
    labels.get(ROLE).is_some_and(|label| label == role.label())
}

pub fn session_of(labels: &Labels) -> Option<SessionId> {
    labels.get(SESSION)?.parse().ok()
}

pub fn is_agent(labels: &Labels) -> bool {
    labels.get(ROLE).is_some_and(|role| role == AGENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_is_known_by_its_installation_role_and_name_together() {
        let (ours, theirs, session) = (Install("aa"), Install("bb"), SessionId::from_random(1 << 40));
        let (name, labels) = (format!("/{}", ours.container_name(&session)), ours.agent_labels(&session, 7));
        assert_eq!(ours.recognise(&name, &labels), Some((session.clone(), 7)));
        assert_eq!(ours.recognise("/made_from_a_commit", &labels), None);
        assert_eq!(ours.recognise(&name, &theirs.agent_labels(&session, 7)), None);

        let mut child = labels;
        child.remove(ROLE);
        assert_eq!(ours.recognise(&name, &child), None);
    }
}
