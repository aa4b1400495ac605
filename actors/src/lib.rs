//! Every decision Berth makes: the actors, their messages and state machines, and the supervisor.
//! The outside world is reached only through the traits in [`ports`].

#[cfg(panic = "abort")]
compile_error!("Berth restarts an actor that panics, so it must be built with panic = \"unwind\"");

pub mod api;
pub mod catalog;
pub mod chore;
mod clock;
pub mod container;
pub mod disk;
pub mod enforcer;
pub mod engine;
pub mod gateway;
pub mod lease;
pub mod lifecycle;
pub mod limits;
pub mod model;
pub mod network;
pub mod pool;
pub mod ports;
pub mod previews;
pub mod protocol;
pub mod repos;
pub mod root;
pub mod runtime;
pub mod session;
pub mod sessions;
pub mod settings;
#[cfg(test)]
mod simulation;
pub mod size;
pub mod stack;
pub mod store;
pub mod stream;
pub mod suggest;
pub mod turns;
pub mod viewer;
mod world;
