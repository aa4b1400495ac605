//! A resident agent that speaks Claude Code's stream-json: one JSON message a line, both ways.

use std::process::Stdio;

use berth_actors::{limits::EVENT_BYTES, protocol::StartTurn};
use serde_json::{Value, json};
use tokio::process::Command;

use super::driver::{Driver, Report};
use crate::{
    wire::one_line,
    worker::spawn::{self, NotStarted},
};

#[derive(Default)]
pub struct StreamJson {
    line: Vec<u8>,
    /// Whether the rest of an oversized line is being drained.
    skipping: bool,
}

impl Driver for StreamJson {
    fn command(&self, turn: &StartTurn) -> Result<Command, NotStarted> {
        let mut command = spawn::command(&turn.agent.command)?;
        command.stdin(Stdio::piped());
        Ok(command)
    }

    fn prompt(&self, text: &str) -> Vec<u8> {
        line(json!({"type": "user", "message": {"role": "user", "content": text}}))
    }

    fn interrupt(&self) -> Vec<u8> {
        let id = format!("berth-{:016x}", fastrand::u64(..));
        line(json!({"type": "control_request", "request_id": id, "request": {"subtype": "interrupt"}}))
    }

    fn read_stdout(&mut self, bytes: &[u8], is_last: bool) -> Vec<Report> {
        let mut reports = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if !self.skipping && self.line.len() + piece.len() > EVENT_BYTES {
                *self = Self { line: Vec::new(), skipping: true };
                reports.push(Report::TooLarge);
            }
            if !self.skipping {
                self.line.extend_from_slice(piece);
            }
            if piece.ends_with(b"\n") {
                reports.extend(interpret(&std::mem::take(self).line));
            }
        }
        if is_last {
            reports.extend(interpret(&std::mem::take(self).line));
        }
        reports
    }
}

fn line(message: Value) -> Vec<u8> {
    format!("{message}\n").into_bytes()
}

fn interpret(line: &[u8]) -> Option<Report> {
    let line = String::from_utf8_lossy(line);
    let Ok(message @ Value::Object(_)) = serde_json::from_str(&line) else {
        // Such as a wrapper's complaint, which the user needs to see.
        return (!line.trim().is_empty()).then(|| Report::Output(line.into_owned()));
    };
    match (message["type"].as_str()?, message["subtype"].as_str()) {
        ("assistant", _) => {
            let blocks = items(&message["message"]["content"]).filter(|block| block["type"] == "text");
            let lines = blocks.filter_map(|block| block["text"].as_str()).flat_map(str::lines);
            Some(Report::Output(lines.flat_map(|line| [line, "\n"]).collect()))
        }
        ("result", subtype) => {
            let said = [&message["result"], &message["errors"][0]].into_iter().filter_map(Value::as_str);
            let cause = said.chain(subtype).find(|cause| !cause.is_empty());
            let failure = one_line(cause.unwrap_or("the agent reported an error"));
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

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_oversized_line_is_drained_and_the_next_is_understood() {
        let mut driver = StreamJson::default();
        let chunk = vec![b'x'; EVENT_BYTES / 2 + 1];
        let mut reports: Vec<_> = (0..3).flat_map(|_| driver.read_stdout(&chunk, false)).collect();
        reports.extend(driver.read_stdout(b"x\n{\"type\":\"res", false));
        reports.extend(driver.read_stdout(b"ult\"}", true));
        assert_eq!(reports, [Report::TooLarge, Report::Finished { failure: None }]);
    }

    #[test]
    fn a_result_fails_by_its_flag_whatever_its_subtype() {
        let report =
            interpret(br#"{"type":"result","subtype":"success","is_error":true,"result":"no\nkey"}"#);
        assert_eq!(report, Some(Report::Finished { failure: Some("no key".into()) }));
    }

    #[test]
    fn a_line_that_is_no_message_is_shown() {
        assert_eq!(interpret(b"usage: agent\n"), Some(Report::Output("usage: agent\n".into())));
    }
}
