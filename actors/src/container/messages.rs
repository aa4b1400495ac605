use std::{sync::Arc, time::Duration};

use super::Target;
use crate::{
    chore::{Chore, Finished},
    model::{ContainerId, Generation, RunningContainer, SessionRecord},
    ports::{Connection, Feed, StackNetwork},
    protocol::{
        Admission, AnswerRequest, ExecCommand, ExecOutput, InterruptTurn, RunToken, StartTurn, WorkerStatus,
    },
    runtime::{Done, PATIENT, message, public_message},
};

const TEARDOWN: Duration = Duration::from_secs(300);

public_message! {
    /// Ask the worker what it is doing.
    "probe" ProbeWorker {} -> WorkerStatus
}

public_message! {
    /// Kill the agent's process and everything that it started. The container stays.
    "kill_agent" Kill {
        /// From `probe`. When given, a newer process is left alone.
        run_token: Option<RunToken>,
    } -> Done
}

message! {
    /// Reconnects to the record's container, awaits it, or creates it, and replies once its worker is ready.
    pub BringUp { record: Arc<SessionRecord>, stack: Option<StackNetwork> } -> Up, within PATIENT
}

pub struct Up {
    /// Later than the record's if the database was restored from before this container.
    pub generation: Generation,
    pub container: RunningContainer,
    pub has_repo_config: bool,
}

message! {
    /// Stops and removes the agent container, unless it is of a later generation. All else stays.
    pub DestroyAgentContainer { generation: Generation } -> (), within TEARDOWN
}

message! {
    /// Also removes every container and network labelled as the session's. Its volumes stay.
    pub Vacate {} -> (), within TEARDOWN
}

message! {
    /// Also removes every container, network and volume labelled as the session's.
    pub DestroySession {} -> (), within TEARDOWN
}

message! {
    pub ForgetSpool { generation: Generation } -> (), within TEARDOWN
}

message! {
    /// A hint that this container may have died. The session is told if it has.
    pub Look { container: ContainerId } -> ()
}

message! {
    #[derive(Clone)]
    pub Probe { target: Target } -> WorkerStatus
}

message! {
    #[derive(Clone)]
    pub OpenFeed { target: Target } -> (WorkerStatus, Box<dyn Feed>)
}

message! {
    /// The feed of a worker that is gone.
    pub OpenSpool { generation: Generation } -> Box<dyn Feed>
}

message! {
    /// To a port on the container's loopback.
    pub Tunnel { target: Target, port: u16 } -> Connection
}

message! {
    pub Deliver { target: Target, turn: StartTurn } -> Admission
}

message! {
    #[derive(Clone)]
    pub OfferInstall { target: Target, plan: crate::protocol::InstallPlan } -> WorkerStatus
}

message! {
    #[derive(Clone)]
    pub EndInstall { target: Target } -> ()
}

message! {
    pub EndTurn { target: Target, turn: InterruptTurn } -> ()
}

message! {
    #[derive(Clone)]
    pub PassAnswer { target: Target, answer: AnswerRequest } -> Done
}

message! {
    pub Run { target: Target, command: ExecCommand, stdin: String } -> ExecOutput, within PATIENT
}

message! {
    /// In the session's own container if that can do it, and otherwise in a helper. It wakes nothing.
    pub DoChore { record: Arc<SessionRecord>, chore: Chore } -> Finished, within PATIENT
}

message! {
    pub Connect { target: Target } -> Connection
}
