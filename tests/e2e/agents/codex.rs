//! The real Codex, against a scripted Responses API.

use std::fs;

use super::secrets::assert_nowhere;
use crate::support::{
    Berth, Value, json,
    model::{Latch, Model, Reply, Request},
    programs, string,
};

const KEY: &str = "sk-dummy-for-codex";

/// "run: X" has it run X, from a script as its default model does.
/// Any other prompt is answered with how many it has seen.
fn respond(request: &Request, reply: &mut Reply, hold: &Latch) {
    if request.body.is_null() {
        // This makes Codex give up WebSockets at once.
        return reply.json(426, &json!({}));
    }
    if request.header("authorization") != format!("Bearer {KEY}") {
        return reply.json(401, &json!({"error": {"message": "Incorrect API key provided"}}));
    }
    let input = request.body["input"].as_array().unwrap();
    let prompt_in = |item: &Value| {
        let text = item["content"][0]["text"].as_str().filter(|_| item["role"] == "user")?;
        (!text.starts_with(['<', '#'])).then(|| text.to_owned())
    };
    let last =
        input.iter().rfind(|item| prompt_in(item).is_some() || item["type"] == "custom_tool_call_output");
    let prompt = prompt_in(last.unwrap()).unwrap_or_default();
    if prompt == "hold" {
        hold.wait();
    }
    let item = match prompt.strip_prefix("run: ") {
        Some(command) => json!({
            "type": "custom_tool_call", "call_id": format!("call-{}", input.len()), "name": "exec",
            "input": format!("text(await tools.exec_command({}))", json!({"cmd": command})),
        }),
        None => {
            let text = format!("prompts: {}", input.iter().filter_map(prompt_in).count());
            json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]})
        }
    };
    let usage = json!({"input_tokens": 10, "output_tokens": 3, "total_tokens": 13});
    reply.event(&json!({"type": "response.created", "response": {"id": "r"}}));
    reply.event(&json!({"type": "response.output_item.done", "item": item}));
    reply.event(&json!({"type": "response.completed", "response": {"id": "r", "usage": usage}}));
}

fn start(key: &str, profile: &str) -> (Berth, Model, Latch) {
    let tree = programs::pypi("openai-codex-cli-bin==0.173.0").join("codex_cli_bin");
    let hold = Latch::default();
    let held = hold.clone();
    let model = Model::start(move |request, reply| respond(request, reply, &held));
    let (program, network, url) = (tree.join("bin/codex"), model.network(), model.url());
    let config = format!(
        r#"
        [agents.codex]
        command = [{program:?}]
        [profiles.default]
        {profile}
        {network}
        env_file = "~/agent.env"
        agent_args.codex = [
            "-c", "openai_base_url={url}/v1", "-c", "chatgpt_base_url={url}",
            "-c", "features.plugins=false", "-c", "features.apps=false",
        ]"#
    );
    let berth = Berth::setup().config(&config).create();
    fs::write(berth.dir("user").join("agent.env"), format!("OPENAI_API_KEY={key}\n")).unwrap();
    berth.serve();
    (berth, model, hold)
}

#[test]
#[ignore = "downloads Codex"]
fn edits_files_and_keeps_its_conversation_through_a_sleep() {
    let (berth, _model, _) = start(KEY, "");
    let session = berth.open_with(&["--agent", "codex"]);
    session.prompt("run: apply_patch <<E\n*** Begin Patch\n*** Add File: a.txt\n+one\n*** End Patch\nE").ok();
    let process = session.probe()["run_token"].clone();
    session.prompt("run: echo two | tee -a a.txt").ok();
    assert_eq!(session.probe()["run_token"], process);
    assert_eq!(fs::read_to_string(session.workspace().join("a.txt")).unwrap(), "one\ntwo\n");
    assert_eq!(session.sh(&format!("grep -rl {KEY} ~")).stdout, "", "the key is on disk");
    assert_nowhere(&session, KEY);

    berth.cli(&["sleep", &session.id]).ok();
    session.prompt("and now?").ok();
    let transcript = session.transcript();
    for turn in 1..=3 {
        transcript.assert_completed(turn, &format!("prompts: {turn}\n"));
    }
    assert_eq!(transcript.of_turn("tool_call", 1)[0]["name"], "apply_patch");
    assert_eq!(transcript.of_turn("tool_result", 2)[0]["output"], "two\n");
    assert_eq!(session.show()["usage"]["input_tokens"], 50);

    session.sh("rm -r ~/.codex/sessions").ok();
    berth.cli(&["sleep", &session.id]).ok();
    let lost = session.prompt("and now?");
    assert!(lost.code == 1 && lost.stderr.contains("forget_conversation"), "{lost}");
    berth.send(&session.path(""), "forget_conversation", json!({}));
    assert_eq!(session.prompt("and now?").text(), "prompts: 1");
}

#[test]
#[ignore = "downloads Codex"]
fn asks_for_permission_and_survives_an_interrupt() {
    let (berth, _model, hold) = start(KEY, "permissions = \"ask\"");
    let session = berth.open_with(&["--agent", "codex"]);
    for decision in ["deny", "allow"] {
        let turn = session.queue(&format!("run: touch {decision}"));
        let asked = session.await_transcript("Codex asks", |so_far| {
            !so_far.of_turn("permission_requested", turn).is_empty()
        });
        let request = asked.of_turn("permission_requested", turn)[0];
        assert!(string(&request["input"]["command"]).contains("touch"), "{request}");
        berth.cli(&["answer", &session.id, &string(&request["id"]), decision]).ok();
        session.await_turn(turn).assert_completed(turn, &format!("prompts: {turn}\n"));
        assert_eq!(session.workspace().join(decision).exists(), decision == "allow");
    }

    let process = session.probe()["run_token"].clone();
    let turn = session.queue("hold");
    hold.await_arrival();
    berth.cli(&["interrupt", &session.id]).ok();
    assert_eq!(session.await_turn(turn).finish(turn)["outcome"], "interrupted");
    hold.open();
    assert_eq!(session.prompt("and now?").text(), "prompts: 4");
    assert_eq!(session.probe()["run_token"], process);
}

#[test]
#[ignore = "downloads Codex"]
fn a_missing_or_rejected_key_fails_the_turn_with_the_fix() {
    for (key, cause) in [("", "no key"), ("sk-dummy-and-wrong", "was rejected")] {
        let (berth, _model, _) = start(key, "");
        let failed = berth.open_with(&["--agent", "codex"]).prompt("hello");
        assert!(failed.code == 1 && failed.stderr.contains(cause), "{failed}");
        assert!(failed.stderr.contains("OPENAI_API_KEY") && failed.stderr.contains("env_file"), "{failed}");
    }
}
