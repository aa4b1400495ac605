//! Runs one command for one connection, or hands the connection to a terminal.

use std::{cell::Cell, future::pending, io, process::Stdio};

use berth_actors::protocol::ExecCommand;
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use rustix::{
    pipe::SpliceFlags,
    process::{Pid, Signal},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{UnixStream, unix::WriteHalf},
    process::ChildStdin,
    sync::mpsc::{self, UnboundedReceiver, UnboundedSender},
    task::spawn_local,
};
use tokio_util::codec::FramedRead;

use super::{
    Worker,
    pipe::Pipe,
    spawn::{self, NotStarted, Spawned},
    terminal,
};
use crate::wire::{
    self,
    exec::{Frame, Frames, PAYLOAD_BYTES, STDIN_WINDOW, header, kind},
};

/// `early` is what had been read from the socket along with the HTTP request.
pub async fn serve(worker: &Worker, mut socket: UnixStream, early: Bytes) {
    let _ = rustix::net::sockopt::set_socket_send_buffer_size(&socket, 1 << 20);
    let (reader, mut writer) = socket.split();
    let mut frames = FramedRead::new(early.chain(reader), Frames);
    worker.execs.update(|count| count + 1);
    let ended = match frames.next().await {
        Some(Ok(first)) if first.kind == wire::terminal::kind::OPEN => {
            worker.execs.update(|count| count - 1);
            terminal::serve(worker, &first, &mut frames, &mut writer).await;
            return worker.exec_ended.notify_one();
        }
        Some(Ok(first)) => run(worker, &first, &mut frames, &mut writer).await,
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    };
    worker.execs.update(|count| count - 1);
    worker.exec_ended.notify_one();
    if let Ok(code) = ended {
        // The client closes first. Otherwise input still on its way would break a relay between us, and
        // the end of the output would be lost with it.
        let drain = async { while let Some(Ok(_)) = frames.next().await {} };
        let _ = tokio::join!(Frame::of_number(kind::EXIT, code).send(&mut writer), drain);
    }
}

async fn run(
    worker: &Worker,
    first: &Frame,
    frames: &mut (impl Stream<Item = io::Result<Frame>> + Unpin),
    writer: &mut WriteHalf<'_>,
) -> io::Result<i32> {
    let mut process = match start(worker, first) {
        Ok(process) => process,
        Err(NotStarted { code, reason }) => {
            Frame::new(kind::STDERR, format!("berth: {reason}\n")).send(writer).await?;
            return Ok(code);
        }
    };
    let group = Group(Cell::new(Some(process.pid)));
    let stdin = process.child.stdin.take().expect("stdin is piped");
    let (input, queued_input) = mpsc::unbounded_channel();
    let (taken, reported_taken) = mpsc::unbounded_channel();
    let backlog = Cell::new(0);
    let ended = tokio::select! {
        ended = relay_output(&mut process, &group, reported_taken, writer) => ended,
        error = receive(frames, &group, input, &backlog) => Err(error),
        never = feed(stdin, queued_input, taken, &backlog) => match never {},
    };
    drop(group);
    let Spawned { mut child, stdout, stderr, .. } = process;
    spawn_local(async move { tokio::join!(child.wait(), stdout.discard(), stderr.discard()) });
    ended
}

fn start(worker: &Worker, first: &Frame) -> Result<Spawned, NotStarted> {
    if first.kind != kind::START {
        return Err(NotStarted::because("the first frame must carry the command"));
    }
    let request: ExecCommand = serde_json::from_slice(&first.payload)
        .map_err(|error| NotStarted::because(format!("the command is malformed: {error}")))?;
    let mut command = spawn::command(&request.argv)?;
    command.envs(&request.env).stdin(Stdio::piped());
    worker.spawner.spawn(command, request.workdir.as_deref())
}

/// The command's process group, until the command exits. What it leaves running after that is its own affair.
struct Group(Cell<Option<Pid>>);

impl Group {
    fn signal(&self, signal: Signal) {
        if let Some(leader) = self.0.get() {
            let _ = rustix::process::kill_process_group(leader, signal);
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

/// Returns only when the client has gone or broken the protocol.
async fn receive(
    frames: &mut (impl Stream<Item = io::Result<Frame>> + Unpin),
    group: &Group,
    input: UnboundedSender<Bytes>,
    backlog: &Cell<usize>,
) -> io::Error {
    let mut input = Some(input);
    while let Some(Ok(frame)) = frames.next().await {
        match (frame.kind, &input) {
            (kind::STDIN, _) if frame.payload.is_empty() => input = None,
            (kind::STDIN, Some(input)) => {
                backlog.update(|bytes| bytes + frame.payload.len());
                if backlog.get() > STDIN_WINDOW {
                    return io::ErrorKind::InvalidData.into();
                }
                // The command may have closed its input.
                let _ = input.send(frame.payload);
            }
            (kind::SIGNAL, _) => {
                if let Some(signal) = frame.number().ok().and_then(Signal::from_named_raw) {
                    group.signal(signal);
                }
            }
            _ => {}
        }
    }
    io::ErrorKind::UnexpectedEof.into()
}

async fn feed(
    mut stdin: ChildStdin,
    mut input: UnboundedReceiver<Bytes>,
    taken: UnboundedSender<usize>,
    backlog: &Cell<usize>,
) -> std::convert::Infallible {
    while let Some(bytes) = input.recv().await
        && stdin.write_all(&bytes).await.is_ok()
    {
        backlog.update(|backlog| backlog - bytes.len());
        let _ = taken.send(bytes.len());
    }
    drop((stdin, input));
    pending().await
}

async fn relay_output(
    process: &mut Spawned,
    group: &Group,
    mut taken: UnboundedReceiver<usize>,
    writer: &mut WriteHalf<'_>,
) -> io::Result<i32> {
    let Spawned { child, stdout, stderr, .. } = process;
    let status = loop {
        tokio::select! {
            Some(count) = stdout.filled() => splice(kind::STDOUT, stdout, count, writer).await?,
            Some(count) = stderr.filled() => splice(kind::STDERR, stderr, count, writer).await?,
            Some(count) = taken.recv() => Frame::of_number(kind::TAKEN, count as i32).send(writer).await?,
            status = child.wait() => break status,
        }
    };
    group.0.set(None);
    for (kind, pipe, count) in
        [(kind::STDOUT, &*stdout, stdout.buffered()), (kind::STDERR, stderr, stderr.buffered())]
    {
        splice(kind, pipe, count, writer).await?;
    }
    Ok(spawn::exit_code(status))
}

/// Moves `count` waiting bytes from the pipe to the socket, without copying them through this process.
async fn splice(kind: u8, pipe: &Pipe, mut count: usize, writer: &mut WriteHalf<'_>) -> io::Result<()> {
    pipe.grow_if_full(count);
    while count > 0 {
        let mut left = count.min(PAYLOAD_BYTES);
        count -= left;
        writer.write_all(&header(kind, left)).await?;
        let socket: &UnixStream = writer.as_ref();
        while left > 0 {
            let attempt = || Ok(rustix::pipe::splice(pipe, None, socket, None, left, SpliceFlags::NONBLOCK)?);
            match socket.async_io(Interest::WRITABLE, attempt).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                moved => left -= moved,
            }
        }
    }
    Ok(())
}
