//! A model that speaks Anthropic's API, and does what the prompt's last `<<verb argument>>` says.

use crate::support::{
    Value, json,
    model::{Latch, Model, Reply, Request},
    unique,
};

pub const REJECTED_KEY: &str = "sk-dummy-rejected";

pub fn start(latch: Latch) -> Model {
    Model::start(move |request, reply| respond(request, reply, &latch))
}

fn respond(request: &Request, reply: &mut Reply, latch: &Latch) {
    let error = |kind| json!({"type": "error", "error": {"type": kind, "message": "scripted"}});
    if request.path != "/v1/messages" {
        return reply.json(404, &error("not_found_error"));
    }
    if request.header("x-api-key") == REJECTED_KEY {
        return reply.json(401, &error("authentication_error"));
    }
    let messages = request.body["messages"].as_array().unwrap();
    let news = messages.rsplit(|message| message["role"] == "assistant").next().unwrap();
    let bash = |command: &str, in_background| {
        let input = json!({"command": command, "run_in_background": in_background}).to_string();
        let block = json!({"type": "tool_use", "id": unique("toolu"), "name": "Bash", "input": {}});
        (block, json!({"type": "input_json_delta", "partial_json": input}))
    };
    let say = |text: &str| (json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": text}));
    let (new, all) = (order(news), order(messages));
    let (new, all) =
        (new.as_ref().map(|(verb, rest)| (&**verb, &**rest)), all.as_ref().map(|(verb, _)| &**verb));
    let (block, delta) = match (new, all) {
        (Some(("limit", _)), _) => return reply.json(429, &error("rate_limit_error")),
        (Some(("say" | "pause", text)), _) => say(text),
        (Some(("run", command)), _) => bash(command, false),
        (Some(("background", command)), _) => bash(command, true),
        (_, Some("loop")) => bash("true", false),
        _ if json!(news).to_string().contains("<task-notification>") => bash("echo awake >woken", false),
        _ => say("done"),
    };
    let stop_reason = if block["type"] == "text" { "end_turn" } else { "tool_use" };
    let message = json!({
        "id": unique("msg"), "type": "message", "role": "assistant", "model": request.body["model"],
        "content": [], "usage": {"input_tokens": 1000, "output_tokens": 1},
    });
    reply.event(&json!({"type": "message_start", "message": message}));
    reply.event(&json!({"type": "content_block_start", "index": 0, "content_block": block}));
    if let Some(("pause", _)) = new {
        latch.wait();
    }
    reply.event(&json!({"type": "content_block_delta", "index": 0, "delta": delta}));
    reply.event(&json!({"type": "content_block_stop", "index": 0}));
    let usage = json!({"output_tokens": 100});
    reply.event(&json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}));
    reply.event(&json!({"type": "message_stop"}));
}

fn order(messages: &[Value]) -> Option<(String, String)> {
    let prompts =
        messages.iter().filter(|message| message["role"] == "user").map(|message| &message["content"]);
    let texts = prompts.flat_map(|content| {
        content.as_array().into_iter().flatten().map(|block| &block["text"]).chain([content])
    });
    texts.filter_map(Value::as_str).rev().find_map(|text| {
        let (verb, argument) = text.rsplit_once("<<")?.1.split_once(">>")?.0.split_once(' ')?;
        Some((verb.into(), argument.into()))
    })
}
