//! Anything that Docker has of an installation, as its labels tell. A chaos campaign looks at it this way.

use std::collections::HashMap;

use berth_actors::model::{Generation, SessionId};
use bollard::models::{ContainerSummary, ContainerSummaryStateEnum};

use super::identity::{AGENT, GATEWAY, GENERATION, ROLE, SESSION};

#[derive(Debug, Clone)]
pub struct Labelled {
    pub id: String,
    pub purpose: Purpose,
    pub session: Option<SessionId>,
    pub generation: Option<Generation>,
    pub is_running: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Purpose {
    Agent,
    Gateway,
    Other,
}

impl Labelled {
    pub fn new(id: String, labels: &HashMap<String, String>) -> Self {
        let purpose = match labels.get(ROLE).map(String::as_str) {
            Some(AGENT) => Purpose::Agent,
            Some(GATEWAY) => Purpose::Gateway,
            _ => Purpose::Other,
        };
        let session = labels.get(SESSION).and_then(|id| id.parse().ok());
        let generation = labels.get(GENERATION).and_then(|number| number.parse().ok());
        Self { id, purpose, session, generation, is_running: false }
    }

    pub fn container(summary: ContainerSummary) -> Option<Self> {
        let is_running = summary.state == Some(ContainerSummaryStateEnum::RUNNING);
        Some(Self { is_running, ..Self::new(summary.id?, &summary.labels?) })
    }
}
