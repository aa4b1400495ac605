//! An agent that stays running between turns, and may begin turns by itself.

use crate::support::*;

fn config(model: &str) -> String {
    format!("{SCRIPTED_AGENT}\n[profiles.default]\nenv = {{ MODEL = '{model}' }}\n")
}

const WHO: &str = "say $$ $MODEL; result";

#[test]
fn an_idle_resident_survives_a_restart_until_its_launch_changes() {
    let berth = Berth::setup().config(&config("old")).start();
    let session = berth.open_scripted();
    let (first, container) = (session.prompt(WHO).text(), session.container());
    berth.kill();
    berth.serve();

    assert_eq!(session.state(), "idle");
    let status = session.probe();
    assert_eq!((&status["process_running"], &status["turn_active"]), (&json!(true), &json!(false)));
    assert_eq!(session.prompt(WHO).text(), first);

    berth.kill();
    berth.write_config(&config("new"));
    berth.serve();
    let old_pid = first.strip_suffix(" old").unwrap();
    assert_ne!(session.prompt(WHO).text().strip_suffix(" new").unwrap(), old_pid);
    eventually("the old process is gone", || session.sh(&format!("kill -0 {old_pid}")).code == 1);
    assert_ne!(session.probe()["started_with"], status["started_with"]);
    assert_eq!(session.container(), container);

    // A process that merely runs is no reason to refuse.
    berth.cli(&["sleep", &session.id]).ok();
}

#[test]
fn background_tasks_and_a_self_woken_turn_refuse_sleep() {
    let berth = Berth::setup().config(SCRIPTED_AGENT).start();
    let session = berth.open_scripted();
    let (task, turn) = (session.gate(), session.gate());
    session.prompt(&format!("tasks {{}}; result; {task}; running; tasks; say awake; {turn}; result")).ok();
    berth.kill();
    berth.serve();
    berth.cli(&["sleep", &session.id]).refuses(1, &["background tasks"]);

    task.open();
    session.await_output(2, "awake");
    assert_eq!(session.state(), "busy");
    assert_eq!(berth.cli_json(&["sleep", &session.id]).error_code(), "session_busy");

    turn.open();
    session.await_turn(2).assert_completed(2, "awake\n");
    berth.cli(&["sleep", &session.id]).ok();
}

#[test]
fn turns_that_the_agent_begins_in_the_downtime_are_each_recorded_once() {
    let berth = Berth::setup().config(SCRIPTED_AGENT).start();
    let session = berth.open_scripted();
    let (down, up) = (session.gate(), session.gate());
    let later = format!("running; say ended; result; running; tasks; say live; {up}; say adopted; result");
    session.prompt(&format!("tasks {{}}; result; {down}; {later}")).ok();
    berth.kill();
    down.open();
    up.await_arrival();
    for _ in 0..2 {
        berth.serve();
        session.await_output(3, "live");
        berth.kill();
    }
    berth.serve();
    up.open();

    let transcript = session.await_turn(3);
    transcript.assert_completed(2, "ended\n");
    transcript.assert_completed(3, "live\nadopted\n");
    let starts = transcript.of_type("turn_started");
    assert_eq!(starts.iter().map(|start| &start["self_woken"]).collect::<Vec<_>>(), [false, true, true]);
}

#[test]
fn a_turn_that_the_agent_begins_during_a_hand_over_keeps_the_process_and_the_prompt_waits() {
    let berth = Berth::setup().config(&config("old")).start();
    let session = berth.open_scripted();
    let task = session.gate();
    let first = session.prompt(&format!("tasks {{}}; {WHO}; {task}; running; tasks; {WHO}")).text();
    berth.kill();
    berth.write_config(&config("new"));
    berth.serve();
    let waiting = session.queue("say $MODEL; result");
    eventually("the prompt is on offer", || {
        berth.status(&session.path(""))["step"].as_str().is_some_and(|step| step.starts_with("Deliver"))
    });
    task.open();

    let (transcript, woken) = (session.await_turn(waiting), waiting + 1);
    transcript.assert_completed(woken, &format!("{first}\n"));
    transcript.assert_completed(waiting, "new\n");
    assert!(transcript.finish(woken)["seq"].as_u64() < transcript.finish(waiting)["seq"].as_u64());
}
