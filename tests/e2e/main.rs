//! End-to-end tests: the built binary against a real Docker engine. Each test has an installation of its own.

mod database;
mod deaths;
mod outages;
mod repos;
mod residents;
mod restarts;
pub mod support;
mod upgrades;

mod bad_input;
mod commands;
mod containers;
mod first_run;
mod leases;
mod output;
mod pulls;
mod sessions;
mod streams;
mod supervision;
