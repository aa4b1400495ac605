//! Connects this process's own stdin, stdout, stderr and signals to a command in a container.

use std::{io, os::fd::BorrowedFd};

use berth_actors::{
    model::{Code, OutputStream, Result},
    ports::Duplex,
    protocol::ExecCommand,
};
use bytes::Bytes;
use futures_util::{Stream, stream};
use rustix::{
    event::{PollFd, PollFlags},
    io::Errno,
    process::Signal,
    stdio,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use super::exec::{INPUT_BYTES, converse};

const FORWARDED: [Signal; 6] =
    [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];
/// What a shell reports for a command that SIGPIPE ended.
const BROKEN_PIPE: i32 = 141;

/// Runs the command and returns its exit code, whether or not stdin has ended. The forwarded signals stay
/// caught afterwards, so the caller should exit.
pub async fn attach(connection: impl Duplex + 'static, command: ExecCommand) -> Result<i32> {
    let set_up = |error| Code::Internal.error(format_args!("can't attach to the command: {error}"));
    let (signals, input) = (signals().map_err(set_up)?, input().map_err(set_up)?);
    converse(connection, &command, input, signals, |stream, bytes| async move {
        // Off this thread, so that signals still get through while the reader of our output stalls.
        let written = tokio::task::spawn_blocking(move || write_all(stream, &bytes)).await;
        match written.unwrap_or(Err(Errno::CANCELED)) {
            Ok(()) => None,
            Err(Errno::PIPE | Errno::CONNRESET) => Some(Ok(BROKEN_PIPE)),
            Err(error) => Some(Err(Code::Internal.error(format_args!("can't write the output: {error}")))),
        }
    })
    .await
}

pub fn signals() -> io::Result<impl Stream<Item = i32>> {
    let mut streams = Vec::new();
    for number in FORWARDED.map(Signal::as_raw) {
        let mut caught = signal(SignalKind::from_raw(number))?;
        streams
            .push(stream::poll_fn(move |context| caught.poll_recv(context).map(|got| got.map(|()| number))));
    }
    Ok(stream::select_all(streams))
}

/// On a thread of its own, because a runtime would wait for a blocked read when it shuts down.
pub fn input() -> io::Result<impl Stream<Item = Bytes>> {
    let (sender, mut receiver) = mpsc::channel(1);
    std::thread::Builder::new().spawn(move || {
        let mut buffer = vec![0; INPUT_BYTES];
        while let Ok(count @ 1..) =
            blocking(stdio::stdin(), PollFlags::IN, |stdin| rustix::io::read(stdin, &mut buffer))
            && sender.blocking_send(Bytes::copy_from_slice(&buffer[..count])).is_ok()
        {}
    })?;
    Ok(stream::poll_fn(move |context| receiver.poll_recv(context)))
}

/// Writes to this process's stdout or stderr, unbuffered.
pub fn write_all(stream: OutputStream, mut bytes: &[u8]) -> rustix::io::Result<()> {
    let target = if stream == OutputStream::Stdout { stdio::stdout() } else { stdio::stderr() };
    while !bytes.is_empty() {
        bytes = &bytes[blocking(target, PollFlags::OUT, |target| rustix::io::write(target, bytes))?..];
    }
    Ok(())
}

/// Waits even if whoever shares the descriptor with us has made it non-blocking.
fn blocking(
    file: BorrowedFd<'_>,
    until: PollFlags,
    mut attempt: impl FnMut(BorrowedFd<'_>) -> rustix::io::Result<usize>,
) -> rustix::io::Result<usize> {
    loop {
        match attempt(file) {
            Err(Errno::AGAIN | Errno::INTR) => {
                rustix::io::retry_on_intr(|| rustix::event::poll(&mut [PollFd::new(&file, until)], None))?;
            }
            result => return result,
        }
    }
}
