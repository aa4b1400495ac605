//! A real ACP agent, Mistral's Vibe, against a scripted Chat Completions API.

use std::fs;

use crate::support::{
    Berth, json,
    model::{Latch, Model, Reply, Request},
    programs, string,
};

/// Vibe needs Python 3.12 or later, which conda-forge has when the system doesn't.
const INSTALL: &str = r#"
    /usr/bin/python3 -c 'import sys; sys.exit(sys.version_info < (3, 12))' && /usr/bin/python3 -m venv "$1" ||
        micromamba create --quiet --yes --prefix "$1" --channel conda-forge python=3.12 pip
    "$1/bin/python" -m pip install --quiet "$0""#;

/// "run: X" has it run X. Any other prompt is answered with how many it has seen.
fn respond(request: &Request, reply: &mut Reply, hold: &Latch) {
    let Some(messages) = request.body["messages"].as_array() else { return reply.json(404, &json!({})) };
    // Vibe also asks for a title, and offers no tools then.
    let last = messages.last().filter(|last| last["role"] == "user" && request.body["tools"][0].is_object());
    let prompt = last.and_then(|last| last["content"].as_str()).unwrap_or_default();
    if prompt == "hold" {
        hold.wait();
    }
    let (delta, finish) = match prompt.strip_prefix("run: ") {
        Some(command) => {
            let function = json!({"name": "bash", "arguments": json!({"command": command}).to_string()});
            let id = format!("call-{}", messages.len());
            let call = json!({"index": 0, "id": id, "type": "function", "function": function});
            (json!({"role": "assistant", "tool_calls": [call]}), "tool_calls")
        }
        None => {
            let prompts = messages.iter().filter(|message| message["role"] == "user").count();
            (json!({"role": "assistant", "content": format!("prompts: {prompts}")}), "stop")
        }
    };
    reply.event(&json!({
        "id": "r", "object": "chat.completion.chunk", "model": "m", "created": 1,
        "choices": [{"index": 0, "delta": delta, "finish_reason": finish}],
        "usage": {"prompt_tokens": 10, "completion_tokens": 3, "total_tokens": 13},
    }));
    reply.stream("data: [DONE]\n\n");
}

fn start(profile: &str) -> (Berth, Model, Latch) {
    let tree = programs::install_once("mistral-vibe==3.0.2", INSTALL);
    let hold = Latch::default();
    let held = hold.clone();
    let model = Model::start(move |request, reply| respond(request, reply, &held));
    let (program, network, url) = (tree.join("bin/vibe-acp"), model.network(), model.url());
    let providers = json!([{"name": "p", "api_base": format!("{url}/v1"), "api_key_env_var": "MODEL_KEY"}]);
    // Each reply costs a dollar.
    let models = json!([{"name": "m", "alias": "m", "provider": "p", "input_price": 100_000}]);
    let config = format!(
        r#"
        [agents.vibe]
        driver = "acp"
        command = [{program:?}]
        [profiles.default]
        {profile}
        {network}
        mounts = [{tree:?}]
        [profiles.default.env]
        MODEL_KEY = "dummy-for-vibe"
        VIBE_PROVIDERS = '{providers}'
        VIBE_MODELS = '{models}'
        VIBE_ACTIVE_MODEL = "m"
        VIBE_VIBE_BASE_URL = "{url}"
        VIBE_CONSOLE_BASE_URL = "{url}"
        VIBE_EXPERIMENTS__ENABLE = "false"
        VIBE_ENABLE_AUTO_UPDATE = "false"
        VIBE_ENABLE_CONNECTORS = "false"
        VIBE_ENABLE_TELEMETRY = "false"
        VIBE_ENABLE_UPDATE_CHECKS = "false""#
    );
    (Berth::setup().config(&config).start(), model, hold)
}

#[test]
#[ignore = "downloads Vibe"]
fn edits_a_file_and_keeps_its_conversation_through_a_sleep() {
    let (berth, _model, _) = start("");
    let session = berth.open_with(&["--agent", "vibe"]);
    session.prompt("run: echo one | tee a.txt").ok();
    assert_eq!(fs::read_to_string(session.workspace().join("a.txt")).unwrap(), "one\n");
    let process = session.probe()["run_token"].clone();
    session.prompt("and now?").ok();
    assert_eq!(session.probe()["run_token"], process);

    berth.cli(&["sleep", &session.id]).ok();
    session.prompt("and now?").ok();
    let transcript = session.transcript();
    for turn in 1..=3 {
        transcript.assert_completed(turn, &format!("prompts: {turn}\n"));
    }
    assert_eq!(transcript.of_type("tool_call").len(), 1);
    assert_eq!(transcript.of_turn("tool_result", 1)[0]["output"], "one\n");
    assert_eq!(session.show()["usage"]["cost"], 4.0);
}

#[test]
#[ignore = "downloads Vibe"]
fn asks_for_permission_and_survives_an_interrupt() {
    let (berth, _model, hold) = start("permissions = \"ask\"");
    let session = berth.open_with(&["--agent", "vibe"]);
    for decision in ["deny", "allow"] {
        let turn = session.queue(&format!("run: touch {decision}"));
        let asked = session
            .await_transcript("Vibe asks", |so_far| !so_far.of_turn("permission_requested", turn).is_empty());
        let request = asked.of_turn("permission_requested", turn)[0];
        assert_eq!(request["input"]["command"], format!("touch {decision}"));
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
    session.prompt("and now?").ok();
    assert_eq!(session.probe()["run_token"], process);
}
