//! Logs go to the journal, with their fields, when that is where stderr leads. Otherwise they are lines.

use std::env;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

pub(super) fn install() {
    let level = env::var("BERTH_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::INFO);
    let journal = stderr_is_the_journal().then(tracing_journald::layer).and_then(Result::ok);
    let journal = journal
        .map(|layer| layer.with_field_prefix(Some("BERTH".into())).with_syslog_identifier("berth".into()));
    // A full disk must not turn a lost log line into a panic.
    let lines = journal
        .is_none()
        .then(|| fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false));
    tracing_subscriber::registry()
        .with(Targets::new().with_target("berth", level))
        .with(journal)
        .with(lines)
        .init();
}

fn stderr_is_the_journal() -> bool {
    let stderr = rustix::fs::fstat(std::io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    stderr.is_ok_and(|stderr| env::var("JOURNAL_STREAM").is_ok_and(|journal| journal == stderr))
}
