//! `berth shell` and `berth exec -t`, on a real terminal.

use std::fs;

use crate::support::*;

const DETACH: &str = "\x10\x11";

fn shell(session: &Session, more: &[&str]) -> Pty {
    Pty::spawn(session.berth.command(&[&["shell", &session.id], more].concat()))
}

/// Whatever the arithmetic gives can't be the echo of what was typed.
fn await_prompt(pty: &Pty) {
    let mark = fastrand::u32(..);
    pty.press(&format!("echo ready-$(({mark}+0))\n"));
    pty.await_output(&format!("ready-{mark}\n"));
}

#[test]
fn a_shell_wakes_its_session_follows_the_size_and_outlives_its_clients() {
    let berth = Berth::start();
    let session = berth.open();
    berth.cli(&["sleep", &session.id]).ok();
    let mut first = shell(&session, &[]);
    await_prompt(&first);
    first.press("kept=$((6*7)); stty size\n");
    first.await_output("30 100\n");
    first.resize(40, 120);
    first.press(
        "until [ \"$(stty size)\" = '40 120' ]; do :; done; sh -c 'echo long-$0; exec sleep 999' job\n",
    );
    first.await_output("long-job");
    first.press("\x03");
    await_prompt(&first);
    assert_eq!(berth.send(&session.path(""), "status", json!({}))["detail"]["commands"], 1);

    // A full-screen program that, like most, repaints only for a new size.
    let program = r#"printf '\033[?1049h\033[?25l\033[6n'; n=0; while [ ! -e quit ]; do
        now=$(stty size); [ "$now" = "$was" ] || echo "paint $((n+=1)) $now"; was=$now; sleep 0.01; done"#;
    fs::write(session.workspace().join("program"), program).unwrap();
    first.press("sh program\n");
    first.await_output("paint 1 40 120");
    first.press(DETACH);
    first.exits(0);
    assert!(first.await_output("detached").contains("\x1b[?1049l\x1b[?25h"));
    let status = session.probe();
    assert_eq!((&status["terminal_alive"], &status["execs"]), (&json!(true), &json!(0)));
    berth.cli(&["sleep", &session.id]).refuses(1, &["terminal"]);
    berth.cli(&["shell", &session.id, "--", "top"]).refuses(125, &["running already"]);

    let mut second = shell(&session, &[]);
    let replayed = second.await_output(" 30 100\n");
    assert!(
        replayed.contains("long-job") && replayed.contains("\x1b[?1049h") && !replayed.contains("\x1b[6n")
    );
    second.signal(Signal::TERM);
    second.exits(143);
    let third = shell(&session, &[]);
    third.await_output("paint 1");
    drop(third);

    fs::write(session.workspace().join("quit"), "").unwrap();
    let mut last = shell(&session, &[]);
    last.await_output("paint 1");
    last.press("exit $kept\n");
    last.exits(42);
    assert_eq!(session.probe()["terminal_alive"], false);

    let other = ["--name", "other", "--env", "A=1"];
    let mut starter = shell(&session, &other);
    await_prompt(&starter);
    starter.press(DETACH);
    starter.exits(0);
    let mut doomed = shell(&session, &other);
    await_prompt(&doomed);
    berth.cli(&["restart", &session.id]).ok();
    doomed.exits(125);
    doomed.await_output("ended with its container");
}

#[test]
fn a_terminal_rides_through_daemon_kills_with_no_byte_lost_or_doubled() {
    let berth = Berth::start();
    let session = berth.open();
    let gate = session.gate();
    let script = format!("stty -echo; echo ready; seq 600000; head -n 3000 >typed; {gate}; echo bye; exit 7");
    let mut pty = shell(&session, &["--", "sh", "-c", &script]);
    for step in 0..3 {
        pty.await_output(&format!("\n{}\n", 1 + step * 100_000));
        pty.press(&numbers(step * 1000 + 1..=step * 1000 + 500));
        berth.kill();
        pty.press(&numbers(step * 1000 + 501..=step * 1000 + 1000));
        berth.serve();
    }
    gate.await_arrival();
    berth.kill();
    gate.open();
    berth.serve();
    pty.exits(7);
    let note = "\nberth: waiting for the daemon to come back; sessions keep running without it\n";
    let output = pty.await_output("\x1b[m").replace(note, "");
    assert!(output == format!("ready\n{}bye\n\x1b[m", numbers(1..=600_000)), "{} bytes", output.len());
    assert_eq!(fs::read_to_string(session.workspace().join("typed")).unwrap(), numbers(1..=3000));
}

#[test]
fn a_stalled_client_holds_up_no_other_and_skips_ahead() {
    let berth = Berth::start();
    let session = berth.open();
    let stalled = shell(&session, &[]);
    await_prompt(&stalled);
    stalled.signal(Signal::STOP);
    let watching = shell(&session, &[]);
    await_prompt(&watching);
    watching.press("seq -f %0100g 60000; echo end-$((1+1))\n");
    assert!(watching.await_output("end-2\n").len() > 6_060_000);
    stalled.signal(Signal::CONT);
    let output = stalled.await_output("end-2\n");
    assert!(output.contains("skipping") && output.len() < 5_000_000, "{} bytes", output.len());
}

#[test]
fn exec_runs_a_command_on_a_terminal_that_ends_with_its_client() {
    let berth = Berth::start();
    let session = berth.open();
    let exec = |script| ["exec", "-t", &session.id, "--", "sh", "-c", script];
    let done =
        berth.cli_with_input(&exec("test -t 0 && cat >got && seq 200000 >/dev/tty; exit 3"), "a\nb").exits(3);
    assert!(done.stdout.replace('\r', "") == format!("a\nb{}", numbers(1..=200_000)));
    assert_eq!(fs::read_to_string(session.workspace().join("got")).unwrap(), "a\nb");
    assert!(berth.cli(&["exec", "-t", &session.id, "absent"]).exits(127).stdout.contains("not found"));

    for (signal, code) in [(Signal::TERM, 143), (Signal::KILL, 137)] {
        let client = berth.spawn(&exec("echo begun; exec sleep 999"));
        client.await_stdout("begun");
        client.signal(signal);
        client.finish().exits(code);
        eventually("the command ends", || session.probe()["terminal_alive"] == false);
    }
}
