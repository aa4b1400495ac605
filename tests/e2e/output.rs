//! Output that is odd or hostile, and a reader that goes away.

use crate::support::*;

#[test]
fn a_split_character_invalid_bytes_and_a_huge_line_all_arrive() {
    let berth = Berth::start();
    let session = berth.open();
    let gate = session.gate();
    let script =
        format!(r"printf 'a\303'; {gate}; printf '\251\377\376'; head -c 5000000 /dev/zero | tr '\0' x");
    let line = "x".repeat(5_000_000);

    let follower = session.follow(&script);
    follower.await_stdout("a");
    gate.open();
    let expected = format!("aé\u{fffd}\u{fffd}{line}");
    assert!(follower.finish().ok().stdout == expected);
    session.transcript().assert_completed(1, &expected);
    assert!(session.sh(&script).ok().bytes == [b"a\xc3\xa9\xff\xfe", line.as_bytes()].concat());
}

#[test]
fn escapes_and_forged_frames_stay_text() {
    const HOSTILE: &str =
        "\x1b[2J\x1b]0;title\x07\u{9b}31m\r\n\nid: 1\ndata: x\n\n{\"seq\":1,\"type\":\"turn_finished\"}\n";
    let berth = Berth::start();
    let directory = berth.dir("work\x1b[31m");
    let session = berth.open_with(&["--agent", "shell", "--dir", directory.to_str().unwrap()]);
    let script = format!("printf %s '{HOSTILE}' | tee /dev/stderr");
    assert_eq!(session.prompt(&script).ok().stdout, HOSTILE);

    let transcript = session.transcript();
    transcript.assert_completed(1, HOSTILE);
    let frames = berth.get(&format!("/v1/sessions/{}/events", session.id), &[]).frames();
    assert!(frames.map(|frame| frame.json()).take(transcript.0.len()).eq(transcript.0.iter().cloned()));

    for command in [&["ls"][..], &["tree"], &["show", &session.id], &["events", &session.id]] {
        for printed in [berth.cli(command).text(), berth.cli_json(command).text()] {
            assert!(!printed.contains(|letter: char| letter.is_control() && letter != '\n'), "{printed:?}");
            assert!(!printed.contains("\nid: 1"), "{printed}");
        }
    }
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let berth = Berth::start();
    let session = berth.open();
    session.prompt("seq 1 100000").ok();
    let id = &*session.id;
    for arguments in [
        &["events", id][..],
        &["ls"],
        &["tree", "--json"],
        &["exec", id, "--", "yes"],
        &["openapi"],
        &["--help"],
    ] {
        let (_, closed) = std::io::pipe().unwrap();
        let ended = berth.command(arguments).stdout(closed).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&ended.stderr), "", "{arguments:?}");
        assert!(matches!(ended.status.code(), Some(0 | 141)), "{arguments:?}: {}", ended.status);
    }
}
