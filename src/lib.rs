//! The outside world of Berth's actors, and the three programs in its one binary: the CLI, the daemon
//! and the worker.

mod api;
pub mod chaos;
pub mod chores;
pub mod cli;
pub mod compose;
pub mod config;
pub mod daemon;
mod dep_cache;
pub mod docker;
mod doctor;
#[cfg(test)]
mod fuzz;
mod gateway;
pub mod git;
pub mod layout;
pub mod link;
pub mod places;
mod previews;
pub mod socket;
mod stack_support;
mod store;
mod transfer;
pub mod tunnel;
mod wire;
pub mod worker;
pub mod workspace;
