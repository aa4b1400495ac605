//! Runs an install's commands in order, and spools what they print.

use std::{cell::RefCell, time::Duration};

use berth_actors::{
    model::{FinishedInstall, Outcome, OutputStream},
    protocol::{InstallPlan, WorkerEventKind},
};
use tokio::{
    task::{spawn_local, yield_now},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    wire::one_line,
    worker::{
        agents::{
            family::{Family, Mark},
            framing::Text,
            mask::Masks,
            shell,
        },
        pipe::Pipe,
        spawn::{self, NotStarted, Spawned, Spawner},
        spool::Spool,
    },
};

pub struct Run<'a> {
    pub spool: &'a Spool,
    pub spawner: &'a Spawner,
    pub plan: &'a InstallPlan,
    pub masks: &'a Masks,
    /// How long the commands have between being told to end and being killed.
    pub grace: Duration,
}

/// One stream of one command.
struct Log {
    stream: OutputStream,
    pipe: Pipe,
    text: RefCell<Text>,
    /// The end of the output, if that may be the start of a secret.
    held: RefCell<String>,
}

impl Run<'_> {
    /// Stops at the first that fails. Only an install that works may leave a process behind.
    pub async fn all(&self, commands: &[String], stop: &CancellationToken) -> FinishedInstall {
        let mark = Mark::for_new_worker();
        let mut cut_short = std::pin::pin!(async {
            match timeout(self.plan.timeout, stop.cancelled()).await {
                Ok(()) => "it was asked to stop".to_owned(),
                Err(_) => format!(
                    "it ran for its profile's install_timeout of {}",
                    humantime::format_duration(self.plan.timeout)
                ),
            }
        });
        for command in commands {
            let failed = |code, reason: String| {
                let mut reason = reason;
                self.masks.text(&mut reason);
                FinishedInstall {
                    outcome: Outcome::Failed,
                    exit_code: Some(code),
                    reason: Some(one_line(&reason)),
                }
            };
            let end = match self.start(command, mark) {
                Ok(spawned) => match self.attend(spawned, mark, &mut cut_short).await {
                    Ok(0) => continue,
                    Ok(code) => failed(code, format!("`{}` exited with code {code}", command.trim())),
                    Err(reason) => FinishedInstall::interrupted(reason),
                },
                Err(NotStarted { code, reason }) => failed(code, reason),
            };
            Family::Turn(mark, None).kill();
            return end;
        }
        FinishedInstall::COMPLETED
    }

    fn start(&self, script: &str, mark: Mark) -> Result<Spawned, NotStarted> {
        let mut command = shell::command(script)?;
        command.envs(self.plan.env.iter().map(|(name, value)| (name, value.expose())));
        mark.put_on_child(&mut command);
        self.spawner.spawn(command, None)
    }

    /// Gives the exit code, or why the command was cut short.
    async fn attend(
        &self,
        Spawned { mut child, pid, stdout, stderr }: Spawned,
        mark: Mark,
        cut_short: impl Future<Output = String>,
    ) -> Result<i32, String> {
        let logs = [(OutputStream::Stdout, stdout), (OutputStream::Stderr, stderr)]
            .map(|(stream, pipe)| Log { stream, pipe, text: RefCell::default(), held: RefCell::default() });
        let relay = async |log: &Log| {
            while log.pipe.filled().await.is_some() {
                self.record(log, false);
                yield_now().await;
            }
            std::future::pending::<std::convert::Infallible>().await
        };
        let end = async {
            let reason = tokio::select! {
                status = child.wait() => return Ok(spawn::exit_code(status)),
                reason = cut_short => reason,
            };
            // The leader is not reaped yet, so its number still names its group.
            let family = Family::Turn(mark, Some(pid));
            family.terminate();
            let gone = async {
                while !family.is_gone() {
                    sleep(Duration::from_millis(10)).await;
                }
            };
            let _ = timeout(self.grace, gone).await;
            family.kill();
            let _ = child.wait().await;
            Err(reason)
        };
        let end = tokio::select! {
            end = end => end,
            never = relay(&logs[0]) => match never {},
            never = relay(&logs[1]) => match never {},
        };
        for log in logs {
            self.record(&log, true);
            spawn_local(log.pipe.discard());
        }
        end
    }

    fn record(&self, log: &Log, is_last: bool) {
        let held = &mut *log.held.borrow_mut();
        let mut text = self.masks.piece(held, log.text.borrow_mut().decode(&log.pipe.take(), is_last));
        if is_last {
            text += held;
        }
        self.spool.record_text(&text, |text| WorkerEventKind::InstallOutput { stream: log.stream, text });
    }
}
