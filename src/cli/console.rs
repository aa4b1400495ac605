//! Results go to stdout, and everything else to stderr. With `--json`, every line of both is JSON.

use std::fmt::Display;

use berth_actors::model::{Code, Error, OutputStream, Result};
use rustix::{
    io::Errno,
    stdio,
    termios::{self, OutputModes},
};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{client::Answer, exit, text};
use crate::link::write_all;

#[derive(Clone, Copy)]
pub struct Console {
    pub json: bool,
}

impl Console {
    /// Unbuffered. If the reader has gone, the process ends quietly, as SIGPIPE would end it.
    pub fn print(self, bytes: impl AsRef<[u8]>) -> Result<()> {
        match write_all(OutputStream::Stdout, bytes.as_ref()) {
            Err(Errno::PIPE | Errno::CONNRESET) => std::process::exit(exit::CLOSED_PIPE.into()),
            result => {
                result.map_err(|error| Code::Internal.error(format_args!("can't write to stdout: {error}")))
            }
        }
    }

    /// A failure to write to stderr has nowhere to be reported.
    pub fn print_aside(self, bytes: impl AsRef<[u8]>) {
        let _ = write_all(OutputStream::Stderr, bytes.as_ref());
    }

    /// Prints the daemon's own JSON, so that no field is lost on an older CLI, or else a readable form.
    pub fn answer<T: DeserializeOwned>(
        self,
        answer: &Answer<T>,
        readable: impl FnOnce(T) -> String,
    ) -> Result<()> {
        if self.json {
            self.print(text::json_line(answer.json()))
        } else {
            self.print(readable(answer.parse()?))
        }
    }

    pub fn note(self, note: impl Display) {
        let note = note.to_string();
        self.say(&note, &json!({ "notice": note }));
    }

    pub fn error(self, error: &Error) {
        self.say(&error.message, &json!(error));
    }

    fn say(self, message: &str, json: &serde_json::Value) {
        if self.json {
            self.print_aside(text::json_line(&json.to_string()));
        } else {
            // A terminal that a shell has borrowed doesn't return the carriage by itself.
            let is_raw = termios::tcgetattr(stdio::stderr())
                .is_ok_and(|now| !now.output_modes.contains(OutputModes::OPOST));
            let (before, after) = if is_raw { ("\r\n", "\r\n") } else { ("", "\n") };
            self.print_aside(format!("{before}berth: {}{after}", text::one_line(message)));
        }
    }
}
