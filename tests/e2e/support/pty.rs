//! The CLI on a terminal that the test holds the other end of.

use std::{
    fs::File,
    io::{Read, Write},
    process::{Child, Command},
    sync::{Arc, Mutex},
    thread,
};

use rustix::{
    process::{Pid, kill_process},
    pty::{self, OpenptFlags},
    termios::{self, LocalModes, Winsize},
};

use super::{DEADLINE, Signal, eventually_some, poll};

pub struct Pty {
    master: File,
    child: Child,
    output: Arc<Mutex<Vec<u8>>>,
}

impl Pty {
    pub fn spawn(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&master).unwrap();
        set_size(&master, 30, 100);
        let slave = || pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        let child = command.stdin(slave()).stdout(slave()).stderr(slave()).spawn().unwrap();
        let output = Arc::new(Mutex::new(Vec::new()));
        let (mut reader, sink) = (master.try_clone().unwrap(), output.clone());
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = reader.read(&mut buffer) {
                sink.lock().unwrap().extend_from_slice(&buffer[..count]);
            }
        });
        Self { master, child, output }
    }

    pub fn press(&self, keys: &str) {
        (&self.master).write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        set_size(&self.master, rows, columns);
        self.signal(Signal::WINCH);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// All that was written to it, without carriage returns.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&self.output.lock().unwrap()).replace('\r', "")
    }

    #[track_caller]
    pub fn await_output(&self, text: &str) -> String {
        poll(DEADLINE, || Some(self.output()).filter(|output| output.contains(text))).unwrap_or_else(|| {
            let output = self.output();
            panic!(
                "never showed {text:?}: {:?}",
                &output[output.floor_char_boundary(output.len().saturating_sub(2000))..]
            )
        })
    }

    /// Also asserts that the terminal was given back as it was.
    #[track_caller]
    pub fn exits(&mut self, code: i32) {
        let status = eventually_some("the client exits", || self.child.try_wait().unwrap());
        assert_eq!(status.code(), Some(code), "{:.2000}", self.output());
        let modes = termios::tcgetattr(&self.master).unwrap().local_modes;
        assert!(modes.contains(LocalModes::ECHO | LocalModes::ICANON | LocalModes::ISIG));
    }
}

impl Drop for Pty {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

fn set_size(master: &File, rows: u16, columns: u16) {
    termios::tcsetwinsize(master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })
        .unwrap();
}
