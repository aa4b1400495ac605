//! The client half of an exec connection.

use std::{convert::Infallible, future, io, pin::pin};

use berth_actors::{
    limits::EXEC_REPLY_BYTES,
    model::{Code, OutputStream, Result},
    ports::Duplex,
    protocol::{ExecCommand, ExecOutput},
};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::{io::AsyncWrite, sync::Semaphore};
use tokio_util::codec::FramedRead;

use super::unavailable;
use crate::wire::exec::{Frame, Frames, PAYLOAD_BYTES, STDIN_WINDOW, kind};

/// The most that one item of `input` may hold.
pub const INPUT_BYTES: usize = STDIN_WINDOW / 4;

/// Runs a command and returns its exit code. `output` can end it early by giving a result of its own, and
/// then, as when this future is dropped, the closed connection kills the command.
pub async fn converse<Written: Future<Output = Option<Result<i32>>>>(
    connection: impl Duplex,
    command: &ExecCommand,
    input: impl Stream<Item = Bytes>,
    signals: impl Stream<Item = i32>,
    mut output: impl FnMut(OutputStream, Bytes) -> Written,
) -> Result<i32> {
    let start = Frame::new(kind::START, serde_json::to_vec(command).expect("a command is plain data"));
    if start.payload.len() > PAYLOAD_BYTES {
        return Err(Code::LimitExceeded.error("the command is too long: pass large input on stdin"));
    }
    let (reader, writer) = tokio::io::split(connection);
    let window = Semaphore::new(STDIN_WINDOW);
    let receive = async {
        let mut frames = FramedRead::new(reader, Frames);
        loop {
            let frame = frames.next().await.unwrap_or_else(|| Err(closed())).map_err(unavailable)?;
            let stream = match frame.kind {
                kind::STDOUT => OutputStream::Stdout,
                kind::STDERR => OutputStream::Stderr,
                kind::EXIT => return frame.number().map_err(unavailable),
                kind::TAKEN => {
                    let taken = frame.number().map_err(unavailable)? as usize;
                    window.add_permits(taken.min(STDIN_WINDOW.saturating_sub(window.available_permits())));
                    continue;
                }
                _ => continue,
            };
            if let Some(result) = output(stream, frame.payload).await {
                return result;
            }
        }
    };
    tokio::select! {
        biased;
        never = send(writer, start, input, signals, &window) => match never {},
        result = receive => result,
    }
}

fn closed() -> io::Error {
    io::Error::other("the connection closed before the command ended")
}

/// A failed write is left for the reader to explain, since the exit code may be on its way.
async fn send(
    mut writer: impl AsyncWrite + Unpin,
    start: Frame,
    input: impl Stream<Item = Bytes>,
    signals: impl Stream<Item = i32>,
    window: &Semaphore,
) -> Infallible {
    let input = input.chain(stream::iter([Bytes::new()])).then(|bytes| async move {
        window.acquire_many(bytes.len() as u32).await.expect("the window is never closed").forget();
        Frame::new(kind::STDIN, bytes)
    });
    let signals = signals.map(|signal| Frame::of_number(kind::SIGNAL, signal));
    let mut frames = pin!(stream::iter([start]).chain(stream::select(signals, input)));
    while let Some(frame) = frames.next().await
        && frame.send(&mut writer).await.is_ok()
    {}
    future::pending().await
}

pub async fn collect(connection: impl Duplex, command: &ExecCommand, stdin: &[u8]) -> Result<ExecOutput> {
    let (mut stdout, mut stderr, mut truncated) = (Vec::new(), Vec::new(), false);
    let input = stream::iter(stdin.chunks(INPUT_BYTES)).map(Bytes::copy_from_slice).boxed();
    let exit_code = converse(connection, command, input, stream::empty(), |stream, bytes| {
        let kept = if stream == OutputStream::Stdout { &mut stdout } else { &mut stderr };
        let room = EXEC_REPLY_BYTES - kept.len();
        truncated |= bytes.len() > room;
        kept.extend_from_slice(&bytes[..bytes.len().min(room)]);
        future::ready(None)
    })
    .await?;
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Ok(ExecOutput { exit_code, stdout, stderr, truncated })
}
