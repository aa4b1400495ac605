//! `berth shell`.

use berth_actors::model::Result;
use clap::Args;

use super::exec::Surroundings;
use crate::cli::{
    client::Client,
    console::Console,
    route::Session,
    terminal::{self, DetachKeys, Kind},
};

/// Open a terminal in a session's container, or join the one that is running
///
/// Wakes the session if it sleeps. Ctrl-P Ctrl-Q detaches and leaves the terminal running, as does a lost
/// connection. The exit code is the shell's.
#[derive(Args)]
#[command(after_help = "Examples:
  berth shell scratch
  berth shell scratch --name server -- npm run dev")]
pub struct Shell {
    /// Which of the session's terminals
    #[arg(short, long, default_value = "main", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,
    /// The keys that detach, such as ctrl-a,d
    #[arg(long, value_name = "KEYS", default_value = "ctrl-p,ctrl-q")]
    detach_keys: DetachKeys,
    #[command(flatten)]
    surroundings: Surroundings,
    /// An id, a unique prefix of one, or a name
    session: String,
    /// A program to run in place of a shell
    #[arg(last = true)]
    command: Vec<String>,
}

impl Shell {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let session = Session::from(&client.look_up(&self.session).await?.id);
        let kind = Kind::Shell { name: self.name, keys: self.detach_keys };
        terminal::attach(client, console, &session, kind, self.surroundings.around(self.command)).await
    }
}
