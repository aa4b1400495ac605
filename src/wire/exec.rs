//! The frames of an exec connection: a kind byte, a big-endian `u32` length, and the payload.
//!
//! The client sends no more than [`STDIN_WINDOW`] of input ahead of what the command has taken. So the
//! worker can always read on, and a signal or a hang-up never waits behind input.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_util::codec::Decoder;

/// The value of the `Upgrade` header.
pub const PROTOCOL: &str = "berth-exec";
pub const STDIN_WINDOW: usize = 1 << 20;
pub const PAYLOAD_BYTES: usize = 4 << 20;
const HEADER_BYTES: usize = 5;

/// A frame of a kind that the reader doesn't know is ignored.
pub mod kind {
    /// To the worker, first: an `ExecCommand` as JSON.
    pub const START: u8 = 1;
    /// To the worker: input. An empty one ends it.
    pub const STDIN: u8 = 2;
    /// To the worker: the number of a signal for the command's process group.
    pub const SIGNAL: u8 = 3;
    pub const STDOUT: u8 = 4;
    pub const STDERR: u8 = 5;
    /// To the client: the number of input bytes that the command has taken since the last one.
    pub const TAKEN: u8 = 6;
    /// To the client, last: the exit code.
    pub const EXIT: u8 = 7;
}

#[derive(Debug, PartialEq)]
pub struct Frame {
    pub kind: u8,
    pub payload: Bytes,
}

impl Frame {
    pub fn new(kind: u8, payload: impl Into<Bytes>) -> Self {
        Self { kind, payload: payload.into() }
    }

    pub fn of_number(kind: u8, number: i32) -> Self {
        Self::new(kind, number.to_be_bytes().to_vec())
    }

    pub fn number(&self) -> io::Result<i32> {
        self.payload.clone().try_get_i32().map_err(io::Error::other)
    }

    pub async fn send(self, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let header = header(self.kind, self.payload.len());
        to.write_all_buf(&mut Buf::chain(&header[..], self.payload)).await?;
        to.flush().await
    }
}

pub fn header(kind: u8, length: usize) -> [u8; HEADER_BYTES] {
    let mut header = [kind; HEADER_BYTES];
    header[1..].copy_from_slice(&(length as u32).to_be_bytes());
    header
}

pub struct Frames;

impl Decoder for Frames {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame>> {
        let Some(&[kind, length @ ..]) = buffer.first_chunk::<HEADER_BYTES>() else { return Ok(None) };
        let length = u32::from_be_bytes(length) as usize;
        if length > PAYLOAD_BYTES {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "an exec frame is too large"));
        }
        if buffer.len() < HEADER_BYTES + length {
            buffer.reserve(HEADER_BYTES + length - buffer.len());
            return Ok(None);
        }
        buffer.advance(HEADER_BYTES);
        Ok(Some(Frame::new(kind, buffer.split_to(length))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_decoded_once_its_last_byte_arrives() {
        let mut buffer = BytesMut::new();
        for byte in header(kind::STDOUT, 2).into_iter().chain(*b"hi") {
            assert_eq!(Frames.decode(&mut buffer).unwrap(), None);
            buffer.extend([byte]);
        }
        assert_eq!(Frames.decode(&mut buffer).unwrap(), Some(Frame::new(kind::STDOUT, "hi")));
    }

    #[test]
    fn an_oversized_frame_is_refused_on_its_header() {
        assert!(Frames.decode(&mut header(kind::STDOUT, PAYLOAD_BYTES + 1)[..].into()).is_err());
    }
}
