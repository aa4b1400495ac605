//! The user's own terminal, borrowed and given back.

use std::{
    cell::{Cell, RefCell},
    io::{self, IsTerminal},
};

use berth_actors::model::OutputStream;
use bytes::Bytes;
use rustix::{
    event::{PollFd, PollFlags, Timespec},
    io::Errno,
    stdio::{stdin, stdout},
    termios::{self, OptionalActions, Termios},
};

use crate::{
    link::write_all,
    wire::{escapes::Modes, terminal::Size},
};

pub struct Screen {
    /// How stdin was, if it is a terminal.
    settings: Option<Termios>,
    /// If stdout is one.
    modes: Option<RefCell<Modes>>,
    mid_line: Cell<bool>,
}

impl Screen {
    pub fn borrow() -> io::Result<Self> {
        let settings = termios::tcgetattr(stdin()).ok();
        if let Some(mut raw) = settings.clone() {
            raw.make_raw();
            termios::tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        }
        Ok(Self {
            settings,
            modes: io::stdout().is_terminal().then(RefCell::default),
            mid_line: Cell::new(false),
        })
    }

    pub fn size() -> Option<Size> {
        let found = termios::tcgetwinsize(stdout()).or_else(|_| termios::tcgetwinsize(stdin())).ok()?;
        (found.ws_row > 0 && found.ws_col > 0).then_some(Size { rows: found.ws_row, columns: found.ws_col })
    }

    /// Off this thread, so that keys and signals get through while the terminal stalls.
    pub async fn show(&self, output: Bytes) -> Result<(), Errno> {
        let Some(&last) = output.last() else { return Ok(()) };
        self.mid_line.set(last != b'\n');
        self.modes.as_ref().inspect(|modes| modes.borrow_mut().follow(&output));
        let written = tokio::task::spawn_blocking(move || write_all(OutputStream::Stdout, &output));
        written.await.unwrap_or(Err(Errno::CANCELED))
    }

    /// For an ending that the program did not choose, after which Berth has something to say.
    pub fn needs_new_line(&self) -> bool {
        self.modes.is_some() && self.mid_line.get()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        if let Some(settings) = &self.settings {
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, settings);
        }
        // A terminal that has stalled must not keep this process from ending.
        let second = Timespec { tv_sec: 1, tv_nsec: 0 };
        if let Some(modes) = &self.modes
            && rustix::event::poll(&mut [PollFd::new(&stdout(), PollFlags::OUT)], Some(&second)) == Ok(1)
        {
            let _ = write_all(OutputStream::Stdout, (modes.borrow().undo() + "\x1b[m").as_bytes());
        }
    }
}
