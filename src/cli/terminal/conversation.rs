//! What a client of a terminal carries from one connection to the next.

use std::{
    cell::{Cell, RefCell},
    io,
    pin::pin,
};

use berth_actors::{
    model::{Code, Error, Result},
    ports::Duplex,
};
use bytes::{Buf, Bytes, BytesMut};
use futures_util::{FutureExt, StreamExt, future::FusedFuture};
use rustix::io::Errno;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::Notify,
    time::timeout,
};
use tokio_util::codec::FramedRead;

use super::screen::Screen;
use crate::{
    cli::{client::decode, console::Console, exit},
    wire::{
        exec::{Frame, Frames, STDIN_WINDOW},
        terminal::{Open, kind, offset_frame},
    },
};

/// The worker hears of progress in steps of this size.
const SHOWN_BYTES: u64 = 32 << 10;

pub struct Conversation<'a> {
    screen: &'a Screen,
    console: Console,
    open: Open,
    shown: Cell<Option<u64>>,
    /// The input that the program may not have got yet, and how much came before it.
    unconfirmed: RefCell<BytesMut>,
    taken: Cell<u64>,
    signal: Cell<Option<i32>>,
    leaving: Cell<bool>,
    to_send: Notify,
    confirmed: Notify,
}

pub enum Ending {
    Exited(i32),
    Left,
    Cut,
}

impl<'a> Conversation<'a> {
    pub fn new(screen: &'a Screen, console: Console, open: Open) -> Self {
        Self {
            screen,
            console,
            open,
            shown: Cell::default(),
            unconfirmed: RefCell::default(),
            taken: Cell::default(),
            signal: Cell::default(),
            leaving: Cell::default(),
            to_send: Notify::new(),
            confirmed: Notify::new(),
        }
    }

    /// Waits while too much is unconfirmed.
    pub async fn type_in(&self, input: &[u8]) {
        while self.unconfirmed.borrow().len() + input.len() > STDIN_WINDOW {
            self.confirmed.notified().await;
        }
        self.unconfirmed.borrow_mut().extend_from_slice(input);
        self.to_send.notify_one();
    }

    pub fn resized(&self) {
        self.to_send.notify_one();
    }

    pub fn signal(&self, number: i32) {
        self.signal.set(Some(number));
        self.to_send.notify_one();
    }

    pub fn leave(&self) {
        self.leaving.set(true);
        self.to_send.notify_one();
    }

    pub fn progress(&self) -> Option<u64> {
        self.shown.get()
    }

    pub async fn carry_on(&self, connection: impl Duplex) -> Result<Ending> {
        let (reader, writer) = tokio::io::split(connection);
        // The reader says how it ended. So a failed write leaves no output half shown, and a client that
        // leaves stays until the worker has heard so.
        let mut send = pin!(self.send(writer).fuse());
        let mut receive = pin!(self.receive(reader));
        let ending = loop {
            tokio::select! {
                biased;
                _ = &mut send => {}
                ending = &mut receive => break ending?,
            }
        };
        if matches!(ending, Ending::Exited(_)) && !send.is_terminated() {
            self.leave();
            let _ = timeout(super::FAREWELL, send).await;
        }
        Ok(ending)
    }

    async fn receive(&self, reader: impl AsyncRead + Unpin) -> Result<Ending> {
        let malformed = |_| Code::WorkerUnavailable.error("the session's worker sent a malformed frame");
        let mut frames = FramedRead::with_capacity(reader, Frames, 256 << 10);
        while let Some(Ok(Frame { kind, mut payload })) = frames.next().await {
            let shown = match kind {
                kind::STDOUT | kind::POSITION if self.leaving.get() => continue,
                kind::STDOUT => self.shown.get().unwrap_or(0).saturating_add(payload.len() as u64),
                kind::POSITION => {
                    let offset = payload.try_get_u64().map_err(malformed)?;
                    if self.shown.get().is_some_and(|shown| shown != offset) {
                        self.console
                            .note("the terminal printed more than it keeps; skipping to its scrollback");
                    }
                    offset
                }
                kind::TAKEN => {
                    self.confirm(payload.try_get_u32().map_err(malformed)? as usize);
                    continue;
                }
                kind::EXIT => return payload.try_get_i32().map(Ending::Exited).map_err(malformed),
                kind::REFUSED => return Err(decode::<Error>(&payload)?),
                kind::STDERR => {
                    return Err(Code::UnknownMessage.error(
                        "this session's worker is too old for terminals; `berth restart` updates it",
                    ));
                }
                _ => continue,
            };
            match self.screen.show(payload).await {
                Ok(()) => self.shown.set(Some(shown)),
                Err(Errno::PIPE | Errno::CONNRESET) => return Ok(Ending::Exited(exit::CLOSED_PIPE.into())),
                Err(error) => {
                    return Err(Code::Internal.error(format_args!("can't write the output: {error}")));
                }
            }
            self.to_send.notify_one();
        }
        Ok(if self.leaving.get() { Ending::Left } else { Ending::Cut })
    }

    fn confirm(&self, count: usize) {
        let mut unconfirmed = self.unconfirmed.borrow_mut();
        let count = count.min(unconfirmed.len());
        unconfirmed.advance(count);
        self.taken.update(|taken| taken + count as u64);
        self.confirmed.notify_one();
    }

    /// Succeeds once it has said that the client is leaving.
    async fn send(&self, mut writer: impl AsyncWrite + Unpin) -> io::Result<()> {
        let (mut size, mut sent) = (Screen::size(), self.taken.get());
        let open = Open { size, shown: self.shown.get(), taken: sent, ..self.open.clone() };
        let mut reported = open.shown.unwrap_or(0);
        let mut next = Some(Frame::new(kind::OPEN, serde_json::to_vec(&open)?));
        loop {
            match next {
                Some(frame) => frame.send(&mut writer).await?,
                None if self.leaving.get() => return Frame::new(kind::LEAVE, "").send(&mut writer).await,
                None => self.to_send.notified().await,
            }
            let unsent = Bytes::copy_from_slice(
                &self.unconfirmed.borrow()[sent.saturating_sub(self.taken.get()) as usize..],
            );
            next = if let Some(now) = Screen::size().filter(|now| size != Some(*now)) {
                Some(size.insert(now).frame())
            } else if !unsent.is_empty() {
                sent += unsent.len() as u64;
                Some(Frame::new(kind::STDIN, unsent))
            } else if let Some(shown) =
                self.shown.get().filter(|shown| shown.abs_diff(reported) >= SHOWN_BYTES)
            {
                reported = shown;
                Some(offset_frame(kind::SHOWN, shown, &[]))
            } else {
                self.signal.take().map(|number| Frame::of_number(kind::SIGNAL, number))
            };
        }
    }
}
