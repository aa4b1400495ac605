//! A terminal on an exec connection. Both directions count their bytes, so that a client can carry on over a
//! new connection with nothing lost or repeated.

use std::io;

use berth_actors::protocol::ExecCommand;
use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use super::exec::Frame;

/// `STDIN`, `SIGNAL`, `STDOUT`, `TAKEN` and `EXIT` mean what they do for a command.
pub mod kind {
    pub use crate::wire::exec::kind::*;

    /// To the worker, first: an [`Open`](super::Open) as JSON.
    pub const OPEN: u8 = 16;
    /// To the worker: the rows and the columns, each a `u16`.
    pub const RESIZE: u8 = 17;
    /// To the worker: the offset up to which the output has been shown, a `u64`.
    pub const SHOWN: u8 = 18;
    /// To the worker, last: the client won't be back.
    pub const LEAVE: u8 = 19;
    /// To the client, first and after any output that it missed: the offset of the next output, a `u64`, and
    /// then the scrollback to show before it.
    pub const POSITION: u8 = 20;
    /// To the client, in place of all else: an error as JSON.
    pub const REFUSED: u8 = 21;
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Open {
    /// The client's own name for this attachment, which it repeats on each new connection.
    pub key: String,
    /// A running terminal of this name is joined. One with no name ends with its connection.
    pub name: Option<String>,
    /// An empty `argv` is a shell.
    #[serde(flatten)]
    pub command: ExecCommand,
    pub size: Option<Size>,
    /// The offset to carry on from, for a client that has had a `POSITION`.
    pub shown: Option<u64>,
    /// How much input was `TAKEN` before. The client sends the rest again.
    #[serde(default)]
    pub taken: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub rows: u16,
    pub columns: u16,
}

impl Size {
    pub fn frame(self) -> Frame {
        Frame::new(kind::RESIZE, [self.rows.to_be_bytes(), self.columns.to_be_bytes()].concat())
    }

    pub fn of(mut payload: Bytes) -> io::Result<Self> {
        Ok(Self { rows: payload.try_get_u16()?, columns: payload.try_get_u16()? })
    }
}

pub fn offset_frame(kind: u8, offset: u64, rest: &[u8]) -> Frame {
    Frame::new(kind, [&offset.to_be_bytes(), rest].concat())
}
