use std::fs;

use berth_actors::model::{GapReason::*, OutputStream::Stdout};
use tempfile::TempDir;

use super::*;

const SMALL: Limits = Limits { segment: 1000, unacknowledged: 10_000, unwritten: 2000 };

fn spool() -> (TempDir, Spool) {
    let dir = TempDir::new().unwrap();
    let spool = Spool::create(dir.path(), SMALL).unwrap();
    (dir, spool)
}

fn print(spool: &Spool, times: usize) {
    (0..times).for_each(|_| spool.record_output(Some(1), Stdout, "a line of output\n"));
}

fn started(key: &str) -> WorkerEventKind {
    WorkerEventKind::TurnStarted { key: key.into(), turn: Some(1) }
}

fn replay(spool: &Spool, after: u64) -> Vec<WorkerEvent> {
    let mut cursor = Cursor::after(after);
    let lines: Vec<u8> = std::iter::from_fn(|| spool.read(&mut cursor)).flatten().collect();
    serde_json::Deserializer::from_slice(&lines).into_iter().map(Result::unwrap).collect()
}

fn numbers(spool: &Spool, after: u64) -> Vec<u64> {
    replay(spool, after).iter().map(|event| event.seq).collect()
}

fn gaps(spool: &Spool, reason: GapReason) -> usize {
    replay(spool, 0).iter().filter(|event| event.kind == WorkerEventKind::Gap { reason }).count()
}

#[test]
fn a_replay_resumes_after_any_event() {
    let (_dir, spool) = spool();
    print(&spool, 50);
    for after in (0..=51).chain([u64::MAX]) {
        assert_eq!(numbers(&spool, after), Vec::from_iter((1..=50).filter(|&seq| seq > after)));
    }
}

#[test]
fn acknowledging_frees_every_segment_but_the_last() {
    let (dir, spool) = spool();
    print(&spool, 50);
    spool.acknowledge(25);
    assert_eq!(numbers(&spool, 25), Vec::from_iter(26..=50));
    spool.acknowledge(u64::MAX);
    assert_eq!(wire::segments(dir.path()).unwrap().len(), 1);
}

#[test]
fn a_flood_is_one_gap_until_half_the_spool_is_free() {
    let (_dir, spool) = spool();
    print(&spool, 500);
    let gap = spool.last_seq();
    spool.acknowledge(20);
    print(&spool, 10);
    assert_eq!((spool.last_seq(), gaps(&spool, SpoolFull)), (gap, 1));

    assert_eq!(spool.record(started("gets through")), gap + 1);
    spool.acknowledge(gap);
    print(&spool, 1);
    assert!(matches!(replay(&spool, gap + 1)[0].kind, WorkerEventKind::Output { .. }));
}

#[test]
fn a_replay_from_before_the_oldest_segment_still_tells_of_turns() {
    let (_dir, spool) = spool();
    print(&spool, 2);
    spool.record_durably(started("old")).unwrap();
    print(&spool, 50);
    spool.acknowledge(53);
    let events = replay(&spool, 0);
    assert_eq!((events[0].seq, &events[0].kind), (3, &started("old")));
    assert!(events[1].seq > 4 && events.last().unwrap().seq == 53);
}

#[test]
fn events_wait_in_memory_while_the_disk_refuses_them() {
    let (dir, spool) = spool();
    fs::remove_dir_all(dir.path()).unwrap();
    print(&spool, 100);
    assert!(spool.record_durably(started("refused")).is_err());
    let last = spool.record(started("kept"));
    assert!(spool.error().is_some() && last < 30);

    fs::create_dir(dir.path()).unwrap();
    spool.flush();
    assert_eq!((spool.error(), gaps(&spool, DiskFull)), (None, 1));
    assert_eq!(numbers(&spool, 0), Vec::from_iter(1..=last));
}

#[test]
fn a_deleted_segment_is_still_served_and_a_truncated_one_is_passed_over() {
    let (dir, spool) = spool();
    print(&spool, 2);
    fs::remove_file(wire::segment_path(dir.path(), 1)).unwrap();
    print(&spool, 2);
    fs::write(wire::segment_path(dir.path(), 3), "").unwrap();
    print(&spool, 2);
    assert_eq!(numbers(&spool, 0), [1, 2, 5, 6]);
}

#[test]
fn a_second_worker_leaves_a_used_spool_alone() {
    let (dir, spool) = spool();
    print(&spool, 1);
    assert!(Spool::create(dir.path(), SMALL).is_err());
    assert!(spool.log.borrow().current.is_intact());
}
