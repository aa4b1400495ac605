use std::{io::Write, os::unix::fs::symlink};

use berth_actors::model::Code;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::wire;

#[tokio::test]
async fn everyone_who_waits_hears_that_the_worker_is_ready() {
    let mut rig = Rig::stopped();
    let link = rig.link.clone();
    let (first, second, ()) =
        soon(async { tokio::join!(biased; link.ready(), link.ready(), async { rig.launch(|_| {}) }) }).await;
    assert_eq!(first.unwrap().build.as_deref(), Some("test"));
    assert_eq!(second.unwrap().busy_with(), None);
}

#[tokio::test]
async fn a_caller_in_the_same_pid_namespace_is_refused() {
    let mut rig = Rig::stopped();
    rig.launch(|config| config.admit_neighbours = false);
    eventually(async || std::os::unix::net::UnixStream::connect(rig.path("run").join(wire::SOCKET)).is_ok())
        .await;
    assert_eq!(rig.link.status().await.unwrap_err().code, Code::WorkerUnavailable);
}

#[test]
fn a_path_of_another_owner_stops_the_worker() {
    let dir = TempDir::new().unwrap();
    let check = |path: &std::path::Path| crate::worker::check_ownership(&[path.into()]);
    check(dir.path()).unwrap();
    // Only root can give a directory away, and for anyone else the root directory will do.
    let foreign =
        std::os::unix::fs::chown(dir.path(), Some(54321), None).map_or("/".as_ref(), |()| dir.path());
    assert!(check(foreign).unwrap_err().to_string().contains("belongs to uid"));
}

#[tokio::test]
async fn an_idle_stream_has_heartbeats() {
    let mut rig = Rig::with(|config| config.heartbeat = Duration::from_millis(5)).await;
    for _ in 0..3 {
        assert_eq!(soon(rig.batches.next()).await.unwrap().unwrap(), Batch::default());
    }
}

#[tokio::test]
async fn the_worker_recovers_from_an_emptied_run_directory() {
    let mut rig = Rig::new().await;
    rig.script(1, "rm ../run/*; echo after").await;
    assert_eq!((rig.ending(1).await, rig.stdout(1).as_str()), ((Outcome::Completed, 0), "after\n"));
    // Only now is the old socket surely gone, so this waits for the new one.
    eventually(async || WorkerLink::new(rig.path("run")).status().await.is_ok()).await;
    for _ in 0..3 {
        assert_eq!(
            rig.link.exec(&ExecCommand { argv: sh(":"), ..Default::default() }, b"").await.unwrap().exit_code,
            0
        );
    }
    assert!(!wire::segments(&rig.path("run")).unwrap().is_empty());
}

async fn salvage(rig: &Rig, after: u64) -> (Vec<u64>, bool) {
    let batches: Vec<_> = soon(rig.link.feed().salvage(after).collect()).await;
    let numbers = batches.iter().flatten().flat_map(|batch| &batch.events).map(|event| event.seq);
    (numbers.collect(), batches.last().is_some_and(Result::is_err))
}

#[tokio::test]
async fn salvage_forgives_a_torn_line_and_reports_other_damage_last() {
    let mut rig = Rig::with(|config| config.spool.segment = 1).await;
    rig.script(1, "echo hello").await;
    rig.ending(1).await;
    rig.stop();
    let segment = |first_seq| wire::segment_path(&rig.path("run"), first_seq);
    fs::File::options().append(true).open(segment(3)).unwrap().write_all(b"{\"seq\":4,").unwrap();
    assert_eq!(salvage(&rig, 1).await, (vec![2, 3], false));
    assert_eq!((salvage(&rig, 3).await.1, salvage(&rig, 4).await.1), (false, true));

    fs::rename(segment(2), rig.path("elsewhere")).unwrap();
    symlink(rig.path("elsewhere"), segment(2)).unwrap();
    fs::remove_file(segment(1)).unwrap();
    fs::rename(rig.path("run").join(wire::READY), segment(1)).unwrap();
    assert_eq!(salvage(&rig, 0).await, (vec![3], true));
    assert_eq!(salvage(&Rig::stopped(), 0).await, (vec![], true));
}

#[tokio::test]
async fn endless_replies_and_frames_are_cut_off() {
    let mut rig = Rig::stopped();
    let listener = tokio::net::UnixListener::bind(rig.path("run").join(wire::SOCKET)).unwrap();
    tokio::spawn(async move {
        let line = format!("data: {}\n: comment\n", "x".repeat(60_000));
        while let Ok((mut connection, _)) = listener.accept().await {
            connection.read_buf(&mut Vec::with_capacity(4096)).await.unwrap();
            connection.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            while connection.write_all(line.as_bytes()).await.is_ok() {}
        }
    });
    assert!(rig.link.status().await.unwrap_err().message.contains("too large"));
    let batches: Vec<_> = soon(rig.batches.by_ref().collect()).await;
    assert!(batches.last().unwrap().as_ref().unwrap_err().message.contains("too large"));
}
