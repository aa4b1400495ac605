//! Each kind of fault: how it is injected, and what shows that Berth has recovered from it.

use std::{
    cell::{Cell, RefCell},
    process::ExitStatus,
    time::Duration,
};

use berth_actors::{
    enforcer::{Budget, SetBudget},
    limits,
    model::{Code, SessionId},
    root::{Chaos, ListTree, Ping},
    runtime::{self, Status, Vitals},
    sessions,
};
use bollard::query_parameters::KillContainerOptions;
use fastrand::Rng;
use futures_util::{FutureExt, future::LocalBoxFuture};
use rustix::process::{Signal, kill_process};
use tokio::time::{Instant, sleep};

use super::{
    connections::{self, Peer},
    pace::Pace,
    trial::{Trial, pause_since},
};
use crate::docker::{Labelled, Purpose};

/// A third death would make the session `failed`, by design.
const DEATHS_OF_A_SESSION: usize = 2;
/// A hang of the store or of `/sessions` holds everything up for 15 or 30 s, so it is rare.
const FAULTS_BETWEEN_LONG_HANGS: u64 = 500;
/// An actor that answers for this long with no restart to show is a successor of the one that was hit.
const RESTART_WITHIN: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Actor(runtime::Fault),
    Daemon(Ending),
    KillGateway,
    KillWorker,
    KillContainer,
    CutStream,
    CutClients,
    CutDocker,
    DelayDocker,
    LoseDockerReply,
    Squeeze,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Ending {
    Killed,
    Stopped,
    RootFails,
}

/// Each fault with its name, and how many of it are in a deck.
pub const DECK: [(Fault, &str, usize); 15] = [
    (Fault::Actor(runtime::Fault::Kill), "kill an actor", 22),
    (Fault::Actor(runtime::Fault::Panic), "panic an actor", 22),
    (Fault::Actor(runtime::Fault::Hang), "hang an actor", 2),
    (Fault::Daemon(Ending::Killed), "kill the daemon", 2),
    (Fault::Daemon(Ending::Stopped), "stop the daemon", 1),
    (Fault::Daemon(Ending::RootFails), "fail the root", 1),
    (Fault::KillGateway, "kill the gateway", 1),
    (Fault::KillWorker, "kill a worker", 1),
    (Fault::KillContainer, "kill a container", 1),
    (Fault::CutStream, "cut a worker's stream", 3),
    (Fault::CutClients, "cut every client", 2),
    (Fault::CutDocker, "cut Docker", 2),
    (Fault::DelayDocker, "delay Docker", 1),
    (Fault::LoseDockerReply, "lose a reply of Docker's", 1),
    (Fault::Squeeze, "cut the memory budget", 2),
];

/// Ends once Berth has recovered. It gives no time if there is none to take, or another fault cut in.
pub type Recovery<'a> = LocalBoxFuture<'a, Option<Duration>>;

pub struct Injector<'a> {
    trial: &'a Trial,
    pace: RefCell<Pace>,
    /// What was done to the daemon, and how long it is then to stay down.
    doom: Cell<Option<(Ending, Duration)>>,
    docker_is_cut: Cell<bool>,
    is_squeezed: Cell<bool>,
    since_long_hang: Cell<u64>,
}

fn untimed<'a>() -> Option<Recovery<'a>> {
    Some(async { None }.boxed_local())
}

impl<'a> Injector<'a> {
    pub fn new(trial: &'a Trial) -> Self {
        Self {
            trial,
            pace: RefCell::default(),
            doom: Cell::default(),
            docker_is_cut: Cell::default(),
            is_squeezed: Cell::default(),
            since_long_hang: Cell::default(),
        }
    }

    pub fn judge_exit(&self, status: ExitStatus) -> Result<Duration, String> {
        match self.doom.take() {
            None => Err("the daemon ended by itself".into()),
            Some((Ending::Stopped, _)) if !status.success() => Err("the daemon did not stop cleanly".into()),
            Some((Ending::RootFails, _)) if status.success() => Err("a failed root was no failure".into()),
            Some((_, downtime)) => Ok(downtime),
        }
    }

    /// Gives nothing if the fault has no target at the moment.
    pub async fn inject(&'a self, fault: Fault, random: &mut Rng) -> Option<Recovery<'a>> {
        self.since_long_hang.update(|faults| faults + 1);
        let (trial, moment) = (self.trial, Duration::from_millis(random.u64(20..400)));
        match fault {
            Fault::Actor(fault) => self.strike_actor(fault, random).await,
            Fault::Daemon(ending) => self.end_daemon(ending, moment, random).await,
            Fault::KillGateway => self.kill_gateway().await,
            Fault::KillWorker | Fault::KillContainer => self.kill_session(fault, random).await,
            Fault::CutStream => self.cut_stream(random).await,
            Fault::CutClients => {
                connections::cut(trial.rig.daemon_pid()?, Peer::Clients).ok().filter(|&cut| cut > 0)?;
                trial.note("fault: cut every client");
                untimed()
            }
            Fault::CutDocker => self.cut_docker(moment),
            Fault::Squeeze => self.squeeze(moment * 8),
            Fault::DelayDocker => {
                trial.note(format_args!("fault: delay Docker by {moment:?}"));
                trial.rig.proxy.delay(moment);
                let relief = sleep(moment * 3).map(|()| trial.rig.proxy.delay(Duration::ZERO));
                Some(relief.map(|()| None).boxed_local())
            }
            Fault::LoseDockerReply => {
                let requests = [("POST", "/create"), ("POST", "/start"), ("POST", "/stop"), ("DELETE", "/")];
                let (method, path) = random.choice(requests)?;
                trial.note(format_args!("fault: lose the reply to the next {method} {path}"));
                trial.rig.proxy.lose_reply(method, path);
                untimed()
            }
        }
    }

    /// Looks until `look` gives whether the time that it took counts.
    fn watch(&self, what: String, look: impl AsyncFn(Instant) -> Option<bool> + 'a) -> Recovery<'a> {
        let (trial, start, boot) = (self.trial, Instant::now(), self.trial.boots.get());
        Box::pin(async move {
            let _wait = trial.wait_for(what);
            loop {
                match look(start).await {
                    Some(counts) => return (counts && trial.boots.get() == boot).then(|| start.elapsed()),
                    None => pause_since(start).await,
                }
            }
        })
    }

    async fn strike_actor(&'a self, fault: runtime::Fault, random: &mut Rng) -> Option<Recovery<'a>> {
        let (trial, now) = (self.trial, Instant::now());
        let hangs_long = |actor: &Vitals| {
            fault == runtime::Fault::Hang && matches!(actor.kind.as_str(), "store" | "sessions")
        };
        let mut actors = trial.rig.api.ask("/", &ListTree {}).await.ok()?;
        actors.retain(|actor| actor.path != "/" && self.pace.borrow().allows(actor, now));
        let is_due = self.since_long_hang.get() > FAULTS_BETWEEN_LONG_HANGS && actors.iter().any(hangs_long);
        actors.retain(|actor| hangs_long(actor) == is_due);
        let Vitals { path, restarts, .. } = random.choice(actors)?;

        trial.note(format_args!("fault: {fault:?} {path}"));
        let (target, boot) = (path.clone(), trial.boots.get());
        let recovery = self.watch(format!("{path} answers after a {fault:?}"), async move |start| {
            match trial.rig.api.ask(&target, &Status {}).await {
                _ if trial.boots.get() != boot => Some(false),
                Ok(status) if status.vitals.restarts > restarts => Some(true),
                Ok(_) => (start.elapsed() > RESTART_WITHIN).then_some(false),
                // A viewer is not restarted, and a session may have been removed.
                Err(error) => {
                    matches!(error.code, Code::UnknownActor | Code::UnknownSession).then_some(false)
                }
            }
        });
        trial.rig.api.ask("/", &Chaos { path: path.clone(), fault }).await.ok()?;
        if is_due {
            self.since_long_hang.set(0);
        }
        self.pace.borrow_mut().began(&path);
        Some(recovery.inspect(move |_| self.pace.borrow_mut().ended(&path, Instant::now())).boxed_local())
    }

    /// The time is from the start of the next daemon.
    async fn end_daemon(&self, ending: Ending, downtime: Duration, random: &mut Rng) -> Option<Recovery<'a>> {
        let (trial, boot) = (self.trial, self.trial.boots.get());
        let daemon = trial.rig.daemon_pid()?;
        trial.note(format_args!("fault: the daemon: {ending:?}"));
        self.doom.set(Some((ending, downtime)));
        match ending {
            Ending::Killed => kill_process(daemon, Signal::KILL).ok()?,
            Ending::Stopped => kill_process(daemon, Signal::TERM).ok()?,
            Ending::RootFails => {
                let fault = random.choice([runtime::Fault::Kill, runtime::Fault::Panic])?;
                if let Err(error) = trial.rig.api.ask("/", &Chaos { path: "/".into(), fault }).await {
                    let detail = format!("a fault on the root was not acknowledged: {error}");
                    trial.report([super::Property::Recovery.broken(None, detail)]);
                }
            }
        }
        let _wait = trial.wait_for("the daemon ends");
        while trial.boots.get() == boot {
            sleep(Duration::from_millis(1)).await;
        }
        let answers = async move |_| trial.rig.api.ask("/", &Ping {}).await.ok().map(|_| true);
        let time = self.watch("a new daemon answers".into(), answers).await;
        Some(async move { time }.boxed_local())
    }

    async fn running(&self, wanted: impl Fn(&Labelled) -> bool) -> Option<Vec<Labelled>> {
        let mut containers = self.trial.rig.containers().await.ok()?;
        containers.retain(|container| container.is_running && wanted(container));
        Some(containers)
    }

    async fn kill_container(&self, id: &str) -> Option<()> {
        self.trial.rig.docker.kill_container(id, None::<KillContainerOptions>).await.ok()
    }

    async fn kill_gateway(&'a self) -> Option<Recovery<'a>> {
        let Labelled { id, .. } =
            self.running(|container| container.purpose == Purpose::Gateway).await?.pop()?;
        self.trial.note(format_args!("fault: kill the gateway {id:.12}"));
        self.kill_container(&id).await?;
        Some(self.watch("a new gateway runs".into(), async move |_| {
            sleep(Duration::from_millis(25)).await;
            let running = self.running(|container| container.id != id).await?;
            let runs = |purpose| running.iter().any(|container| container.purpose == purpose);
            (runs(Purpose::Gateway) || !runs(Purpose::Agent)).then(|| runs(Purpose::Gateway))
        }))
    }

    fn worker_of(&self, session: &SessionId, container: &Labelled) -> Option<rustix::process::Pid> {
        connections::worker_pid(&self.trial.rig.state.run(session, container.generation?)).ok()
    }

    async fn kill_session(&self, fault: Fault, random: &mut Rng) -> Option<Recovery<'a>> {
        let trial = self.trial;
        let may_die = |container: &Labelled| {
            let deaths = |session| trial.targets.borrow().of(session).len();
            container.session.as_ref().is_some_and(|session| deaths(session) < DEATHS_OF_A_SESSION)
                && (fault == Fault::KillContainer || container.purpose == Purpose::Agent)
        };
        let victim = random.choice(self.running(may_die).await?)?;
        let (session, id) = (victim.session.clone()?, victim.id.clone());
        let worker = if fault == Fault::KillWorker { Some(self.worker_of(&session, &victim)?) } else { None };
        trial.note(format_args!("fault: {fault:?} {id:.12} of {session}"));
        trial.targets.borrow_mut().add(session, id.clone());
        match worker {
            Some(worker) => kill_process(worker, Signal::KILL).ok()?,
            None => self.kill_container(&id).await?,
        }
        Some(self.watch(format!("the dead container {id:.12} is removed"), async move |_| {
            sleep(Duration::from_millis(25)).await;
            trial.rig.containers().await.ok()?.iter().all(|container| container.id != id).then_some(true)
        }))
    }

    async fn cut_stream(&self, random: &mut Rng) -> Option<Recovery<'a>> {
        let trial = self.trial;
        let container =
            random.choice(self.running(|container| container.purpose == Purpose::Agent).await?)?;
        let session = container.session.clone()?;
        let worker = Peer::Worker(self.worker_of(&session, &container)?);
        connections::cut(trial.rig.daemon_pid()?, worker).ok().filter(|&cut| cut > 0)?;
        trial.note(format_args!("fault: cut the stream of {session}"));
        let path = format!("{}/{session}/stream", sessions::PATH);
        Some(self.watch(format!("{path} connects again"), async move |_| {
            // Or the stream might not have noticed yet.
            sleep(Duration::from_millis(2)).await;
            match trial.rig.api.ask(&path, &Status {}).await {
                Ok(status) => match status.detail["link"].as_str() {
                    Some("broken" | "connecting") => None,
                    link => Some(link == Some("open")),
                },
                Err(_) => Some(false),
            }
        }))
    }

    /// Leaves room for next to nothing, so that whatever is idle is reclaimed.
    fn squeeze(&'a self, length: Duration) -> Option<Recovery<'a>> {
        let trial = self.trial;
        if self.is_squeezed.replace(true) {
            return None;
        }
        trial.note(format_args!("fault: cut the memory budget for {length:?}"));
        let set = async move |size| trial.rig.api.ask("/enforcer", &SetBudget { size }).await;
        Some(Box::pin(async move {
            // Each request brings a pass.
            let passes = async {
                loop {
                    let _ = set(Some(Budget::Bytes(limits::LEAST_MEMORY))).await;
                    sleep(Duration::from_millis(200)).await;
                }
            };
            let _: Result<(), _> = tokio::time::timeout(length, passes).await;
            let restored = trial.insist("the budget is restored", &[], async || set(None).await);
            if let Err(error) = restored.await {
                trial.note(error);
            }
            self.is_squeezed.set(false);
            None
        }))
    }

    /// The time is from the end of the cut.
    fn cut_docker(&'a self, length: Duration) -> Option<Recovery<'a>> {
        let trial = self.trial;
        if self.docker_is_cut.replace(true) {
            return None;
        }
        trial.note(format_args!("fault: cut Docker for {length:?}"));
        trial.rig.proxy.cut();
        Some(Box::pin(async move {
            sleep(length).await;
            trial.rig.proxy.restore().ok()?;
            let is_up = async move |_| {
                let status = trial.rig.api.ask("/engine", &Status {}).await.ok()?;
                (status.detail["docker"] == "up").then_some(true)
            };
            let time = self.watch("the daemon reaches Docker again".into(), is_up).await;
            self.docker_is_cut.set(false);
            time
        }))
    }
}
