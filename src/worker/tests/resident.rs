use berth_actors::model::{Activity, Decision};

use super::*;

/// Runs each prompt as shell code, with helpers that speak the protocol.
const AGENT: &str = r#"
say() { echo "{\"type\":\"assistant\",\"message\":{\"content\":[{\"type\":\"text\",\"text\":\"$1\"}]}}"; }
result() { echo "{\"type\":\"result\",\"is_error\":${1:-false}}"; }
tasks() { echo "{\"type\":\"system\",\"subtype\":\"background_tasks_changed\",\"tasks\":[$1]}"; }
running() { echo '{"type":"system","subtype":"session_state_changed","state":"running"}'; }
while read -r line; do
    case $line in
    *'"subtype":"interrupt"'*) result true ;;
    *) running; line=${line#*'"content":"'}; eval "${line%'"}}'}" ;;
    esac
done"#;

fn agent(model: &str) -> AgentLaunch {
    AgentLaunch {
        permissions: Default::default(),
        driver: Driver::StreamJson,
        command: sh(AGENT),
        env: [("MODEL".into(), model.into())].into(),
    }
}

#[tokio::test]
async fn a_resident_takes_turns_until_its_launch_changes() {
    let mut rig = Rig::new().await;
    rig.offer(1, "echo $$ >first; say $MODEL; echo warning >&2; result", agent("a")).await;
    assert_eq!((rig.ending(1).await, rig.stdout(1).as_str()), ((Outcome::Completed, 0), "a\n"));
    assert_eq!(rig.output(Some(1), OutputStream::Stderr), "warning\n");
    rig.offer(2, "result true", agent("a")).await;
    assert_eq!(rig.ending(2).await, (Outcome::Failed, 1));
    let status = rig.status().await;
    assert_eq!((status.process_running, status.run_token, status.busy_with()), (Some(true), Some(1), None));

    rig.offer(3, &format!("{}; say $MODEL; result", await_file("go")), agent("b")).await;
    dies(rig.pid("first").await).await;
    rig.touch("go");
    assert_eq!((rig.ending(3).await, rig.stdout(3).as_str()), ((Outcome::Completed, 0), "b\n"));
    assert_eq!(rig.status().await.run_token, Some(2));
}

#[tokio::test]
async fn a_background_task_and_the_turn_it_wakes_keep_the_process() {
    let mut rig = Rig::new().await;
    let [done, wake, end] = ["done", "wake", "end"].map(|name| await_file(&format!("{name}.flag")));
    let prompt = format!("tasks {{}}; result; {done}; tasks; {wake}; running; say awake; {end}; result");
    rig.offer(1, &prompt, agent("a")).await;
    rig.ending(1).await;
    assert_eq!(rig.status().await.busy_with(), Some("background tasks"));
    assert_eq!(rig.offer(2, "result", agent("b")).await, Admission::Busy);

    rig.touch("done.flag");
    eventually(async || rig.status().await.self_wake_active == Some(true)).await;
    rig.touch("wake.flag");
    rig.follow_until(|rig| (rig.output(None, OutputStream::Stdout) == "awake\n").then_some(())).await;
    assert_eq!(rig.offer(2, "result", agent("b")).await, Admission::Busy);
    let woken = rig.status().await.turn_key.unwrap();
    rig.touch("end.flag");
    assert_eq!(rig.ending(woken).await, (Outcome::Completed, 0));
    assert_eq!(rig.offer(2, "result", agent("b")).await, Admission::Started);
}

#[tokio::test]
async fn an_interrupt_spares_a_resident_that_obeys_and_kills_one_that_does_not() {
    let mut rig = Rig::with(|config| config.grace = Duration::from_secs(2)).await;
    let detach = |name| format!("setsid sh -c 'echo $$ >{name}; exec sleep 100' &");
    rig.offer(1, &format!("{} result", detach("server")), agent("a")).await;
    rig.ending(1).await;
    rig.offer(2, &detach("tool"), agent("a")).await;
    let (server, tool) = (rig.pid("server").await, rig.pid("tool").await);
    rig.interrupt(2).await;
    assert_eq!(rig.ending(2).await, (Outcome::Interrupted, 130));
    dies(tool).await;
    assert_eq!(rig.status().await.process_running, Some(true));

    rig.offer(3, "sleep 100", agent("a")).await;
    rig.interrupt(3).await;
    assert_eq!(rig.ending(3).await, (Outcome::Interrupted, 130));
    assert_eq!(rig.status().await.process_running, Some(false));
    assert!(is_alive(server));
}

#[tokio::test]
async fn a_resident_that_dies_or_cannot_start_fails_its_turn() {
    let mut rig = Rig::new().await;
    rig.offer(1, "tasks {}; exit 7", agent("a")).await;
    assert_eq!(rig.ending(1).await, (Outcome::Failed, 7));
    assert_eq!(rig.status().await.busy_with(), None);
    for (turn, program, code) in [(2, "no-such-agent", 127), (3, "/dev/null", 126)] {
        rig.offer(turn, "hello", AgentLaunch { command: vec![program.into()], ..agent("a") }).await;
        assert_eq!(rig.ending(turn).await, (Outcome::Failed, code));
    }
}

fn activities(rig: &Rig) -> impl Iterator<Item = &Activity> {
    rig.seen.iter().filter_map(|event| match &event.kind {
        WorkerEventKind::Activity { activity, .. } => Some(activity),
        _ => None,
    })
}

#[tokio::test]
async fn an_oversized_request_is_cut_and_answered_once_and_an_oversized_result_ends_its_turn() {
    let mut rig = Rig::new().await;
    let script = r#"
        long() { printf '%s' "$1"; head -c 17000000 /dev/zero | tr '\0' x; echo "$2"; }
        read -r prompt
        long '{"type":"control_request","request":{"subtype":"can_use_tool","input":{"a":"' '"}},"request_id":"r"}'
        read -r answer; echo "got $answer"
        long '{"result":"' '","type":"result"}'
        read -r more"#;
    rig.offer(1, "go", AgentLaunch { command: sh(script), ..agent("a") }).await;
    let asked = |activity: &Activity| match activity {
        Activity::PermissionRequested { id, .. } => Some(id.clone()),
        _ => None,
    };
    let id = rig.follow_until(|rig| activities(rig).find_map(asked)).await;
    assert_eq!(rig.status().await.pending_requests, Some(1));
    for decision in [Decision::Allow, Decision::Deny] {
        rig.link.answer(&AnswerRequest { id: id.clone(), decision }).await.unwrap();
    }
    assert_eq!(rig.ending(1).await, (Outcome::Completed, 0));
    assert!(rig.stdout(1).contains(r#""request_id":"r","response":{"behavior":"allow"}"#));
    let settled = activities(&rig).filter(|activity| matches!(activity, Activity::PermissionSettled { .. }));
    assert_eq!(settled.collect::<Vec<_>>(), [&Activity::PermissionSettled { id, decision: Decision::Allow }]);
}
