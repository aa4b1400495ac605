//! `berth exec`.

use std::env;

use berth_actors::{model::Result, protocol::ExecCommand};
use clap::Args;

use crate::{
    cli::{client::Client, console::Console, exit, route::Session, terminal},
    link,
};

/// Run a command in a session's container
///
/// Wakes the session if it sleeps. Stdin, output, signals and the exit code pass through unchanged.
#[derive(Args)]
#[command(after_help = "Examples:
  berth exec scratch -- git status
  berth exec scratch -w src -e CI=1 -- sh -c 'ls | wc -l'")]
pub struct Exec {
    /// Run it on a terminal, which merges stderr into stdout
    #[arg(short, long)]
    tty: bool,
    /// Accepted as Docker's is; stdin always passes through
    #[arg(short, long, hide = true)]
    interactive: bool,
    #[command(flatten)]
    surroundings: Surroundings,
    /// An id, a unique prefix of one, or a name
    session: String,
    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

#[derive(Args)]
pub struct Surroundings {
    /// The directory to run in, relative to /workspace
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Set a variable; NAME alone passes on its value from here
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
}

impl Surroundings {
    pub fn around(self, argv: Vec<String>) -> ExecCommand {
        ExecCommand { argv, env: self.env.into_iter().collect(), workdir: self.workdir }
    }
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some(("", _)) => Err("the name is empty"),
        Some((name, value)) => Ok((name.into(), value.into())),
        None => {
            env::var(text).map(|value| (text.into(), value)).or(Err("it is not set here, so give a value"))
        }
    }
}

impl Exec {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let (session, command) = (Session::parse(&self.session)?, self.surroundings.around(self.command));
        if self.tty {
            return terminal::attach(client, console, &session, terminal::Kind::Command, command).await;
        }
        let connection = client.exec_connection(&session).await?;
        Ok(u8::try_from(link::attach(connection, command).await?).unwrap_or(exit::FAILURE))
    }
}
