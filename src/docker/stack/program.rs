//! Finding and running Docker Compose.
//!
//! Its output goes to a file that is locked, and a lock belongs to all who have that file open. So it is
//! held until Compose is gone, even if the daemon that started it was killed.

use std::{
    env,
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    process::Stdio,
    time::Duration,
};

use berth_actors::model::{Code, Result};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use tokio::{
    io::AsyncWriteExt,
    process::Command,
    time::{Instant, sleep, timeout},
};

use super::DockerStack;
use crate::{
    compose,
    docker::{blueprint::unwritable, client, errors::one_line},
};

const CANDIDATES: [&[&str]; 2] = [&["docker", "compose"], &["docker-compose"]];
/// What Compose needs to find its plugins and the user's registry logins.
const PASSED_ON: [&str; 3] = ["PATH", "HOME", "DOCKER_CONFIG"];
const VERSION_WITHIN: Duration = Duration::from_secs(60);
/// Long enough to build.
const RUN_WITHIN: Duration = Duration::from_secs(30 * 60);
/// How long a Compose that outlived its daemon gets to finish by itself.
const LEFTOVER_GRACE: Duration = Duration::from_secs(10);
const LOCK_INTERVAL: Duration = Duration::from_millis(25);
const TRIM_INTERVAL: Duration = Duration::from_secs(1);
const LOG_BYTES: u64 = 1 << 20;
const LAST_BYTES: u64 = 4096;

pub struct Compose(&'static [&'static str]);

/// The right to start and stop the stack's services.
pub struct Lock {
    log: File,
    /// Names the process group of the Compose that holds the lock, if one does.
    holder: PathBuf,
}

impl Lock {
    /// Keeps it held for as long as the result lives.
    pub fn share(&self) -> Result<File> {
        self.log.try_clone().map_err(|error| Code::Internal.error(error))
    }
}

/// Kills Compose and the plugins that it runs.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = self.0.map(|group| kill_process_group(group, Signal::KILL));
    }
}

impl DockerStack {
    pub(super) async fn lock(&self) -> Result<Lock> {
        self.make_directory().await?;
        let (path, holder) = (self.path("compose.log"), self.path("compose.pid"));
        let failed = |error| unwritable(&path, error);
        let log =
            File::options().create(true).read(true).append(true).mode(0o600).open(&path).map_err(failed)?;
        let since = Instant::now();
        loop {
            match log.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(failed(error)),
                Err(TryLockError::WouldBlock) if since.elapsed() > 3 * LEFTOVER_GRACE => {
                    return Err(Code::Timeout.error("an earlier run of Docker Compose does not end"));
                }
                Err(TryLockError::WouldBlock) if since.elapsed() > LEFTOVER_GRACE => {
                    drop(Group(
                        fs::read_to_string(&holder).ok().and_then(|id| Pid::from_raw(id.parse().ok()?)),
                    ));
                }
                Err(TryLockError::WouldBlock) => {}
            }
            sleep(LOCK_INTERVAL).await;
        }
        let _ = fs::remove_file(&holder);
        Ok(Lock { log, holder })
    }
}

impl Compose {
    pub async fn find() -> Result<Self> {
        let mut problem = "Docker Compose is not installed".to_owned();
        for compose in CANDIDATES.map(Self) {
            let mut command = compose.command()?;
            let asked = timeout(VERSION_WITHIN, command.args(["version", "--short"]).output()).await;
            let Ok(Ok(output)) = asked else { continue };
            let version = one_line(&String::from_utf8_lossy(&output.stdout));
            match output.status.success() {
                true if version.starts_with("1.") => problem = format!("docker-compose {version} is too old"),
                true => return Ok(compose),
                false => {}
            }
        }
        Err(Code::InvalidConfig.error(format_args!(
            "{problem}: install version 2 or later, as `docker compose` or as `docker-compose` on the daemon's PATH"
        )))
    }

    pub fn name(&self) -> String {
        self.0.join(" ")
    }

    fn command(&self) -> Result<Command> {
        let mut command = Command::new(self.0[0]);
        command.args(&self.0[1..]).env_clear().current_dir("/").stdin(Stdio::null()).kill_on_drop(true);
        command.envs(PASSED_ON.into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
        command.env("DOCKER_HOST", client::host()?).env("COMPOSE_PROGRESS", "quiet");
        Ok(command)
    }

    /// Dropping it kills Compose.
    pub async fn run(&self, stack: &DockerStack, lock: &Lock, verb: &[&str], model: &Value) -> Result<()> {
        let project = compose::encode(model);
        let mut command = self.command()?;
        command.args(["--ansi=never", "--project-name", &stack.project(), "--file=-", "--project-directory"]);
        command.arg(stack.path("project")).args(verb);
        let run = async {
            lock.log.set_len(0)?;
            command.stdin(Stdio::piped()).stdout(lock.log.try_clone()?).stderr(lock.log.try_clone()?);
            let mut child = command.process_group(0).spawn()?;
            let id = child.id().expect("it was not waited for");
            let mut group = Group(Pid::from_raw(id.cast_signed()));
            // It does nothing until it has its input, so it never works without this note.
            fs::write(&lock.holder, id.to_string())?;
            // If it reads no input, its last words say why.
            let _ = child.stdin.take().expect("stdin is piped").write_all(&project).await;
            let status = loop {
                match timeout(TRIM_INTERVAL, child.wait()).await {
                    Ok(status) => break status?,
                    // A build prints as much as it likes.
                    Err(_) if lock.log.metadata()?.len() > LOG_BYTES => lock.log.set_len(0)?,
                    Err(_) => {}
                }
            };
            group.0 = None;
            fs::remove_file(&lock.holder)?;
            if status.success() { Ok(None) } else { last_words(&lock.log).map(|said| Some((status, said))) }
        };
        let problem = match timeout(RUN_WITHIN, run).await {
            Ok(Ok(None)) => return Ok(()),
            Ok(Ok(Some((status, said)))) if said.is_empty() => format!("Docker Compose ended with {status}"),
            Ok(Ok(Some((_, said)))) => said.replace(&format!("{}-", stack.project()), ""),
            Ok(Err(error)) => format!("can't run Docker Compose: {error}"),
            Err(_) => format!("Docker Compose did not end in {}", humantime::format_duration(RUN_WITHIN)),
        };
        Err(Code::ContainerRefused.error(problem))
    }
}

fn last_words(mut log: &File) -> io::Result<String> {
    let mut bytes = Vec::new();
    log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(LAST_BYTES)))?;
    log.take(LAST_BYTES).read_to_end(&mut bytes)?;
    Ok(one_line(String::from_utf8_lossy(&bytes).trim().lines().last().unwrap_or_default()))
}
