//! Starts a daemon in the background, for a user who has none.

use std::{
    env,
    fs::{self, DirBuilder, File},
    io::{self, Read, Seek, SeekFrom},
    os::{
        fd::{BorrowedFd, RawFd},
        unix::fs::{DirBuilderExt, OpenOptionsExt},
    },
    process::{ExitStatus, Stdio},
    time::Duration,
};

use berth_actors::{
    model::{Code, Error, Result},
    root::Ping,
};
use rustix::io::FdFlags;
use tokio::{
    process::{Child, Command},
    time::{Instant, sleep, timeout_at},
};

use super::{
    client::{Client, Retry},
    console::Console,
    route::ActorPath,
};
use crate::{config, docker, places::Places};

const DEADLINE: Duration = Duration::from_secs(60);
/// What systemd tells a service. If the CLI runs in one, none of it is meant for the daemon.
const SERVICE_VARIABLES: [&str; 6] =
    ["LISTEN_FDS", "LISTEN_PID", "NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "JOURNAL_STREAM"];

pub async fn ensure_daemon(client: &Client, console: Console) -> Result<()> {
    if client.has_daemon()? {
        return Ok(());
    }
    let places = Places::own()?;
    // A daemon would keep a bad environment long after the user had put it right.
    config::load(&places.config)?;
    docker::check().await?;

    let log_path = places.log();
    let log_path = log_path.display();
    let failed = |error: io::Error| {
        Code::DaemonUnavailable.error(format_args!(
            "can't start a daemon in {}: {error}; set BERTH_HOME to a directory that you can write to",
            places.state.display()
        ))
    };
    // Racing starts take turns, and all but the first find a daemon.
    let mut log = open_log(&places).map_err(failed)?;
    log.lock().map_err(failed)?;
    let deadline = Instant::now() + DEADLINE;
    while !client.has_daemon()? {
        log.seek(SeekFrom::End(0)).map_err(failed)?;
        let mut daemon = spawn(&places).map_err(failed)?;
        let status = tokio::select! {
            status = daemon.wait() => status.map_err(failed)?,
            answered = timeout_at(deadline, first_answer(client)) => {
                answered.map_err(|_| {
                    Code::Timeout.error(format_args!("the daemon is not ready after {DEADLINE:?}; see {log_path}"))
                })?;
                if !console.json {
                    console.note(format_args!("started a daemon, which `berth stop` stops; its log is {log_path}"));
                }
                break;
            }
        };
        let mut written = Vec::new();
        log.read_to_end(&mut written).map_err(failed)?;
        let error = last_words(&String::from_utf8_lossy(&written), status, &log_path);
        // The other daemon is not listening, so it is on its way either up or down.
        if error.code != Code::DaemonRunning || Instant::now() > deadline {
            return Err(error);
        }
        sleep(Duration::from_millis(250)).await;
    }
    Ok(())
}

async fn first_answer(client: &Client) {
    while client.ask(&ActorPath::ROOT, &Ping {}, Retry::Never).await.is_err() {
        sleep(Duration::from_millis(2)).await;
    }
}

fn open_log(places: &Places) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(&places.state)?;
    File::options().read(true).append(true).create(true).mode(0o600).open(places.log())
}

fn spawn(places: &Places) -> io::Result<Child> {
    // Opened again, or the daemon would share the lock.
    let log = open_log(places)?;
    let mut command = Command::new(env::current_exe()?);
    command.args(["serve", "--json"]).current_dir("/");
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    if env::var_os("BERTH_HOME").is_some_and(|home| !home.is_empty()) {
        // It may be relative.
        command.env("BERTH_HOME", &places.state);
    }
    for name in SERVICE_VARIABLES {
        command.env_remove(name);
    }
    let names = fs::read_dir("/proc/self/fd")?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let inherited: Vec<RawFd> = names.filter_map(|name| name.parse().ok()).filter(|&fd| fd > 2).collect();
    #[allow(unsafe_code)]
    // SAFETY: the closure makes only async-signal-safe system calls and allocates nothing. The forked child
    // has one thread, and a descriptor that was closed before the fork only makes `fcntl` fail.
    unsafe {
        command.pre_exec(move || {
            // Whoever gave the CLI a pipe or a lock would otherwise wait for the daemon to let go of it.
            for &fd in &inherited {
                let _ = rustix::io::fcntl_setfd(BorrowedFd::borrow_raw(fd), FdFlags::CLOEXEC);
            }
            rustix::process::setsid()?;
            Ok(())
        });
    }
    command.spawn()
}

fn last_words(written: &str, status: ExitStatus, log: &impl std::fmt::Display) -> Error {
    written.lines().rev().find_map(|line| serde_json::from_str(line).ok()).unwrap_or_else(|| {
        let words = written.trim_end().lines().last().unwrap_or("it wrote nothing");
        Code::DaemonUnavailable
            .error(format_args!("the daemon ended as it started ({status}): {words}; see {log}"))
    })
}
