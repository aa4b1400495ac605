//! Claude Code.

use std::{fs, os::unix::fs::symlink};

use super::{
    anthropic::{self, REJECTED_KEY},
    secrets::assert_nowhere,
};
use crate::support::{
    Berth, Session, Transcript, eventually_some, json,
    model::{Latch, Model},
    programs, string,
};

const PACKAGE: &str = "claude-agent-sdk==0.2.205";
const KEY: &str = "sk-dummy-first-0123456789";

struct Rig {
    berth: Berth,
    model: Model,
    latch: Latch,
}

impl Rig {
    /// With these lines added to the profile.
    fn start(profile: &str) -> Self {
        let latch = Latch::default();
        let rig = Self { berth: Berth::setup().create(), model: anthropic::start(latch.clone()), latch };
        // Where its installer would link it, under a name that no other copy on this machine has.
        let program = programs::pypi(PACKAGE).join("claude_agent_sdk/_bundled/claude");
        symlink(program, rig.berth.dir("user/.local/bin").join("pinned-claude")).unwrap();
        rig.berth.write_config(&format!(
            "agents.claude.command = ['pinned-claude']\n[profiles.default]\n{}\nenv_file = '~/agent.env'\n\
             env = {{ ANTHROPIC_BASE_URL = '{}', CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC = '1' }}\n{profile}",
            rig.model.network(),
            rig.model.url(),
        ));
        rig.set_key(KEY);
        rig.berth.serve();
        rig
    }

    fn set_key(&self, key: &str) {
        fs::write(self.berth.dir("user").join("agent.env"), format!("export ANTHROPIC_API_KEY={key}\n"))
            .unwrap();
    }

    fn open(&self) -> Session<'_> {
        self.berth.open_with(&["--agent", "claude"])
    }

    fn model_last_saw(&self, text: &str) -> bool {
        self.model.requests().last().unwrap().body["messages"].to_string().contains(text)
    }
}

fn turn(session: &Session, prompt: &str) -> Transcript {
    session.await_turn(session.queue(prompt))
}

#[track_caller]
fn assert_ended(transcript: &Transcript, turn: u64, outcome: &str, words: &str) {
    let finish = transcript.finish(turn);
    let reason = finish["reason"].as_str().unwrap_or_default();
    assert!(finish["outcome"] == outcome && reason.contains(words), "{finish} {}", transcript.stderr(turn));
}

fn await_request(session: &Session) -> String {
    eventually_some("the agent asks", || session.show()["requests"][0]["id"].as_str().map(Into::into))
}

#[test]
#[ignore = "downloads Claude Code"]
fn it_edits_a_file_and_its_key_stays_secret_and_can_be_rotated() {
    let rig = Rig::start("");
    let directory = rig.berth.dir("project");
    let session = rig.berth.open_with(&["--agent", "claude", "--dir", directory.to_str().unwrap()]);
    let transcript = turn(&session, "<<run echo edited >file; echo key=$ANTHROPIC_API_KEY>>");
    transcript.assert_completed(1, "done\n");
    assert_eq!(fs::read_to_string(directory.join("file")).unwrap(), "edited\n");
    let (call, result) = (transcript.of_turn("tool_call", 1)[0], transcript.of_turn("tool_result", 1)[0]);
    assert_eq!(
        (&call["name"], &call["id"], &result["output"]),
        (&json!("Bash"), &result["id"], &json!("key=***"))
    );
    assert!(transcript.of_turn("raw", 1).iter().any(|raw| raw["payload"]["type"] == "result"));
    assert_nowhere(&session, KEY);

    turn(&session, "<<say again>>").assert_completed(2, "again\n");
    assert_eq!(session.probe()["run_token"], 1);
    rig.set_key("sk-dummy-second");
    turn(&session, "<<say rotated>>").assert_completed(3, "rotated\n");
    assert_eq!(rig.model.requests().last().unwrap().header("x-api-key"), "sk-dummy-second");
    assert!(rig.model_last_saw("<<say again>>"));
    let usage = &session.show()["usage"];
    assert_eq!((&usage["input_tokens"], &usage["output_tokens"]), (&json!(4000), &json!(400)));
    assert!(usage["cost"].as_f64() > Some(0.0));
}

#[test]
#[ignore = "downloads Claude Code"]
fn a_background_task_wakes_a_turn_that_gets_its_own_commit() {
    let rig = Rig::start("");
    let session = rig.open();
    let gate = session.gate();
    // This waits for the first commit too, which would otherwise take the second turn's work along.
    session.prompt(&format!("<<background {gate}>>")).ok();
    assert_eq!(session.probe()["background_tasks"], 1);
    gate.open();
    let transcript =
        session.await_transcript("turn 2 is committed", |so_far| !so_far.of_turn("committed", 2).is_empty());
    transcript.assert_completed(2, "done\n");
    assert_eq!(transcript.of_turn("turn_started", 2)[0]["self_woken"], true);
    assert!(session.sh("git show --stat").text().contains("woken"));
    assert_eq!(session.probe()["background_tasks"], 0);
}

#[test]
#[ignore = "downloads Claude Code"]
fn memory_is_never_reclaimed_from_a_background_task_or_the_turn_that_it_wakes() {
    let rig = Rig::start("");
    let session = rig.open();
    let (gate, container) = (session.gate(), session.container());
    session.prompt(&format!("<<background {gate}>>")).ok();
    let view = rig.berth.send("/enforcer", "budget", json!({"size": "6m"}));
    assert_eq!(view["last_pass"]["kept"][&session.id], "background tasks");

    // Passes follow one another without a pause, from before the task ends until it is really idle.
    let pass = || rig.berth.post("/v1/actors/enforcer/sample", "{}").json()["reclaimed"]["agents"] == 1;
    assert!(!pass());
    gate.open();
    let deadline = std::time::Instant::now() + crate::support::DEADLINE;
    while !pass() {
        assert!(std::time::Instant::now() < deadline, "it was never reclaimed");
    }
    let transcript = session.transcript();
    transcript.assert_completed(2, "done\n");
    assert_eq!(transcript.of_turn("turn_started", 2)[0]["self_woken"], true);
    let [committed, asleep] = [transcript.of_turn("committed", 2), transcript.of_type("asleep")];
    assert!(committed[0]["seq"].as_u64() < asleep[0]["seq"].as_u64());
    assert!(!crate::support::docker::exists(&container));

    rig.berth.send("/enforcer", "budget", json!({}));
    turn(&session, "<<say back>>").assert_completed(3, "back\n");
    assert!(rig.model_last_saw("<<background"));
}

#[test]
#[ignore = "downloads Claude Code"]
fn a_reply_outlasts_the_daemon_and_an_interrupt_spares_the_process() {
    let rig = Rig::start("");
    let session = rig.open();
    session.queue("<<pause whole>>");
    rig.latch.await_arrival();
    rig.berth.kill();
    rig.latch.open();
    rig.berth.serve();
    session.await_turn(1).assert_completed(1, "whole\n");
    assert_eq!(rig.model.requests().iter().filter(|request| request.path == "/v1/messages").count(), 1);

    let gate = session.gate();
    session.queue(&format!("<<run {gate}>>"));
    gate.await_arrival();
    rig.berth.cli(&["interrupt", &session.id]).ok();
    assert_ended(&session.await_turn(2), 2, "interrupted", "");

    session.queue("<<limit now>>");
    session.await_transcript("the limit is reported", |so_far| !so_far.of_turn("rate_limited", 3).is_empty());
    rig.berth.cli(&["interrupt", &session.id]).ok();
    turn(&session, "<<say still here>>").assert_completed(4, "still here\n");
    assert_eq!(session.probe()["run_token"], 1);
}

#[test]
#[ignore = "downloads Claude Code"]
fn a_permission_request_waits_for_its_answer_across_a_restart() {
    let rig = Rig::start("permissions = 'ask'");
    let session = rig.open();
    for (turn, decision) in [(1, "allow"), (2, "deny")] {
        session.queue(&format!("<<run echo x >{decision}>>"));
        let id = await_request(&session);
        rig.berth.kill();
        rig.berth.serve();
        rig.berth.send(&session.path(""), "answer", json!({"id": id, "decision": decision}));
        let transcript = session.await_turn(turn);
        transcript.assert_completed(turn, "done\n");
        assert_eq!(transcript.of_turn("permission_settled", turn)[0]["decision"], decision);
        assert_eq!(session.workspace().join(decision).exists(), decision == "allow");
    }
    session.queue("<<run echo x >never>>");
    await_request(&session);
    rig.berth.cli(&["interrupt", &session.id]).ok();
    assert_eq!(session.await_turn(3).of_turn("permission_settled", 3)[0]["decision"], "withdrawn");
    assert_eq!(session.show()["requests"], json!([]));
}

#[test]
#[ignore = "downloads Claude Code"]
fn a_conversation_is_resumed_after_sleep_and_is_never_replaced_silently() {
    let rig = Rig::start("");
    let session = rig.open();
    turn(&session, "<<say first>>");
    rig.berth.cli(&["sleep", &session.id]).ok();
    turn(&session, "<<say second>>").assert_completed(2, "second\n");
    assert!(rig.model_last_saw("<<say first>>") && rig.model_last_saw("\"first\""));

    rig.berth.cli(&["sleep", &session.id]).ok();
    session.sh("rm -r ~/.claude/projects").ok();
    let fix = format!("berth send {} forget_conversation", session.path(""));
    assert_ended(&turn(&session, "<<say third>>"), 3, "failed", &fix);
    rig.berth.send(&session.path(""), "forget_conversation", json!({}));
    turn(&session, "<<say fourth>>").assert_completed(4, "fourth\n");
    assert!(!rig.model_last_saw("<<say first>>"));
}

#[test]
#[ignore = "downloads Claude Code"]
fn a_missing_or_rejected_key_fails_the_turn_with_the_fix() {
    let rig = Rig::start("");
    let session = rig.open();
    rig.set_key("");
    assert_ended(&turn(&session, "<<say no>>"), 1, "failed", "claude setup-token");
    rig.set_key(REJECTED_KEY);
    assert_ended(&turn(&session, "<<say no>>"), 2, "failed", "ANTHROPIC_API_KEY was rejected");
    let tries = rig.model.requests().iter().filter(|request| request.path == "/v1/messages").count();
    assert!(tries <= 3, "it was left to try {tries} times");
    rig.set_key(KEY);
    turn(&session, "<<say yes>>").assert_completed(3, "yes\n");
}

#[test]
#[ignore = "downloads Claude Code"]
fn max_cost_stops_a_turn_that_would_never_end() {
    let rig = Rig::start("max_cost = 0.02");
    let session = rig.open();
    assert_ended(&turn(&session, "<<loop always>>"), 1, "interrupted", "max_cost");
    let cost = session.show()["usage"]["cost"].as_f64().unwrap();
    assert!((0.02..0.04).contains(&cost), "{cost}");
    assert!(string(&turn(&session, "<<say more>>").finish(2)["reason"]).contains("max_cost"));
}

#[test]
#[ignore = "downloads Claude Code"]
fn turn_timeout_stops_a_turn_whose_model_never_answers() {
    let rig = Rig::start("turn_timeout = '3s'");
    assert_ended(&turn(&rig.open(), "<<pause never>>"), 1, "interrupted", "turn_timeout of 3s");
}

#[test]
fn a_missing_program_fails_the_turn_with_the_fix() {
    let berth = Berth::setup().config("agents.claude.command = ['no-such-claude']").start();
    let session = berth.open_with(&["--agent", "claude"]);
    assert_ended(&turn(&session, "hello"), 1, "failed", "install it on the host");
}
