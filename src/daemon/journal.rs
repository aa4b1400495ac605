//! Sends each event to journald in its native protocol.
//!
//! `tracing-journald` keeps an event's fields out of its `MESSAGE`, so a plain `journalctl` would say that
//! a step failed, but not whose or why. Here they are in both places.

use std::{env, fmt::Debug, io::Write, os::unix::net::UnixDatagram};

use tracing::{
    Event, Level, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{
    Layer,
    fmt::format::{DefaultFields, FormatFields, Writer},
    layer::Context,
};

const SOCKET: &str = "/run/systemd/journal/socket";

pub(super) struct Journal(UnixDatagram);

#[derive(Default)]
struct Entry(Vec<u8>);

impl Journal {
    /// `JOURNAL_STREAM` is inherited, so it counts only if it names this process's stderr.
    pub fn if_behind_stderr() -> Option<Self> {
        let stderr = rustix::fs::fstat(std::io::stderr()).ok()?;
        let is_journal = env::var("JOURNAL_STREAM").ok()? == format!("{}:{}", stderr.st_dev, stderr.st_ino);
        is_journal.then(UnixDatagram::unbound)?.ok().map(Self)
    }
}

impl<S: Subscriber> Layer<S> for Journal {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::new();
        let _ = DefaultFields::new().format_fields(Writer::new(&mut line), event);
        let priority = match *event.metadata().level() {
            Level::ERROR => "3",
            Level::WARN => "4",
            Level::INFO => "6",
            _ => "7",
        };
        let mut entry = Entry::default();
        entry.put("MESSAGE", &line);
        entry.put("PRIORITY", priority);
        entry.put("SYSLOG_IDENTIFIER", "berth");
        event.record(&mut entry);
        // An entry too large for a datagram still arrives, without its fields.
        if self.0.send_to(&entry.0, SOCKET).is_err() {
            let _ = writeln!(std::io::stderr(), "<{priority}>{}", line.escape_debug());
        }
    }
}

impl Entry {
    /// The form with a length, in which no value can pass for another field.
    fn put(&mut self, name: &str, value: &str) {
        let length = (value.len() as u64).to_le_bytes();
        self.0.extend([name.as_bytes(), b"\n", &length, value.as_bytes(), b"\n"].concat());
    }
}

impl Visit for Entry {
    fn record_str(&mut self, field: &Field, value: &str) {
        if field.name() != "message" {
            self.put(&format!("BERTH_{}", field.name().to_ascii_uppercase()), value);
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
