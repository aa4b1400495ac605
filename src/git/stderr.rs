//! Splits what git writes to stderr into progress and complaints. Much of it comes from the remote.

use std::{collections::VecDeque, time::Instant};

use berth_actors::model::{Progress, ProgressSink};

const LINE_BYTES: usize = 400;
const LINES_KEPT: usize = 6;
const NOISE: [&str; 9] = [
    "hint:",
    "From ",
    "To ",
    "Total ",
    "Delta compression",
    "Please make sure you have",
    "and the repository exists",
    "Could not read from remote",
    "failed to push some refs",
];

pub(super) struct Stderr {
    progress: Option<(String, ProgressSink)>,
    quiet_until: Instant,
    line: Vec<u8>,
    complaints: VecDeque<String>,
}

impl Stderr {
    pub fn new(progress: Option<(String, ProgressSink)>, quiet_until: Instant) -> Self {
        Self { progress, quiet_until, line: Vec::new(), complaints: VecDeque::new() }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            match byte {
                b'\n' | b'\r' => self.end_line(),
                _ if self.line.len() < LINE_BYTES => self.line.push(byte),
                _ => {}
            }
        }
    }

    pub fn complaint(mut self) -> String {
        self.end_line();
        Vec::from(self.complaints).join("; ")
    }

    fn end_line(&mut self) {
        let line = printable(&String::from_utf8_lossy(&std::mem::take(&mut self.line)));
        let prefixes = ["remote:", "fatal:", "error:"];
        let line = prefixes.iter().fold(line.trim(), |line, prefix| line.trim_start_matches(prefix).trim());
        if let Some((phase, done, total)) = counted(line) {
            if let Some((activity, sink)) = &self.progress
                && Instant::now() >= self.quiet_until
            {
                let activity = format!("{activity}: {}", phase.to_lowercase());
                sink.report(&Progress { activity, done, total, unit_is_bytes: false });
            }
        } else if !line.is_empty() && !NOISE.iter().any(|noise| line.starts_with(noise)) {
            self.complaints.push_back(line.trim_end_matches('.').into());
            self.complaints.drain(..self.complaints.len().saturating_sub(LINES_KEPT));
        }
    }
}

/// Reads "Receiving objects:  50% (1/2), ..." and "Enumerating objects: 5, done.".
fn counted(line: &str) -> Option<(&str, u64, u64)> {
    let (phase, rest) = line.split_once(": ")?;
    let Some((_, counts)) = rest.split_once("% (") else {
        let done = rest.trim_end_matches(", done.").parse().ok()?;
        return phase.ends_with("objects").then_some((phase, done, 0));
    };
    let (done, total) = counts.split_once(')')?.0.split_once('/')?;
    Some((phase, done.parse().ok()?, total.parse().ok()?))
}

/// Drops control characters, and the user of any URL, where an `insteadOf` may have put a token.
pub(super) fn printable(text: &str) -> String {
    let without_user = |word: &str| match word.split_once("://") {
        Some((scheme, rest)) => {
            let authority = rest.split('/').next().unwrap_or_default();
            format!("{scheme}://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
        }
        None => word.into(),
    };
    text.replace(char::is_control, "").split(' ').map(without_user).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn progress_is_reported_and_the_rest_becomes_one_safe_line() {
        let (sink, (sender, reports)) = (ProgressSink::default(), mpsc::channel());
        sink.listen(move |report| sender.send((report.activity.clone(), report.done, report.total)).unwrap());
        let mut stderr = Stderr::new(Some(("Fetching".into(), sink)), Instant::now());
        stderr.push(b"remote: Enumerating objects: 7, done.\nReceiving objects:  50% (1");
        stderr.push(b"/2), 3 MiB\rremote: \x1b[2Jno.\nhint: a\nfatal: can't get 'https://a:secret@host/b@c'");
        assert_eq!(stderr.complaint(), "[2Jno; can't get 'https://host/b@c'");
        assert_eq!(
            reports.try_iter().collect::<Vec<_>>(),
            [("Fetching: enumerating objects".into(), 7, 0), ("Fetching: receiving objects".into(), 1, 2)]
        );
    }
}
