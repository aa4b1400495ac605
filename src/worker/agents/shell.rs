//! The agent whose prompt is a shell script.

use std::{
    fs::File,
    io::{self, Write},
};

use rustix::fs::MemfdFlags;
use tokio::process::Command;

use crate::worker::spawn::NotStarted;

pub fn command(prompt: &str) -> Result<Command, NotStarted> {
    let script = script(prompt)
        .map_err(|error| NotStarted::because(format!("can't hold the script in memory: {error}")))?;
    let mut command = Command::new("/bin/sh");
    command.arg("/dev/stdin").stdin(script);
    Ok(command)
}

/// A script may be too long for an argument, so it is a file in memory. The shell opens that for itself,
/// and the first command gives up stdin. It shares the first line, so that line numbers stay right.
fn script(prompt: &str) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create("script", MemfdFlags::CLOEXEC)?);
    write!(file, "exec </dev/null; {prompt}")?;
    Ok(file)
}
