//! Commands that run and stop the daemon.

use berth_actors::{
    model::{Code, Error, Result},
    root,
    runtime::Status,
};
use clap::Args;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::retry_on_intr,
    process::{Pid, PidfdFlags, pidfd_open},
};
use serde_json::json;

use crate::{
    cli::{
        client::{Client, Retry},
        console::Console,
        exit,
        route::ActorPath,
    },
    daemon,
    places::Places,
};

const STOP_SECONDS: i64 = 60;

/// Run the daemon in the foreground
#[derive(Args)]
#[command(after_help = "Examples:
  berth serve
  BERTH_HOME=/srv/berth berth serve")]
pub struct Serve {
    /// Serve the whole machine, from /var/lib/berth, /etc/berth and /run/berth.sock
    #[arg(long)]
    system: bool,
}

impl Serve {
    pub fn run(self) -> Result<u8> {
        let places = if self.system { Places::system() } else { Places::own()? };
        daemon::serve(places).map(|()| exit::SUCCESS).map_err(|error| {
            error
                .downcast_ref::<Error>()
                .map_or(Code::Internal, |cause| cause.code)
                .error(format_args!("{error:#}"))
        })
    }
}

/// Stop the daemon, and leave sessions running
///
/// Returns once its process is gone. Turns go on, and the next daemon collects their output.
#[derive(Args)]
#[command(after_help = "Example:
  berth stop")]
pub struct Stop {}

impl Stop {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let stopped = client.has_daemon()? && stop(client).await?;
        if console.json {
            console.print(format!("{}\n", json!({ "stopped": stopped })))?;
        } else if !stopped {
            console.note("no daemon is running");
        }
        Ok(exit::SUCCESS)
    }
}

/// False if the daemon went by itself first.
async fn stop(client: &Client) -> Result<bool> {
    // Not the socket's peer, which is systemd where systemd made the socket.
    let status = match client.ask(&ActorPath::ROOT, &Status {}, Retry::Never).await {
        Err(_) if !client.has_daemon()? => return Ok(false),
        status => status?.parse()?,
    };
    let pid = status.detail["pid"].as_i64().and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
    let pid = pid.ok_or_else(|| Code::Internal.error("the daemon's status has no pid"))?;
    let process = pidfd_open(pid, PidfdFlags::empty());
    match client.ask(&ActorPath::ROOT, &root::Stop {}, Retry::Never).await {
        Err(error) if !matches!(error.code, Code::DaemonUnavailable | Code::ActorStopped) => {
            return Err(error);
        }
        _ => {}
    }
    let deadline = Timespec { tv_sec: STOP_SECONDS, tv_nsec: 0 };
    let ended =
        |process| retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&deadline)));
    match process.and_then(ended) {
        Ok(0) => Err(Code::Timeout.error(format_args!(
            "the daemon still runs after {STOP_SECONDS}s; `kill -9 {pid}` ends it and harms no session"
        ))),
        Ok(_) => Ok(true),
        Err(error) => Err(Code::Internal
            .error(format_args!("the daemon is stopping, but its process {pid} can't be watched: {error}"))),
    }
}
