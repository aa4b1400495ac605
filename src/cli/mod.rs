//! The command line. Its verbs are sugar over the messages that `berth send` sends.

mod activity;
mod client;
mod commands;
mod completion;
mod console;
mod ctrl_c;
mod exit;
mod feed;
mod follow;
mod input;
mod launch;
mod lines;
mod misuse;
mod progress;
mod reach;
mod repo;
mod route;
mod table;
mod terminal;
mod text;
mod top;
mod transcript;

use std::{env, process::ExitCode};

use berth_actors::model::{Code, Result};
use clap::{Parser, Subcommand};

use self::{
    client::Client,
    commands::{actors, daemon, events, exec, manual, open, sessions, turns, views, work},
    console::Console,
};
use crate::{chores, worker};

const AFTER_HELP: &str = "\
Examples:
  berth run --agent shell 'uname -a | tee hello.txt'
  berth ls

SESSION is a session's id, a unique prefix of the id, or its name.

run, prompt, exec and shell exit with the code of the turn or the command, and with 125 if Berth itself fails. \
Other commands exit with 1 on failure and 2 on misuse.

BERTH_HOME names a directory for the state, the control socket and config.toml, in place of the XDG ones. \
DOCKER_HOST names Docker's socket.";

/// Runs coding agents in Docker containers on your own server
#[derive(Parser)]
#[command(name = "berth", bin_name = "berth", version, after_help = AFTER_HELP, max_term_width = 100)]
struct Cli {
    /// Print results and errors as JSON
    #[arg(long, global = true, display_order = 100, overrides_with = "json")]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Request(Request),
    Serve(daemon::Serve),
    Completions(manual::Completions),
    Openapi(manual::Openapi),
    /// Print the manual page
    #[command(hide = true)]
    Man,
    /// Run the program that Berth mounts into each container
    #[command(hide = true)]
    Worker(worker::Args),
    /// Run the proxy through which sessions reach the network
    #[command(hide = true)]
    Gateway(crate::gateway::Args),
    /// Join stdin and stdout to a port, inside a service's container
    #[command(hide = true)]
    Tunnel(crate::tunnel::stdio::Args),
    /// Work on the files of a session, inside a container
    #[command(hide = true)]
    Chore(chores::Args),
    /// Run one of the containers that Berth adds to a stack
    #[command(hide = true, subcommand)]
    StackSupport(crate::stack_support::Command),
    /// Run a container's end of `berth cp`
    #[command(hide = true, subcommand)]
    Transfer(crate::transfer::End),
}

// The commands that talk to a daemon.
#[derive(Subcommand)]
enum Request {
    Run(open::Run),
    New(open::New),
    Prompt(turns::Prompt),
    Wait(turns::Wait),
    Interrupt(turns::Interrupt),
    Answer(turns::Answer),
    Events(events::Events),
    Exec(exec::Exec),
    Install(commands::install::Install),
    Shell(commands::shell::Shell),
    Cp(commands::cp::Cp),
    Ls(views::Ls),
    Show(views::Show),
    Preview(commands::preview::Preview),
    Services(commands::services::Services),
    Diff(work::Diff),
    Export(work::Export),
    Push(work::Push),
    Sleep(sessions::Sleep),
    Restart(sessions::Restart),
    Pin(sessions::Pin),
    Unpin(sessions::Unpin),
    Archive(sessions::Archive),
    Unarchive(sessions::Unarchive),
    Rm(sessions::Rm),
    Df(commands::disk::Df),
    Prune(commands::disk::Prune),
    Tree(actors::Tree),
    Top(top::Top),
    Trace(commands::trace::Trace),
    Send(actors::Send),
    Messages(actors::Messages),
    Chaos(commands::chaos::Chaos),
    Doctor(commands::doctor::Doctor),
    Stop(daemon::Stop),
}

impl Request {
    async fn run(self, console: Console) -> Result<u8> {
        let client = &Client::new(console)?;
        match self {
            Self::Run(command) => command.run(client, console).await,
            Self::New(command) => command.run(client, console).await,
            Self::Prompt(command) => command.run(client, console).await,
            Self::Wait(command) => command.run(client, console).await,
            Self::Interrupt(command) => command.run(client, console).await,
            Self::Events(command) => command.run(client, console).await,
            Self::Install(command) => command.run(client, console).await,
            Self::Exec(command) => command.run(client, console).await,
            Self::Shell(command) => command.run(client, console).await,
            Self::Cp(command) => command.run(client, console).await,
            Self::Ls(command) => command.run(client, console).await,
            Self::Show(command) => command.run(client, console).await,
            Self::Answer(command) => command.run(client, console).await,
            Self::Preview(command) => command.run(client, console).await,
            Self::Services(command) => command.run(client, console).await,
            Self::Diff(command) => command.run(client, console).await,
            Self::Export(command) => command.run(client, console).await,
            Self::Push(command) => command.run(client, console).await,
            Self::Archive(command) => command.run(client, console).await,
            Self::Unarchive(command) => command.run(client, console).await,
            Self::Sleep(command) => command.run(client, console).await,
            Self::Restart(command) => command.run(client, console).await,
            Self::Pin(command) => command.run(client, console).await,
            Self::Unpin(command) => command.run(client, console).await,
            Self::Rm(command) => command.run(client, console).await,
            Self::Df(command) => command.run(client, console).await,
            Self::Prune(command) => command.run(client, console).await,
            Self::Tree(command) => command.run(client, console).await,
            Self::Top(command) => command.run(client, console).await,
            Self::Trace(command) => command.run(client, console).await,
            Self::Send(command) => command.run(client, console).await,
            Self::Messages(command) => command.run(client, console).await,
            Self::Chaos(command) => command.run(client, console).await,
            Self::Doctor(command) => command.run(client, console).await,
            Self::Stop(command) => command.run(client, console).await,
        }
    }
}

pub fn main() -> ExitCode {
    completion::serve_if_asked();
    let arguments: Vec<_> = env::args_os().collect();
    let Cli { json, command } = match Cli::try_parse_from(&arguments) {
        Ok(cli) => cli,
        Err(error) => return misuse::report(&error, &arguments).into(),
    };
    let console = Console { json };
    let result = match command {
        Command::Gateway(args) => return crate::gateway::run(args),
        Command::Tunnel(args) => return crate::tunnel::stdio::run(args),
        Command::Worker(args) => return worker::run(args),
        Command::StackSupport(command) => return crate::stack_support::run(command),
        Command::Chore(args) => return chores::run(args),
        Command::Transfer(end) => return crate::transfer::run(end),
        Command::Request(request) => block_on(request.run(console)),
        Command::Serve(command) => command.run(),
        Command::Completions(command) => command.run(console),
        Command::Openapi(command) => command.run(console),
        Command::Man => manual::man(console),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        console.error(&error);
        exit::of_own_failure(misuse::subcommand(&arguments), exit::FAILURE)
    }))
}

fn block_on(work: impl Future<Output = Result<u8>>) -> Result<u8> {
    let runtime = runtime()?;
    let result = runtime.block_on(work);
    // A write to a stalled reader may still hold one of its threads.
    runtime.shutdown_background();
    result
}

fn runtime() -> Result<tokio::runtime::Runtime> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(|error| Code::Internal.error(format_args!("can't set up for I/O: {error}")))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_has_a_summary_and_an_example() {
        Cli::command().debug_assert();
        for command in Cli::command().get_subcommands().filter(|command| !command.is_hide_set()) {
            let name = command.get_name();
            let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(command.get_about().is_some() && examples.contains(&format!("berth {name}")), "{name}");
        }
    }

    #[test]
    fn json_goes_anywhere_but_inside_a_command_to_execute() {
        let json = |line: &str| Cli::try_parse_from(line.split(' ')).unwrap().json;
        assert!(json("berth --json ls") && json("berth ls --json") && json("berth --json show s --json"));
        assert!(!json("berth exec s -- tool --json") && !json("berth exec s tool --json"));
    }
}
