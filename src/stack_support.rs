//! What runs in the containers that Berth adds to a stack: its relay, and the holder of each pin.

use std::{
    fmt,
    fs::{self, Metadata},
    num::ParseIntError,
    os::unix::fs::MetadataExt,
    process::ExitCode,
    str::FromStr,
};

use anyhow::{Context, ensure};
use berth_actors::network::Network;
use serde::{Deserialize, Serialize};
use tokio::task::{LocalSet, spawn_local};

use crate::{
    gateway::relay::{self, Report},
    layout::inside,
    tunnel,
    worker::listener::{self, Listener},
};

pub const HELD_AT: &str = inside::WORKSPACE;
/// What a holder prints if it has the right directory.
pub const HELD: &str = "held";

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Lead services to the gateway, and previews to services
    Relay(relay::Args),
    /// Keep a directory mounted, if it is this one
    Hold { inode: Inode },
}

/// One file of one file system, wherever that is mounted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Inode {
    device: u64,
    number: u64,
}

impl Inode {
    pub fn of(file: &Metadata) -> Self {
        Self { device: file.dev(), number: file.ino() }
    }
}

impl fmt::Display for Inode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.device, self.number)
    }
}

impl FromStr for Inode {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (device, number) = text.split_once(':').unwrap_or_default();
        Ok(Self { device: device.parse()?, number: number.parse()? })
    }
}

fn command_line(name: &str, arguments: impl IntoIterator<Item = String>) -> Vec<String> {
    [inside::BINARY, "stack-support", name].map(String::from).into_iter().chain(arguments).collect()
}

pub fn relay_command(network: &Network, profile: &str) -> Vec<String> {
    command_line("relay", relay::options_for_stack(network, profile))
}

pub fn hold_command(inode: Inode) -> Vec<String> {
    command_line("hold", [inode.to_string()])
}

pub fn run(command: Command) -> ExitCode {
    let Err(error) = match command {
        Command::Relay(args) => serve(args),
        Command::Hold { inode } => hold(inode),
    };
    eprintln!("berth stack-support: {error:#}");
    ExitCode::FAILURE
}

fn hold(expected: Inode) -> anyhow::Result<std::convert::Infallible> {
    ensure!(Inode::of(&fs::metadata(HELD_AT)?) == expected, "this is not the directory that was checked");
    println!("{HELD}");
    loop {
        std::thread::park();
    }
}

fn serve(args: relay::Args) -> anyhow::Result<std::convert::Infallible> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let report = |report: Report| match report {
            Report::Refused { destination, reason } => eprintln!("refused {destination}: {reason}"),
            Report::Problem(problem) => eprintln!("{problem}"),
        };
        relay::start(args, report).await.context("can't offer the proxy")?;
        let listener = Listener::bind(inside::RUN.as_ref()).context("can't listen")?;
        loop {
            let connection = listener.accept().await;
            if listener::is_from_outside(&connection) {
                spawn_local(tunnel::serve(connection));
            }
        }
    })
}
