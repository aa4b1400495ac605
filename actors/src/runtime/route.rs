//! The JSON form of messages: the one mechanism by which `berth send` reaches any actor.

use futures_util::{FutureExt, future::BoxFuture};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Actor, Addr, Context, Handler, Origin, Public, Reply, Vitals, public_message};
use crate::{
    model::{Code, Result},
    suggest,
};

type Sender<A> = fn(Addr<A>, &[u8], Origin) -> Result<BoxFuture<'static, Result<String>>>;

/// Makes one message of one actor public.
pub struct Route<A> {
    name: &'static str,
    help: fn() -> MessageHelp,
    send: Sender<A>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MessageHelp {
    pub name: String,
    pub description: String,
    /// A JSON Schema.
    pub arguments: Value,
    /// A JSON Schema.
    pub reply: Value,
    /// Arguments that it accepts.
    #[serde(default)]
    pub example: Value,
}

impl<A: Actor> Route<A> {
    pub fn to<M: Public>() -> Self
    where
        A: Handler<M>,
    {
        Self { name: M::NAME, help: help::<M>, send: send::<A, M> }
    }

    fn all() -> Vec<Self> {
        let mut routes = A::routes();
        routes.insert(0, Self::to::<Status>());
        routes
    }

    pub(crate) fn list() -> Vec<MessageHelp> {
        Self::all().iter().map(|route| (route.help)()).collect()
    }

    pub(super) fn dispatch(
        to: Addr<A>,
        name: &str,
        json: &[u8],
        origin: Origin,
    ) -> Result<BoxFuture<'static, Result<String>>> {
        let routes = Self::all();
        let Some(route) = routes.iter().find(|route| route.name == name) else {
            let hint = suggest::hint(name, routes.iter().map(|route| route.name));
            return Err(
                Code::UnknownMessage.error(format_args!("{} has no message {name:?}; {hint}", to.path()))
            );
        };
        (route.send)(to, json, origin)
    }
}

fn help<M: Public>() -> MessageHelp {
    let arguments = schemars::schema_for!(M).to_value();
    let fields = arguments["properties"].as_object().into_iter().flatten();
    let example = fields.filter_map(|(name, field)| Some((name.clone(), field["examples"].get(0)?.clone())));
    MessageHelp {
        example: Value::Object(example.collect()),
        name: M::NAME.into(),
        description: arguments["description"].as_str().unwrap_or_default().replace('\n', " "),
        arguments,
        reply: schemars::schema_for!(M::Reply).to_value(),
    }
}

fn send<A: Handler<M>, M: Public>(
    to: Addr<A>,
    json: &[u8],
    origin: Origin,
) -> Result<BoxFuture<'static, Result<String>>> {
    let json = match json.trim_ascii() {
        b"" => b"{}",
        json => json,
    };
    let refuse = |cause: &dyn std::fmt::Display| {
        let (name, path) = (M::NAME, to.path());
        Code::InvalidRequest
            .error(format_args!("bad JSON for {name:?}: {cause}; see `berth messages {path}`"))
    };
    // serde would also take an array as the fields in order, which would make that order public.
    if !json.starts_with(b"{") {
        return Err(refuse(&"expected an object"));
    }
    let message: M = serde_json::from_slice(json).map_err(|error| refuse(&error))?;
    Ok(async move {
        let reply = to.call_as(message, origin).await?;
        serde_json::to_string(&reply).map_err(|error| Code::Internal.error(error))
    }
    .boxed())
}

#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
pub struct StatusReport {
    #[serde(flatten)]
    pub vitals: Vitals,
    /// What this kind of actor holds.
    pub detail: Value,
}

public_message! {
    /// Report the actor's vital signs and what it holds.
    "status" Status {} -> StatusReport
}

impl<A: Actor> Handler<Status> for A {
    async fn handle(&mut self, _: Status, reply: Reply<StatusReport>, cx: &mut Context<Self>) -> Result<()> {
        reply.ok(StatusReport { vitals: cx.me().node().vitals(), detail: self.status() });
        Ok(())
    }
}
