//! The readable form of events. Every line that a user or an agent wrote has a mark in the margin, so none
//! can pass for an event.

use berth_actors::model::{Event, EventKind, FinishedTurn, GapReason, OutputStream};

use super::activity;
use super::text::{self, Stripper};

pub const NOTICE: &str = "notice: ";
const PROMPT: &str = "  > ";
const STDOUT: &str = "  | ";
const STDERR: &str = "  ! ";

#[derive(Default)]
pub struct Transcript {
    text: String,
    /// For stdout and for stderr.
    strippers: [Stripper; 2],
    /// The margin of the line that has not ended yet.
    open_line: Option<&'static str>,
    /// A carriage return ends a line only if something other than a newline follows.
    after_return: bool,
}

impl Transcript {
    pub fn push(&mut self, Event { seq, time, kind }: &Event) {
        if let EventKind::Output { stream, text, .. } | EventKind::InstallOutput { stream, text } = kind {
            let is_stderr = *stream == OutputStream::Stderr;
            let plain = self.strippers[usize::from(is_stderr)].strip(text);
            return self.quote(if is_stderr { STDERR } else { STDOUT }, &plain);
        }
        if let EventKind::Activity { activity, .. } = kind {
            let lines = activity::lines(activity);
            if !lines.is_empty() {
                self.end_line();
                self.text += &lines;
            }
            return;
        }
        self.end_line();
        self.text += &format!("{time:.0} #{seq} {}\n", text::one_line(&headline(kind)));
        match kind {
            EventKind::PromptQueued { text, .. } => {
                self.quote(PROMPT, &Stripper::default().strip(text));
                self.end_line();
            }
            EventKind::TurnStarted { .. } | EventKind::InstallStarted { .. } => {
                self.strippers = Default::default()
            }
            _ => {}
        }
    }

    pub fn end_line(&mut self) {
        if self.open_line.take().is_some() {
            self.text.push('\n');
        }
    }

    /// What has been added since the last call.
    pub fn take(&mut self) -> String {
        std::mem::take(&mut self.text)
    }

    fn quote(&mut self, margin: &'static str, plain: &str) {
        for piece in plain.split_inclusive(['\n', '\r']) {
            let words = piece.trim_end_matches('\r');
            if !words.is_empty() {
                if self.open_line != Some(margin) || (self.after_return && words != "\n") {
                    self.end_line();
                    self.text += margin;
                }
                self.text += words;
                self.open_line = (!words.ends_with('\n')).then_some(margin);
            }
            self.after_return = piece.ends_with('\r');
        }
    }
}

pub fn headline(event: &EventKind) -> String {
    match event {
        EventKind::PromptQueued { turn, .. } => format!("turn {turn} queued"),
        EventKind::TurnStarted { turn, self_woken: true } => {
            format!("turn {turn} started by the agent itself")
        }
        EventKind::TurnStarted { turn, .. } => format!("turn {turn} started"),
        EventKind::Output { turn, .. } => format!("output of turn {turn}"),
        &EventKind::TurnFinished { turn, outcome, exit_code, ref reason } => {
            text::ending(FinishedTurn { turn, outcome, exit_code }, reason.as_deref())
        }
        EventKind::Gap { reason } => format!("gap: output is missing here, because {}", cause(*reason)),
        EventKind::Notice { text } => format!("{NOTICE}{text}"),
        EventKind::NetworkRefused { destination, reason } => format!("refused {destination}: {reason}"),
        EventKind::ContainerStarted { container } => format!("container {container:.12} started"),
        EventKind::Asleep { reason } => format!("asleep: {reason}"),
        EventKind::Failed { reason } => format!("the session failed: {reason}"),
        EventKind::Committed { commit, summary, .. } => format!("committed {commit:.12}: {summary}"),
        EventKind::Pushed { branch, commit } => format!("pushed {commit:.12} to {branch}"),
        EventKind::FilesChanged { paths, truncated } => changed_files(paths, *truncated),
        EventKind::InstallStarted { commands } => format!("installing: {}", commands.join("; ")),
        EventKind::InstallOutput { .. } => "output of the install".into(),
        EventKind::InstallFinished(end) => text::install_ending(end),
        EventKind::Archived => "archived".into(),
        EventKind::Unarchived => "unarchived".into(),
        EventKind::Activity { turn, .. } => format!("activity of turn {turn}"),
    }
}

fn changed_files(paths: &[String], truncated: bool) -> String {
    let (named, rest) = paths.split_at(paths.len().min(5));
    let named = named.join(", ");
    match (rest.len(), truncated) {
        _ if named.is_empty() => "files changed".into(),
        (0, false) => format!("files changed: {named}"),
        (more, false) => format!("files changed: {named} and {more} more"),
        (_, true) => format!("files changed: {named} and more"),
    }
}

fn cause(gap: GapReason) -> &'static str {
    match gap {
        GapReason::SpoolFull => "the agent wrote more than could be held until the daemon stored it",
        GapReason::DiskFull => "the disk was full",
        GapReason::EventTooLarge => "one event was over the size limit",
        GapReason::TranscriptFull => "the transcript reached its limit and gave up its oldest output",
        GapReason::Lost => "the worker's spool was damaged or removed",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(events: impl IntoIterator<Item = EventKind>) -> String {
        let mut transcript = Transcript::default();
        for (kind, seq) in events.into_iter().zip(1..) {
            transcript.push(&Event { seq, time: jiff::Timestamp::UNIX_EPOCH, kind });
        }
        transcript.end_line();
        transcript.take()
    }

    fn output(stream: OutputStream, text: &str) -> EventKind {
        EventKind::Output { turn: 1, stream, text: text.into() }
    }

    #[test]
    fn quoted_text_never_reaches_the_margin() {
        let text = render([
            EventKind::PromptQueued { turn: 1, text: "a\nb\x1b[2J".into() },
            output(OutputStream::Stdout, "sp"),
            output(OutputStream::Stdout, "lit\n\n#9 forged"),
            output(OutputStream::Stderr, "oops"),
            EventKind::Notice { text: "x\ny".into() },
        ]);
        let expected = "1970-01-01T00:00:00Z #1 turn 1 queued\n  > a\n  > b\n  | split\n  | \n  | #9 forged\n  \
                        ! oops\n1970-01-01T00:00:00Z #5 notice: x\\ny\n";
        assert_eq!(text, expected);
    }

    #[test]
    fn a_carriage_return_becomes_one_line_break() {
        let pieces = ["\r1%\r2%\r", "\ndone\r\n"].map(|text| output(OutputStream::Stdout, text));
        assert_eq!(render(pieces), "  | 1%\n  | 2%\n  | done\n");
    }
}
