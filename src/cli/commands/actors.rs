//! Commands that work on any actor.

use berth_actors::{
    limits,
    model::{Code, Result},
    root::ListTree,
    runtime::{MessageHelp, Vitals},
};
use clap::Args;
use serde_json::Value;

use crate::cli::{
    client::{Client, Retry},
    console::Console,
    exit, input,
    route::ActorPath,
    table, text,
};

/// Room for the largest prompt with every byte escaped.
const JSON_BYTES: usize = 8 * limits::PROMPT_BYTES;

/// Print the supervision tree
#[derive(Args)]
#[command(after_help = "Examples:
  berth tree
  berth tree --json | jq '.[] | select(.restarts > 0)'")]
pub struct Tree {}

impl Tree {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let answer = client.ask(&ActorPath::ROOT, &ListTree {}, Retry::ForAMinute).await?;
        let heading = ["PATH", "KIND", "STATE", "RESTARTS", "MAILBOX", "LAST FAILURE"];
        console.answer(&answer, |actors| table::with_heading(heading, actors.into_iter().map(row)))?;
        Ok(exit::SUCCESS)
    }
}

/// The path is whole, so that it can be pasted into `berth send`.
fn row(Vitals { path, kind, state, restarts, mailbox, last_failure }: Vitals) -> [String; 6] {
    let indent = "  ".repeat(path.trim_end_matches('/').matches('/').count());
    [
        indent + &path,
        kind,
        text::word(state),
        restarts.to_string(),
        mailbox.to_string(),
        table::or_dash(last_failure),
    ]
}

/// Send a message to an actor and print its reply
///
/// Every actor answers `status`, and `berth messages` lists the rest. A message is never sent twice.
#[derive(Args)]
#[command(after_help = r#"Examples:
  berth send /store status
  berth send /sessions/scratch prompt '{"text": "make test"}'"#)]
pub struct Send {
    /// As `berth tree` shows it; a session may go by its name or a prefix of its id
    path: String,
    /// As `berth messages` shows it
    message: String,
    /// The arguments as an object, or - to read them from stdin [default: {}]
    #[arg(value_name = "JSON")]
    arguments: Option<String>,
}

impl Send {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let actor = ActorPath::parse(&self.path)?;
        let json = input::read(self.arguments.unwrap_or_default(), JSON_BYTES)?;
        if json.len() > JSON_BYTES {
            return Err(Code::LimitExceeded.error("the JSON is larger than any message may be; send less"));
        }
        let answer = client.ask_by_name(&actor, &self.message, json.into()).await?;
        let json = if console.json { answer.json().into() } else { format!("{:#}", answer.parse()?) };
        console.print(text::json_line(&json))?;
        Ok(exit::SUCCESS)
    }
}

/// List the messages that an actor accepts
///
/// With --json, gives a JSON Schema for the arguments and the reply of each.
#[derive(Args)]
#[command(after_help = "Examples:
  berth messages /
  berth messages /sessions/scratch")]
pub struct Messages {
    /// As `berth tree` shows it; a session may go by its name or a prefix of its id
    path: String,
}

impl Messages {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let answer = client.messages(&ActorPath::parse(&self.path)?).await?;
        let path = format!("/{}", self.path.trim_matches('/'));
        console.answer(&answer, |all| {
            all.iter().map(|one| describe(&path, one)).collect::<Vec<_>>().join("\n")
        })?;
        Ok(exit::SUCCESS)
    }
}

fn describe(path: &str, MessageHelp { name, description, arguments, example, .. }: &MessageHelp) -> String {
    let fields = arguments["properties"].as_object().into_iter().flatten().map(|(field, schema)| {
        let is_required =
            arguments["required"].as_array().is_some_and(|all| all.iter().any(|one| one == field));
        [
            format!("    {field}"),
            type_of(schema, arguments) + if is_required { ", required" } else { "" },
            schema["description"].as_str().unwrap_or_default().replace('\n', " "),
        ]
    });
    let json = example.as_object().filter(|fields| !fields.is_empty()).map(|_| format!(" '{example}'"));
    let example = text::one_line(&format!("berth send {path} {name}{}", json.unwrap_or_default()));
    format!(
        "{}\n  {}\n{}  $ {example}\n",
        text::one_line(name),
        text::one_line(description),
        table::render(fields)
    )
}

/// Leaves out null, which only says that a field is optional.
fn type_of(schema: &Value, document: &Value) -> String {
    let reference = schema["$ref"].as_str().and_then(|to| document.pointer(to.trim_start_matches('#')));
    let schema = reference.unwrap_or(schema);
    let names: Vec<_> = match (&schema["enum"], &schema["anyOf"], &schema["type"]) {
        (Value::Array(values), ..) => values.iter().map(Value::to_string).collect(),
        (_, Value::Array(schemas), _) => schemas.iter().map(|schema| type_of(schema, document)).collect(),
        (.., Value::Array(types)) => types.iter().map(text::word).collect(),
        (.., one) => vec![one.as_str().unwrap_or("any").into()],
    };
    names.into_iter().filter(|name| !matches!(name.as_str(), "null" | "")).collect::<Vec<_>>().join("|")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_message_is_described_from_its_schema() {
        let arguments = json!({
            "properties": {
                "fault": { "$ref": "#/$defs/Fault" },
                "turn": { "type": ["integer", "null"], "description": "Which\none." },
            },
            "required": ["fault"],
            "$defs": { "Fault": { "type": "string", "enum": ["a", "b"] } },
        });
        let help = MessageHelp {
            name: "poke".into(),
            description: "Poke it.".into(),
            arguments,
            reply: json!({}),
            example: json!({"fault": "a"}),
        };
        let expected = "poke\n  Poke it.\n    fault  \"a\"|\"b\", required\n    turn   integer            Which one.\n  $ berth send /x poke '{\"fault\":\"a\"}'\n";
        assert_eq!(describe("/x", &help), expected);
    }
}
