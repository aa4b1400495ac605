use std::{collections::BTreeMap, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::{Presence, SessionView};
use crate::{
    lease::ReleaseReport,
    model::{ContainerId, Decision, Exit, ImageId, PostTurnStage, SessionRecord},
    ports::Connection,
    protocol::ExecOutput,
    runtime::{Done, PATIENT, message, public_message},
    viewer::Frame,
};

public_message! {
    /// Describe the session in full.
    "show" Show {} -> SessionView
}

public_message! {
    /// Queue a turn, waking the session if it sleeps. The reply comes once the prompt is stored.
    "prompt" Prompt {
        /// Up to 8 MiB. For the shell agent, a script.
        #[schemars(example = &"make test")]
        text: String,
        /// A repeated key is the same turn, which makes a retry safe.
        key: Option<String>,
    } -> Accepted
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Accepted {
    pub turn: u64,
    /// The turn's events come after this one.
    pub seq: u64,
}

public_message! {
    /// End a turn and everything that it started, or take a prompt off the queue.
    "interrupt" Interrupt {
        /// If not given: the install if one is running, and else the current turn.
        turn: Option<u64>,
    } -> Interrupted
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Interrupted {
    /// Null if there was no turn to end.
    pub turn: Option<u64>,
    /// Its `turn_finished` comes after this event.
    pub seq: u64,
}

public_message! {
    /// Settle a permission request.
    "answer" Answer {
        /// From the request's event, or from `show`.
        #[schemars(example = &"1")]
        id: String,
        /// "allow" or "deny".
        #[schemars(example = Decision::Allow)]
        decision: Decision,
    } -> Done
}

public_message! {
    /// Have the agent's next process begin a new conversation, as after one that can't be resumed.
    "forget_conversation" ForgetConversation {} -> Done
}

public_message! {
    /// Run a command in the container, waking the session if it sleeps, and reply with its output.
    "exec" Exec {
        /// The program and its arguments. No shell reads them.
        #[schemars(example = ["uname", "-a"])]
        argv: Vec<String>,
        #[serde(default)]
        stdin: String,
        #[serde(default)]
        env: BTreeMap<String, String>,
        /// Relative to /workspace, which is the default.
        workdir: Option<String>,
    } -> ExecOutput, within PATIENT
}

public_message! {
    /// Run the install again, waking the session if it sleeps. The reply comes once it has begun.
    "install" Install {
        /// A repeated key is the same install, which makes a retry safe.
        key: Option<String>,
    } -> SessionView, within PATIENT
}

public_message! {
    /// Reply once no install is running. It wakes nothing.
    "await_install" AwaitInstall {} -> SessionView, within PATIENT
}

public_message! {
    /// Reply once the session has a container whose worker is ready, waking it if it sleeps.
    "wake" Wake {} -> SessionView, within PATIENT
}

public_message! {
    /// Remove the container, and keep the files, the home and the transcript. A busy session refuses.
    "sleep" Sleep {} -> SessionView, within PATIENT
}

public_message! {
    /// Replace the container, interrupting any turn, and clear a failure.
    "restart" Restart {} -> SessionView, within PATIENT
}

public_message! {
    /// Reply once the commit, push and command that follow the last finished turn are done.
    "settle" Settle {} -> SessionView, within PATIENT
}

message! {
    /// Like `settle`, but waits for no later stage, whose command may be what is asking.
    #[derive(Clone)]
    pub AwaitStage { stage: PostTurnStage } -> SessionView, within PATIENT
}

public_message! {
    /// Pack the workspace and the home into one file, and release the lease. A busy session refuses.
    "archive" Archive {} -> ReleaseReport, within PATIENT
}

public_message! {
    /// Restore an archived session's files. It is then asleep.
    "unarchive" Unarchive {} -> SessionView, within PATIENT
}

message! {
    /// Puts the session to sleep whatever it is doing, and drops its queue.
    #[derive(Clone)]
    pub Halt {} -> SessionView, within PATIENT
}

public_message! {
    /// Delete the session for good. A borrowed directory is left as it is.
    "rm" Remove {
        /// Go ahead even if the session is busy or holds unsaved work.
        #[serde(default)]
        discard: bool,
    } -> ReleaseReport, within PATIENT
}

message! {
    /// Starts a viewer that sends the events after `since`.
    pub Watch { since: u64, follow: bool, client: mpsc::Sender<Frame> } -> ()
}

message! {
    /// Hands out a connection for one command.
    pub Attach {} -> Attached, within PATIENT
}

pub struct Attached {
    pub connection: Connection,
    /// The session counts as busy until this is dropped.
    pub presence: Presence,
}

message! {
    /// Asks the session to sleep if its worker is idle and not of this build and image.
    pub RetireIfStale { image: Option<ImageId> } -> ()
}

message! { pub Stored { record: Arc<SessionRecord> } -> () }
message! { pub Died { container: ContainerId, exit: Exit } -> () }
message! { pub OutOfMemory { container: ContainerId } -> () }
message! { pub StreamProblem { problem: Option<String> } -> () }

message! {
    /// Asks a sleeping session to stop its services until it next wakes, and replies once they are down.
    #[derive(Clone)]
    pub GiveUpStack { reason: String } -> (), within PATIENT
}

message! {
    /// This container can't reach the services, so the session replaces it if it is idle.
    pub JoinStack { container: ContainerId } -> ()
}
