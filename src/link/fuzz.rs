//! Whatever a worker sends or leaves behind, the daemon gets a bounded value or a one-line error.

use std::{fs, sync::Mutex};

use berth_actors::{
    model::{Event, EventKind},
    ports::Batch,
    protocol::WorkerEventKind,
};
use futures_util::{StreamExt, stream::BoxStream};
use tempfile::TempDir;
use tokio::{
    io::{AsyncWriteExt, sink},
    net::UnixListener,
};
use tokio_util::task::AbortOnDropHandle;

use super::*;
use crate::{
    fuzz::{assert_one_short_line, cases, json_within_strings},
    gateway::read_until,
    wire::exec::{header, kind},
};

const EVENTS: [&str; 10] = [
    r#""type":"turn_started","key":"k","turn":1"#,
    r#""type":"output","turn":1,"stream":"stdout","text":"é\n""#,
    r#""type":"activity","turn":1,"activity":{"type":"raw","payload":{"a":[[1.5],null]}}"#,
    r#""type":"activity","turn":1,"activity":{"type":"usage","input_tokens":3,"cost":0.5}"#,
    r#""type":"activity","turn":1,"activity":{"type":"permission_requested","id":"1","tool":"t","input":{}}"#,
    r#""type":"activity","turn":null,"activity":{"type":"rate_limited","message":"m","resets_at":"2027-01-02T03:04:05Z"}"#,
    r#""type":"network_refused","destination":"a.invalid:443","reason":"r""#,
    r#""type":"gap","reason":"spool_full""#,
    r#""type":"notice","text":"n""#,
    r#""type":"turn_finished","key":"k","outcome":"failed","exit_code":1,"reason":"r""#,
];
const WORDS: &[&str] = &[
    "data:",
    "id:",
    "retry:",
    "event:",
    ": comment",
    "\n\n",
    "\r\r",
    "-009999-01-01T00:00:00Z",
    "9999-12-31T23:59:60Z",
    "101",
    "204",
    "301",
    "500",
    "content-length: 99999999999999999999\r\n",
    "transfer-encoding: chunked\r\n",
    "location: /\r\n",
    "internal",
    "unknown_session",
    "$serde_json::private::RawValue",
];
/// The cursor that the events are read from.
const AFTER: u64 = 2;

/// Answers every request with the same bytes, and hangs up.
struct CannedWorker {
    link: WorkerLink,
    answer: Arc<Mutex<Vec<u8>>>,
    _server: AbortOnDropHandle<()>,
    _run_dir: TempDir,
}

impl CannedWorker {
    fn start() -> Self {
        let run_dir = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(run_dir.path().join(wire::SOCKET)).unwrap();
        let answer = Arc::new(Mutex::new(Vec::new()));
        let current = answer.clone();
        let server = tokio::spawn(async move {
            while let Ok((mut connection, _)) = listener.accept().await {
                let answer = current.lock().unwrap().clone();
                tokio::spawn(async move {
                    read_until(&mut connection, "\r\n\r\n", 4096).await?;
                    connection.write_all(&answer).await?;
                    connection.shutdown().await?;
                    tokio::io::copy(&mut connection, &mut sink()).await
                });
            }
        });
        let link = WorkerLink::new(run_dir.path().into());
        Self { link, answer, _server: AbortOnDropHandle::new(server), _run_dir: run_dir }
    }

    fn answering(&self, parts: &[&[u8]]) -> &WorkerLink {
        *self.answer.lock().unwrap() = parts.concat();
        &self.link
    }
}

fn spool_lines() -> Vec<String> {
    let line = |(fields, seq)| format!(r#"{{"seq":{seq},"time":"2027-01-02T03:04:05.678Z",{fields}}}"#);
    EVENTS.into_iter().zip(1..).map(line).collect()
}

/// Gives the number of events.
async fn assert_sound(batches: BoxStream<'_, Result<Batch>>, input: &[u8]) -> usize {
    let (mut batches, mut events, mut bytes) = (batches.take(input.len() + 4), 0, 0);
    while let Some(batch) = batches.next().await {
        let batch = match batch {
            Ok(batch) => batch,
            Err(error) => {
                assert_eq!(error.code, Code::WorkerUnavailable, "{error}");
                assert_one_short_line(&error.message);
                assert!(batches.next().await.is_none(), "an error is the end");
                break;
            }
        };
        (events, bytes) = (events + batch.events.len(), bytes + batch.bytes);
        for event in batch.events {
            assert!(event.seq > AFTER);
            // One that can be stored but not read back would break the whole transcript.
            let kind = match event.kind {
                WorkerEventKind::Activity { activity, .. } => EventKind::Activity { turn: 1, activity },
                _ => EventKind::Archived,
            };
            let stored = serde_json::to_string(&Event { seq: 1, time: event.time, kind }).unwrap();
            assert_eq!(serde_json::from_str::<Event>(&stored).unwrap().time, event.time);
        }
    }
    assert!(bytes <= input.len() as u64);
    events
}

#[tokio::test]
async fn an_event_stream_yields_sound_events_and_then_one_error() {
    let lines = spool_lines();
    let singly: String =
        lines.iter().zip(1..).map(|(line, id)| format!("id: {id}\ndata: {line}\n\n")).collect();
    let together = format!(": hello\r\ndata:\r\n\r\nid: 10\r\ndata: {}\r\n\r\n", lines.join("\r\ndata: "));
    let (worker, mut events) = (CannedWorker::start(), 0);
    for case in cases(&[singly, together], WORDS, 400) {
        let link = worker.answering(&[b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n", &case]);
        events += assert_sound(link.feed().follow(AFTER), &case).await;
    }
    assert!(events > 0);
}

#[tokio::test]
async fn a_spool_yields_sound_events_however_it_is_damaged() {
    let (run_dir, mut events) = (tempfile::tempdir().unwrap(), 0);
    let feed = WorkerLink::new(run_dir.path().into()).feed();
    for case in cases(&[spool_lines().join("\n") + "\n"], WORDS, 400) {
        let (first, second) = case.split_at(case.len() / 2);
        let segments = [(1, first), ([0, 3, 6, u64::MAX][case.len() % 4], second)]
            .map(|(first_seq, bytes)| (wire::segment_path(run_dir.path(), first_seq), bytes));
        segments.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
        events += assert_sound(feed.salvage(AFTER), &case).await;
        fs::remove_file(&segments[1].0).unwrap();
    }
    assert!(events > 0);
}

#[tokio::test]
async fn a_reply_is_a_value_or_an_error_that_a_worker_may_give() {
    let corpus = [
        "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{\"build\":\"b\",\"turn_active\":false,\"execs\":0,\"last_seq\":9}",
        "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}",
        "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{\r\n1\r\n}\r\n0\r\n\r\n",
        "HTTP/1.1 400 Bad Request\r\n\r\n{\"code\":\"invalid_request\",\"message\":\"no\",\"details\":{\"a\":1}}",
        "HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: berth-exec\r\n\r\n",
    ];
    let (worker, mut statuses) = (CannedWorker::start(), 0);
    for case in cases(&corpus, WORDS, 300) {
        let link = worker.answering(&[&case]);
        let (status, upgrade) = (link.status().await, link.connect_exec().await);
        statuses += usize::from(status.is_ok());
        for error in [status.err(), upgrade.err()].into_iter().flatten() {
            assert!(matches!(error.code, Code::WorkerUnavailable | Code::InvalidRequest), "{error:?}");
            assert_eq!(error.details, None);
            assert_one_short_line(&error.message);
        }
    }
    assert!(statuses > 0);
}

#[tokio::test]
async fn exec_frames_give_no_more_output_than_they_carry() {
    let frames: [(u8, &[u8]); 6] = [
        (kind::TAKEN, &5i32.to_be_bytes()),
        (kind::STDOUT, "é\n".as_bytes()),
        (kind::TAKEN, &(-1i32).to_be_bytes()),
        (kind::STDERR, b"warning\n"),
        (99, b"unknown"),
        (kind::EXIT, &3i32.to_be_bytes()),
    ];
    let corpus =
        [frames.map(|(kind, payload)| [&header(kind, payload.len())[..], payload].concat()).concat()];
    let mut exits = 0;
    for case in cases(&corpus, &["\x04\0\0\0\0", "\x06\0\0\0\0", "\x07\0\0\0\x01", "\x05\0\x40\0\x01"], 3000)
    {
        match exec::collect(tokio::io::join(&case[..], sink()), &ExecCommand::default(), b"input").await {
            Ok(output) => {
                assert!(output.stdout.chars().count() + output.stderr.chars().count() < case.len());
                exits += 1;
            }
            Err(error) => assert_one_short_line(&error.message),
        }
    }
    assert!(exits > 0);
}

#[tokio::test]
async fn json_within_a_string_stays_a_string() {
    let (worker, nested) = (CannedWorker::start(), json_within_strings());
    for fields in [
        r#""type":"raw","payload""#,
        r#""type":"tool_call","id":"1","name":"n","input""#,
        r#""type":"permission_requested","id":"1","tool":"t","input""#,
    ] {
        let activity = format!(r#""type":"activity","activity":{{{fields}:{nested}}}"#);
        let frame = format!("data: {{\"seq\":3,\"time\":\"2027-01-02T03:04:05Z\",{activity}}}\n\n");
        let link = worker.answering(&[b"HTTP/1.1 200 OK\r\n\r\n", frame.as_bytes()]);
        assert_eq!(assert_sound(link.feed().follow(AFTER), frame.as_bytes()).await, 1);
    }
    let error = format!(r#"{{"code":"invalid_request","message":"no","details":{nested}}}"#);
    let link = worker.answering(&[b"HTTP/1.1 400 Bad Request\r\n\r\n", error.as_bytes()]);
    assert_eq!(link.status().await.unwrap_err().message, "no");
}
