//! Codex, through `codex app-server`.
//!
//! ```text
//! initialize → account/login/start (with a key) or account/read → thread/start or thread/resume → turn/start…
//! ```

use std::collections::HashMap;

use berth_actors::{
    model::{Activity, Decision, Usage},
    protocol::{Permissions, Secret, StartTurn},
};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::process::Command;

use super::{
    driver::{Driver, Outbox, Report, failed_resume, items, text},
    json_rpc::{self, Incoming, Peer, Refusal},
};
use crate::worker::spawn::{self, NotStarted};

const KEY_VARIABLES: [&str; 2] = ["CODEX_API_KEY", "OPENAI_API_KEY"];
const SIGN_IN: &str = "set OPENAI_API_KEY in the profile's env_file or the daemon's environment, or run `berth \
                       exec ID -- codex login --device-auth`";

const DEFAULT_SETTINGS: [(&str, &str); 4] = [
    ("analytics.enabled", "false"),
    ("check_for_update_on_startup", "false"),
    // A snapshot is a file that holds the whole environment, keys included.
    ("features.shell_snapshot", "false"),
    // The container is the boundary, and has no capabilities with which to build another.
    ("sandbox_mode", "danger-full-access"),
];
const KEY_IN_MEMORY: (&str, &str) = ("cli_auth_credentials_store", "ephemeral");

/// Each comes again, whole, in its item. In pieces, a secret would slip past the mask.
const UNWANTED: [&str; 8] = [
    "item/agentMessage/delta",
    "item/commandExecution/outputDelta",
    "item/fileChange/outputDelta",
    "item/plan/delta",
    "item/reasoning/summaryPartAdded",
    "item/reasoning/summaryTextDelta",
    "item/reasoning/textDelta",
    "turn/diff/updated",
];

#[derive(Default)]
pub struct Codex {
    peer: Peer<Call>,
    permissions: Permissions,
    model: Option<String>,
    /// With the name of its variable.
    key: Option<(&'static str, Secret)>,
    resume: Option<String>,
    /// Known once the handshake is done.
    thread: Option<String>,
    is_resumable: bool,
    turn: Turn,
    /// Ours, and those of sub-agents.
    threads: HashMap<String, Thread>,
    /// The calls under way, by item. A request for approval only names its item.
    tools: HashMap<String, (String, Value)>,
    /// The field in which each pending request takes its decision.
    requests: HashMap<Value, &'static str>,
    limit_resets_at: Option<Timestamp>,
}

#[derive(Clone, Copy)]
enum Call {
    Initialize,
    LogIn,
    ReadAccount,
    OpenThread,
    StartTurn,
    Interrupt,
}

#[derive(Default)]
enum Turn {
    #[default]
    None,
    AwaitsThread(String),
    /// Codex refuses an interrupt until it has announced the turn.
    Asked {
        interrupted: bool,
    },
    Running(Value),
}

#[derive(Default)]
struct Thread {
    last_turn: Value,
    is_working: bool,
    counted: Value,
}

impl Driver for Codex {
    fn start(&mut self, turn: &StartTurn, out: &mut Outbox) -> Result<Command, NotStarted> {
        let words = &turn.agent.command;
        self.permissions = turn.agent.permissions;
        self.resume = turn.resume.clone();
        // Codex accepts this option before `app-server`, and then ignores it.
        self.model = words.iter().enumerate().rev().find_map(|(place, word)| match word.as_str() {
            "-m" | "--model" => words.get(place + 1).cloned(),
            _ => word.strip_prefix("--model=").map(Into::into),
        });
        self.key = KEY_VARIABLES.into_iter().find_map(|name| {
            let key =
                turn.secrets.get(name).cloned().or_else(|| turn.agent.env.get(name).map(Secret::new))?;
            (!key.expose().is_empty()).then_some((name, key))
        });

        let mut command = spawn::command(words)?;
        for (name, value) in DEFAULT_SETTINGS.into_iter().chain(self.key.as_ref().map(|_| KEY_IN_MEMORY)) {
            if !words.iter().any(|word| word.trim_start_matches("--config=").split('=').next() == Some(name))
            {
                command.args(["-c", &format!("{name}={value}")]);
            }
        }
        command.arg("app-server");

        if turn.bounds.cost.is_some() {
            let warning = "Codex reports no cost, so max_cost can't stop it; bound it with turn_timeout";
            out.report(Report::Notice(warning.into()));
        }
        let client = json!({"name": "berth", "title": "Berth", "version": env!("CARGO_PKG_VERSION")});
        let params = json!({"clientInfo": client, "capabilities": {"optOutNotificationMethods": UNWANTED}});
        self.peer.call(Call::Initialize, "initialize", params, out);
        Ok(command)
    }

    fn prompt(&mut self, text: &str, out: &mut Outbox) {
        let Some(thread) = &self.thread else { return self.turn = Turn::AwaitsThread(text.into()) };
        self.turn = Turn::Asked { interrupted: false };
        let params = json!({"threadId": thread, "input": [{"type": "text", "text": text}]});
        self.peer.call(Call::StartTurn, "turn/start", params, out);
    }

    fn interrupt(&mut self, out: &mut Outbox) {
        match &mut self.turn {
            Turn::None | Turn::AwaitsThread(_) => self.finish(None, out),
            Turn::Asked { interrupted } => *interrupted = true,
            Turn::Running(turn) => {
                let params = json!({"threadId": self.thread, "turnId": turn});
                self.peer.call(Call::Interrupt, "turn/interrupt", params, out);
            }
        }
    }

    fn is_shaking_hands(&self) -> bool {
        self.thread.is_none()
    }

    fn answer(&mut self, handle: Value, decision: Decision, out: &mut Outbox) {
        let decision = match decision {
            Decision::Allow => "accept",
            Decision::Deny => "decline",
            Decision::Withdrawn => "cancel",
        };
        if let Some(field) = self.requests.remove(&handle) {
            out.send(json_rpc::reply(&handle, json!({field: decision})));
        }
    }

    fn receive(&mut self, message: &Value, out: &mut Outbox) {
        match self.peer.sort(message) {
            Some(Incoming::Reply(call, Ok(result))) => self.granted(call, result, out),
            Some(Incoming::Reply(call, Err(refusal))) => self.refused(call, refusal, out),
            Some(Incoming::Request { id, method, params }) => self.requested(id, method, params, out),
            Some(Incoming::Notification { method, params }) => self.notified(method, params, out),
            None => {}
        }
    }
}

impl Codex {
    fn granted(&mut self, call: Call, result: &Value, out: &mut Outbox) {
        match call {
            Call::Initialize => {
                out.send(json_rpc::notification("initialized", json!({})));
                // The server reads no key from its environment.
                match &self.key {
                    Some((_, key)) => {
                        let params = json!({"type": "apiKey", "apiKey": key.expose()});
                        self.peer.call(Call::LogIn, "account/login/start", params, out);
                    }
                    None => self.peer.call(Call::ReadAccount, "account/read", json!({}), out),
                }
            }
            Call::ReadAccount if result["account"].is_null() && result["requiresOpenaiAuth"] == true => {
                out.report(Report::Broken { reason: format!("Codex has no key and no login; {SIGN_IN}") });
            }
            Call::LogIn | Call::ReadAccount => self.open_thread(out),
            Call::OpenThread => {
                self.thread = Some(text(&result["thread"]["id"]));
                if let Turn::AwaitsThread(prompt) = std::mem::take(&mut self.turn) {
                    self.prompt(&prompt, out);
                }
            }
            Call::StartTurn | Call::Interrupt => {}
        }
    }

    fn open_thread(&mut self, out: &mut Outbox) {
        let policy = if self.permissions == Permissions::Ask { "untrusted" } else { "never" };
        let mut params = json!({"approvalPolicy": policy, "model": self.model});
        let Some(thread) = &self.resume else {
            return self.peer.call(Call::OpenThread, "thread/start", params, out);
        };
        params["threadId"] = json!(thread);
        params["excludeTurns"] = json!(true);
        self.peer.call(Call::OpenThread, "thread/resume", params, out);
    }

    fn refused(&mut self, call: Call, refusal: Refusal, out: &mut Outbox) {
        let reason = match call {
            // The turn ended first.
            Call::Interrupt => return,
            Call::StartTurn => return self.finish(Some(format!("Codex refused the prompt: {refusal}")), out),
            Call::OpenThread if self.resume.is_some() => failed_resume(&refusal.to_string()),
            Call::LogIn | Call::ReadAccount => format!("Codex can't sign in ({refusal}); {SIGN_IN}"),
            Call::Initialize | Call::OpenThread => {
                format!("Codex can't start ({refusal}); check its version and the profile's agent_args")
            }
        };
        out.report(Report::Broken { reason });
    }

    fn requested(&mut self, id: &Value, method: &str, params: &Value, out: &mut Outbox) {
        let (field, (tool, input)) = match method {
            "item/commandExecution/requestApproval" => ("decision", shell(params)),
            "item/fileChange/requestApproval" => {
                let call = self.tools.get(&text(&params["itemId"])).cloned();
                ("decision", call.unwrap_or_else(|| patch(params)))
            }
            "mcpServer/elicitation/request" if params["_meta"]["codex_approval_kind"] == "mcp_tool_call" => {
                let input =
                    json!({"message": params["message"], "arguments": params["_meta"]["tool_params"]});
                ("action", (text(&params["serverName"]), input))
            }
            _ => return out.send(json_rpc::not_offered(id, method)),
        };
        self.requests.insert(id.clone(), field);
        match self.permissions {
            Permissions::Allow => self.answer(id.clone(), Decision::Allow, out),
            Permissions::Ask => out.report(Report::Asks { handle: id.clone(), tool, input }),
        }
    }

    fn notified(&mut self, method: &str, params: &Value, out: &mut Outbox) {
        let is_ours = self.thread.is_some() && self.thread.as_deref() == params["threadId"].as_str();
        match method {
            "turn/started" | "turn/completed" => self.turned(method == "turn/started", is_ours, params, out),
            "item/started" => self.call_tool(&params["item"], out),
            "item/completed" => self.completed(&params["item"], is_ours, out),
            "thread/tokenUsage/updated" => self.count(params, out),
            "error" => self.erred(params, out),
            "warning" => out.report(Report::Notice(text(&params["message"]))),
            "configWarning" => out.report(Report::Notice(text(&params["summary"]))),
            "serverRequest/resolved" if self.requests.remove(&params["requestId"]).is_some() => {
                out.report(Report::Retracts { handle: params["requestId"].clone() });
            }
            "account/rateLimits/updated" => {
                let windows = ["primary", "secondary"].map(|name| &params["rateLimits"][name]);
                let spent =
                    windows.into_iter().filter(|window| window["usedPercent"].as_f64() >= Some(100.0));
                let latest = spent.filter_map(|window| window["resetsAt"].as_i64()).max();
                self.limit_resets_at = latest.and_then(|second| Timestamp::from_second(second).ok());
            }
            _ => {}
        }
    }

    fn turned(&mut self, has_begun: bool, is_ours: bool, params: &Value, out: &mut Outbox) {
        let turn = &params["turn"];
        let thread = self.threads.entry(text(&params["threadId"])).or_default();
        (thread.last_turn, thread.is_working) = (turn["id"].clone(), has_begun);
        if !is_ours {
            let others = self.threads.iter().filter(|(id, _)| Some(*id) != self.thread.as_ref());
            let working = others.filter(|(_, thread)| thread.is_working).count();
            out.report(Report::BackgroundTasks(working as u32));
        } else if has_begun {
            match std::mem::replace(&mut self.turn, Turn::Running(turn["id"].clone())) {
                Turn::Asked { interrupted: true } => self.interrupt(out),
                Turn::Asked { .. } => {}
                _ => out.report(Report::Working),
            }
        } else {
            let failure = (turn["status"] != "completed").then(|| {
                turn["error"]["message"].as_str().unwrap_or("Codex stopped before the turn was done").into()
            });
            self.finish(failure, out);
        }
    }

    fn finish(&mut self, failure: Option<String>, out: &mut Outbox) {
        self.turn = Turn::None;
        out.report(Report::Finished { failure });
    }

    fn call_tool(&mut self, item: &Value, out: &mut Outbox) {
        if let Some((name, input)) = tool(item) {
            self.tools.insert(text(&item["id"]), (name.clone(), input.clone()));
            out.activity(Activity::ToolCall { id: text(&item["id"]), name, input });
        }
    }

    fn completed(&mut self, item: &Value, is_ours: bool, out: &mut Outbox) {
        match item["type"].as_str().unwrap_or_default() {
            // Codex stores a thread only once it has a message.
            "userMessage" if is_ours && !self.is_resumable => {
                self.is_resumable = true;
                out.activity(Activity::Conversation { id: self.thread.clone().unwrap_or_default() });
            }
            "agentMessage" | "plan" if is_ours => {
                out.report(Report::Output(
                    text(&item["text"]).lines().flat_map(|line| [line, "\n"]).collect(),
                ));
            }
            "reasoning" if is_ours => {
                let text = joined(items(&item["summary"]).chain(items(&item["content"])));
                if !text.is_empty() {
                    out.activity(Activity::Thinking { text });
                }
            }
            _ => {
                let id = text(&item["id"]);
                if !self.tools.contains_key(&id) {
                    self.call_tool(item, out);
                }
                if self.tools.remove(&id).is_some() {
                    let said = items(&item["result"]["content"]).map(|block| &block["text"]);
                    let output = joined(said.chain([&item["aggregatedOutput"], &item["error"]["message"]]));
                    let is_error = item["status"] == "failed" || item["status"] == "declined";
                    out.activity(Activity::ToolResult { id, output, is_error });
                }
            }
        }
    }

    /// Codex repeats its last figures at times, and replays those of an earlier process when it resumes.
    fn count(&mut self, params: &Value, out: &mut Outbox) {
        let (total, last) = (&params["tokenUsage"]["total"], &params["tokenUsage"]["last"]);
        let thread = self.threads.entry(text(&params["threadId"])).or_default();
        if std::mem::replace(&mut thread.counted, total.clone()) != *total
            && thread.last_turn == params["turnId"]
        {
            let tokens = |name| last[name].as_u64().unwrap_or(0);
            out.activity(Activity::Usage(Usage {
                input_tokens: tokens("inputTokens"),
                cached_input_tokens: tokens("cachedInputTokens"),
                output_tokens: tokens("outputTokens"),
                cost: None,
            }));
        }
    }

    /// Only `turn/completed` says whether an error was the end of the turn.
    fn erred(&mut self, params: &Value, out: &mut Outbox) {
        let (error, will_retry) = (&params["error"], params["willRetry"] == true);
        let kind = &error["codexErrorInfo"];
        let status = kind.as_object().and_then(|kind| kind.values().next()?["httpStatusCode"].as_u64());
        let message = error["additionalDetails"].as_str().or(error["message"].as_str()).unwrap_or_default();
        if status == Some(401) || kind == "unauthorized" {
            let reason = match &self.key {
                Some((name, _)) => Some(format!(
                    "the key in {name} was rejected ({message:.200}); put a valid one in the profile's \
                     env_file or the daemon's environment"
                )),
                // A login may yet be refreshed. A key would only be tried again.
                None => {
                    (!will_retry).then(|| format!("Codex's login was rejected ({message:.200}); {SIGN_IN}"))
                }
            };
            if let Some(reason) = reason {
                return out.report(Report::Broken { reason });
            }
        }
        if status == Some(429) || kind == "usageLimitExceeded" || kind == "rateLimitExceeded" {
            out.activity(Activity::RateLimited { message: message.into(), resets_at: self.limit_resets_at });
        } else if will_retry {
            out.report(Report::Notice(format!("Codex will try again: {message}")));
        }
    }
}

/// The name and input of the call that an item stands for, if it is one.
fn tool(item: &Value) -> Option<(String, Value)> {
    Some(match item["type"].as_str()? {
        "commandExecution" => shell(item),
        "fileChange" => patch(item),
        "mcpToolCall" => {
            (format!("{}.{}", text(&item["server"]), text(&item["tool"])), item["arguments"].clone())
        }
        "collabAgentToolCall" => (text(&item["tool"]), json!({"prompt": item["prompt"]})),
        "webSearch" => ("web_search".into(), json!({"query": item["query"]})),
        "imageView" => ("view_image".into(), json!({"path": item["path"]})),
        _ => return None,
    })
}

fn shell(item: &Value) -> (String, Value) {
    ("shell".into(), json!({"command": item["command"], "cwd": item["cwd"]}))
}

fn patch(item: &Value) -> (String, Value) {
    let paths: Vec<_> = items(&item["changes"]).filter_map(|change| change["path"].as_str()).collect();
    ("apply_patch".into(), json!({"path": paths.join(" "), "changes": item["changes"]}))
}

fn joined<'a>(pieces: impl Iterator<Item = &'a Value>) -> String {
    pieces.filter_map(Value::as_str).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests;
