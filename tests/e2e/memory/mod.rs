//! The memory budget, on containers that really hold memory.

mod pins;
mod races;
mod reclaiming;
mod tiers;

use crate::support::*;

const MIB: u64 = 1 << 20;
/// With no gateway, whose memory would count too.
const OFFLINE: &str = "[profiles.default]\nnetwork = 'none'\n";

/// A script that leaves the container holding this much, in a tmpfs.
fn hold(mib: u64) -> String {
    format!("head -c {mib}m /dev/zero >/dev/shm/ballast")
}

/// The enforcer's view, once it has done all that a new sample calls for.
#[track_caller]
fn sample(berth: &Berth) -> Value {
    berth.send("/enforcer", "sample", json!({}))
}

/// The same, after a change of budget.
#[track_caller]
fn set_budget(berth: &Berth, mib: u64) -> Value {
    berth.send("/enforcer", "budget", json!({"size": format!("{mib}m")}))
}

#[track_caller]
fn reasons_for_sleep(session: &Session) -> Vec<String> {
    session.transcript().of_type("asleep").iter().map(|event| string(&event["reason"])).collect()
}
