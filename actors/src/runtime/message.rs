//! Messages, their handlers and their replies.

use std::{future::Future, sync::Arc, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use tokio::sync::oneshot;

use super::{Actor, Context, trace::Awaited};
use crate::model::{ProgressSink, Result, User};

/// The deadline of a message that may have to wait for a pull, a clone or a user's command.
pub const PATIENT: Duration = Duration::from_secs(6 * 3600);

pub trait Message: Send + 'static {
    type Reply: Send + 'static;
    /// How long a caller waits for the reply.
    const DEADLINE: Duration = Duration::from_secs(60);

    /// The fields that a trace may show.
    fn shown(&self) -> Map<String, Value> {
        Map::new()
    }
}

/// A message that users can send by name. Its doc comments are its help.
pub trait Public:
    Message<Reply: Serialize + DeserializeOwned + JsonSchema> + Serialize + DeserializeOwned + JsonSchema
{
    const NAME: &'static str;
}

pub trait Handler<M: Message>: Actor {
    /// An error here fails the actor. To refuse the message, send an error as the reply.
    fn handle(
        &mut self,
        message: M,
        reply: Reply<M::Reply>,
        cx: &mut Context<Self>,
    ) -> impl Future<Output = Result<()>> + Send;
}

/// The reply that says only that it worked.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Done {}

/// Who sent a message, and where they would like to hear of its progress.
#[derive(Clone, Default)]
pub struct Origin {
    /// The peer of the control socket. An actor has none.
    pub caller: Option<User>,
    pub progress: Option<ProgressSink>,
}

/// The way back to a caller. It may be kept, moved into a task, or passed on with another message.
pub struct Reply<T> {
    pub(super) sender: Option<oneshot::Sender<Result<T>>>,
    pub(super) origin: Origin,
    /// While any of these lives, the actor that it came through is not quiet.
    pub(super) claims: Vec<Arc<()>>,
    /// One for each traced actor that it came through.
    pub(super) traces: Vec<Awaited>,
}

impl<T> Reply<T> {
    pub(super) fn nobody() -> Self {
        Self { sender: None, origin: Origin::default(), claims: Vec::new(), traces: Vec::new() }
    }

    /// A caller that has given up is no error.
    pub fn send(self, result: Result<T>) {
        for trace in self.traces {
            trace.answered(result.as_ref().err().map(|error| error.code));
        }
        if let Some(sender) = self.sender {
            let _ = sender.send(result);
        }
    }

    pub fn ok(self, value: T) {
        self.send(Ok(value));
    }

    /// Replies with the result of `work`, which is dropped if the caller gives up first.
    pub async fn send_when(mut self, work: impl Future<Output = Result<T>>) {
        let result = match &mut self.sender {
            None => work.await,
            Some(sender) => tokio::select! {
                biased;
                result = work => result,
                () = sender.closed() => return,
            },
        };
        self.send(result);
    }

    pub fn is_abandoned(&self) -> bool {
        self.sender.as_ref().is_none_or(oneshot::Sender::is_closed)
    }

    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Passes on to the caller whatever `source` reports.
    pub fn show_progress_of(&self, source: &ProgressSink) {
        if let Some(progress) = &self.origin.progress {
            source.forward_to(progress.clone());
        }
    }
}

/// Defines a message between actors.
macro_rules! message {
    (
        $(#[$meta:meta])*
        $visibility:vis $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)? }
        -> $reply:ty $(, within $deadline:expr)?
    ) => {
        $(#[$meta])*
        $visibility struct $name { $($(#[$field_meta])* pub $field: $type),* }

        impl $crate::runtime::Message for $name {
            type Reply = $reply;
            $(const DEADLINE: std::time::Duration = $deadline;)?

            fn shown(&self) -> serde_json::Map<String, serde_json::Value> {
                #[allow(unused_imports)]
                use $crate::runtime::shown::{Field, Hidden};
                let fields: &[(&str, Option<serde_json::Value>)] =
                    &[$((stringify!($field), Field(&self.$field).shown())),*];
                fields.iter().filter_map(|(name, value)| Some((name.to_string(), value.clone()?))).collect()
            }
        }
    };
}

/// Defines a message that users can send. This one definition gives its JSON form, help and schema.
macro_rules! public_message {
    (
        $(#[$meta:meta])*
        $public_name:literal $name:ident $fields:tt -> $reply:ty $(, within $deadline:expr)?
    ) => {
        $crate::runtime::message! {
            #[derive(Debug, Clone, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
            #[serde(deny_unknown_fields)]
            $(#[$meta])*
            pub $name $fields -> $reply $(, within $deadline)?
        }

        impl $crate::runtime::Public for $name {
            const NAME: &'static str = $public_name;
        }
    };
}

pub(crate) use message;
pub(crate) use public_message;
