use std::{sync::Arc, time::Duration};

use futures_util::stream::BoxStream;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::machine::Zeal;
use crate::{
    model::{Result, SessionRecord, StackState},
    ports::{Connection, LogLine, LogRequest, ServiceView, StackNetwork},
    runtime::{message, public_message},
};

const SLOW: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StackView {
    pub state: StackState,
    /// Whether services are being started or stopped just now.
    pub changing: bool,
    /// Why the Compose file was refused, or which service is in trouble.
    pub problem: Option<String>,
    pub services: Vec<ServiceView>,
}

public_message! {
    /// List the services and their states. It wakes nothing.
    "services" ListServices {} -> StackView, within SLOW
}

public_message! {
    /// Read the Compose file again, start whatever failed or is stopped, and reply once the services are up.
    "up" StartServices {} -> StackView, within SLOW
}

message! {
    /// A hint that the files, the record or the containers may have changed.
    pub Review { zeal: Zeal } -> ()
}

message! {
    /// Docker has containers of this stack, whatever the record says.
    pub Sighted {} -> ()
}

message! {
    /// Gives the network that the agent container about to be made belongs on, and starts the services.
    #[derive(Clone)]
    pub Prepare { record: Arc<SessionRecord> } -> Option<StackNetwork>, within SLOW
}

message! {
    /// Reads the files again, and replies once nothing is being changed and no health check is pending.
    #[derive(Clone)]
    pub AwaitServices {} -> Readiness, within SLOW
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Readiness {
    /// The wait ended only because it had lasted too long.
    pub is_late: bool,
    /// The agent container can't reach the services.
    pub is_stranded: bool,
}

message! {
    /// Stops the services and removes all but their named volumes.
    #[derive(Clone)]
    pub Dismantle {} -> (), within SLOW
}

message! {
    /// Hands out a connection to a service's port.
    #[derive(Clone)]
    pub ConnectService { service: String, port: u16 } -> Connection
}

message! {
    pub OpenLogs { request: LogRequest } -> BoxStream<'static, Result<LogLine>>
}
