//! Shows how far a slow request has come: a bar on a terminal, and a few lines anywhere else.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use berth_actors::model::Progress;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{console::Console, text};

pub struct Meter {
    console: Console,
    bar: Option<ProgressBar>,
    /// The activity last mentioned, and how many quarters of it were done.
    said: Option<(String, u64)>,
}

impl Meter {
    pub fn new(console: Console) -> Self {
        Self { console, bar: None, said: None }
    }

    pub fn show(&mut self, progress: &Progress) {
        if io::stderr().is_terminal() && !self.console.json {
            self.draw(progress);
        } else if let Some(line) = self.milestone(progress) {
            self.console.note(line);
        }
    }

    fn draw(&mut self, progress: &Progress) {
        let template = match progress {
            Progress { total: 0, .. } => "{spinner} {msg}",
            Progress { unit_is_bytes: true, .. } => "{msg} [{wide_bar}] {bytes}/{total_bytes}, {eta} left",
            _ => "{msg} [{wide_bar}] {pos}/{len}",
        };
        let bar =
            self.bar.get_or_insert_with(|| ProgressBar::no_length().with_finish(ProgressFinish::AndClear));
        bar.set_style(
            ProgressStyle::with_template(template).expect("a valid template").progress_chars("=> "),
        );
        bar.set_message(text::one_line(&progress.activity));
        bar.set_length(progress.total);
        bar.set_position(progress.done);
        bar.enable_steady_tick(Duration::from_millis(100));
    }

    fn milestone(&mut self, Progress { activity, done, total, .. }: &Progress) -> Option<String> {
        let percent = done.saturating_mul(100).checked_div(*total).unwrap_or(0).min(100);
        if self.said.as_ref().is_some_and(|(said, quarters)| said == activity && percent / 25 <= *quarters) {
            return None;
        }
        self.said = Some((activity.clone(), percent / 25));
        Some(if percent == 0 { activity.clone() } else { format!("{activity}: {percent}%") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_gets_a_line_for_each_quarter() {
        let mut meter = Meter::new(Console { json: false });
        let progress = |done| Progress { activity: "Pull".into(), done, total: 1000, unit_is_bytes: true };
        let lines: Vec<_> = (0..=1000).filter_map(|done| meter.milestone(&progress(done))).collect();
        assert_eq!(lines, ["Pull", "Pull: 25%", "Pull: 50%", "Pull: 75%", "Pull: 100%"]);
    }
}
