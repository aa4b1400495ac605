//! A real worker on a thread of its own, driven through the daemon's link.

mod exec;
mod install;
mod resident;
mod serving;
mod shell;
mod tunnel;

use std::{fs, path::PathBuf, thread::JoinHandle, time::Duration};

use berth_actors::{
    model::{Outcome, OutputStream, Result},
    ports::{Batch, Worker as _},
    protocol::*,
};
use futures_util::{StreamExt, stream::BoxStream};
use tempfile::TempDir;
use tokio::{sync::oneshot, task::LocalSet};

use super::{Config, Spawner, serve, spool};
use crate::link::{self, WorkerLink};

const PATIENCE: Duration = Duration::from_secs(30);

struct Rig {
    dir: TempDir,
    link: WorkerLink,
    batches: BoxStream<'static, Result<Batch>>,
    seen: Vec<WorkerEvent>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Rig {
    fn stopped() -> Self {
        let dir = TempDir::new().unwrap();
        for name in ["run", "workspace"] {
            fs::create_dir(dir.path().join(name)).unwrap();
        }
        link::prepare(&dir.path().join("run")).unwrap();
        let link = WorkerLink::new(dir.path().join("run"));
        Self { batches: link.feed().follow(0), dir, link, seen: Vec::new(), running: None }
    }

    fn launch(&mut self, adjust: impl FnOnce(&mut Config)) {
        let mut config = Config {
            relay: Default::default(),
            build: "test".into(),
            run_dir: self.path("run"),
            spawner: Spawner { workspace: self.path("workspace"), oom_score: None },
            watched: None,
            spool: spool::Limits::default(),
            heartbeat: PATIENCE * 2,
            grace: PATIENCE * 2,
            admit_neighbours: true,
        };
        adjust(&mut config);
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            LocalSet::new().block_on(&runtime, serve(config, async { stopped.await.unwrap() })).unwrap();
        });
        self.running = Some((stop, thread));
    }

    async fn with(adjust: impl FnOnce(&mut Config)) -> Self {
        let mut rig = Self::stopped();
        rig.launch(adjust);
        soon(rig.link.ready()).await.unwrap();
        rig
    }

    async fn new() -> Self {
        Self::with(|_| {}).await
    }

    fn stop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            stop.send(()).unwrap();
            thread.join().unwrap();
        }
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.dir.path().join(relative)
    }

    async fn status(&self) -> WorkerStatus {
        self.link.status().await.unwrap()
    }

    async fn offer(&self, turn: u64, prompt: &str, agent: AgentLaunch) -> Admission {
        let turn = StartTurn {
            key: turn.to_string(),
            turn,
            prompt: prompt.into(),
            agent,
            resume: None,
            bounds: Default::default(),
            install: None,
            secrets: Default::default(),
        };
        self.link.start_turn(&turn).await.unwrap()
    }

    async fn script(&self, turn: u64, script: &str) -> Admission {
        let shell = AgentLaunch {
            driver: Driver::Shell,
            command: Vec::new(),
            env: Default::default(),
            permissions: Default::default(),
        };
        self.offer(turn, script, shell).await
    }

    async fn interrupt(&self, turn: u64) {
        self.link.interrupt(&InterruptTurn { key: turn.to_string() }).await.unwrap();
    }

    async fn follow_until<T>(&mut self, found: impl Fn(&Self) -> Option<T>) -> T {
        loop {
            if let Some(found) = found(self) {
                return found;
            }
            self.seen.extend(soon(self.batches.next()).await.unwrap().unwrap().events);
        }
    }

    async fn ending(&mut self, turn: impl ToString) -> (Outcome, i32) {
        self.follow_until(|rig| {
            rig.seen.iter().find_map(|event| match &event.kind {
                WorkerEventKind::TurnFinished { key, outcome, exit_code, .. } if *key == turn.to_string() => {
                    Some((*outcome, exit_code.unwrap()))
                }
                _ => None,
            })
        })
        .await
    }

    async fn printed(&mut self, turn: u64, text: &str) {
        self.follow_until(|rig| rig.stdout(turn).contains(text).then_some(())).await;
    }

    fn output(&self, of: Option<u64>, from: OutputStream) -> String {
        let texts = self.seen.iter().filter_map(|event| match &event.kind {
            WorkerEventKind::Output { turn, stream, text } if (*turn, *stream) == (of, from) => Some(&**text),
            _ => None,
        });
        texts.collect()
    }

    fn stdout(&self, turn: u64) -> String {
        self.output(Some(turn), OutputStream::Stdout)
    }

    /// The pid that a process wrote to this file in the workspace.
    async fn pid(&self, name: &str) -> u32 {
        let read = || fs::read_to_string(self.path("workspace").join(name)).ok()?.trim().parse().ok();
        eventually(async || read().is_some()).await;
        read().unwrap()
    }

    fn touch(&self, name: &str) {
        fs::write(self.path("workspace").join(name), "").unwrap();
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.stop();
    }
}

async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it never happened")
}

async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    soon(async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}

fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

async fn dies(pid: u32) {
    eventually(async || !is_alive(pid)).await;
}

fn sh(script: &str) -> Vec<String> {
    ["/bin/sh", "-c", script].map(String::from).into()
}

/// Shell code that waits until the test has made this file.
fn await_file(name: &str) -> String {
    format!("until [ -e {name} ]; do sleep 0.01; done")
}
