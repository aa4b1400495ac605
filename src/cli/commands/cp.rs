//! `berth cp`.

use std::{
    cell::RefCell,
    ffi::OsString,
    io::{self, BufWriter, IsTerminal, Write},
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use berth_actors::{
    model::{Code, Error, OutputStream, Result},
    protocol::ExecCommand,
};
use bytes::Bytes;
use clap::Args;
use futures_util::{Stream, StreamExt, stream};
use reqwest::Upgraded;
use tokio::{net::unix::pipe, task::spawn_blocking, time::timeout};
use tokio_util::{io::ReaderStream, sync::CancellationToken};

use crate::{
    cli::{client::Client, console::Console, exit, route::Session},
    link,
    transfer::{self, BUFFER_BYTES, Incoming},
};

const STREAM: &str = "-";
const COMPLAINT_BYTES: usize = 16 << 10;
/// How long the receiving end has to remove a half-written file after a signal.
const TIDY_WITHIN: Duration = Duration::from_secs(2);

/// Copy files into or out of a session's container
///
/// The rules are Docker's. A directory is copied whole, and DIR/. copies what is in it. A path in the session is
/// relative to /workspace. In place of the local path, - is a tar stream. Wakes the session if it sleeps.
#[derive(Args)]
#[command(after_help = "Examples:
  berth cp notes.md scratch:docs/
  berth cp scratch:dist/. ./site
  berth cp scratch:/tmp/logs - | tar -t")]
pub struct Cp {
    /// If the source is a symlink, copy what it points to
    #[arg(short = 'L', long)]
    follow_link: bool,
    /// SESSION:PATH, a local path, or -
    source: OsString,
    /// SESSION:PATH, a local path, or -
    destination: OsString,
}

/// As in Docker, a local path with a colon in it begins with `/` or `.`.
fn in_session(argument: &OsString) -> Option<(&str, &str)> {
    let (session, path) = argument.to_str()?.split_once(':')?;
    (!session.starts_with('.') && !session.contains('/'))
        .then_some((session, if path.is_empty() { "." } else { path }))
}

impl Cp {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let misuse = |advice| {
            console.error(&Code::InvalidRequest.error(advice));
            Ok(exit::MISUSE)
        };
        let (session, path, is_upload) = match (in_session(&self.source), in_session(&self.destination)) {
            (None, Some((session, path))) => (session, path, true),
            (Some(_), None) if self.destination == STREAM && io::stdout().is_terminal() => {
                return misuse("a tar stream is not for a terminal; pipe it, or name a path");
            }
            (Some((session, path)), None) => (session, path, false),
            _ => return misuse("exactly one of the two paths must be SESSION:PATH; see `berth cp --help`"),
        };
        let connection = client.exec_connection(&Session::parse(session)?).await?;
        let mut signals = link::signals().map_err(failed)?;
        let copy = Copy { console, path, follow_link: self.follow_link, stop: CancellationToken::new() };
        let mut copied = pin!(async {
            match is_upload {
                true => copy.upload(connection, self.source.clone().into()).await,
                false => copy.download(connection, self.destination.clone().into()).await,
            }
        });
        tokio::select! {
            copied = &mut copied => copied.map(|()| exit::SUCCESS),
            Some(signal) = signals.next() => {
                copy.stop.cancel();
                let _ = timeout(TIDY_WITHIN, copied).await;
                Ok(128 + signal as u8)
            }
        }
    }
}

struct Copy<'a> {
    console: Console,
    /// In the container.
    path: &'a str,
    follow_link: bool,
    /// Cuts the stream short.
    stop: CancellationToken,
}

impl Copy<'_> {
    async fn upload(&self, connection: Upgraded, source: PathBuf) -> Result<()> {
        let is_stream = source == Path::new(STREAM);
        let argv = transfer::command_line("unpack", is_stream.then_some("--archive"), self.path);
        let send = async |connection, input: stream::LocalBoxStream<'static, Bytes>| {
            self.far_end(connection, argv, input.take_until(self.stop.cancelled()), async |_| true).await
        };
        if is_stream {
            return send(connection, link::input().map_err(failed)?.boxed_local()).await;
        }
        let (reader, writer) = io::pipe().map_err(failed)?;
        transfer::widen(&writer);
        let (follow_link, console) = (self.follow_link, self.console);
        let packed = spawn_blocking(move || {
            let stream = BufWriter::with_capacity(BUFFER_BYTES, writer);
            transfer::pack(&source, follow_link, stream, |warning| console.note(warning))
        });
        let reader = pipe::Receiver::from_owned_fd(reader.into()).map_err(failed)?;
        let input = ReaderStream::with_capacity(reader, BUFFER_BYTES).filter_map(async |bytes| bytes.ok());
        let sent = send(connection, input.boxed_local()).await;
        match packed.await.map_err(failed)? {
            // The other end gave up first, and says why.
            Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => {
                sent
            }
            packed => packed.map_err(refused).and(sent),
        }
    }

    async fn download(&self, connection: Upgraded, destination: PathBuf) -> Result<()> {
        let argv = transfer::command_line("pack", self.follow_link.then_some("--follow-link"), self.path);
        if destination == Path::new(STREAM) {
            let (console, problem) = (self.console, RefCell::new(Ok(())));
            let print = async |bytes| {
                let printed = spawn_blocking(move || console.print(bytes)).await.map_err(failed).flatten();
                printed.map_err(|error| problem.replace(Err(error))).is_ok()
            };
            return self.far_end(connection, argv, stream::empty(), print).await.and(problem.into_inner());
        }
        let (reader, writer) = io::pipe().map_err(failed)?;
        transfer::widen(&writer);
        let top = transfer::top_name(Path::new(self.path));
        let unpacked = spawn_blocking(move || {
            transfer::unpack(reader, Incoming::FromContainer { top: &top }, &destination)
        });
        let writer = Arc::new(writer);
        let pass_on = async move |bytes: Bytes| {
            let writer = writer.clone();
            matches!(spawn_blocking(move || (&*writer).write_all(&bytes)).await, Ok(Ok(())))
        };
        let received = self.far_end(connection, argv, stream::empty(), pass_on).await;
        received.and(unpacked.await.map_err(failed)?.map_err(refused))
    }

    /// Runs the container's end. If `output` gives `false` this stops, and the fault is the caller's to explain.
    async fn far_end(
        &self,
        connection: Upgraded,
        argv: Vec<String>,
        input: impl Stream<Item = Bytes>,
        output: impl AsyncFn(Bytes) -> bool,
    ) -> Result<()> {
        let (command, complaints) =
            (ExecCommand { argv, ..ExecCommand::default() }, RefCell::new(Vec::new()));
        let (output, said) = (&output, &complaints);
        let code = link::converse(connection, &command, input, stream::empty(), |stream, bytes| async move {
            if stream == OutputStream::Stdout {
                return (self.stop.is_cancelled() || !output(bytes).await).then_some(Ok(0));
            }
            let mut said = said.borrow_mut();
            said.extend_from_slice(&bytes);
            let excess = said.len().saturating_sub(COMPLAINT_BYTES);
            said.drain(..excess);
            None
        })
        .await?;
        let complaints = complaints.into_inner();
        let complaints = String::from_utf8_lossy(&complaints);
        let mut lines: Vec<_> = complaints.lines().collect();
        if code == i32::from(exit::MISUSE) {
            return Err(Code::UnknownMessage
                .error("this session's worker is too old to copy; `berth restart` updates it"));
        }
        let cause =
            (code != 0).then(|| lines.pop().map_or(format!("the copy ended with code {code}"), String::from));
        lines.into_iter().for_each(|warning| self.console.note(warning));
        cause.map_or(Ok(()), |cause| Err(Code::InvalidRequest.error(format_args!("in the session: {cause}"))))
    }
}

fn refused(error: anyhow::Error) -> Error {
    Code::InvalidRequest.error(format_args!("{error:#}"))
}

fn failed(error: impl std::fmt::Display) -> Error {
    Code::Internal.error(format_args!("can't set up the copy: {error}"))
}
