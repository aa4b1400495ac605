//! What differs between kinds of agent. A driver translates; it neither waits nor decides.

use berth_actors::protocol::{self, StartTurn};
use tokio::process::Command;

use super::{shell::Shell, stream_json::StreamJson};
use crate::worker::spawn::NotStarted;

pub trait Driver {
    /// The program to start for this turn. It is resident if its stdin is piped: it then outlives the
    /// turn, and reports the turn's end itself.
    fn command(&self, turn: &StartTurn) -> Result<Command, NotStarted>;

    /// What to write to a resident process to begin a turn.
    fn prompt(&self, _text: &str) -> Vec<u8> {
        Vec::new()
    }

    /// What to write to a resident process to end its turn early.
    fn interrupt(&self) -> Vec<u8> {
        Vec::new()
    }

    fn read_stdout(&mut self, bytes: &[u8], is_last: bool) -> Vec<Report>;
}

#[derive(Debug, PartialEq)]
pub enum Report {
    Output(String),
    /// A message was over the size limit and was dropped.
    TooLarge,
    Working,
    Finished {
        failure: Option<String>,
    },
    BackgroundTasks(u32),
}

pub fn new(driver: protocol::Driver) -> Box<dyn Driver> {
    match driver {
        protocol::Driver::Shell => Box::<Shell>::default(),
        protocol::Driver::StreamJson => Box::<StreamJson>::default(),
    }
}

/// Turns one stream into text, keeping a character whole when two reads split it.
pub struct Text(encoding_rs::Decoder);

impl Default for Text {
    fn default() -> Self {
        Self(encoding_rs::UTF_8.new_decoder_without_bom_handling())
    }
}

impl Text {
    pub fn decode(&mut self, bytes: &[u8], is_last: bool) -> String {
        let room = self.0.max_utf8_buffer_length(bytes.len()).expect("a pipe's content is small");
        let mut text = String::with_capacity(room);
        let _ = self.0.decode_to_string(bytes, &mut text, is_last);
        if is_last {
            // A decoder that has finished panics if it is used again.
            *self = Self::default();
        }
        text
    }
}
