//! The commands, a group to a file. Each `run` gives the code to exit with.

pub mod actors;
pub mod chaos;
pub mod cp;
pub mod daemon;
pub mod disk;
pub mod doctor;
pub mod events;
pub mod exec;
pub mod install;
pub mod manual;
pub mod open;
pub mod preview;
pub mod services;
pub mod sessions;
pub mod shell;
pub mod trace;
pub mod turns;
pub mod views;
pub mod work;
