use berth_actors::{limits::PROMPT_BYTES, model::Code};

use super::*;

#[tokio::test]
async fn a_script_runs_once_in_the_workspace_with_no_input() {
    let mut rig = Rig::new().await;
    assert_eq!(rig.script(1, "cat; ls; pwd\necho oops >/dev/stderr; exit 3").await, Admission::Started);
    assert_eq!(rig.ending(1).await, (Outcome::Failed, 3));
    assert_eq!(rig.stdout(1), format!("{}\n", rig.path("workspace").display()));
    assert_eq!(rig.output(Some(1), OutputStream::Stderr), "oops\n");
    assert_eq!(rig.script(1, "true").await, Admission::Known);
    assert_eq!(rig.status().await.busy_with(), None);

    rig.script(2, "kill -9 $$").await;
    assert_eq!(rig.ending(2).await, (Outcome::Failed, 137));
}

#[tokio::test]
async fn a_prompt_may_fill_the_limit_but_not_pass_it() {
    let mut rig = Rig::new().await;
    let script = format!("#{}\necho end", "x".repeat(PROMPT_BYTES - 10));
    rig.script(1, &script).await;
    assert_eq!((rig.ending(1).await, rig.stdout(1).as_str()), ((Outcome::Completed, 0), "end\n"));

    let agent = AgentLaunch {
        driver: Driver::Shell,
        command: Vec::new(),
        env: Default::default(),
        permissions: Default::default(),
    };
    let turn = StartTurn {
        secrets: Default::default(),
        key: "2".into(),
        turn: 2,
        prompt: script + " ",
        agent,
        resume: None,
        bounds: Default::default(),
        install: None,
    };
    assert_eq!(rig.link.start_turn(&turn).await.unwrap_err().code, Code::LimitExceeded);
}

#[tokio::test]
async fn odd_output_stays_text() {
    let mut rig = Rig::new().await;
    let rest = r"printf '\251\377\n\nid: 1\ndata: x\r'; head -c 5000000 /dev/zero | tr '\0' a; printf '\303'";
    rig.script(1, &format!(r"printf '<\303'; {}; {rest}", await_file("go"))).await;
    rig.printed(1, "<").await;
    rig.touch("go");
    rig.ending(1).await;
    assert!(rig.stdout(1) == format!("<é\u{fffd}\n\nid: 1\ndata: x\r{}\u{fffd}", "a".repeat(5_000_000)));
    assert!(rig.seen.iter().map(|event| event.seq).eq(1..=rig.seen.len() as u64));
}

#[tokio::test]
async fn a_background_child_outlives_its_turn_and_keeps_its_number() {
    let mut rig = Rig::new().await;
    rig.script(1, &format!("({}; echo late) &", await_file("go"))).await;
    assert_eq!(rig.ending(1).await, (Outcome::Completed, 0));
    rig.script(2, "sleep 100").await;
    rig.touch("go");
    rig.printed(1, "late\n").await;
    assert_eq!(rig.script(3, "true").await, Admission::Busy);
    assert_eq!(rig.status().await.turn_key.as_deref(), Some("2"));
}

#[tokio::test]
async fn an_interrupt_takes_only_its_own_turns_processes_and_a_kill_takes_all() {
    let mut rig = Rig::new().await;
    let escape = |name| format!("(env -i setsid sh -c 'echo $$ >{name}; exec sleep 100' >/dev/null 2>&1 &)");
    rig.script(1, &escape("server")).await;
    rig.ending(1).await;
    rig.script(2, &format!("trap 'echo bye; exit' TERM; {}; sleep 100 & wait", escape("stray"))).await;
    let (server, stray) = (rig.pid("server").await, rig.pid("stray").await);
    rig.interrupt(1).await;
    rig.link.kill_agent(&KillAgent { run_token: Some(1) }).await.unwrap();
    assert_eq!(rig.status().await.turn_active, Some(true));

    rig.interrupt(2).await;
    rig.printed(2, "bye\n").await;
    rig.link.kill_agent(&KillAgent { run_token: Some(0) }).await.unwrap();
    dies(stray).await;
    assert!(is_alive(server));
    rig.link.kill_agent(&KillAgent { run_token: Some(2) }).await.unwrap();
    assert_eq!(rig.ending(2).await.0, Outcome::Interrupted);
    dies(server).await;
}

#[tokio::test]
async fn an_interrupted_turn_ends_as_soon_as_its_processes_have_gone() {
    let mut rig = Rig::new().await;
    rig.script(1, "echo up; exec sleep 100").await;
    rig.printed(1, "up").await;
    rig.interrupt(1).await;
    assert_eq!(rig.ending(1).await, (Outcome::Interrupted, 130));
}

#[tokio::test]
async fn a_script_that_ignores_an_interrupt_is_killed() {
    let mut rig = Rig::with(|config| config.grace = Duration::from_millis(50)).await;
    rig.script(1, "trap '' TERM; sleep 100 & echo $! >child; wait").await;
    let child = rig.pid("child").await;
    rig.interrupt(1).await;
    assert_eq!(rig.ending(1).await, (Outcome::Interrupted, 130));
    dies(child).await;
}

#[tokio::test]
async fn a_turn_interrupted_before_it_arrives_never_starts() {
    let mut rig = Rig::new().await;
    rig.interrupt(1).await;
    assert_eq!(rig.ending(1).await.0, Outcome::Interrupted);
    assert_eq!(rig.script(1, "true").await, Admission::Known);
}

#[tokio::test]
async fn shutting_down_keeps_the_output_and_leaves_the_turn_open() {
    let mut rig = Rig::new().await;
    rig.script(1, "echo last words; echo $$ >script; sleep 100").await;
    let script = rig.pid("script").await;
    rig.stop();
    dies(script).await;
    rig.seen = rig.link.feed().salvage(0).next().await.unwrap().unwrap().events;
    assert_eq!((rig.seen.len(), rig.stdout(1).as_str()), (2, "last words\n"));
}
