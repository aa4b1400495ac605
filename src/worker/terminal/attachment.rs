//! One client's connection to a terminal.

use std::{cell::Cell, future::pending, io, rc::Rc, time::Duration};

use berth_actors::model::Code;
use bytes::{Buf, BytesMut};
use futures_util::{Stream, StreamExt};
use rustix::{io::Errno, process::Signal};
use tokio::{io::AsyncWrite, sync::Notify, task::spawn_local, time::sleep};

use super::{Client, Terminal};
use crate::{
    wire::{
        exec::{Frame, STDIN_WINDOW},
        terminal::{Open, Size, kind, offset_frame},
    },
    worker::Worker,
};

const FRAME_BYTES: usize = 256 << 10;
/// This much at once is no echo of a key, so more is allowed to gather before the next frame.
const TORRENT_BYTES: usize = 512;
const GATHER: Duration = Duration::from_millis(1);

struct Attachment {
    terminal: Rc<Terminal>,
    client: Rc<Client>,
    /// The offset in the client's input of the next byte from this connection.
    taken: Cell<u64>,
    took: Notify,
}

pub async fn serve(
    worker: &Worker,
    first: &Frame,
    frames: &mut (impl Stream<Item = io::Result<Frame>> + Unpin),
    writer: &mut (impl AsyncWrite + Unpin),
) {
    let opened = serde_json::from_slice::<Open>(&first.payload)
        .map_err(|error| Code::InvalidRequest.error(format_args!("the request is malformed: {error}")))
        .and_then(|open| Ok((worker.terminals.open(&worker.spawner, &open)?, open)));
    let (terminal, open) = match opened {
        Ok(opened) => opened,
        Err(error) => {
            let refusal =
                Frame::new(kind::REFUSED, serde_json::to_vec(&error).expect("an error is plain data"));
            let _ = tokio::join!(
                refusal.send(writer),
                frames.take_while(|frame| std::future::ready(frame.is_ok())).count()
            );
            return;
        }
    };
    open.size.inspect(|size| terminal.resize(*size));
    if terminal.scrollback.borrow().end() > 0 {
        spawn_local(terminal.clone().redraw());
    }
    let client = terminal.connect(&open);
    terminal.note_shown(open.shown.unwrap_or(0));
    // Chosen before the first await, so that a new program's output is not taken for old.
    let start = position(&terminal, open.shown);
    let attachment = Attachment { terminal, client, taken: Cell::new(open.taken), took: Notify::new() };
    // The client closes first, and what it sent before that still counts.
    let output = async {
        let _ = attachment.send(start, open.taken, writer).await;
        pending().await
    };
    let has_left = tokio::select! {
        ended = attachment.receive(frames) => ended.is_ok(),
        never = output => never,
    };
    attachment.terminal.disconnect(&attachment.client, has_left);
    worker.terminals.forget_abandoned();
}

/// Where a client goes on from, and the frame that tells it so.
fn position(terminal: &Terminal, wanted: Option<u64>) -> (u64, Frame) {
    let scrollback = terminal.scrollback.borrow();
    let (offset, replay) = match wanted.filter(|offset| scrollback.has(*offset)) {
        Some(offset) => (offset, Vec::new()),
        None => (scrollback.end(), scrollback.replay()),
    };
    (offset, offset_frame(kind::POSITION, offset, &replay))
}

impl Attachment {
    async fn send(
        &self,
        (mut offset, first): (u64, Frame),
        mut reported: u64,
        writer: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let terminal = &self.terminal;
        let mut news = terminal.exit_code.subscribe();
        first.send(writer).await?;
        loop {
            if self.taken.get() > reported {
                let count = self.taken.get() - std::mem::replace(&mut reported, self.taken.get());
                Frame::of_number(kind::TAKEN, count as i32).send(writer).await?;
            }
            if !terminal.scrollback.borrow().has(offset) {
                let skip;
                (offset, skip) = position(terminal, None);
                skip.send(writer).await?;
                continue;
            }
            let exit_code = *news.borrow_and_update();
            let output = terminal.scrollback.borrow().read(offset, FRAME_BYTES);
            match (output.len(), exit_code) {
                (0, Some(code)) => return Frame::of_number(kind::EXIT, code).send(writer).await,
                (0, None) => tokio::select! {
                    _ = news.changed() => {}
                    () = self.took.notified() => {}
                },
                (count, _) => {
                    offset += count as u64;
                    Frame::new(kind::STDOUT, output).send(writer).await?;
                    if (TORRENT_BYTES..FRAME_BYTES).contains(&count) {
                        sleep(GATHER).await;
                    }
                }
            }
        }
    }

    /// Succeeds if the client leaves, and fails if it is cut off.
    async fn receive(&self, frames: &mut (impl Stream<Item = io::Result<Frame>> + Unpin)) -> io::Result<()> {
        let mut input = BytesMut::new();
        loop {
            let pty = self.type_in(&mut input);
            let writable = async {
                let Some(pty) = &pty else { return pending().await };
                pty.master.writable().await.map(|mut ready| ready.clear_ready())
            };
            let mut frame = tokio::select! {
                frame = frames.next() => frame.ok_or(io::ErrorKind::UnexpectedEof)??,
                ready = writable => {
                    ready?;
                    continue;
                }
            };
            match frame.kind {
                kind::STDIN if input.len() + frame.payload.len() > STDIN_WINDOW => {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                kind::STDIN => input.extend_from_slice(&frame.payload),
                kind::SHOWN => self.terminal.note_shown(frame.payload.try_get_u64()?),
                kind::RESIZE => self.terminal.resize(Size::of(frame.payload)?),
                kind::SIGNAL => {
                    Signal::from_named_raw(frame.number()?).inspect(|signal| self.terminal.signal(*signal));
                }
                kind::LEAVE => return Ok(()),
                _ => {}
            }
        }
    }

    /// Gives the program as much as it takes, except what an earlier connection gave it. If some must wait, this
    /// returns what to wait on.
    fn type_in(&self, input: &mut BytesMut) -> Option<Rc<super::Pty>> {
        let typed = &self.client.typed;
        while !input.is_empty() {
            let pty = self.terminal.pty.upgrade()?;
            let count = match typed.get().saturating_sub(self.taken.get()) {
                0 => match rustix::io::write(&pty.master, input) {
                    Ok(0) | Err(Errno::AGAIN) => return Some(pty),
                    written => written.unwrap_or(input.len()),
                },
                repeated => input.len().min(repeated as usize),
            };
            input.advance(count);
            self.taken.update(|taken| taken.saturating_add(count as u64));
            typed.update(|typed| typed.max(self.taken.get()));
            self.took.notify_one();
        }
        None
    }
}
