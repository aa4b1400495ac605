//! `berth install`.

use berth_actors::{
    limits,
    model::Result,
    session::{self, SessionView},
};
use clap::Args;

use crate::cli::{client::Client, console::Console, ctrl_c::CtrlC, exit, follow, route::Session};

/// Run a session's install again, and show its log
///
/// The commands come from the workspace's berth.toml, or else from the profile. If an install is running already, this follows that one. Exits with 0 only if it works. Ctrl-C detaches and leaves it running.
#[derive(Args)]
#[command(after_help = "Example:
  berth install scratch")]
pub struct Install {
    /// An id, a unique prefix of one, or a name
    session: String,
}

impl Install {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let SessionView { id, last_seq, .. } = client.look_up(&self.session).await?;
        let ctrl_c = CtrlC::catch(console, format!("detached; `berth show {id}` shows whether it installs"))?;
        let install = session::Install { key: Some(limits::random_key()) };
        client.send(Session::from(&id).actor(), &install).await?;
        let ended = follow::install(client, console, &ctrl_c, &id, last_seq).await?;
        console.answer(&ended, |_| String::new())?;
        let worked = ended.parse()?.last_install.is_some_and(|install| install.worked());
        Ok(if worked { exit::SUCCESS } else { exit::FAILURE })
    }
}
