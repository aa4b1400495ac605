//! The container's way to the network, and what the transcript says of it.

use std::{cell::RefCell, io, rc::Rc, time::Duration};

use berth_actors::protocol::WorkerEventKind;
use tokio::time::Instant;

use super::spool::Spool;
use crate::gateway::relay::{self, Report};

const WINDOW: Duration = Duration::from_secs(60);
const REPORTS_PER_WINDOW: usize = 20;

pub async fn start(args: relay::Args, spool: Rc<Spool>) -> io::Result<()> {
    let recent = RefCell::new(Recent::default());
    relay::start(args, move |report| {
        let event = match report {
            Report::Problem(text) => WorkerEventKind::Notice { text },
            Report::Refused { destination, reason } => {
                WorkerEventKind::NetworkRefused { destination: destination.into(), reason: reason.into() }
            }
        };
        if let Some(event) = recent.borrow_mut().admit(event, Instant::now()) {
            spool.record(event);
        }
    })
    .await
}

/// A program that retries in a loop must not fill the transcript.
#[derive(Default)]
struct Recent(Vec<(Instant, WorkerEventKind)>);

impl Recent {
    fn admit(&mut self, event: WorkerEventKind, now: Instant) -> Option<WorkerEventKind> {
        if self.0.first().is_some_and(|(opened, _)| now - *opened >= WINDOW) {
            self.0 = Vec::new();
        }
        if self.0.len() > REPORTS_PER_WINDOW || self.0.iter().any(|(_, seen)| *seen == event) {
            return None;
        }
        self.0.push((now, event.clone()));
        let enough = "more connections failed or were refused; the rest of this minute's are left out";
        Some(if self.0.len() > REPORTS_PER_WINDOW {
            WorkerEventKind::Notice { text: enough.into() }
        } else {
            event
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_and_floods_are_left_out_for_a_minute_and_a_flood_is_marked() {
        let refused =
            |port| WorkerEventKind::NetworkRefused { destination: format!("a:{port}"), reason: "r".into() };
        let (mut recent, now) = (Recent::default(), Instant::now());
        let kept: Vec<_> = (0..200).filter_map(|count| recent.admit(refused(count / 2), now)).collect();
        assert_eq!(kept[..20], (0..20).map(refused).collect::<Vec<_>>());
        assert!(matches!(kept[20..], [WorkerEventKind::Notice { .. }]));
        assert_eq!(recent.admit(refused(0), now + WINDOW), Some(refused(0)));
    }
}
