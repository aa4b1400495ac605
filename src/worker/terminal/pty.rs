//! A program on a pseudo-terminal of its own.

use std::{env, io, os::fd::OwnedFd, path::Path};

use berth_actors::protocol::ExecCommand;
use rustix::{
    fs::OFlags,
    pty::OpenptFlags,
    termios::{self, InputModes, OptionalActions, Winsize},
};
use tokio::{io::unix::AsyncFd, process::Child};

use crate::{
    wire::terminal::Size,
    worker::spawn::{self, NotStarted, Spawner},
};

/// Every image's terminfo has it, and a later client may be another kind of terminal than the first.
const TERM: &str = "xterm-256color";

/// Dropping it hangs up.
pub struct Pty {
    pub master: AsyncFd<OwnedFd>,
    /// Held so that reading doesn't fail while the program has its own closed.
    slave: OwnedFd,
}

impl Pty {
    pub fn open(size: Size) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&master)?;
        let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
        rustix::fs::fcntl_setfl(&master, OFlags::NONBLOCK)?;
        let mut settings = termios::tcgetattr(&slave)?;
        settings.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&slave, OptionalActions::Now, &settings)?;
        // SAFETY: an `OwnedFd` is one open descriptor for as long as it lives.
        #[allow(unsafe_code)]
        let master = unsafe { AsyncFd::register(master) }?;
        let pty = Self { master, slave };
        pty.resize(size);
        Ok(pty)
    }

    pub fn resize(&self, Size { rows, columns }: Size) {
        let _ = termios::tcsetwinsize(
            &self.master,
            Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
        );
    }

    /// Fills the buffer as far as can be done without waiting. The kernel gives only 4 KiB at a time.
    pub fn read(&self, buffer: &mut [u8]) -> usize {
        let mut filled = 0;
        while filled < buffer.len()
            && let Ok(count @ 1..) = rustix::io::read(&self.master, &mut buffer[filled..])
        {
            filled += count;
        }
        filled
    }

    pub fn start(&self, spawner: &Spawner, request: &ExecCommand) -> Result<Child, NotStarted> {
        let mut command = if request.argv.is_empty() {
            spawn::command(&[shell()])?
        } else {
            spawn::command(&request.argv)?
        };
        if env::var_os("LANG").is_none() {
            command.env("LANG", "C.UTF-8");
        }
        let slave = || self.slave.try_clone().map_err(|error| NotStarted::because(error.to_string()));
        command.env("TERM", TERM).envs(&request.env).stdin(slave()?).stdout(slave()?).stderr(slave()?);
        let take_terminal = || {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        };
        // SAFETY: it only makes two system calls, which is safe between fork and exec.
        #[allow(unsafe_code)]
        unsafe {
            command.pre_exec(take_terminal);
        }
        spawner.launch(&mut command, request.workdir.as_deref())
    }
}

fn shell() -> String {
    let choices = env::var("SHELL").into_iter().chain(["/bin/bash".into()]);
    choices.into_iter().find(|shell| Path::new(shell).is_file()).unwrap_or("/bin/sh".into())
}
