use std::{fs, path::Path};

use berth_actors::{
    model::*,
    ports::{Database, Records, Transaction},
};
use jiff::Timestamp;
use tempfile::TempDir;

use super::{Sqlite, file};

/// As schema version 1 stores it. Every later build must read this.
const RECORD_1: &str = r#"{
    "id": "0123456789ab", "name": "fix", "open_key": "k",
    "spec": {"agent": "shell", "image": "host", "profile": "default", "user": {"uid": 1, "gid": 2}},
    "created_at": "2027-01-01T00:00:00Z", "updated_at": "2027-01-01T00:00:01Z",
    "revision": 4, "opened": true, "recovered": false,
    "phase": {"is": "stopping", "container": {"id": "c", "image": "i"},
        "cause": {"is": "died", "exit": {"is": "code", "code": 137, "out_of_memory": false}}, "then": {"is": "sleep"}},
    "lease": {"id": "0123456789ab", "source": {"kind": "empty"}, "state": {"is": "active"}},
    "generation": 1, "cursor": {"at": 3},
    "pending": [{"number": 2, "key": "p", "prompt_seq": 5, "started": true, "interrupt_asked": false}],
    "turns": 2, "last_turn": {"turn": 1, "outcome": "completed", "exit_code": 0}, "last_seq": 6,
    "deaths": ["2027-01-01T00:00:01Z"], "crash_loop": null
}"#;

fn record() -> SessionRecord {
    serde_json::from_str(RECORD_1).unwrap()
}

fn output(seq: u64, bytes: usize) -> Event {
    let kind = EventKind::Output { turn: 1, stream: OutputStream::Stdout, text: "\n".repeat(bytes / 2) };
    Event { seq, time: Timestamp::UNIX_EPOCH, kind }
}

async fn write(database: &Sqlite, work: impl FnOnce(&mut dyn Transaction) -> Result<()> + Send + 'static) {
    database.transact(Box::new(work)).await.unwrap();
}

async fn with_session(directory: &TempDir) -> Sqlite {
    let database = Sqlite::open(&directory.path().join("db")).unwrap();
    write(&database, |tx| tx.save(&record())).await;
    database
}

async fn append(database: &Sqlite, events: Vec<Event>) {
    write(database, move |tx| tx.append(&record().id, &events)).await;
}

async fn read(database: &Sqlite, mut after: u64) -> Vec<Event> {
    let mut events = Vec::new();
    while let Some(page) = database.events(&record().id, after).await.unwrap() {
        let read: Vec<Event> =
            serde_json::Deserializer::from_slice(&page.lines).into_iter().map(Result::unwrap).collect();
        assert!(read.iter().map(|event| event.seq).eq(page.first_seq..=page.last_seq));
        events.extend(read);
        after = page.last_seq;
    }
    events
}

fn refusal(path: &Path) -> String {
    Sqlite::open(path).err().unwrap().message
}

#[tokio::test]
async fn a_transcript_reads_back_from_any_point() {
    let directory = TempDir::new().unwrap();
    let database = with_session(&directory).await;
    let events: Vec<_> = (1..=40).map(|seq| output(seq, if seq % 7 == 0 { 200_000 } else { 10 })).collect();
    for batch in events.chunks(9) {
        append(&database, batch.to_vec()).await;
    }
    for after in 0..=40 {
        assert!(read(&database, after).await == events[after as usize..], "after {after}");
    }
    assert_eq!(read(&database, u64::MAX).await, []);
}

#[tokio::test]
async fn a_full_transcript_gives_up_its_oldest_output_and_nothing_else() {
    let directory = TempDir::new().unwrap();
    let database = Sqlite { transcript_limit: 3500, ..with_session(&directory).await };
    let lifecycle = Event { kind: EventKind::TurnStarted { turn: 1, self_woken: false }, ..output(3, 0) };
    for seq in 1..=9 {
        append(&database, vec![if seq == 3 { lifecycle.clone() } else { output(seq, 1000) }]).await;
    }
    let gap = |seq| Event { kind: EventKind::Gap { reason: GapReason::TranscriptFull }, ..output(seq, 0) };
    assert_eq!(
        read(&database, 0).await,
        [gap(2), lifecycle, gap(6), output(7, 1000), output(8, 1000), output(9, 1000)]
    );
}

#[tokio::test]
async fn a_transcript_with_nothing_expendable_stays_within_its_limit_too() {
    let directory = TempDir::new().unwrap();
    let database = Sqlite { transcript_limit: 2500, ..with_session(&directory).await };
    for seq in 1..=9 {
        append(
            &database,
            vec![Event { kind: EventKind::Failed { reason: "x".repeat(1000) }, ..output(seq, 0) }],
        )
        .await;
    }
    assert_eq!(read(&database, 0).await.iter().map(|event| event.seq).collect::<Vec<_>>(), [7, 8, 9]);
}

#[tokio::test]
async fn a_transaction_that_fails_or_panics_stores_nothing() {
    let directory = TempDir::new().unwrap();
    let database = with_session(&directory).await;
    for panics in [false, true] {
        let work = move |tx: &mut dyn Transaction| {
            tx.append(&record().id, &[output(1, 2)])?;
            if panics { std::panic::resume_unwind(Box::new(())) } else { Err(Code::Internal.error("no")) }
        };
        database.transact(Box::new(work)).await.unwrap_err();
    }
    assert_eq!(read(&database, 0).await, []);
    append(&database, vec![output(1, 2)]).await;
}

#[tokio::test]
async fn deleting_a_session_gives_its_space_back() {
    let directory = TempDir::new().unwrap();
    let database = with_session(&directory).await;
    append(&database, (1..=20).map(|seq| output(seq, 200_000)).collect()).await;
    write(&database, |tx| tx.delete(&record().id)).await;
    database.checkpoint().await.unwrap();
    assert!(fs::metadata(directory.path().join("db")).unwrap().len() < 200_000);
}

#[tokio::test]
async fn a_session_goes_by_its_id_its_name_or_a_prefix() {
    let directory = TempDir::new().unwrap();
    let database = with_session(&directory).await;
    let other: SessionId = "01ffffffffff".parse().unwrap();
    let named_like_a_prefix =
        SessionRecord { id: other.clone(), name: Some("012".parse().unwrap()), open_key: None, ..record() };
    write(&database, move |tx| tx.save(&named_like_a_prefix)).await;
    let id = record().id;
    for (selector, expected) in [
        ("fix", vec![&id]),
        ("0123456789ab", vec![&id]),
        ("0123", vec![&id]),
        ("012", vec![&other]),
        ("01", vec![&id, &other]),
        ("", vec![]),
        ("%", vec![]),
        ("0_", vec![]),
    ] {
        assert_eq!(
            database.matching(selector).await.unwrap().iter().collect::<Vec<_>>(),
            expected,
            "{selector:?}"
        );
    }
}

#[tokio::test]
async fn a_migration_keeps_the_data_and_a_failed_one_changes_nothing() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("db");
    with_session(&directory).await;
    let with = |steps: &[&'static str]| file::open(&path, &[file::MIGRATIONS, steps].concat());

    with(&["ALTER TABLE sessions ADD COLUMN extra TEXT", "not SQL"]).unwrap_err();
    assert_eq!(Sqlite::open(&path).unwrap().all().await.unwrap(), [record()]);

    let (migrated, _) = with(&["ALTER TABLE sessions ADD COLUMN extra TEXT DEFAULT 'x'"]).unwrap();
    let row: String = migrated.query_row("SELECT id || extra FROM sessions", [], |row| row.get(0)).unwrap();
    assert_eq!(row, "0123456789abx");
    assert!(refusal(&path).contains("run a newer Berth"));
}

#[tokio::test]
async fn a_damaged_file_is_refused_and_left_as_it_is() {
    let directory = TempDir::new().unwrap();
    let database = with_session(&directory).await;
    append(&database, (1..=9).map(|seq| output(seq, 20_000)).collect()).await;
    database.checkpoint().await.unwrap();
    let whole = fs::read(directory.path().join("db")).unwrap();
    let mut scribbled = whole.clone();
    scribbled[16384..49152].fill(0xaa);

    let damage = [
        Vec::new(),
        whole[..100].to_vec(),
        whole[..whole.len() / 2].to_vec(),
        vec![7; whole.len()],
        scribbled,
    ];
    for (index, bytes) in damage.into_iter().enumerate() {
        let path = directory.path().join(index.to_string());
        fs::write(&path, &bytes).unwrap();
        assert!(refusal(&path).contains("is damaged"), "{index}: {}", refusal(&path));
        assert!(fs::read(&path).unwrap() == bytes, "{index}");
    }
}

#[tokio::test]
async fn the_log_of_a_database_that_was_moved_aside_does_not_reach_its_successor() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("db");
    let old = with_session(&directory).await;
    let close = |connection: &mut rusqlite::Connection| {
        *connection = rusqlite::Connection::open_in_memory().unwrap();
        Ok(())
    };
    old.write(close).await.unwrap();
    fs::rename(&path, directory.path().join("aside")).unwrap();
    let new = Sqlite::open(&path).unwrap();
    assert!(new.is_new());
    assert_eq!(new.all().await.unwrap(), []);
}
