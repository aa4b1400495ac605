//! Timing, and the table.

use std::{
    fmt,
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use crate::support::Value;

pub struct Row {
    work: &'static str,
    berth: String,
    /// Its name, its time, and how many times as fast Berth is.
    baseline: Option<(&'static str, Duration, f64)>,
}

pub fn millis(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}

impl Row {
    pub fn new(work: &'static str, berth: Duration, baseline: &'static str, time: Duration) -> Self {
        Self { work, berth: millis(berth), baseline: Some((baseline, time, time.div_duration_f64(berth))) }
    }

    pub fn alone(work: &'static str, berth: String) -> Self {
        Self { work, berth, baseline: None }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "| {} | {} | ", self.work, self.berth)?;
        match self.baseline {
            Some((name, time, ratio)) => write!(formatter, "{name} | {} | {ratio:.2} |", millis(time)),
            None => write!(formatter, "| | |"),
        }
    }
}

pub fn timed<T>(work: impl FnOnce() -> T) -> (Duration, T) {
    let start = Instant::now();
    let value = work();
    (start.elapsed(), value)
}

/// The contenders take turns, so that a noisy moment hits them alike. A first round warms them up.
pub fn medians<const N: usize>(
    rounds: usize,
    mut contenders: [&mut dyn FnMut() -> Duration; N],
) -> [Duration; N] {
    let mut times = [const { Vec::new() }; N];
    for _ in 0..=rounds {
        for (contender, times) in contenders.iter_mut().zip(&mut times) {
            times.push(contender());
        }
    }
    times.map(|mut times| percentile(&mut times[1..], 50))
}

pub fn percentile(times: &mut [Duration], percent: usize) -> Duration {
    times.sort();
    times[times.len() * percent / 100]
}

pub fn docker(arguments: &[&str]) -> Command {
    let mut command = Command::new("docker");
    command.args(arguments);
    command
}

/// The stdout of a command that must succeed.
pub fn run(mut command: Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// Reads `bytes` of a command's output through a pipe, and then ends the command.
pub fn drain(mut command: Command, bytes: u64) {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut stdout, mut buffer, mut total) = (child.stdout.take().unwrap(), vec![0; 1 << 20], 0);
    while total < bytes {
        let length = stdout.read(&mut buffer).unwrap();
        assert!(length > 0, "{command:?} wrote only {total} bytes");
        total += length as u64;
    }
    child.kill().and_then(|()| child.wait()).unwrap();
}

/// One kept-alive HTTP connection, as a front end would hold.
pub struct Api(BufReader<UnixStream>);

impl Api {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    pub fn post(&mut self, target: &str, body: &Value) -> Value {
        let body = body.to_string();
        let head = format!("POST {target} HTTP/1.1\r\nHost: local\r\nContent-Type: application/json");
        self.0
            .get_mut()
            .write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
            .unwrap();
        let head: Vec<_> =
            self.0.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let length =
            head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        let mut reply = vec![0; length.unwrap_or(0)];
        self.0.read_exact(&mut reply).unwrap();
        assert!(head[0].contains(" 20"), "{target}: {}", String::from_utf8_lossy(&reply));
        serde_json::from_slice(&reply).unwrap_or_default()
    }
}
