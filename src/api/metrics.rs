//! Prometheus metrics. Only the timings are kept here; the rest is asked of the actors at each scrape.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::State,
    response::{IntoResponse, Response},
};
use berth_actors::{
    catalog,
    enforcer::{self, Enforcer},
    model::{Code, Result, SessionState},
    pool::{ListStandbys, Pool},
    ports::Timings,
    runtime::{Actor, Addr, AddressBook},
    sessions::{self, List, Sessions},
};
use http::header;
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::Failure;

type Label = [(&'static str, &'static str); 1];

const STATES: [(&str, SessionState); 6] = [
    ("starting", SessionState::Starting),
    ("idle", SessionState::Idle),
    ("busy", SessionState::Busy),
    ("asleep", SessionState::Asleep),
    ("failed", SessionState::Failed),
    ("archived", SessionState::Archived),
];

pub struct Histograms {
    opens: Family<Label, Histogram, fn() -> Histogram>,
    stream_lag: Histogram,
}

/// From a millisecond to about a minute.
fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 17))
}

impl Default for Histograms {
    fn default() -> Self {
        Self { opens: Family::new_with_constructor(seconds), stream_lag: seconds() }
    }
}

impl Timings for Histograms {
    fn opened(&self, warm: bool, took: Duration) {
        self.opens
            .get_or_create(&[("start", if warm { "warm" } else { "cold" })])
            .observe(took.as_secs_f64());
    }

    fn stored(&self, lag: Duration) {
        self.stream_lag.observe(lag.as_secs_f64());
    }
}

fn actor<A: Actor>(book: &AddressBook, path: &str) -> Result<Addr<A>> {
    book.find(path).ok_or_else(|| Code::ActorStopped.error("the daemon is stopping"))
}

fn counters(
    label: &'static str,
    counts: impl IntoIterator<Item = (&'static str, u64)>,
) -> Family<Label, Counter> {
    let family = Family::<Label, Counter>::default();
    for (value, count) in counts {
        family.get_or_create(&[(label, value)]).inc_by(count);
    }
    family
}

pub(super) async fn scrape(
    State((book, histograms)): State<(AddressBook, Arc<Histograms>)>,
) -> Result<Response, Failure> {
    let sessions = actor::<Sessions>(&book, sessions::PATH)?.insist(List { states: Vec::new() }).await?;
    let standbys = actor::<Pool>(&book, "/pool")?.insist(ListStandbys {}).await?;
    let memory = actor::<Enforcer>(&book, "/enforcer")?.insist(enforcer::View {}).await?;

    let mut registry = Registry::with_prefix("berth");
    let by_state = Family::<Label, Gauge>::default();
    for (name, state) in STATES {
        by_state
            .get_or_create(&[("state", name)])
            .set(sessions.iter().filter(|session| session.state == state).count() as i64);
    }
    registry.register("sessions", "Sessions by state", by_state);
    registry.register("standbys", "Standbys in the warm pool", ConstGauge::new(standbys.len() as i64));
    registry.register(
        "open_duration_seconds",
        "From a request for a session until it is ready",
        histograms.opens.clone(),
    );
    registry.register(
        "stream_lag_seconds",
        "From an agent's event until it is stored",
        histograms.stream_lag.clone(),
    );
    let restarts = catalog::all().into_iter().map(|actor| (actor.kind, book.restarts(actor.kind)));
    registry.register("actor_restarts", "Restarts of failed actors, by kind", counters("kind", restarts));
    let enforcer::Reclaimed { standbys, agents, stacks } = memory.reclaimed;
    let reclaims = counters("tier", [("standby", standbys), ("agent", agents), ("stack", stacks)]);
    registry.register("reclaims", "What was stopped to free memory, by tier", reclaims);
    if let Some(usage) = memory.usage {
        registry.register(
            "memory_used_bytes",
            "Memory in use, as the enforcer counts it",
            ConstGauge::new(usage.used as i64),
        );
        registry.register(
            "memory_line_bytes",
            "The use above which memory is reclaimed",
            ConstGauge::new(usage.line as i64),
        );
    }

    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).map_err(|error| Code::Internal.error(error))?;
    Ok(([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response())
}
