//! What an agent does, as a few short lines for a person. `--json` has all of it.

use berth_actors::model::{Activity, Decision, Usage};
use serde_json::Value;

use super::text::{self, Stripper};

const LINE_CHARACTERS: usize = 160;
const RESULT_LINES: usize = 4;
/// The field of a tool's input that says most about the call, in order of preference.
const TELLING_FIELDS: [&str; 9] =
    ["command", "cmd", "file_path", "path", "pattern", "url", "query", "description", "prompt"];

/// Each line ends with a newline, begins with a mark of ours, and is safe for a terminal.
pub fn lines(activity: &Activity) -> String {
    match activity {
        Activity::Thinking { text } => line("  ~ ", text.trim().lines().next().unwrap_or_default()),
        Activity::ToolCall { name, input, .. } => line("  * ", &format!("{name} {}", gist(input))),
        Activity::ToolResult { output, is_error, .. } => result(output, *is_error),
        Activity::Usage(usage) => line("  $ ", &spending(usage)),
        Activity::RateLimited { message, resets_at } => {
            let until = resets_at.map(|time| format!(" until {time:.0}")).unwrap_or_default();
            line("  ? ", &format!("rate limited{until}: {message}"))
        }
        // Nobody should have to approve what they can see only part of.
        Activity::PermissionRequested { id, tool, input } => {
            format!("  ? {}\n", text::one_line(&format!("request {id}: may it use {tool} with {input}?")))
        }
        Activity::PermissionSettled { id, decision } => {
            let fate = match decision {
                Decision::Allow => "allowed",
                Decision::Deny => "denied",
                Decision::Withdrawn => "withdrawn",
            };
            line("  ? ", &format!("request {id} was {fate}"))
        }
        Activity::Raw { .. } | Activity::Conversation { .. } | Activity::Unknown => String::new(),
    }
}

pub fn spending(usage: &Usage) -> String {
    let cost = usage.cost.map(|cost| format!(", {}", dollars(cost))).unwrap_or_default();
    format!("{} tokens in, {} out{cost}", usage.input_tokens, usage.output_tokens)
}

pub fn dollars(cost: f64) -> String {
    if cost > 0.0 && cost < 0.1 { format!("${cost:.4}") } else { format!("${cost:.2}") }
}

fn line(mark: &str, words: &str) -> String {
    let mut characters = words.trim_end().chars();
    let kept: String = characters.by_ref().take(LINE_CHARACTERS).collect();
    let more = if characters.next().is_some() { "…" } else { "" };
    format!("{mark}{}{more}\n", text::one_line(&kept.replace('\t', "    ")))
}

fn gist(input: &Value) -> String {
    match TELLING_FIELDS.iter().find_map(|field| input.get(field)).unwrap_or(input) {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

fn result(output: &str, is_error: bool) -> String {
    let (plain, mark) = (Stripper::default().strip(output), if is_error { "    ! " } else { "    | " });
    let mut rest = plain.trim_end().lines();
    let shown: String = rest.by_ref().take(RESULT_LINES).map(|words| line(mark, words)).collect();
    match rest.count() {
        0 if is_error && shown.is_empty() => line(mark, "it failed"),
        0 => shown,
        more => shown + &line(mark, &format!("… {more} more")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_call_and_its_result_are_short_and_stay_behind_their_marks() {
        let input = json!({"timeout": 5, "command": "make\ntest"});
        assert_eq!(
            lines(&Activity::ToolCall { id: "1".into(), name: "Bash".into(), input }),
            "  * Bash make\\ntest\n"
        );
        let output = format!("\x1b[31m{}\n2\n3\n4\n5\n6\n", "x".repeat(500));
        let expected = format!("    ! {}…\n    ! 2\n    ! 3\n    ! 4\n    ! … 2 more\n", "x".repeat(160));
        assert_eq!(lines(&Activity::ToolResult { id: "1".into(), output, is_error: true }), expected);
    }

    #[test]
    fn a_request_is_shown_whole() {
        let input = json!({"command": format!("{}; rm -r work", "true ".repeat(100))});
        assert!(
            lines(&Activity::PermissionRequested { id: "1".into(), tool: "Bash".into(), input })
                .contains("rm -r work")
        );
    }
}
