//! What sessions can reach, and how the gateway lives and dies.

mod lifecycle;
mod policies;
mod servers;
mod services;

use servers::{Names, Web};

use crate::support::{Berth, Setup};

/// An installation whose default profile has this `network`, and which asks only this name server.
fn setup(names: &Names, network: &str) -> Setup {
    Berth::setup().config(&config(names, network))
}

fn config(names: &Names, network: &str) -> String {
    format!("{}[profiles.default]\nnetwork = {network}\n", names.config())
}
