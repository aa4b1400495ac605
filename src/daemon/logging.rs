//! Logs go to the journal, with their fields, when that is where stderr leads. Otherwise they are lines.

use std::env;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use super::journal::Journal;

pub(super) fn install() {
    let level = env::var("BERTH_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::INFO);
    let journal = Journal::if_behind_stderr();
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
