//! A resident agent that speaks Claude Code's stream-json.

use std::{collections::HashMap, mem, time::Duration};

use berth_actors::{
    model::{Activity, Decision, Usage},
    protocol::StartTurn,
};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::process::Command;

use super::{
    driver::{Driver, Outbox, Report, failed_resume, items, text},
    framing::KEPT_BYTES,
};
use crate::worker::spawn::{self, NotStarted};

#[derive(Default)]
pub struct StreamJson {
    /// The agent's figures are running totals. These are the ones that are accounted for.
    pub counted: Usage,
    awaits_answer: bool,
    /// So that a later process is an error, and not silently a new conversation.
    must_name_conversation: bool,
    /// Of each request that waits, by its id.
    inputs: HashMap<String, Value>,
}

impl Driver for StreamJson {
    fn start(&mut self, turn: &StartTurn, _: &mut Outbox) -> Result<Command, NotStarted> {
        if turn.resume.is_some() {
            return Err(NotStarted {
                code: 1,
                reason: failed_resume("the stream-json driver resumes nothing"),
            });
        }
        self.must_name_conversation = true;
        spawn::command(&turn.agent.command)
    }

    fn prompt(&mut self, text: &str, out: &mut Outbox) {
        out.send(json!({"type": "user", "message": {"role": "user", "content": text}}));
    }

    fn interrupt(&mut self, out: &mut Outbox) {
        let id = format!("berth-{:016x}", fastrand::u64(..));
        out.send(json!({"type": "control_request", "request_id": id, "request": {"subtype": "interrupt"}}));
    }

    fn answer(&mut self, handle: Value, decision: Decision, out: &mut Outbox) {
        let input = self.inputs.remove(&handle.to_string()).unwrap_or_default();
        let response = match decision {
            // Older versions want the input back, but one that may have been cut must not replace theirs.
            Decision::Allow if input.to_string().len() < KEPT_BYTES => {
                json!({"behavior": "allow", "updatedInput": input})
            }
            Decision::Allow => json!({"behavior": "allow"}),
            Decision::Deny => json!({"behavior": "deny", "message": "The user denied this request."}),
            Decision::Withdrawn => return,
        };
        let response = json!({"subtype": "success", "request_id": handle, "response": response});
        out.send(json!({"type": "control_response", "response": response}));
    }

    fn receive(&mut self, message: &Value, out: &mut Outbox) {
        match message["type"].as_str().unwrap_or_default() {
            "assistant" if message["error"] == "rate_limit" => {
                let message = words(&message["message"]["content"]);
                out.activity(Activity::RateLimited { message, resets_at: None });
            }
            // The agent made it up, and repeats it in its result.
            "assistant" if message["error"].is_string() => {}
            "assistant" | "user" => blocks(message, out),
            "result" => self.result(message, out),
            "system" => self.system(message, out),
            "control_request" => self.request(message, out),
            "control_cancel_request" => self.cancel(&message["request_id"], out),
            "rate_limit_event" if message["rate_limit_info"]["status"] == "rejected" => {
                let limit = &message["rate_limit_info"];
                out.activity(Activity::RateLimited {
                    message: format!(
                        "the {} limit is used up",
                        limit["rateLimitType"].as_str().unwrap_or("usage")
                    ),
                    resets_at: limit["resetsAt"].as_i64().and_then(|time| Timestamp::from_second(time).ok()),
                });
            }
            _ => {}
        }
    }
}

impl StreamJson {
    /// Reports what these totals add to the last.
    pub fn count(&mut self, totals: Usage, out: &mut Outbox) {
        let before = mem::replace(&mut self.counted, totals);
        let added = Usage {
            input_tokens: totals.input_tokens.saturating_sub(before.input_tokens),
            cached_input_tokens: totals.cached_input_tokens.saturating_sub(before.cached_input_tokens),
            output_tokens: totals.output_tokens.saturating_sub(before.output_tokens),
            cost: totals.cost.map(|cost| (cost - before.cost.unwrap_or(0.0)).max(0.0)),
        };
        if added.input_tokens > 0 || added.output_tokens > 0 || added.cost > Some(0.0) {
            out.activity(Activity::Usage(added));
        }
    }

    fn result(&mut self, message: &Value, out: &mut Outbox) {
        if let Some(id) = message["session_id"].as_str()
            && mem::take(&mut self.must_name_conversation)
        {
            out.activity(Activity::Conversation { id: id.into() });
        }
        let totals = totals(&message["total_cost_usd"], &message["modelUsage"]);
        let failed = message["is_error"] == true;
        // The totals start again after `/clear`. A result that tells of a crash has zeros instead of them.
        if totals.cost >= self.counted.cost || !failed {
            if totals.cost < self.counted.cost {
                self.counted = Usage::default();
            }
            self.count(totals, out);
        }
        let limited = if message["api_error_status"] == 429 { "the agent is rate limited: " } else { "" };
        out.report(Report::Finished { failure: failed.then(|| format!("{limited}{}", cause(message))) });
    }

    fn system(&mut self, message: &Value, out: &mut Outbox) {
        match message["subtype"].as_str().unwrap_or_default() {
            // A turn that follows another at once has no change of state.
            "init" => out.report(Report::Working),
            "session_state_changed" => {
                // A background task that gets its answer goes back to running, and that is no new turn.
                let was_answered =
                    mem::replace(&mut self.awaits_answer, message["state"] == "requires_action");
                if message["state"] == "running" && !was_answered {
                    out.report(Report::Working);
                }
            }
            "background_tasks_changed" => {
                // An ambient task is the agent's own housekeeping, and may never end.
                let tasks = items(&message["tasks"]).filter(|task| task["ambient"] != true);
                out.report(Report::BackgroundTasks(tasks.count() as u32));
            }
            "api_retry" => retry(message, out),
            _ => {}
        }
    }

    fn request(&mut self, message: &Value, out: &mut Outbox) {
        let (id, request) = (&message["request_id"], &message["request"]);
        if request["subtype"] != "can_use_tool" {
            let refusal =
                json!({"subtype": "error", "request_id": id, "error": "Berth does not support this"});
            return out.send(json!({"type": "control_response", "response": refusal}));
        }
        let input = request["input"].clone();
        self.inputs.insert(id.to_string(), input.clone());
        out.report(Report::Asks { handle: id.clone(), tool: text(&request["tool_name"]), input });
    }

    fn cancel(&mut self, id: &Value, out: &mut Outbox) {
        self.inputs.remove(&id.to_string());
        out.report(Report::Retracts { handle: id.clone() });
    }
}

/// What a result says went wrong.
pub fn cause(result: &Value) -> &str {
    let said = [&result["result"], &result["errors"][0], &result["subtype"]].into_iter();
    said.filter_map(Value::as_str).find(|cause| !cause.is_empty()).unwrap_or("the agent reported an error")
}

/// Summed over the models, so that sub-agents count too.
pub fn totals(cost: &Value, by_model: &Value) -> Usage {
    let sum = |fields: &[&str]| {
        let models = by_model.as_object().into_iter().flat_map(|models| models.values());
        let counts = models.flat_map(|model| fields.iter().filter_map(|&field| model[field].as_u64()));
        counts.fold(0, u64::saturating_add)
    };
    Usage {
        input_tokens: sum(&["inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens"]),
        cached_input_tokens: sum(&["cacheReadInputTokens"]),
        output_tokens: sum(&["outputTokens"]),
        cost: cost.as_f64(),
    }
}

fn blocks(message: &Value, out: &mut Outbox) {
    // What a sub-agent says goes to its parent, as a tool's result.
    let is_to_user = message["type"] == "assistant" && message["parent_tool_use_id"].is_null();
    for block in items(&message["message"]["content"]) {
        match block["type"].as_str().unwrap_or_default() {
            "text" if is_to_user => {
                out.report(Report::Output(
                    text(&block["text"]).lines().flat_map(|line| [line, "\n"]).collect(),
                ));
            }
            "thinking" if is_to_user && block["thinking"] != "" => {
                out.activity(Activity::Thinking { text: text(&block["thinking"]) });
            }
            "tool_use" => out.activity(Activity::ToolCall {
                id: text(&block["id"]),
                name: text(&block["name"]),
                input: block["input"].clone(),
            }),
            "tool_result" => out.activity(Activity::ToolResult {
                id: text(&block["tool_use_id"]),
                output: words(&block["content"]),
                is_error: block["is_error"] == true,
            }),
            _ => {}
        }
    }
}

/// Of content that is a string or a list of blocks. An image shows as `[image]`.
fn words(content: &Value) -> String {
    let block = |block: &Value| {
        block["text"].as_str().map_or_else(|| format!("[{}]", text(&block["type"])), Into::into)
    };
    content.as_str().map_or_else(|| items(content).map(block).collect::<Vec<_>>().join("\n"), Into::into)
}

fn retry(message: &Value, out: &mut Outbox) {
    let attempt = format!("retry {} of {}", message["attempt"], message["max_retries"]);
    match message["error_status"].as_u64() {
        Some(429) => {
            let delay = Duration::from_millis(message["retry_delay_ms"].as_f64().unwrap_or(0.0) as u64);
            out.activity(Activity::RateLimited {
                message: format!("the model's API answered 429; {attempt}"),
                resets_at: Timestamp::now().checked_add(delay).ok(),
            });
        }
        Some(status) => out.report(Report::Notice(format!("the model's API answered {status}; {attempt}"))),
        None => out.report(Report::Notice(format!(
            "the agent can't reach the model's API; {attempt}; check that the profile's network allows it"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reports(messages: impl IntoIterator<Item = Value>) -> Vec<Report> {
        let (mut driver, mut out) = (StreamJson::default(), Outbox::default());
        messages.into_iter().for_each(|message| driver.receive(&message, &mut out));
        out.reports
    }

    #[test]
    fn running_totals_become_amounts_that_add_up() {
        let results = [(1.0, false), (3.0, false), (0.0, true), (3.5, true), (0.25, false)]
            .map(|(cost, failed)| json!({"type": "result", "total_cost_usd": cost, "is_error": failed}));
        let costs = reports(results).into_iter().filter_map(|report| match report {
            Report::Activity(Activity::Usage(usage)) => usage.cost,
            _ => None,
        });
        assert_eq!(costs.collect::<Vec<_>>(), [1.0, 2.0, 0.5, 0.25]);
    }

    #[test]
    fn going_on_after_an_answer_is_no_new_turn() {
        let states = ["requires_action", "running", "idle", "running"]
            .map(|state| json!({"type": "system", "subtype": "session_state_changed", "state": state}));
        assert_eq!(reports(states), [Report::Working]);
    }

    #[test]
    fn a_used_up_subscription_says_when_it_resets() {
        let events = ["allowed", "rejected"].map(|status| {
            let limit = json!({"status": status, "resetsAt": 1_800_000_000, "rateLimitType": "five_hour"});
            json!({"type": "rate_limit_event", "rate_limit_info": limit})
        });
        let (message, resets_at) =
            ("the five_hour limit is used up".into(), Timestamp::from_second(1_800_000_000).ok());
        assert_eq!(reports(events), [Report::Activity(Activity::RateLimited { message, resets_at })]);
    }
}
