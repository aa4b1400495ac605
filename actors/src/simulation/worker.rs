//! A worker in memory, whose agent can only count. `container::contract` holds it to what the real one does.

use std::{collections::BTreeSet, time::Duration};

use async_trait::async_trait;
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use jiff::Timestamp;
use tokio::{
    sync::mpsc::{self, UnboundedReceiver, UnboundedSender},
    time::{sleep, timeout},
};

use super::{
    BUILD,
    absent::not_simulated,
    audit::Property,
    faults::Flaw,
    world::{Link, Port, State, World},
};
use crate::{
    clock,
    model::{Code, Generation, Outcome, OutputStream, Result, SessionId},
    ports::{Batch, Connection, Feed, Worker},
    protocol::{
        self, Admission, AnswerRequest, ExecCommand, ExecOutput, InstallPlan, InterruptTurn, KillAgent,
        StartTurn, Upstream, WorkerEvent, WorkerEventKind, WorkerStatus,
    },
};

const HEARTBEAT: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Process {
    keys: BTreeSet<String>,
    pub turn: Option<String>,
    /// When its agent's background task ends.
    pub task_ends: Timestamp,
    pub followers: Vec<UnboundedSender<WorkerEvent>>,
}

/// What an agent really did with one prompt.
#[derive(Default)]
pub struct Run {
    pub output: String,
    /// None if its container ended first.
    pub outcome: Option<Outcome>,
}

#[derive(Clone)]
pub struct FakeWorker {
    pub link: Link,
    pub id: SessionId,
    pub generation: Generation,
}

impl FakeWorker {
    fn process<'a>(&self, state: &'a mut State) -> Result<&'a mut Process> {
        let container =
            state.containers.get_mut(&self.id).filter(|it| it.sighting.generation == self.generation);
        container
            .and_then(|it| it.worker.as_mut())
            .ok_or_else(|| Code::WorkerUnavailable.error("nobody listens"))
    }

    fn spool<'a>(&self, state: &'a mut State) -> Result<&'a mut Vec<WorkerEvent>> {
        let spool = state.homes.get_mut(&self.id).and_then(|home| home.spools.get_mut(&self.generation));
        spool.ok_or_else(|| Code::WorkerUnavailable.error("the spool is missing"))
    }

    fn spooled_after(&self, state: &mut State, after: u64) -> Result<Vec<WorkerEvent>> {
        Ok(self.spool(state)?.iter().skip(after as usize).cloned().collect())
    }

    fn record(&self, state: &mut State, kind: WorkerEventKind) -> Result<()> {
        state.log(format_args!("{} spools {kind:?}", self.id));
        let spool = self.spool(state)?;
        let event = WorkerEvent { seq: spool.len() as u64 + 1, time: clock::now(), kind };
        spool.push(event.clone());
        self.process(state)?.followers.retain(|follower| follower.send(event.clone()).is_ok());
        Ok(())
    }

    fn report(&self, state: &mut State) -> Result<WorkerStatus> {
        let is_honest = state.flaw != Some(Flaw::WorkerHidesTasks);
        let last_seq = self.spool(state)?.len() as u64;
        let Process { turn, task_ends, .. } = self.process(state)?;
        Ok(WorkerStatus {
            protocol: Some(protocol::VERSION),
            build: Some(BUILD.into()),
            process_running: Some(*task_ends > Timestamp::UNIX_EPOCH || turn.is_some()),
            turn_active: Some(turn.is_some()),
            self_wake_active: Some(false),
            background_tasks: Some((is_honest && clock::now() < *task_ends).into()),
            execs: Some(0),
            terminal_alive: Some(false),
            install_running: Some(false),
            last_seq: Some(last_seq),
            ..WorkerStatus::default()
        })
    }

    fn admit(&self, state: &mut State, turn: StartTurn) -> Result<Admission> {
        let (process, key) = (self.process(state)?, turn.key.clone());
        if process.keys.contains(&key) {
            return Ok(Admission::Known);
        } else if process.turn.is_some() {
            return Ok(Admission::Busy);
        }
        process.keys.insert(key.clone());
        process.turn = Some(key.clone());
        if state.runs.insert(key.clone(), Run::default()).is_some() {
            state.violate(Property::Turns, format_args!("{key} ran twice"));
        }
        state.workspaces.get_mut(&self.id).into_iter().for_each(|work| work.push(key.clone()));
        self.record(state, WorkerEventKind::TurnStarted { key, turn: Some(turn.turn) })?;
        tokio::spawn(self.clone().play(self.link.world.clone(), turn));
        Ok(Admission::Started)
    }

    /// Acts out a `counting` script. A number after it is how many seconds of a background task it leaves.
    async fn play(self, world: World, StartTurn { key, turn, prompt, .. }: StartTurn) -> Result<()> {
        let [count, seconds, milliseconds, task] = numbers_in(&prompt);
        for number in 1..=count + 1 {
            {
                let state = &mut *world.lock();
                let process = self.process(state)?;
                if process.turn.as_ref() != Some(&key) {
                    break;
                } else if number > count {
                    if task > 0 {
                        process.task_ends = clock::now() + Duration::from_secs(task);
                    }
                    return self.finish(state, key, Outcome::Completed);
                }
                let text = format!("{number}\n");
                state.runs.entry(key.clone()).or_default().output += &text;
                self.record(
                    state,
                    WorkerEventKind::Output { turn: Some(turn), stream: OutputStream::Stdout, text },
                )?;
            }
            sleep(Duration::from_millis(seconds * 1000 + milliseconds)).await;
        }
        Ok(())
    }

    fn finish(&self, state: &mut State, key: String, outcome: Outcome) -> Result<()> {
        if self.process(state)?.turn.take_if(|running| *running == key).is_some() {
            state.runs.entry(key.clone()).or_default().outcome = Some(outcome);
        }
        self.record(state, WorkerEventKind::TurnFinished { key, outcome, exit_code: None, reason: None })
    }

    fn end_turn(&self, state: &mut State, key: String) -> Result<()> {
        let process = self.process(state)?;
        if process.keys.insert(key.clone()) || process.turn.as_ref() == Some(&key) {
            self.finish(state, key, Outcome::Interrupted)?;
        }
        Ok(())
    }

    async fn subscribe(self, after: u64) -> Result<UnboundedReceiver<WorkerEvent>> {
        let subscribe = |state: &mut State| {
            let (follower, events) = mpsc::unbounded_channel();
            self.spooled_after(state, after)?.into_iter().for_each(|event| follower.send(event).unwrap());
            self.process(state)?.followers.push(follower);
            Ok(events)
        };
        self.link.ask(Port::Worker, format!("{} follow after {after}", self.id), subscribe).await
    }
}

#[async_trait]
impl Worker for FakeWorker {
    async fn ready(&self) -> Result<WorkerStatus> {
        loop {
            match self.status().await {
                Ok(status) => return Ok(status),
                Err(_) => sleep(Duration::from_millis(200)).await,
            }
        }
    }

    async fn status(&self) -> Result<WorkerStatus> {
        self.link.ask(Port::Worker, format!("{} probe", self.id), |state| self.report(state)).await
    }

    async fn start_turn(&self, turn: &StartTurn) -> Result<Admission> {
        let (worker, turn) = (self.clone(), turn.clone());
        let what = format!("{} offer {}", self.id, turn.key);
        self.link.send(Port::Worker, what, move |state| worker.admit(state, turn)).await
    }

    async fn interrupt(&self, turn: &InterruptTurn) -> Result<()> {
        let (worker, key) = (self.clone(), turn.key.clone());
        let what = format!("{} interrupt {key}", self.id);
        self.link.send(Port::Worker, what, move |state| worker.end_turn(state, key)).await
    }

    fn feed(&self) -> Box<dyn Feed> {
        Box::new(self.clone())
    }

    async fn answer(&self, _: &AnswerRequest) -> Result<()> {
        not_simulated()
    }

    async fn kill_agent(&self, _: &KillAgent) -> Result<()> {
        not_simulated()
    }

    async fn connect_tunnel(&self, _: &Upstream) -> Result<Connection> {
        not_simulated()
    }

    async fn install(&self, _: &InstallPlan) -> Result<WorkerStatus> {
        not_simulated()
    }

    async fn interrupt_install(&self) -> Result<()> {
        not_simulated()
    }

    async fn exec(&self, _: &ExecCommand, _: &[u8]) -> Result<ExecOutput> {
        not_simulated()
    }

    async fn connect_exec(&self) -> Result<Connection> {
        not_simulated()
    }
}

fn numbers_in(script: &str) -> [u64; 4] {
    let words = script.split(|character: char| !character.is_ascii_digit());
    let mut numbers = words.filter_map(|word| word.parse().ok());
    [(); 4].map(|()| numbers.next().unwrap_or(0))
}

async fn next_batch(link: &Link, source: &mut UnboundedReceiver<WorkerEvent>) -> Result<Batch> {
    let mut events = Vec::new();
    if timeout(HEARTBEAT, source.recv_many(&mut events, 4)).await == Ok(0) {
        return Err(Code::WorkerUnavailable.error("the stream was cut"));
    }
    link.reply(Port::Worker, Ok(Batch { events, bytes: 0 })).await
}

#[async_trait]
impl Feed for FakeWorker {
    fn follow(&self, after: u64) -> BoxStream<'static, Result<Batch>> {
        let link = self.link.clone();
        let batches = move |source: UnboundedReceiver<WorkerEvent>| {
            stream::try_unfold((link.clone(), source), |(link, mut source)| async move {
                next_batch(&link, &mut source).await.map(|batch| Some((batch, (link, source))))
            })
        };
        stream::once(self.clone().subscribe(after)).map_ok(batches).try_flatten().boxed()
    }

    async fn acknowledge(&self, _: u64) -> Result<()> {
        not_simulated()
    }

    fn salvage(&self, after: u64) -> BoxStream<'static, Result<Batch>> {
        let worker = self.clone();
        let read = async move {
            let what = format!("{} salvage after {after}", worker.id);
            let events = worker.link.ask(Port::Disk, what, |state| worker.spooled_after(state, after)).await;
            events.map(|events| Batch { events, bytes: 0 })
        };
        stream::once(read).boxed()
    }
}
