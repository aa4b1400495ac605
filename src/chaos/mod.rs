//! Puts the promise to the test, on a scratch daemon with real containers.
//!
//! Simulated users work ([`user`]) while faults land ([`faults`]), or while the daemon dies at each of its
//! writes and effects in turn ([`sweep`]). What a client, Docker and the disk then show goes to [`check`].

mod api;
mod campaign;
mod check;
mod connections;
pub(crate) mod crash;
mod faults;
mod pace;
pub mod proxy;
mod report;
mod rig;
mod script;
mod snapshot;
mod survey;
pub mod sweep;
mod trial;
mod user;
mod visit;

pub use campaign::{Plan, run};
pub use check::{Property, Violation};
pub use report::{Recoveries, Report, Resources};
pub use script::SCRIPTED_AGENT;
pub use snapshot::snapshot;
