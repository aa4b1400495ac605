//! Runs the operator's commands on the host.

use std::{
    collections::VecDeque,
    io,
    process::Stdio,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use async_trait::async_trait;
use berth_actors::{
    model::{Code, Result},
    ports::Hooks,
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use rustix::process::{Pid, Signal};
use tokio::{io::AsyncReadExt, net::unix::pipe, process::Command};

const DEADLINE: Duration = Duration::from_secs(300);
const KEPT_BYTES: usize = 1024;
/// These would let a command speak to systemd as the daemon.
const WITHHELD: [&str; 3] = ["NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"];

/// More than can be awaited at once, as each session awaits one at a time.
const REMEMBERED_RUNS: usize = 2 * berth_actors::limits::LIVE_SESSIONS;

type Run = Shared<BoxFuture<'static, Result<String>>>;

#[derive(Default)]
pub(super) struct ShellHooks(Mutex<VecDeque<(String, Run)>>);

#[async_trait]
impl Hooks for ShellHooks {
    async fn run(
        &self,
        occasion: String,
        command: String,
        env: Vec<(&'static str, String)>,
    ) -> Result<String> {
        let run = {
            let mut runs = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            let earlier = runs.iter().find(|(known, _)| *known == occasion).map(|(_, run)| run.clone());
            earlier.unwrap_or_else(|| {
                let task = tokio::spawn(async move { run(&command, &env).await });
                let run =
                    async { task.await? }.map(|said| said.map_err(|error| Code::InvalidConfig.error(error)));
                runs.truncate(REMEMBERED_RUNS);
                runs.push_front_mut((occasion, run.boxed().shared())).1.clone()
            })
        };
        run.await
    }
}

async fn run(script: &str, env: &[(&str, String)]) -> io::Result<String> {
    let (reader, writer) = io::pipe()?;
    let mut command = Command::new("/bin/sh");
    command.args(["-c", "--", script]).envs(env.iter().cloned()).current_dir("/").process_group(0);
    for name in WITHHELD {
        command.env_remove(name);
    }
    let mut child = command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
    drop(command);

    let (mut output, mut tail) = (pipe::Receiver::from_owned_fd(reader.into())?, Vec::new());
    let mut overdue = std::pin::pin!(tokio::time::sleep(DEADLINE));
    // It ends with the shell, not with the pipe, which something in the background may hold open.
    let status = loop {
        tail.drain(..tail.len().saturating_sub(KEPT_BYTES));
        tail.reserve(KEPT_BYTES);
        tokio::select! {
            biased;
            () = &mut overdue => {
                if let Some(group) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
                    rustix::process::kill_process_group(group, Signal::KILL)?;
                }
                return Err(io::Error::other(format!("it was killed after {DEADLINE:?}")));
            }
            Ok(1..) = output.read_buf(&mut tail) => {}
            status = child.wait() => break status?,
        }
    };
    let mut rest = vec![0; 64 << 10];
    let length = rustix::io::read(&output, &mut rest[..]).unwrap_or(0);
    tail.extend_from_slice(&rest[..length]);
    let said = String::from_utf8_lossy(&tail[tail.len().saturating_sub(KEPT_BYTES)..]).trim().to_owned();
    if status.success() { Ok(said) } else { Err(io::Error::other(format!("{status}: {said}"))) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_value_stays_text_and_only_the_last_output_is_kept() {
        let value = "$(echo no); `x` '\"";
        let said = run("seq 100000; printf %s \"$V\" >&2", &[("V", value.into())]).await.unwrap();
        assert!(said.ends_with(&format!("100000\n{value}")) && said.len() <= KEPT_BYTES, "{said}");
    }

    #[tokio::test]
    async fn a_command_runs_once_for_an_occasion_even_if_its_first_caller_gives_up() {
        let (hooks, directory) = (ShellHooks::default(), tempfile::tempdir().unwrap());
        let run = |occasion: &str| {
            let env = vec![("LOG", directory.path().join("log").display().to_string())];
            hooks.run(occasion.into(), "echo >>$LOG; wc -l <$LOG".into(), env)
        };
        assert!(run("first").now_or_never().is_none());
        assert_eq!(
            [run("first").await, run("first").await, run("second").await],
            ["1", "1", "2"].map(|count| Ok(count.into()))
        );
    }

    #[tokio::test]
    async fn a_failure_gives_its_status_and_its_words() {
        assert_eq!(run("echo no; exit 3", &[]).await.unwrap_err().to_string(), "exit status: 3: no");
    }
}
