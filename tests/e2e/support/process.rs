//! Child processes with a deadline, which never outlive their test.

use std::{
    io::{Read, Write},
    os::unix::process::ExitStatusExt,
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
};

use rustix::process::{Pid, kill_process};

use super::{DEADLINE, Signal, Value, poll, string};

pub struct Process {
    line: String,
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

pub struct Finished {
    line: String,
    /// As a shell reports it: 128 plus the number of a fatal signal.
    pub code: i32,
    pub bytes: Vec<u8>,
    pub stdout: String,
    pub stderr: String,
}

impl Capture {
    fn of(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(count @ 1..) = pipe.read(&mut buffer) {
                sink.lock().unwrap().extend_from_slice(&buffer[..count]);
            }
        });
        Self { bytes, reader }
    }

    fn bytes(&self) -> Vec<u8> {
        self.bytes.lock().unwrap().clone()
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes()).into_owned()
    }
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with_input(command, Vec::new())
    }

    #[track_caller]
    pub fn spawn_with_input(command: &mut Command, input: Vec<u8>) -> Self {
        let line = format!("{:?} {:?}", command.get_program(), command.get_args().collect::<Vec<_>>());
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("can't start {line}: {error}"));
        let mut stdin = child.stdin.take().unwrap();
        // A command is free not to read its input.
        thread::spawn(move || stdin.write_all(&input).ok());
        let stdout = Capture::of(child.stdout.take().unwrap());
        let stderr = Capture::of(child.stderr.take().unwrap());
        Self { line, child, stdout, stderr }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    #[track_caller]
    pub fn await_stdout(&self, text: &str) {
        let printed = poll(DEADLINE, || self.stdout().contains(text).then_some(()));
        assert!(printed.is_some(), "never printed {text:?}: {}", self.so_far());
    }

    /// Also waits for its pipes to close, as a shell's `$(...)` would.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let status = poll(DEADLINE, || {
            let closed = self.stdout.reader.is_finished() && self.stderr.reader.is_finished();
            self.child.try_wait().unwrap().filter(|_| closed)
        });
        let Some(status) = status else { panic!("did not finish: {}", self.so_far()) };
        Finished {
            line: self.line.clone(),
            code: status.code().or(status.signal().map(|signal| 128 + signal)).unwrap(),
            bytes: self.stdout.bytes(),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    fn so_far(&self) -> String {
        describe(&self.line, &self.stdout(), &self.stderr())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl Finished {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "wrong exit code: {self}");
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    /// The stdout of a success, without its last newline.
    #[track_caller]
    pub fn text(self) -> String {
        self.ok().stdout.trim_end_matches('\n').to_owned()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let done = self.ok();
        serde_json::from_str(&done.stdout).unwrap_or_else(|error| panic!("{error}: {done}"))
    }

    /// Stdout as one JSON value a line, whatever the exit code.
    #[track_caller]
    pub fn json_lines(&self) -> Vec<Value> {
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {self}"));
        self.stdout.lines().map(parse).collect()
    }

    /// Asserts a failure that printed nothing but one line on stderr, with all these words in it.
    #[track_caller]
    pub fn refuses(self, code: i32, words: &[&str]) -> Self {
        let done = self.exits(code);
        assert!(done.stdout.is_empty() && done.stderr.lines().count() == 1, "not one line on stderr: {done}");
        for word in words {
            assert!(done.stderr.contains(word), "{word:?} is not mentioned: {done}");
        }
        done
    }

    /// The `code` of the error that a `--json` command printed.
    #[track_caller]
    pub fn error_code(&self) -> String {
        assert_ne!(self.code, 0, "did not fail: {self}");
        let error: Value =
            serde_json::from_str(&self.stderr).unwrap_or_else(|error| panic!("{error}: {self}"));
        assert!(!string(&error["message"]).is_empty());
        string(&error["code"])
    }
}

impl std::fmt::Display for Finished {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "exit {} from {}", self.code, describe(&self.line, &self.stdout, &self.stderr))
    }
}

fn describe(line: &str, stdout: &str, stderr: &str) -> String {
    format!("{line:.1000}\n--- stdout\n{stdout:.4000}\n--- stderr\n{stderr:.4000}")
}
