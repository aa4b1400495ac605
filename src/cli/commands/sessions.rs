//! Commands that take a session's container away, or keep it.

use berth_actors::{
    lease::ReleaseReport,
    model::{Ownership, Result},
    runtime::Public,
    session,
};
use clap::Args;
use futures_util::{StreamExt, stream};

use crate::cli::{
    client::{Client, Retry},
    console::Console,
    exit,
    route::Session,
    text,
};

const AT_ONCE: usize = 8;

#[derive(Args)]
struct Targets {
    /// Ids, unique prefixes of them, or names
    #[arg(required = true, value_name = "SESSION")]
    sessions: Vec<String>,
}

impl Targets {
    /// Reports on each in order, a line each. A refusal for one doesn't keep the message from the others.
    async fn send<M: Public>(
        mut self,
        (client, console): (&Client, Console),
        message: M,
        retry: Retry,
        readable: impl Fn(M::Reply) -> String,
    ) -> Result<u8> {
        self.sessions.dedup();
        let ask =
            async |selector: &String| client.ask(Session::parse(selector)?.actor(), &message, retry).await;
        let mut answers = stream::iter(&self.sessions).map(ask).buffered(AT_ONCE);
        let mut last_error = None;
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(answer) => console.answer(&answer, &readable)?,
                Err(error) if last_error.as_ref() == Some(&error) => {}
                Err(error) => console.error(last_error.insert(error)),
            }
        }
        Ok(last_error.map_or(exit::SUCCESS, |_| exit::FAILURE))
    }
}

fn state(session: session::SessionView) -> String {
    format!("{} is {}\n", session.id, text::word(session.state))
}

/// Remove a session's container, and keep its files, home and transcript
///
/// The next prompt or command wakes it. A busy session refuses.
#[derive(Args)]
#[command(after_help = "Example:
  berth sleep scratch")]
pub struct Sleep {
    #[command(flatten)]
    targets: Targets,
}

impl Sleep {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        self.targets.send((client, console), session::Sleep {}, Retry::ForAMinute, state).await
    }
}

/// Replace a session's container, interrupting any turn, and clear a failure
///
/// If that brings an install, the session is busy until it ends.
#[derive(Args)]
#[command(after_help = "Example:
  berth restart scratch")]
pub struct Restart {
    #[command(flatten)]
    targets: Targets,
}

impl Restart {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        self.targets.send((client, console), session::Restart {}, Retry::IfUnseen, state).await
    }
}

/// Keep a session awake, whatever memory or idle time calls for
///
/// It wakes now, starts when the daemon does, and is restarted after a crash. max_pinned in the config caps the pins.
#[derive(Args)]
#[command(after_help = "Example:
  berth pin scratch")]
pub struct Pin {
    #[command(flatten)]
    targets: Targets,
}

impl Pin {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let said = |session: session::SessionView| format!("{} is pinned\n", session.id);
        self.targets.send((client, console), session::Pin {}, Retry::ForAMinute, said).await
    }
}

/// Let a pinned session be reclaimed again
#[derive(Args)]
#[command(after_help = "Example:
  berth unpin scratch")]
pub struct Unpin {
    #[command(flatten)]
    targets: Targets,
}

impl Unpin {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let said = |session: session::SessionView| format!("{} is not pinned\n", session.id);
        self.targets.send((client, console), session::Unpin {}, Retry::ForAMinute, said).await
    }
}

/// Pack a session's workspace and home into one file, and free the directories
///
/// The transcript stays. A directory given with --dir is left as it is. A busy session refuses.
#[derive(Args)]
#[command(after_help = "Example:
  berth archive scratch")]
pub struct Archive {
    #[command(flatten)]
    targets: Targets,
}

impl Archive {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let said = |report: ReleaseReport| format!("{} is archived\n", report.lease_id);
        self.targets.send((client, console), session::Archive {}, Retry::ForAMinute, said).await
    }
}

/// Bring back an archived session's files
#[derive(Args)]
#[command(after_help = "Example:
  berth unarchive scratch")]
pub struct Unarchive {
    #[command(flatten)]
    targets: Targets,
}

impl Unarchive {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        self.targets.send((client, console), session::Unarchive {}, Retry::ForAMinute, state).await
    }
}

/// Delete sessions for good
///
/// Work that was never exported or pushed is refused. A directory given with --dir is left as it is. With --json, prints one report a line.
#[derive(Args)]
#[command(after_help = "Examples:
  berth rm scratch
  berth rm --discard frontend backend")]
pub struct Rm {
    #[command(flatten)]
    targets: Targets,
    /// Go ahead even if a session is busy or holds unsaved work
    #[arg(long)]
    discard: bool,
}

impl Rm {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let remove = session::Remove { discard: self.discard };
        let removed = self.targets.send((client, console), remove, Retry::IfUnseen, |report| {
            let kept =
                if report.ownership == Ownership::Borrowed { "; its directory is left as it is" } else { "" };
            format!("{} is removed{kept}\n", report.lease_id)
        });
        removed.await
    }
}
