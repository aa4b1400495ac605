//! Any agent that speaks version 1 of the Agent Client Protocol.
//!
//! ```text
//! initialize → session/new, session/resume or session/load → session/prompt…
//! ```
//!
//! Berth offers it no files and no terminals: it runs beside the workspace, and uses its own tools.

use std::{collections::HashMap, mem};

use berth_actors::{
    model::{Activity, Decision, Usage},
    protocol::{Permissions, StartTurn},
};
use serde_json::{Value, json};
use tokio::process::Command;

use super::{
    driver::{Driver, Outbox, Report, failed_resume, items, text},
    json_rpc::{self, Incoming, Peer, Refusal},
};
use crate::{
    layout::inside,
    worker::spawn::{self, NotStarted},
};

const VERSION: u64 = 1;
const AUTH_REQUIRED: i64 = -32000;
/// A longer thought is recorded in parts.
const THOUGHT_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Acp {
    peer: Peer<Call>,
    permissions: Permissions,
    resume: Option<String>,
    /// Known once the handshake is done. What comes before is history, replayed.
    session: Option<String>,
    is_resumable: bool,
    waiting_prompt: Option<String>,
    /// The id of the message whose last line is not ended yet.
    open_message: Option<Value>,
    thought: String,
    tools: HashMap<String, Tool>,
    /// The agent's figures are totals for the session.
    cost: Option<f64>,
    /// Unknown after a resume.
    tokens: Option<Usage>,
    must_report_cost: bool,
}

#[derive(Clone, Copy)]
enum Call {
    Initialize,
    OpenSession,
    Prompt,
}

/// What the updates to one call have said so far.
#[derive(Default)]
struct Tool {
    fields: Value,
    is_announced: bool,
    is_finished: bool,
}

impl Driver for Acp {
    fn start(&mut self, turn: &StartTurn, out: &mut Outbox) -> Result<Command, NotStarted> {
        self.permissions = turn.agent.permissions;
        self.resume = turn.resume.clone();
        self.tokens = turn.resume.is_none().then(Usage::default);
        self.must_report_cost = turn.bounds.cost.is_some();
        let client = json!({"name": "berth", "title": "Berth", "version": env!("CARGO_PKG_VERSION")});
        let params = json!({"protocolVersion": VERSION, "clientCapabilities": {}, "clientInfo": client});
        self.peer.call(Call::Initialize, "initialize", params, out);
        spawn::command(&turn.agent.command)
    }

    fn prompt(&mut self, text: &str, out: &mut Outbox) {
        let Some(session) = &self.session else { return self.waiting_prompt = Some(text.into()) };
        let params = json!({"sessionId": session, "prompt": [{"type": "text", "text": text}]});
        self.peer.call(Call::Prompt, "session/prompt", params, out);
    }

    fn interrupt(&mut self, out: &mut Outbox) {
        match self.waiting_prompt.take() {
            Some(_) => out.report(Report::Finished { failure: None }),
            None => out.send(json_rpc::notification("session/cancel", json!({"sessionId": self.session}))),
        }
    }

    fn redact(&self, message: &mut Value) {
        if let Some(update) = message.pointer_mut("/params/update")
            && matches!(update["sessionUpdate"].as_str(), Some("agent_message_chunk" | "agent_thought_chunk"))
            && let Some(text) = update.pointer_mut("/content/text")
        {
            *text = "".into();
        }
    }

    fn is_shaking_hands(&self) -> bool {
        self.session.is_none()
    }

    fn answer(&mut self, handle: Value, decision: Decision, out: &mut Outbox) {
        let option = match decision {
            Decision::Allow => &handle["allow"],
            Decision::Deny => &handle["deny"],
            Decision::Withdrawn => &Value::Null,
        };
        let outcome = match option {
            Value::Null => json!({"outcome": "cancelled"}),
            _ => json!({"outcome": "selected", "optionId": option}),
        };
        out.send(json_rpc::reply(&handle["id"], json!({"outcome": outcome})));
    }

    fn receive(&mut self, message: &Value, out: &mut Outbox) {
        match self.peer.sort(message) {
            Some(Incoming::Reply(Call::Initialize, Ok(result))) => self.open_session(result, out),
            Some(Incoming::Reply(Call::OpenSession, Ok(result))) => self.opened(result, out),
            Some(Incoming::Reply(Call::Prompt, Ok(result))) => self.stopped(result, out),
            Some(Incoming::Reply(call, Err(refusal))) => self.refused(call, refusal, out),
            Some(Incoming::Request { id, method: "session/request_permission", params }) => {
                self.ask(id, params, out);
            }
            Some(Incoming::Request { id, method, .. }) => out.send(json_rpc::not_offered(id, method)),
            Some(Incoming::Notification { method: "session/update", params }) => {
                self.update(&params["update"], out);
            }
            Some(Incoming::Notification { .. }) | None => {}
        }
    }
}

impl Acp {
    fn open_session(&mut self, agent: &Value, out: &mut Outbox) {
        let (version, can) = (&agent["protocolVersion"], &agent["agentCapabilities"]);
        if *version != VERSION {
            let reason = format!("the agent speaks version {version} of ACP; use one that speaks {VERSION}");
            return out.report(Report::Broken { reason });
        }
        let mut params = json!({"cwd": inside::WORKSPACE, "mcpServers": []});
        let Some(session) = &self.resume else {
            return self.peer.call(Call::OpenSession, "session/new", params, out);
        };
        params["sessionId"] = json!(session);
        if can["sessionCapabilities"]["resume"].is_object() {
            self.peer.call(Call::OpenSession, "session/resume", params, out);
        } else if can["loadSession"] == true {
            self.peer.call(Call::OpenSession, "session/load", params, out);
        } else {
            out.report(Report::Broken { reason: failed_resume("it offers no way to load a session") });
        }
    }

    fn opened(&mut self, result: &Value, out: &mut Outbox) {
        self.session = Some(self.resume.clone().unwrap_or_else(|| text(&result["sessionId"])));
        if let Some(prompt) = self.waiting_prompt.take() {
            self.prompt(&prompt, out);
        }
    }

    fn refused(&mut self, call: Call, refusal: Refusal, out: &mut Outbox) {
        self.end_passage(out);
        let reason = match call {
            _ if refusal.code() == Some(AUTH_REQUIRED) => format!(
                "the agent needs a key or a login ({refusal}); name its key's variable in the agent's `secrets` \
                 and set it in the profile's env_file, or log in with `berth exec`"
            ),
            Call::Prompt => return self.finish(Some(refusal.to_string()), out),
            Call::OpenSession if self.resume.is_some() => failed_resume(&refusal.to_string()),
            Call::Initialize | Call::OpenSession => {
                format!("the agent can't start ({refusal}); check its `command` and its own settings")
            }
        };
        out.report(Report::Broken { reason });
    }

    fn stopped(&mut self, result: &Value, out: &mut Outbox) {
        self.end_passage(out);
        self.announce_conversation(out);
        self.count_tokens(&result["usage"], out);
        if mem::take(&mut self.must_report_cost) && self.cost.is_none() {
            let warning = "the agent reported no cost in US dollars, so max_cost can't stop it; bound it with \
                           turn_timeout";
            out.report(Report::Notice(warning.into()));
        }
        let failure = match result["stopReason"].as_str() {
            Some("end_turn") => None,
            Some("max_tokens") => Some("the agent reached its limit of tokens; prompt it to go on".into()),
            Some("max_turn_requests") => {
                Some("the agent reached its limit of steps; prompt it to go on".into())
            }
            Some("refusal") => Some("the agent refused to go on".into()),
            Some("cancelled") => Some("the agent cancelled the turn".into()),
            _ => Some(format!("the agent stopped for the reason {}", result["stopReason"])),
        };
        self.finish(failure, out);
    }

    fn finish(&mut self, failure: Option<String>, out: &mut Outbox) {
        self.tools.clear();
        out.report(Report::Finished { failure });
    }

    /// An agent may store nothing until its model has answered.
    fn announce_conversation(&mut self, out: &mut Outbox) {
        if let Some(id) = self.session.clone().filter(|_| !self.is_resumable) {
            self.is_resumable = true;
            out.activity(Activity::Conversation { id });
        }
    }

    fn update(&mut self, update: &Value, out: &mut Outbox) {
        match update["sessionUpdate"].as_str().unwrap_or_default() {
            "usage_update" => self.count_cost(&update["cost"], out),
            _ if self.session.is_none() => {}
            "agent_message_chunk" => self.say(&update["messageId"], words(&update["content"]), out),
            "agent_thought_chunk" => {
                self.end_line(out);
                self.thought += &words(&update["content"]);
                if self.thought.len() > THOUGHT_BYTES {
                    self.end_thought(out);
                }
            }
            "tool_call" | "tool_call_update" => self.update_tool(update, out).report(false, out),
            _ => {}
        }
    }

    fn say(&mut self, message: &Value, words: String, out: &mut Outbox) {
        if words.is_empty() {
            return;
        }
        self.announce_conversation(out);
        if self.open_message.as_ref() != Some(message) {
            self.end_passage(out);
        }
        self.open_message = (!words.ends_with('\n')).then(|| message.clone());
        out.report(Report::Output(words));
    }

    fn end_passage(&mut self, out: &mut Outbox) {
        self.end_line(out);
        self.end_thought(out);
    }

    fn end_line(&mut self, out: &mut Outbox) {
        if self.open_message.take().is_some() {
            out.report(Report::Output("\n".into()));
        }
    }

    fn end_thought(&mut self, out: &mut Outbox) {
        if !self.thought.is_empty() {
            out.activity(Activity::Thinking { text: mem::take(&mut self.thought) });
        }
    }

    fn update_tool(&mut self, update: &Value, out: &mut Outbox) -> &mut Tool {
        let id = text(&update["toolCallId"]);
        if !self.tools.contains_key(&id) {
            self.announce_conversation(out);
            self.end_passage(out);
        }
        let tool = self.tools.entry(id).or_default();
        for (name, value) in update.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            tool.fields[name] = value.clone();
        }
        tool
    }

    fn ask(&mut self, id: &Value, params: &Value, out: &mut Outbox) {
        let option = |kinds: [&str; 2]| {
            let of_kind = |kind| items(&params["options"]).find(|option| option["kind"] == kind);
            kinds.into_iter().find_map(of_kind).map(|option| &option["optionId"])
        };
        let (allow, deny) =
            (option(["allow_once", "allow_always"]), option(["reject_once", "reject_always"]));
        let handle = json!({"id": id, "allow": allow, "deny": deny});
        let call = self.update_tool(&params["toolCall"], out);
        call.report(true, out);
        let (tool, input) = call.describe();
        match self.permissions {
            Permissions::Allow => self.answer(handle, Decision::Allow, out),
            Permissions::Ask => out.report(Report::Asks { handle, tool, input }),
        }
    }

    fn count_cost(&mut self, cost: &Value, out: &mut Outbox) {
        let Some(total) = cost["amount"].as_f64().filter(|_| cost["currency"] == "USD") else { return };
        let more = growth(self.cost.replace(total).unwrap_or(0.0), total);
        if more > 0.0 && self.session.is_some() {
            out.activity(Activity::Usage(Usage { cost: Some(more), ..Usage::default() }));
        }
    }

    fn count_tokens(&mut self, usage: &Value, out: &mut Outbox) {
        let Some(input_tokens) = usage["inputTokens"].as_u64() else { return };
        let [cached_input_tokens, output_tokens] =
            ["cachedReadTokens", "outputTokens"].map(|name| usage[name].as_u64().unwrap_or(0));
        let total = Usage { input_tokens, cached_input_tokens, output_tokens, cost: None };
        if let Some(before) = self.tokens.replace(total) {
            out.activity(Activity::Usage(Usage {
                input_tokens: growth(before.input_tokens, input_tokens),
                cached_input_tokens: growth(before.cached_input_tokens, cached_input_tokens),
                output_tokens: growth(before.output_tokens, output_tokens),
                cost: None,
            }));
        }
    }
}

impl Tool {
    /// A pending call's input may still be on its way, unless it is asked for.
    fn report(&mut self, is_asked_for: bool, out: &mut Outbox) {
        let (id, status) = (text(&self.fields["toolCallId"]), text(&self.fields["status"]));
        let has_ended = status == "completed" || status == "failed";
        let has_input = self.fields["rawInput"].as_object().is_some_and(|input| !input.is_empty());
        let is_known = is_asked_for || has_input || has_ended || status == "in_progress";
        if is_known && !mem::replace(&mut self.is_announced, true) {
            let (name, input) = self.describe();
            out.activity(Activity::ToolCall { id: id.clone(), name, input });
        }
        if has_ended && !mem::replace(&mut self.is_finished, true) {
            out.activity(Activity::ToolResult { id, output: self.output(), is_error: status == "failed" });
        }
    }

    /// Its name and input.
    fn describe(&self) -> (String, Value) {
        let call = &self.fields;
        let names =
            [&call["name"], &call["kind"], &call["title"]].into_iter().filter(|name| *name != "other");
        let input = call.get("rawInput").cloned();
        (
            names.filter_map(Value::as_str).next().unwrap_or("tool").into(),
            input.unwrap_or_else(|| json!({"description": call["title"], "content": call["content"]})),
        )
    }

    fn output(&self) -> String {
        let parts = items(&self.fields["content"]).map(|part| match part["type"].as_str() {
            Some("diff") => format!("changed {}", text(&part["path"])),
            _ => words(&part["content"]),
        });
        let shown = parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n");
        match self.fields.get("rawOutput").filter(|_| shown.is_empty()) {
            None => shown,
            Some(Value::String(raw)) => raw.clone(),
            Some(raw) => raw.to_string(),
        }
    }
}

/// What a block of content has that can be read.
fn words(block: &Value) -> String {
    let readable = [&block["text"], &block["resource"]["text"], &block["uri"]];
    readable.into_iter().find_map(Value::as_str).unwrap_or_default().into()
}

/// A total that fell was started again.
fn growth<T: PartialOrd + std::ops::Sub<Output = T>>(before: T, now: T) -> T {
    if now < before { now } else { now - before }
}

#[cfg(test)]
mod tests;
