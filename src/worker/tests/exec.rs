use berth_actors::limits::EXEC_REPLY_BYTES;
use tokio_util::codec::FramedRead;

use super::*;
use crate::wire::exec::{Frame, Frames, STDIN_WINDOW, kind};

fn command(script: &str) -> ExecCommand {
    ExecCommand { argv: sh(script), ..ExecCommand::default() }
}

#[tokio::test]
async fn a_command_gets_its_input_environment_and_directory() {
    let rig = Rig::new().await;
    fs::create_dir(rig.path("workspace/sub")).unwrap();
    let mut command = command("cat; echo $WORD ${PWD##*/} >&2; exit 4");
    (command.env, command.workdir) = ([("WORD".into(), "in".into())].into(), Some("sub".into()));
    let input: String = (0..700_000).map(|number| format!("{number}\n")).collect();
    let output = soon(rig.link.exec(&command, input.as_bytes())).await.unwrap();
    assert_eq!((output.exit_code, output.stderr.as_str()), (4, "in sub\n"));
    assert!(output.stdout == input);
    assert_eq!(rig.status().await.execs, Some(0));
}

#[tokio::test]
async fn a_command_that_cannot_start_says_why() {
    let rig = Rig::new().await;
    for (command, code, cause) in [
        (
            ExecCommand { argv: vec!["no-such-program".into()], ..ExecCommand::default() },
            127,
            "no-such-program",
        ),
        (ExecCommand { workdir: Some("nowhere".into()), ..command("true") }, 126, "nowhere"),
        (ExecCommand::default(), 126, "empty"),
    ] {
        let output = rig.link.exec(&command, b"unread").await.unwrap();
        assert!(output.exit_code == code && output.stderr.contains(cause), "{output:?}");
    }
}

#[tokio::test]
async fn a_reply_is_cut_at_its_limit() {
    let rig = Rig::new().await;
    let output = rig.link.exec(&command("head -c 20000000 /dev/zero"), b"").await.unwrap();
    assert_eq!((output.exit_code, output.stdout.len(), output.truncated), (0, EXEC_REPLY_BYTES, true));
}

#[tokio::test]
async fn a_background_child_neither_holds_a_command_open_nor_dies_with_it() {
    let rig = Rig::new().await;
    let script = format!("({}; head -c 200000 /dev/zero && echo 1 >survived) &", await_file("go"));
    assert_eq!(soon(rig.link.exec(&command(&script), b"")).await.unwrap().exit_code, 0);
    rig.touch("go");
    assert_eq!(rig.pid("survived").await, 1);
}

#[tokio::test]
async fn a_signal_passes_input_that_is_not_being_read() {
    let rig = Rig::new().await;
    let mut connection = rig.link.connect_exec().await.unwrap();
    for frame in [
        Frame::new(kind::START, serde_json::to_vec(&command("exec sleep 100")).unwrap()),
        Frame::new(kind::STDIN, vec![0; STDIN_WINDOW]),
        Frame::of_number(kind::SIGNAL, 15),
    ] {
        soon(frame.send(&mut connection)).await.unwrap();
    }
    let last = soon(FramedRead::new(connection, Frames).next()).await.unwrap().unwrap();
    assert_eq!(last, Frame::of_number(kind::EXIT, 143));
}

#[tokio::test]
async fn dropping_a_command_kills_its_group() {
    let rig = Rig::new().await;
    let (command, unread) = (command("sleep 100 & echo $! >child; wait"), vec![0; 4 * STDIN_WINDOW]);
    let child = tokio::select! {
        output = rig.link.exec(&command, &unread) => panic!("{output:?}"),
        child = rig.pid("child") => child,
    };
    dies(child).await;
    eventually(async || rig.status().await.execs == Some(0)).await;
}
