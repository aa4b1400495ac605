//! A resident agent that speaks Claude Code's stream-json: one JSON message a line, both ways.

use berth_actors::{model::Decision, protocol::StartTurn};
use serde_json::{Value, json};
use tokio::process::Command;

use super::driver::{Driver, Outbox, Report, items};
use crate::worker::spawn::{self, NotStarted};

#[derive(Default)]
pub struct StreamJson {}

impl Driver for StreamJson {
    fn start(&mut self, turn: &StartTurn, _: &mut Outbox) -> Result<Command, NotStarted> {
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
        let response = match decision {
            Decision::Allow => json!({"behavior": "allow"}),
            Decision::Deny => json!({"behavior": "deny", "message": "The user denied this request."}),
            Decision::Withdrawn => return,
        };
        let response = json!({"subtype": "success", "request_id": handle, "response": response});
        out.send(json!({"type": "control_response", "response": response}));
    }

    fn receive(&mut self, message: &Value, out: &mut Outbox) {
        out.reports.extend(interpret(message));
    }
}

fn interpret(message: &Value) -> Option<Report> {
    match (message["type"].as_str()?, message["subtype"].as_str()) {
        ("assistant", _) => {
            let blocks = items(&message["message"]["content"]).filter(|block| block["type"] == "text");
            let lines = blocks.filter_map(|block| block["text"].as_str()).flat_map(str::lines);
            Some(Report::Output(lines.flat_map(|line| [line, "\n"]).collect()))
        }
        ("result", subtype) => {
            let said = [&message["result"], &message["errors"][0]].into_iter().filter_map(Value::as_str);
            let cause = said.chain(subtype).find(|cause| !cause.is_empty());
            let failure = cause.unwrap_or("the agent reported an error").to_owned();
            Some(Report::Finished { failure: (message["is_error"] == true).then_some(failure) })
        }
        ("system", Some("session_state_changed")) => {
            (message["state"] == "running").then_some(Report::Working)
        }
        ("system", Some("background_tasks_changed")) => {
            // An ambient task is the agent's own housekeeping, and may never end.
            let tasks = items(&message["tasks"]).filter(|task| task["ambient"] != true);
            Some(Report::BackgroundTasks(tasks.count() as u32))
        }
        _ => None,
    }
}
