//! The spool as a stream of server-sent events.

use std::{convert::Infallible, rc::Rc, time::Duration};

use axum::body::Body;
use futures_util::stream;
use tokio::{sync::mpsc, task::spawn_local};

use super::spool::{Cursor, Spool};

/// An event rather than a comment, so that the reader can cap the bytes between two events.
const HEARTBEAT: &[u8] = b"event: heartbeat\ndata:\n\n";

pub fn follow(spool: Rc<Spool>, after: u64, heartbeat: Duration) -> Body {
    let (frames, mut body) = mpsc::channel(1);
    spawn_local(async move {
        let mut cursor = Cursor::after(after);
        let mut written = spool.watch();
        // The spool is read only when there is room, so a slow reader gets fewer, fuller frames.
        while let Ok(room) = frames.reserve().await {
            if let Some(lines) = spool.read(&mut cursor) {
                room.send(frame(&lines, cursor.seq()));
                continue;
            }
            tokio::select! {
                _ = written.changed() => {}
                () = tokio::time::sleep(heartbeat) => room.send(HEARTBEAT.to_vec()),
                () = frames.closed() => {}
            }
        }
    });
    Body::from_stream(stream::poll_fn(move |context| {
        body.poll_recv(context).map(|frame| frame.map(Ok::<_, Infallible>))
    }))
}

fn frame(lines: &[u8], last_seq: u64) -> Vec<u8> {
    let mut frame = format!("id: {last_seq}\n").into_bytes();
    frame.reserve(lines.len() + lines.len() / 8);
    let mut start = 0;
    for end in memchr::memchr_iter(b'\n', lines) {
        frame.extend_from_slice(b"data: ");
        frame.extend_from_slice(&lines[start..=end]);
        start = end + 1;
    }
    frame.push(b'\n');
    frame
}
