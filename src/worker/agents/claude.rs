//! Claude Code: how to start it, and what it needs beyond its protocol.

use std::time::{Duration, Instant};

use berth_actors::{
    model::{Activity, Decision},
    protocol::{Permissions, StartTurn},
};
use serde_json::{Value, json};
use tokio::process::Command;

use super::{
    driver::{Driver, Outbox, Report, failed_resume},
    stream_json::{StreamJson, cause, totals},
};
use crate::worker::spawn::{self, NotStarted};

/// In the order in which it prefers them.
const KEYS: [&str; 3] = ["ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"];
/// It tells its cost only with a result, which a long turn lacks and a killed one never gets.
const USAGE_INTERVAL: Duration = Duration::from_secs(10);
const EARLIER_USAGE: &str = "berth-earlier-usage";
const USAGE: &str = "berth-usage";

#[derive(Default)]
pub struct Claude {
    protocol: StreamJson,
    key: Option<&'static str>,
    resumes: bool,
    has_begun: bool,
    /// A resumed process may take up the totals of an earlier one. The prompt waits until they are known.
    awaits_totals: bool,
    held_prompt: Option<String>,
    conversation: Option<String>,
    usage_known_at: Option<Instant>,
}

impl Driver for Claude {
    fn start(&mut self, turn: &StartTurn, out: &mut Outbox) -> Result<Command, NotStarted> {
        let mut command = spawn::command(&turn.agent.command)?;
        command.args(["-p", "--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]);
        command.envs([
            ("CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS", "1"),
            // Saves the conversation before each result, since the process may be killed right after.
            ("CLAUDE_CODE_EAGER_FLUSH", "1"),
            ("DISABLE_AUTOUPDATER", "1"),
            // It runs in a container. Unless it is told so, it won't use its tools freely as root.
            ("IS_SANDBOX", "1"),
        ]);
        let asks = turn.agent.permissions == Permissions::Ask;
        if asks {
            command.args(["--permission-prompt-tool", "stdio"]);
        }
        if !turn.agent.command.iter().any(|argument| argument.starts_with("--permission-mode")) {
            command.args(["--permission-mode", if asks { "default" } else { "bypassPermissions" }]);
        }
        if let Some(dollars) = turn.bounds.cost {
            command.arg(format!("--max-budget-usd={dollars}"));
        }
        if let Some(conversation) = &turn.resume {
            command.arg(format!("--resume={conversation}"));
            (self.resumes, self.awaits_totals) = (true, true);
            ask_for_usage(EARLIER_USAGE, out);
        }
        self.key = KEYS.into_iter().find(|&name| turn.secrets.contains_key(name));
        Ok(command)
    }

    fn prompt(&mut self, text: &str, out: &mut Outbox) {
        self.usage_known_at = Some(Instant::now());
        if self.awaits_totals {
            self.held_prompt = Some(text.into());
        } else {
            self.protocol.prompt(text, out);
        }
    }

    fn interrupt(&mut self, out: &mut Outbox) {
        match self.held_prompt.take() {
            Some(_) => out.report(Report::Finished { failure: None }),
            None => self.protocol.interrupt(out),
        }
    }

    fn is_shaking_hands(&self) -> bool {
        self.awaits_totals
    }

    fn answer(&mut self, handle: Value, decision: Decision, out: &mut Outbox) {
        self.protocol.answer(handle, decision, out);
    }

    fn receive(&mut self, message: &Value, out: &mut Outbox) {
        if let Some(reason) = self.fatal(message) {
            return out.report(Report::Broken { reason });
        }
        match message["type"].as_str().unwrap_or_default() {
            "system" if message["subtype"] == "init" => self.has_begun = true,
            "control_response" => self.take_usage(&message["response"], out),
            "assistant" if message["error"].is_null() => self.name_conversation(message, out),
            "result" => self.name_conversation(message, out),
            "user" if self.usage_known_at.is_some_and(|then| then.elapsed() >= USAGE_INTERVAL) => {
                self.usage_known_at = Some(Instant::now());
                ask_for_usage(USAGE, out);
            }
            _ => {}
        }
        self.protocol.receive(message, out);
    }
}

impl Claude {
    fn fatal(&self, message: &Value) -> Option<String> {
        if self.resumes && !self.has_begun && message["type"] == "result" && message["is_error"] == true {
            return Some(failed_resume(cause(message)));
        }
        // One retry lets it refresh a token. It would go on with the same key for minutes.
        let is_first_retry = message["subtype"] == "api_retry" && message["attempt"] == 1;
        (message["error"] == "authentication_failed" && !is_first_retry).then(|| match self.key {
            Some(name) => format!(
                "the key in {name} was rejected: put a valid one in the profile's env_file, and prompt again"
            ),
            None => "Claude Code has no valid key: put ANTHROPIC_API_KEY, or CLAUDE_CODE_OAUTH_TOKEN from \
                     `claude setup-token`, in the profile's env_file; or export it and `berth stop`, so that the \
                     next daemon has it"
                .into(),
        })
    }

    /// It has an id from the start, but can resume only what it has saved.
    fn name_conversation(&mut self, message: &Value, out: &mut Outbox) {
        if let Some(id) = message["session_id"].as_str()
            && self.has_begun
            && self.conversation.as_deref() != Some(id)
        {
            self.conversation = Some(id.into());
            out.activity(Activity::Conversation { id: id.into() });
        }
    }

    /// A version that doesn't know the request answers with an error, which reads as nothing used.
    fn take_usage(&mut self, response: &Value, out: &mut Outbox) {
        let session = &response["response"]["session"];
        let totals = totals(&session["total_cost_usd"], &session["model_usage"]);
        if response["request_id"] == EARLIER_USAGE {
            (self.protocol.counted, self.awaits_totals) = (totals, false);
            if let Some(text) = self.held_prompt.take() {
                self.protocol.prompt(&text, out);
            }
        } else if response["request_id"] == USAGE && totals.cost > self.protocol.counted.cost {
            self.protocol.count(totals, out);
        }
    }
}

fn ask_for_usage(id: &str, out: &mut Outbox) {
    let request = json!({"subtype": "get_usage", "skip_behaviors": true});
    out.send(json!({"type": "control_request", "request_id": id, "request": request}));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_an_earlier_process_spent_is_not_counted_again() {
        let (mut claude, mut out) = (Claude { awaits_totals: true, ..Claude::default() }, Outbox::default());
        claude.prompt("go on", &mut out);
        assert_eq!(out.messages, [] as [Value; 0]);
        for (id, cost) in [(EARLIER_USAGE, 5.0), (USAGE, 5.5), (USAGE, 5.25)] {
            let response = json!({"request_id": id, "response": {"session": {"total_cost_usd": cost}}});
            claude.receive(&json!({"type": "control_response", "response": response}), &mut out);
        }
        claude.receive(&json!({"type": "result", "total_cost_usd": 7.0}), &mut out);
        assert_eq!(out.messages[0]["message"]["content"], "go on");
        let costs = out.reports.into_iter().filter_map(|report| match report {
            Report::Activity(Activity::Usage(usage)) => usage.cost,
            _ => None,
        });
        assert_eq!(costs.collect::<Vec<_>>(), [0.5, 1.5]);
    }
}
