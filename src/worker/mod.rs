//! The program in each container.

use std::{path::PathBuf, process::ExitCode};

use crate::layout::inside;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The build to report
    #[arg(long)]
    build: String,
    /// A path that must belong to the worker's user
    #[arg(long)]
    owned: Vec<PathBuf>,
}

/// A container's whole argv. The worker exits before it listens unless its user owns each of `owned`.
pub fn command_line(build: &str, owned: &[PathBuf]) -> Vec<String> {
    let mut argv = vec![inside::BINARY.into(), "worker".into(), format!("--build={build}")];
    argv.extend(owned.iter().map(|path| format!("--owned={}", path.display())));
    argv
}

pub fn run(args: Args) -> ExitCode {
    eprintln!("berth worker: build {} can't serve {:?} yet", args.build, args.owned);
    ExitCode::FAILURE
}
