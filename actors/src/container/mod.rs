//! `/sessions/<id>/container`: the only actor that touches the session's container or its worker.
//!
//! It decides nothing about lifetimes. Starting, killing or restarting it leaves the container as it is.

mod bring_up;
#[cfg(any(test, debug_assertions))]
pub mod contract;
mod messages;
mod orphan;

use std::sync::Arc;

pub use messages::*;
pub use orphan::Orphan;
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::{
    chore::Finished,
    model::{Code, ContainerId, Exit, Generation, Phase, Result, SessionId, SessionRecord},
    ports::{ChoreSite, Connection, Container, Engine, Feed, Liveness, Worker},
    protocol::{self, Admission, ExecOutput, KillAgent, WorkerStatus},
    runtime::{Actor, Context, Done, Handler, Reply, Route, Task, message},
    session::Died,
    world::Family,
};

/// The right to touch one session's containers. Only this module can make one.
pub struct ContainerPermit(SessionId);

impl ContainerPermit {
    pub fn session(&self) -> &SessionId {
        &self.0
    }
}

/// The engine, in a form that is of use only to this module.
pub struct Access(Arc<dyn Engine>);

impl Access {
    pub(crate) fn new(engine: Arc<dyn Engine>) -> Self {
        Self(engine)
    }

    fn handle(&self, session: &SessionId) -> Arc<dyn Container> {
        self.0.container(ContainerPermit(session.clone()))
    }
}

/// One particular container, so that a late message can't reach its successor.
#[derive(Debug, Clone, PartialEq)]
pub struct Target {
    pub generation: Generation,
    pub id: ContainerId,
}

impl Target {
    pub fn of(record: &SessionRecord) -> Option<Self> {
        record.container().map(|container| Self { generation: record.generation, id: container.id.clone() })
    }
}

pub struct ContainerActor {
    family: Family,
    handle: Arc<dyn Container>,
    worker: Option<(Generation, Arc<dyn Worker>)>,
    /// Starting and destroying never overlap: the later request replaces the earlier.
    operation: Option<(&'static str, Task)>,
    /// Tells a start that its container may have died.
    news: Arc<Notify>,
}

message! { OperationEnded {} -> () }

impl Actor for ContainerActor {
    const KIND: &'static str = "container";
    type Args = Family;

    async fn start(family: Family, _: &mut Context<Self>) -> Result<Self> {
        let handle = family.world.containers.handle(&family.id);
        Ok(Self { family, handle, worker: None, operation: None, news: Arc::default() })
    }

    fn status(&self) -> Value {
        json!({
            "generation": self.worker.as_ref().map(|(generation, _)| generation),
            "operation": self.operation.as_ref().map(|(name, _)| name),
        })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![Route::to::<ProbeWorker>(), Route::to::<Kill>()]
    }
}

impl ContainerActor {
    fn operate(
        &mut self,
        name: &'static str,
        work: impl Future<Output = ()> + Send + 'static,
        cx: &Context<Self>,
    ) {
        let task = cx.task(async move {
            work.await;
            OperationEnded {}
        });
        self.operation = Some((name, task));
    }

    fn worker(&mut self, generation: Generation) -> Arc<dyn Worker> {
        let known = self.worker.take().filter(|(known, _)| *known == generation);
        self.worker.insert(known.unwrap_or_else(|| (generation, self.handle.worker(generation)))).1.clone()
    }

    /// Asks the worker in a task. A worker that doesn't answer is a reason to look at its container.
    fn ask<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &mut self,
        target: Target,
        reply: Reply<T>,
        cx: &mut Context<Self>,
        question: impl FnOnce(Arc<dyn Worker>) -> F,
    ) -> Result<()> {
        let (answer, me) = (question(self.worker(target.generation)), cx.me().clone());
        cx.background(reply.send_when(async move {
            let answer = answer.await;
            if answer.as_ref().is_err_and(|error| error.code == Code::WorkerUnavailable) {
                me.tell(Look { container: target.id });
            }
            answer
        }));
        Ok(())
    }

    async fn current(&self) -> Result<Target> {
        let id = &self.family.id;
        Target::of(&*self.family.world.load(id).await?).ok_or_else(|| {
            Code::WorkerUnavailable
                .error(format_args!("session {id} has no container; a prompt or a command wakes it"))
        })
    }
}

impl Handler<OperationEnded> for ContainerActor {
    async fn handle(&mut self, _: OperationEnded, _: Reply<()>, _: &mut Context<Self>) -> Result<()> {
        self.operation = None;
        Ok(())
    }
}

impl Handler<BringUp> for ContainerActor {
    async fn handle(
        &mut self,
        BringUp { record, stack }: BringUp,
        reply: Reply<Up>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let start = bring_up::Start {
            world: self.family.world.clone(),
            handle: self.handle.clone(),
            news: self.news.clone(),
            origin: reply.origin().clone(),
            record,
            stack,
        };
        self.operate("starting", async move { reply.send(start.run().await) }, cx);
        Ok(())
    }
}

impl Handler<DestroyAgentContainer> for ContainerActor {
    async fn handle(
        &mut self,
        destroy: DestroyAgentContainer,
        reply: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let handle = self.handle.clone();
        self.operate(
            "destroying",
            async move { reply.send(bring_up::destroy_up_to(&*handle, destroy.generation).await) },
            cx,
        );
        Ok(())
    }
}

impl Handler<Vacate> for ContainerActor {
    async fn handle(&mut self, _: Vacate, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let handle = self.handle.clone();
        self.operate("destroying", async move { reply.send(bring_up::vacate(&*handle).await) }, cx);
        Ok(())
    }
}

impl Handler<DestroySession> for ContainerActor {
    async fn handle(&mut self, _: DestroySession, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let handle = self.handle.clone();
        let destroy = async move {
            bring_up::vacate(&*handle).await?;
            handle.remove_volumes().await
        };
        self.operate("destroying", async move { reply.send(destroy.await) }, cx);
        Ok(())
    }
}

impl Handler<ForgetSpool> for ContainerActor {
    async fn handle(&mut self, forget: ForgetSpool, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        self.worker = None;
        let handle = self.handle.clone();
        cx.background(reply.send_when(async move { handle.forget(forget.generation).await }));
        Ok(())
    }
}

impl Handler<DoChore> for ContainerActor {
    async fn handle(
        &mut self,
        DoChore { record, chore }: DoChore,
        reply: Reply<Finished>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let (handle, world) = (self.handle.clone(), &self.family.world);
        let settings = world.settings();
        // The work must stay within reach even if its profile has left the config.
        let profile = settings.profile(&record.spec.profile).cloned().unwrap_or_default();
        let site = ChoreSite {
            live: matches!(record.phase, Phase::Awake { .. }).then_some(record.generation),
            user: record.spec.user,
            lease: record.lease.clone(),
            memory: settings.memory_for(&profile, &world.host),
        };
        cx.background(reply.send_when(async move {
            match handle.chore(&site, &chore).await {
                // The container has just gone, or its worker is stuck.
                Err(error) if site.live.is_some() && error.code == Code::WorkerUnavailable => {
                    handle.chore(&ChoreSite { live: None, ..site }, &chore).await
                }
                result => result,
            }
        }));
        Ok(())
    }
}

impl Handler<Look> for ContainerActor {
    async fn handle(&mut self, Look { container }: Look, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        self.news.notify_one();
        let (handle, session) = (self.handle.clone(), self.family.session.clone());
        cx.background(async move {
            // During an outage nothing is known. The listing that follows it brings another look.
            let Ok(sighting) = handle.inspect().await else { return };
            let exit = match sighting
                .filter(|sighting| sighting.id == container)
                .map(|sighting| sighting.liveness)
            {
                Some(Liveness::Running | Liveness::Created) => return,
                Some(Liveness::Exited(exit)) => exit,
                None => Exit::Vanished,
            };
            session.tell(Died { container, exit });
        });
        Ok(())
    }
}

impl Handler<Probe> for ContainerActor {
    async fn handle(
        &mut self,
        probe: Probe,
        reply: Reply<WorkerStatus>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.ask(probe.target, reply, cx, async |worker| worker.status().await)
    }
}

impl Handler<ProbeWorker> for ContainerActor {
    async fn handle(
        &mut self,
        _: ProbeWorker,
        reply: Reply<WorkerStatus>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        match self.current().await {
            Ok(target) => cx.me().forward(Probe { target }, reply),
            Err(error) => reply.send(Err(error)),
        }
        Ok(())
    }
}

impl Handler<Kill> for ContainerActor {
    async fn handle(
        &mut self,
        Kill { run_token }: Kill,
        reply: Reply<Done>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        match self.current().await {
            Ok(target) => self.ask(target, reply, cx, async move |worker| {
                worker.kill_agent(&KillAgent { run_token }).await.map(|()| Done {})
            })?,
            Err(error) => reply.send(Err(error)),
        }
        Ok(())
    }
}

impl Handler<OpenFeed> for ContainerActor {
    async fn handle(
        &mut self,
        open: OpenFeed,
        reply: Reply<(WorkerStatus, Box<dyn Feed>)>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.ask(open.target, reply, cx, async |worker| {
            let status = worker.status().await?;
            if status.protocol != Some(protocol::VERSION) {
                return Err(Code::WorkerUnavailable.error(
                    "the worker speaks a protocol that this build doesn't; run the build that started it, or `berth restart` the session",
                ));
            }
            Ok((status, worker.feed()))
        })
    }
}

impl Handler<OpenSpool> for ContainerActor {
    async fn handle(
        &mut self,
        open: OpenSpool,
        reply: Reply<Box<dyn Feed>>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        reply.ok(self.worker(open.generation).feed());
        Ok(())
    }
}

impl Handler<Tunnel> for ContainerActor {
    async fn handle(
        &mut self,
        Tunnel { target, port }: Tunnel,
        reply: Reply<Connection>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let upstream = protocol::Upstream { host: None, port };
        self.ask(target, reply, cx, async move |worker| worker.connect_tunnel(&upstream).await)
    }
}

impl Handler<Deliver> for ContainerActor {
    async fn handle(
        &mut self,
        Deliver { target, turn }: Deliver,
        reply: Reply<Admission>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.ask(target, reply, cx, async move |worker| worker.start_turn(&turn).await)
    }
}

impl Handler<OfferInstall> for ContainerActor {
    async fn handle(
        &mut self,
        OfferInstall { target, plan }: OfferInstall,
        reply: Reply<WorkerStatus>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.ask(target, reply, cx, async move |worker| worker.install(&plan).await)
    }
}

impl Handler<EndInstall> for ContainerActor {
    async fn handle(&mut self, end: EndInstall, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        self.ask(end.target, reply, cx, async |worker| worker.interrupt_install().await)
    }
}

impl Handler<EndTurn> for ContainerActor {
    async fn handle(
        &mut self,
        EndTurn { target, turn }: EndTurn,
        reply: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.ask(target, reply, cx, async move |worker| worker.interrupt(&turn).await)
    }
}

impl Handler<PassAnswer> for ContainerActor {
    async fn handle(
        &mut self,
        PassAnswer { target, answer }: PassAnswer,
        reply: Reply<Done>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.ask(target, reply, cx, async move |worker| worker.answer(&answer).await.map(|()| Done {}))
    }
}

impl Handler<Run> for ContainerActor {
    async fn handle(
        &mut self,
        Run { target, command, stdin }: Run,
        reply: Reply<ExecOutput>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.ask(target, reply, cx, async move |worker| worker.exec(&command, stdin.as_bytes()).await)
    }
}

impl Handler<Connect> for ContainerActor {
    async fn handle(
        &mut self,
        connect: Connect,
        reply: Reply<Connection>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.ask(connect.target, reply, cx, async |worker| worker.connect_exec().await)
    }
}
