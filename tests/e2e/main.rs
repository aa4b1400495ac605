//! End-to-end tests: the built binary against a real Docker engine. Each test has an installation of its own.

pub mod support;

mod agents;
mod api;
mod bad_input;
mod bounds;
mod chaos;
mod commands;
mod compose_files;
mod containers;
#[cfg(debug_assertions)]
mod contract;
mod copying;
mod database;
mod deaths;
mod doctor;
mod first_run;
mod install;
mod leases;
mod limits;
mod memory;
mod network;
mod outages;
mod output;
mod pool;
mod previews;
mod pulls;
mod releases;
mod repos;
mod residents;
mod restarts;
mod service;
mod sessions;
mod stacks;
mod streams;
mod supervision;
mod terminal;
mod upgrades;
mod watch;
mod watching;
mod work;
