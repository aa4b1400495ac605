//! A transcript as chunks of JSON lines.

use berth_actors::{
    model::{Event, EventKind, GapReason, SessionId},
    ports::Page,
};
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Result, params};

/// A chunk ends with the event that takes it past this size, and a page with such a chunk.
const CHUNK_BYTES: usize = 256 << 10;

const OLDEST_EXPENDABLE: &str = "SELECT rowid, length(lines) FROM chunks INDEXED BY expendable_chunks
    WHERE session = ? AND expendable ORDER BY last_seq LIMIT 1";
/// For a transcript that is full with no output left in it, or a container could grow it without end.
const OLDEST: &str = "SELECT rowid, length(lines) FROM chunks WHERE session = ? ORDER BY last_seq LIMIT 1";

struct Chunk {
    first_seq: u64,
    last_seq: u64,
    expendable: bool,
    lines: Vec<u8>,
}

fn write_line(lines: &mut Vec<u8>, event: &Event) {
    serde_json::to_writer(&mut *lines, event).expect("an event has a JSON form, and a Vec takes any write");
    lines.push(b'\n');
}

fn chunks_of(events: &[Event]) -> Vec<Chunk> {
    let mut chunks: Vec<Chunk> = Vec::new();
    for event in events {
        let expendable = event.kind.is_expendable();
        let chunk = match chunks.last_mut() {
            Some(chunk) if chunk.expendable == expendable && chunk.lines.len() < CHUNK_BYTES => chunk,
            _ => chunks.push_mut(Chunk {
                first_seq: event.seq,
                last_seq: event.seq,
                expendable,
                lines: Vec::new(),
            }),
        };
        chunk.last_seq = event.seq;
        write_line(&mut chunk.lines, event);
    }
    chunks
}

pub(super) fn append(sql: &Connection, id: &SessionId, events: &[Event], limit: u64) -> Result<()> {
    if events.is_empty() {
        return Ok(());
    }
    let (id, chunks) = (id.as_str(), chunks_of(events));
    let stored: i64 = sql
        .prepare_cached("SELECT transcript_bytes FROM sessions WHERE id = ?")?
        .query_row([id], |row| row.get(0))?;
    let mut bytes = stored + chunks.iter().map(|chunk| chunk.lines.len() as i64).sum::<i64>();

    // Room is made first, so that the new chunks reuse its pages and the last event is never given up.
    while bytes > limit as i64 {
        let oldest = |query| {
            sql.prepare_cached(query)?
                .query_row([id], |row| Ok((row.get::<_, i64>(0)?, row.get::<_, i64>(1)?)))
                .optional()
        };
        let victim = oldest(OLDEST_EXPENDABLE)?.map_or_else(|| oldest(OLDEST), |found| Ok(Some(found)))?;
        let Some((rowid, freed)) = victim else { break };
        sql.prepare_cached("DELETE FROM chunks WHERE rowid = ?")?.execute([rowid])?;
        bytes -= freed;
    }

    let mut insert = sql.prepare_cached("INSERT INTO chunks VALUES (?, ?, ?, ?, ?)")?;
    for chunk in chunks {
        insert.execute(params![
            id,
            chunk.first_seq as i64,
            chunk.last_seq as i64,
            chunk.expendable,
            chunk.lines
        ])?;
    }
    sql.prepare_cached("UPDATE sessions SET transcript_bytes = ? WHERE id = ?")?
        .execute(params![bytes, id])
        .map(drop)
}

pub(super) fn page(sql: &Connection, id: &SessionId, after: u64) -> Result<Option<Page>> {
    let mut query = sql.prepare_cached(
        "SELECT first_seq, last_seq, lines FROM chunks WHERE session = ? AND last_seq > ? ORDER BY last_seq",
    )?;
    let mut rows = query.query(params![id.as_str(), i64::try_from(after).unwrap_or(i64::MAX)])?;
    let (mut lines, mut cursor) = (Vec::new(), after);
    while lines.len() < CHUNK_BYTES
        && let Some(row) = rows.next()?
    {
        let (first_seq, last_seq) = (row.get::<_, i64>(0)? as u64, row.get::<_, i64>(1)? as u64);
        let chunk = row.get_ref(2)?.as_blob()?;
        if first_seq > cursor + 1 {
            if lines.is_empty() {
                return Ok(Some(gap_before(first_seq, chunk)));
            }
            break;
        }
        let start = match cursor.checked_sub(first_seq) {
            Some(last_seen) => {
                memchr::memchr_iter(b'\n', chunk).nth(last_seen as usize).map_or(chunk.len(), |end| end + 1)
            }
            None => 0,
        };
        lines.extend_from_slice(&chunk[start..]);
        cursor = last_seq;
    }
    Ok((cursor > after).then(|| Page { first_seq: after + 1, last_seq: cursor, lines: lines.into() }))
}

/// Stands in for events that were given up. It takes the last of their numbers, and the time of what follows.
fn gap_before(next_seq: u64, next_chunk: &[u8]) -> Page {
    let next = serde_json::Deserializer::from_slice(next_chunk).into_iter::<Event>().next();
    let time = next.and_then(|event| event.ok()).map_or(Timestamp::UNIX_EPOCH, |event| event.time);
    let (seq, mut lines) = (next_seq - 1, Vec::new());
    write_line(&mut lines, &Event { seq, time, kind: EventKind::Gap { reason: GapReason::TranscriptFull } });
    Page { first_seq: seq, last_seq: seq, lines: lines.into() }
}
