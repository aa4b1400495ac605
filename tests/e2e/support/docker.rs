//! The real engine, through its own CLI, so that tests see it without Berth's help.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use super::{Finished, Process, Value};

#[track_caller]
pub fn cli(arguments: &[&str]) -> Finished {
    Process::spawn(Command::new("docker").args(arguments)).finish()
}

/// The stdout of a command that must succeed.
#[track_caller]
pub fn text(arguments: &[&str]) -> String {
    cli(arguments).text()
}

#[track_caller]
pub fn inspect(container: &str) -> Value {
    cli(&["container", "inspect", container]).json()[0].take()
}

pub fn exists(container: &str) -> bool {
    cli(&["container", "inspect", container]).code == 0
}

pub fn is_running(container: &str) -> bool {
    cli(&["container", "inspect", "--format", "{{.State.Running}}", container]).stdout.trim() == "true"
}

/// The engine's socket. Every test asks for it first, so without Docker each fails with this message.
pub fn socket() -> &'static Path {
    static SOCKET: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    SOCKET.get_or_init(find_socket).as_ref().unwrap_or_else(|cause| {
        panic!("the end-to-end tests need a local Docker engine that this user may use, and its CLI: {cause}")
    })
}

fn find_socket() -> Result<PathBuf, String> {
    let ask = |arguments: &[&str]| {
        let output = Command::new("docker").args(arguments).output().map_err(|error| error.to_string())?;
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    };
    let host = ask(&["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"])?;
    let socket = host.strip_prefix("unix://").ok_or(format!("{host} is not a local socket"))?;
    ask(&["version"])?;
    Ok(socket.into())
}

/// The first child of Docker's init.
pub fn worker_pid(container: &str) -> String {
    let init = inspect(container)["State"]["Pid"].to_string();
    let table = text(&["top", container, "-o", "pid,ppid"]);
    let mut rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.find(|row| row[1] == init).unwrap()[0].into()
}
