//! Any agent that speaks version 1 of the Agent Client Protocol.
//!
//! ```text
//! initialize → session/new, session/resume or session/load → session/prompt…
//! ```
//!
//! Berth offers it no files and no terminals: it runs beside the workspace, and uses its own tools.

use std::{collections::HashMap, mem};

use agent_client_protocol_schema::{
    ProtocolVersion,
    v1::{
        self, CancelNotification, ContentBlock, ContentChunk, Cost, EmbeddedResourceResource, ErrorCode,
        Implementation, InitializeRequest, InitializeResponse, LoadSessionRequest, MessageId,
        NewSessionRequest, NewSessionResponse, PermissionOptionId, PermissionOptionKind, PromptRequest,
        PromptResponse, RequestPermissionOutcome, RequestPermissionRequest, RequestPermissionResponse,
        ResumeSessionRequest, SelectedPermissionOutcome, SessionId, SessionNotification, SessionUpdate,
        StopReason, ToolCall, ToolCallContent, ToolCallId, ToolCallStatus, ToolCallUpdate, ToolKind,
    },
};
use berth_actors::{
    model::{Activity, Decision, Usage},
    protocol::{Permissions, StartTurn},
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::process::Command;

use super::{
    driver::{Driver, Outbox, Report, failed_resume, text},
    json_rpc::{self, Incoming, Peer, Refusal},
};
use crate::{
    layout::inside,
    worker::spawn::{self, NotStarted},
};

/// A longer thought is recorded in parts.
const THOUGHT_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Acp {
    peer: Peer<Call>,
    permissions: Permissions,
    resume: Option<SessionId>,
    /// Known once the handshake is done. What comes before is history, replayed.
    session: Option<SessionId>,
    is_resumable: bool,
    waiting_prompt: Option<String>,
    /// The id of the message whose last line is not ended yet.
    open_message: Option<Option<MessageId>>,
    thought: String,
    tools: HashMap<ToolCallId, Tool>,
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
struct Tool {
    call: ToolCall,
    is_announced: bool,
    is_finished: bool,
}

impl Driver for Acp {
    fn start(&mut self, turn: &StartTurn, out: &mut Outbox) -> Result<Command, NotStarted> {
        self.permissions = turn.agent.permissions;
        self.resume = turn.resume.clone().map(SessionId::new);
        self.tokens = turn.resume.is_none().then(Usage::default);
        self.must_report_cost = turn.bounds.cost.is_some();
        let client = Implementation::new("berth", env!("CARGO_PKG_VERSION"));
        let params = json!(InitializeRequest::new(ProtocolVersion::V1).client_info(client));
        self.peer.call(Call::Initialize, "initialize", params, out);
        spawn::command(&turn.agent.command)
    }

    fn prompt(&mut self, text: &str, out: &mut Outbox) {
        let Some(session) = &self.session else { return self.waiting_prompt = Some(text.into()) };
        let params = json!(PromptRequest::new(session.clone(), vec![text.into()]));
        self.peer.call(Call::Prompt, "session/prompt", params, out);
    }

    fn interrupt(&mut self, out: &mut Outbox) {
        let Some(session) = self.session.clone() else {
            self.waiting_prompt = None;
            return out.report(Report::Finished { failure: None });
        };
        out.send(json_rpc::notification("session/cancel", json!(CancelNotification::new(session))));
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
        let outcome = PermissionOptionId::deserialize(option)
            .map_or(RequestPermissionOutcome::Cancelled, |id| {
                RequestPermissionOutcome::Selected(SelectedPermissionOutcome::new(id))
            });
        out.send(json_rpc::reply(&handle["id"], json!(RequestPermissionResponse::new(outcome))));
    }

    fn receive(&mut self, message: &Value, out: &mut Outbox) {
        if let Err(error) = self.understand(message, out) {
            let reason =
                format!("the agent sent what is not ACP ({error}); check its `command` and its version");
            out.report(Report::Broken { reason });
        }
    }
}

impl Acp {
    fn understand(&mut self, message: &Value, out: &mut Outbox) -> serde_json::Result<()> {
        match self.peer.sort(message) {
            Some(Incoming::Reply(Call::Initialize, Ok(result))) => {
                self.open_session(InitializeResponse::deserialize(result)?, out);
            }
            Some(Incoming::Reply(Call::OpenSession, Ok(result))) => {
                self.session = Some(match self.resume.clone() {
                    Some(resumed) => resumed,
                    None => NewSessionResponse::deserialize(result)?.session_id,
                });
                if let Some(prompt) = self.waiting_prompt.take() {
                    self.prompt(&prompt, out);
                }
            }
            Some(Incoming::Reply(Call::Prompt, Ok(result))) => {
                // A stop reason that is newer than the schema leaves the process fit for use.
                let stop = PromptResponse::deserialize(result).map_err(|_| &result["stopReason"]);
                self.stopped(stop, out);
            }
            Some(Incoming::Reply(call, Err(refusal))) => self.refused(call, refusal, out),
            Some(Incoming::Request { id, method: "session/request_permission", params }) => {
                self.ask(id, RequestPermissionRequest::deserialize(params)?, out);
            }
            Some(Incoming::Request { id, method, .. }) => out.send(json_rpc::not_offered(id, method)),
            Some(Incoming::Notification { method: "session/update", params }) => {
                // One that is newer than the schema is still kept as a `raw` event.
                if let Ok(notification) = SessionNotification::deserialize(params) {
                    self.update(notification.update, out);
                }
            }
            Some(Incoming::Notification { .. }) | None => {}
        }
        Ok(())
    }

    fn open_session(&mut self, agent: InitializeResponse, out: &mut Outbox) {
        let (version, can) = (agent.protocol_version, agent.agent_capabilities);
        if version != ProtocolVersion::V1 {
            let reason = format!("the agent speaks version {version} of ACP; use one that speaks version 1");
            return out.report(Report::Broken { reason });
        }
        let (method, params) = match self.resume.clone() {
            None => ("session/new", json!(NewSessionRequest::new(inside::WORKSPACE))),
            Some(id) if can.session_capabilities.resume.is_some() => {
                ("session/resume", json!(ResumeSessionRequest::new(id, inside::WORKSPACE)))
            }
            Some(id) if can.load_session => {
                ("session/load", json!(LoadSessionRequest::new(id, inside::WORKSPACE)))
            }
            Some(_) => {
                return out
                    .report(Report::Broken { reason: failed_resume("it offers no way to load a session") });
            }
        };
        self.peer.call(Call::OpenSession, method, params, out);
    }

    fn refused(&mut self, call: Call, refusal: Refusal, out: &mut Outbox) {
        self.end_passage(out);
        let reason = match call {
            _ if refusal.code() == Some(i32::from(ErrorCode::AuthRequired).into()) => format!(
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

    fn stopped(&mut self, stop: Result<PromptResponse, &Value>, out: &mut Outbox) {
        self.end_passage(out);
        self.announce_conversation(out);
        if let Ok(PromptResponse { usage: Some(usage), .. }) = &stop {
            self.count_tokens(usage, out);
        }
        if mem::take(&mut self.must_report_cost) && self.cost.is_none() {
            let warning = "the agent reported no cost in US dollars, so max_cost can't stop it; bound it with \
                           turn_timeout";
            out.report(Report::Notice(warning.into()));
        }
        let failure = match stop.map(|stop| stop.stop_reason) {
            Ok(StopReason::EndTurn) => None,
            Ok(StopReason::MaxTokens) => {
                Some("the agent reached its limit of tokens; prompt it to go on".into())
            }
            Ok(StopReason::MaxTurnRequests) => {
                Some("the agent reached its limit of steps; prompt it to go on".into())
            }
            Ok(StopReason::Refusal) => Some("the agent refused to go on".into()),
            Ok(StopReason::Cancelled) => Some("the agent cancelled the turn".into()),
            Ok(other) => Some(format!("the agent stopped for the reason {other:?}")),
            Err(unknown) => Some(format!("the agent stopped for the reason {unknown}")),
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
            out.activity(Activity::Conversation { id: id.to_string() });
        }
    }

    fn update(&mut self, update: SessionUpdate, out: &mut Outbox) {
        match update {
            SessionUpdate::UsageUpdate(usage) => self.count_cost(usage.cost, out),
            _ if self.session.is_none() => {}
            SessionUpdate::AgentMessageChunk(chunk) => self.say(chunk, out),
            SessionUpdate::AgentThoughtChunk(chunk) => {
                self.end_line(out);
                self.thought += words(&chunk.content);
                if self.thought.len() > THOUGHT_BYTES {
                    self.end_thought(out);
                }
            }
            SessionUpdate::ToolCall(call) => self.update_tool(call.into(), out).report(false, out),
            SessionUpdate::ToolCallUpdate(update) => self.update_tool(update, out).report(false, out),
            _ => {}
        }
    }

    fn say(&mut self, chunk: ContentChunk, out: &mut Outbox) {
        let words = words(&chunk.content);
        if words.is_empty() {
            return;
        }
        self.announce_conversation(out);
        if self.open_message.as_ref() != Some(&chunk.message_id) {
            self.end_passage(out);
        }
        self.open_message = (!words.ends_with('\n')).then_some(chunk.message_id);
        out.report(Report::Output(words.into()));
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

    fn update_tool(&mut self, update: ToolCallUpdate, out: &mut Outbox) -> &mut Tool {
        let id = update.tool_call_id;
        if !self.tools.contains_key(&id) {
            self.announce_conversation(out);
            self.end_passage(out);
        }
        let new = Tool { call: ToolCall::new(id.clone(), "tool"), is_announced: false, is_finished: false };
        let tool = self.tools.entry(id).or_insert(new);
        tool.call.update(update.fields);
        tool
    }

    fn ask(&mut self, id: &Value, request: RequestPermissionRequest, out: &mut Outbox) {
        use PermissionOptionKind::{AllowAlways, AllowOnce, RejectAlways, RejectOnce};
        let [allow, deny] = [[AllowOnce, AllowAlways], [RejectOnce, RejectAlways]].map(|kinds| {
            let of_kind = |kind| request.options.iter().find(|option| option.kind == kind);
            kinds.into_iter().find_map(of_kind).map(|option| &option.option_id)
        });
        let handle = json!({"id": id, "allow": allow, "deny": deny});
        let call = self.update_tool(request.tool_call, out);
        call.report(true, out);
        let (tool, input) = call.describe();
        match self.permissions {
            Permissions::Allow => self.answer(handle, Decision::Allow, out),
            Permissions::Ask => out.report(Report::Asks { handle, tool, input }),
        }
    }

    fn count_cost(&mut self, cost: Option<Cost>, out: &mut Outbox) {
        let Some(Cost { amount: total, .. }) = cost.filter(|cost| cost.currency == "USD") else { return };
        let more = growth(self.cost.replace(total).unwrap_or(0.0), total);
        if more > 0.0 && self.session.is_some() {
            out.activity(Activity::Usage(Usage { cost: Some(more), ..Usage::default() }));
        }
    }

    fn count_tokens(&mut self, usage: &v1::Usage, out: &mut Outbox) {
        let v1::Usage { input_tokens, output_tokens, .. } = *usage;
        let cached_input_tokens = usage.cached_read_tokens.unwrap_or(0);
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
        let (id, status) = (self.call.tool_call_id.to_string(), self.call.status);
        let has_ended = matches!(status, ToolCallStatus::Completed | ToolCallStatus::Failed);
        let has_input = self.call.raw_input.as_ref().is_some_and(|input| *input != json!({}));
        let is_known = is_asked_for || has_input || status != ToolCallStatus::Pending;
        if is_known && !mem::replace(&mut self.is_announced, true) {
            let (name, input) = self.describe();
            out.activity(Activity::ToolCall { id: id.clone(), name, input });
        }
        if has_ended && !mem::replace(&mut self.is_finished, true) {
            out.activity(Activity::ToolResult {
                id,
                output: self.output(),
                is_error: status == ToolCallStatus::Failed,
            });
        }
    }

    /// Its name and input.
    fn describe(&self) -> (String, Value) {
        let ToolCall { name, kind, title, content, raw_input, .. } = &self.call;
        let kind = (*kind != ToolKind::Other).then(|| text(&json!(kind)));
        (
            name.clone().or(kind).unwrap_or_else(|| title.clone()),
            raw_input.clone().unwrap_or_else(|| json!({"description": title, "content": content})),
        )
    }

    fn output(&self) -> String {
        let parts = self.call.content.iter().map(|part| match part {
            ToolCallContent::Content(part) => words(&part.content).into(),
            ToolCallContent::Diff(diff) => format!("changed {}", diff.path.display()),
            _ => String::new(),
        });
        let shown = parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n");
        match self.call.raw_output.as_ref().filter(|_| shown.is_empty()) {
            None => shown,
            Some(Value::String(raw)) => raw.clone(),
            Some(raw) => raw.to_string(),
        }
    }
}

/// What a block of content has that can be read.
fn words(block: &ContentBlock) -> &str {
    match block {
        ContentBlock::Text(block) => &block.text,
        ContentBlock::ResourceLink(link) => &link.uri,
        ContentBlock::Resource(embedded) => match &embedded.resource {
            EmbeddedResourceResource::TextResourceContents(resource) => &resource.text,
            _ => "",
        },
        _ => "",
    }
}

/// A total that fell was started again.
fn growth<T: PartialOrd + std::ops::Sub<Output = T>>(before: T, now: T) -> T {
    if now < before { now } else { now - before }
}

#[cfg(test)]
mod tests;
