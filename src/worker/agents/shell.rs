//! The agent whose prompt is a shell script.

use std::{
    fs::File,
    io::{self, Write},
};

use berth_actors::protocol::StartTurn;
use rustix::fs::MemfdFlags;
use tokio::process::Command;

use super::driver::{Driver, Report, Text};
use crate::worker::spawn::NotStarted;

#[derive(Default)]
pub struct Shell(Text);

impl Driver for Shell {
    fn command(&self, turn: &StartTurn) -> Result<Command, NotStarted> {
        let script = script(&turn.prompt)
            .map_err(|error| NotStarted::because(format!("can't hold the script in memory: {error}")))?;
        let mut command = Command::new("/bin/sh");
        command.arg("/dev/stdin").stdin(script);
        Ok(command)
    }

    fn read_stdout(&mut self, bytes: &[u8], is_last: bool) -> Vec<Report> {
        vec![Report::Output(self.0.decode(bytes, is_last))]
    }
}

/// A script may be too long for an argument, so it is a file in memory. The shell opens that for itself,
/// and the first command gives up stdin. It shares the first line, so that line numbers stay right.
fn script(prompt: &str) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create("script", MemfdFlags::CLOEXEC)?);
    write!(file, "exec </dev/null; {prompt}")?;
    Ok(file)
}
