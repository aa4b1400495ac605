//! What the actors assume of an engine and its workers. Docker and the simulation's fake must both pass.
//!
//! It is here because only this module can make a permit. A release build doesn't have it.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};

use super::ContainerPermit;
use crate::{
    limits::MIB,
    model::{Code, ContainerId, Exit, Generation, Lease, LeaseSource, Outcome, Result, SessionId, User},
    network::Network,
    ports::{Batch, Container, ContainerSpec, Engine, EngineEvent, Liveness, Worker},
    protocol::{self, Admission, InterruptTurn, StartTurn, WorkerEvent, WorkerEventKind},
    settings::{DEFAULT_PROFILE, HOST_IMAGE, SHELL_AGENT, Settings},
};

const DEADLINE: Duration = Duration::from_secs(180);
const GRACE: Duration = Duration::from_secs(5);
/// Later than any that the session has had.
const GENERATION: Generation = 7;
const LONG_PAUSE: Duration = Duration::from_secs(600);

/// A script that counts aloud from 1, with a pause after each number.
pub(crate) fn counting(to: u64, pause: Duration) -> String {
    format!("for n in $(seq {to}); do echo $n; sleep {:.3}; done", pause.as_secs_f64())
}

/// Panics if `engine` breaks the contract. The session must have its directories, and the engine no container.
pub async fn check(engine: &dyn Engine, session: SessionId, user: User) {
    let story = async {
        engine.connect().await?;
        let spec = ContainerSpec {
            generation: GENERATION,
            image_name: HOST_IMAGE.into(),
            image: engine.image(HOST_IMAGE, user, Default::default()).await?,
            user,
            lease: Lease::new(session.clone(), LeaseSource::Empty),
            memory: 256 * MIB,
            mounts: Vec::new(),
            profile: DEFAULT_PROFILE.into(),
            network: Network::None,
            stack: None,
            credentials: None,
            programs: Vec::new(),
        };
        let handle = engine.container(ContainerPermit(session));
        let mut trial = Trial { engine, handle: &*handle, news: engine.events(), spec };
        let id = trial.a_container_is_made_and_started_once().await?;
        let spooled = turns_run_once_and_one_at_a_time(&*handle.worker(GENERATION)).await?;
        trial.a_stopped_container_keeps_its_name_until_it_is_removed(&id).await?;
        trial.a_spool_outlives_its_container_until_it_is_forgotten(&spooled).await?;
        trial.an_old_id_never_reaches_the_successor(&id).await
    };
    tokio::time::timeout(DEADLINE, story).await.expect("something never happened").expect("a call failed");
}

struct Trial<'a> {
    engine: &'a dyn Engine,
    handle: &'a dyn Container,
    news: BoxStream<'static, Result<EngineEvent>>,
    spec: ContainerSpec,
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, code: Code) {
    assert_eq!(result.err().map(|error| error.code), Some(code));
}

impl Trial<'_> {
    /// Inspects the container, and waits for the listing, which may lag, to agree.
    async fn look(&mut self, id: &ContainerId) -> Result<Option<Liveness>> {
        let (found, spec) = (self.handle.inspect().await?, &self.spec);
        let mut listed = found.clone();
        if let Some(listed) = &mut listed {
            assert_eq!((&listed.id, &listed.session), (id, spec.lease.id()));
            assert_eq!((listed.generation, &listed.image), (spec.generation, &spec.image));
            if let Liveness::Exited(exit) = &mut listed.liveness {
                *exit = Exit::Vanished;
            }
        }
        while self.engine.list().await? != listed.as_slice() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(found.map(|found| found.liveness))
    }

    async fn assert_next_death(&mut self, id: &ContainerId) -> Result<()> {
        loop {
            let event = self.news.next().await.expect("the engine's events ended")?;
            if let EngineEvent::Died { session, container } = event {
                assert_eq!((&session, &container), (self.spec.lease.id(), id));
                return Ok(());
            }
        }
    }

    async fn a_container_is_made_and_started_once(&mut self) -> Result<ContainerId> {
        assert_eq!((self.handle.inspect().await?, self.engine.list().await?), (None, Vec::new()));
        let (id, worker) = (self.handle.create(&self.spec).await?, self.handle.worker(GENERATION));
        assert_fails(self.handle.create(&self.spec).await, Code::DockerFailed);
        self.handle.stop(&id, GRACE).await?;
        assert_eq!(self.look(&id).await?, Some(Liveness::Created));
        assert_fails(worker.status().await, Code::WorkerUnavailable);

        self.handle.start(&id).await?;
        self.handle.start(&id).await?;
        let status = worker.ready().await?;
        assert_eq!((status.protocol, status.busy_with()), (Some(protocol::VERSION), None));
        assert_fails(self.handle.create(&self.spec).await, Code::DockerFailed);
        assert_eq!(self.look(&id).await?, Some(Liveness::Running));
        Ok(id)
    }

    async fn a_stopped_container_keeps_its_name_until_it_is_removed(
        &mut self,
        id: &ContainerId,
    ) -> Result<()> {
        let worker = self.handle.worker(GENERATION);
        let mut feed = worker.feed().follow(0);
        feed.next().await.expect("a live worker has a stream")?;
        self.handle.stop(id, GRACE).await?;
        self.handle.stop(id, GRACE).await?;
        self.assert_next_death(id).await?;
        assert!(matches!(self.look(id).await?, Some(Liveness::Exited(Exit::Code { .. }))));
        assert_fails(worker.status().await, Code::WorkerUnavailable);
        while let Some(Ok(_)) = feed.next().await {}
        assert_fails(self.handle.create(&self.spec).await, Code::DockerFailed);

        self.handle.remove(id).await?;
        assert_eq!(self.look(id).await?, None);
        self.handle.remove(id).await?;
        self.handle.stop(id, GRACE).await?;
        assert_fails(self.handle.start(id).await, Code::DockerFailed);
        Ok(())
    }

    async fn a_spool_outlives_its_container_until_it_is_forgotten(
        &mut self,
        seen: &[WorkerEvent],
    ) -> Result<()> {
        let feed = self.handle.worker(GENERATION).feed();
        let salvage = |after| feed.salvage(after).map_ok(|batch| batch.events).try_concat();
        assert!(salvage(0).await?.starts_with(seen));
        self.handle.forget(GENERATION - 1).await?;
        assert!(salvage(2).await?.starts_with(&seen[2..]));
        self.handle.forget(GENERATION).await?;
        self.handle.forget(GENERATION).await?;
        assert_fails(salvage(0).await, Code::WorkerUnavailable);
        Ok(())
    }

    async fn an_old_id_never_reaches_the_successor(&mut self, old: &ContainerId) -> Result<()> {
        self.spec.generation += 1;
        let id = self.handle.create(&self.spec).await?;
        self.handle.start(&id).await?;
        let worker = self.handle.worker(self.spec.generation);
        worker.ready().await?;
        self.handle.stop(old, GRACE).await?;
        self.handle.remove(old).await?;
        self.handle.remove_children().await?;
        assert_eq!(self.look(&id).await?, Some(Liveness::Running));
        assert_fails(self.handle.worker(GENERATION).status().await, Code::WorkerUnavailable);
        // Only the daemon can keep a key from running again in a new container.
        assert_eq!(worker.start_turn(&turn("first", 1, LONG_PAUSE)?).await?, Admission::Started);

        self.handle.remove(&id).await?;
        self.assert_next_death(&id).await?;
        assert_eq!(self.look(&id).await?, None);
        Ok(())
    }
}

fn turn(key: &str, count: u64, pause: Duration) -> Result<StartTurn> {
    Ok(StartTurn {
        key: key.into(),
        turn: 1,
        prompt: counting(count, pause),
        agent: Settings::default().launch(SHELL_AGENT, DEFAULT_PROFILE)?,
        resume: None,
        bounds: Default::default(),
        secrets: Default::default(),
        install: None,
    })
}

/// Follows the worker from the last event in `seen` until a turn ends. Gives its key, outcome and output.
async fn next_end(worker: &dyn Worker, seen: &mut Vec<WorkerEvent>) -> Result<(String, Outcome, String)> {
    let (mut feed, mut output) = (worker.feed().follow(seen.len() as u64), String::new());
    loop {
        let Batch { events, .. } = feed.next().await.expect("the worker's stream ended")?;
        for event in events {
            seen.push(event.clone());
            assert_eq!(event.seq, seen.len() as u64);
            match event.kind {
                WorkerEventKind::Output { text, .. } => output += &text,
                WorkerEventKind::TurnFinished { key, outcome, .. } => return Ok((key, outcome, output)),
                _ => {}
            }
        }
    }
}

/// Gives the events that it saw, and leaves a turn running.
async fn turns_run_once_and_one_at_a_time(worker: &dyn Worker) -> Result<Vec<WorkerEvent>> {
    let (mut seen, first) = (Vec::new(), turn("first", 3, Duration::ZERO)?);
    assert_eq!(worker.start_turn(&first).await?, Admission::Started);
    assert_eq!(next_end(worker, &mut seen).await?, ("first".into(), Outcome::Completed, "1\n2\n3\n".into()));
    assert_eq!(seen[0].kind, WorkerEventKind::TurnStarted { key: "first".into(), turn: Some(1) });
    assert_eq!(worker.start_turn(&first).await?, Admission::Known);

    worker.interrupt(&InterruptTurn { key: "first".into() }).await?;
    worker.interrupt(&InterruptTurn { key: "unseen".into() }).await?;
    assert_eq!(worker.start_turn(&turn("unseen", 1, Duration::ZERO)?).await?, Admission::Known);
    assert_eq!(next_end(worker, &mut seen).await?, ("unseen".into(), Outcome::Interrupted, String::new()));

    let (long, last) = (turn("long", 1, LONG_PAUSE)?, turn("last", 1, LONG_PAUSE)?);
    assert_eq!(worker.start_turn(&long).await?, Admission::Started);
    assert_eq!(worker.start_turn(&long).await?, Admission::Known);
    assert_eq!(worker.start_turn(&last).await?, Admission::Busy);
    assert_eq!(worker.status().await?.busy_with(), Some("a turn"));
    worker.interrupt(&InterruptTurn { key: "long".into() }).await?;
    let (key, outcome, _) = next_end(worker, &mut seen).await?;
    assert_eq!((key.as_str(), outcome), ("long", Outcome::Interrupted));

    assert_eq!(worker.status().await?.last_seq, Some(seen.len() as u64));
    assert_eq!(worker.start_turn(&last).await?, Admission::Started);
    Ok(seen)
}
