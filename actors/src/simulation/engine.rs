//! An engine in memory. `container::contract` holds it to what Docker does.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};

use super::{
    absent::{Absent, not_simulated},
    faults::Flaw,
    worker::{FakeWorker, Process},
    world::{Handle, Link, Port, State},
};
use crate::{
    chore::{Chore, Finished},
    clock,
    limits::MIB,
    model::{Code, ContainerId, Exit, Generation, ImageId, ProgressSink, Result, SessionId, User},
    ports::{
        ChoreSite, Container, ContainerPermit, ContainerSpec, Engine, EngineEvent, EngineInfo, GatewayPermit,
        Gateways, Holder, HostFiles, HostMemory, Liveness, Sample, Sighting, Stack, StackPermit, Weight,
        Worker,
    },
};

pub const HOST_MEMORY: u64 = 16 * 1024 * MIB;

pub struct FakeContainer {
    pub sighting: Sighting,
    /// While it runs.
    pub worker: Option<Process>,
}

impl State {
    fn has_container(&self, session: &SessionId, id: &ContainerId) -> bool {
        self.containers.get(session).is_some_and(|container| container.sighting.id == *id)
    }

    fn create_container(&mut self, session: SessionId, spec: ContainerSpec) -> Result<ContainerId> {
        if self.containers.contains_key(&session) {
            return Err(Code::DockerFailed.error("the name is taken"));
        }
        let id = ContainerId(format!("{:08x}", self.random.u32(..)));
        let ContainerSpec { generation, image, .. } = spec;
        let sighting = Sighting {
            id: id.clone(),
            session: session.clone(),
            generation,
            image,
            liveness: Liveness::Created,
        };
        self.containers.insert(session, FakeContainer { sighting, worker: None });
        Ok(id)
    }

    fn start_container(&mut self, session: &SessionId, id: &ContainerId) -> Result<()> {
        let container = self.containers.get_mut(session).filter(|container| container.sighting.id == *id);
        let container = container.ok_or_else(|| Code::DockerFailed.error("there is no such container"))?;
        let spool = self.homes.get(session).and_then(|home| home.spools.get(&container.sighting.generation));
        if spool.is_none() || !self.workspaces.contains_key(session) {
            return Err(Code::ContainerRefused.error("a directory that it mounts is missing"));
        }
        if container.sighting.liveness == Liveness::Created {
            (container.sighting.liveness, container.worker) = (Liveness::Running, Some(Process::default()));
        }
        Ok(())
    }

    /// At the daemon's request.
    fn stop_container(&mut self, session: &SessionId, id: &ContainerId) {
        if self.has_container(session, id) {
            self.audit_stop(session);
            self.end_container(session, 0);
        }
    }

    pub fn end_container(&mut self, session: &SessionId, code: i32) {
        let Some(FakeContainer { sighting, worker }) = self.containers.get_mut(session) else { return };
        if worker.take().is_some() {
            sighting.liveness = Liveness::Exited(Exit::Code { code, out_of_memory: false });
            let death = EngineEvent::Died { session: session.clone(), container: sighting.id.clone() };
            self.subscribers.retain(|subscriber| subscriber.send(death.clone()).is_ok());
            if let (Some(home), Some(Flaw::SpoolDiesWithContainer)) = (self.homes.get_mut(session), self.flaw)
            {
                home.spools.values_mut().for_each(Vec::clear);
            }
        }
    }

    fn weigh(&self) -> Sample {
        let bytes = Some(if clock::now() < self.spells.memory_pressure { 1100 * MIB } else { 100 * MIB });
        let running = self.containers.iter().filter(|(_, container)| container.worker.is_some());
        let weights = running.map(|(session, container)| Weight {
            container: container.sighting.id.clone(),
            holder: Holder::Agent(session.clone()),
            bytes,
        });
        Sample { host: HostMemory { total: HOST_MEMORY, used: 0 }, containers: weights.collect() }
    }
}

#[async_trait]
impl Engine for Link {
    async fn connect(&self) -> Result<EngineInfo> {
        let info = EngineInfo { version: "fake".into(), api_version: "fake".into() };
        self.ask(Port::Engine, "connect".into(), |_| Ok(info)).await
    }

    fn events(&self) -> BoxStream<'static, Result<EngineEvent>> {
        let (subscriber, mut news) = tokio::sync::mpsc::unbounded_channel();
        let mut state = self.world.lock();
        if clock::now() >= state.spells.outage {
            state.subscribers.push(subscriber);
        }
        let link = self.clone();
        let deliver = move |event: EngineEvent| {
            let link = link.clone();
            async move { link.reply(Port::Engine, Ok(event)).await }
        };
        stream::poll_fn(move |cx| news.poll_recv(cx)).then(deliver).boxed()
    }

    async fn list(&self) -> Result<Vec<Sighting>> {
        let listed = |FakeContainer { sighting, .. }: &FakeContainer| match sighting.liveness {
            Liveness::Exited(_) => {
                Sighting { liveness: Liveness::Exited(Exit::Vanished), ..sighting.clone() }
            }
            _ => sighting.clone(),
        };
        self.ask(Port::Engine, "list".into(), |state| Ok(state.containers.values().map(listed).collect()))
            .await
    }

    async fn memory(&self) -> Result<Sample> {
        self.ask(Port::Engine, "weigh".into(), |state| Ok(state.weigh())).await
    }

    async fn volume_sizes(&self) -> Result<Vec<(SessionId, u64)>> {
        not_simulated()
    }

    async fn local_image(&self, name: &str, _: User) -> Result<Option<ImageId>> {
        self.ask(Port::Engine, "find the image".into(), |_| Ok(Some(ImageId(name.into())))).await
    }

    async fn image(&self, name: &str, _: User, _: ProgressSink) -> Result<ImageId> {
        self.ask(Port::Engine, "fetch the image".into(), |_| Ok(ImageId(name.into()))).await
    }

    async fn stamp_host_files(&self, _: HostFiles) -> Result<u64> {
        Ok(0)
    }

    fn container(&self, permit: ContainerPermit) -> Arc<dyn Container> {
        self.handle(permit.session())
    }

    fn gateways(&self, _: GatewayPermit) -> Arc<dyn Gateways> {
        Arc::new(Absent)
    }

    async fn list_stacks(&self) -> Result<BTreeMap<SessionId, bool>> {
        Ok(BTreeMap::new())
    }

    fn stack(&self, _: StackPermit) -> Arc<dyn Stack> {
        Arc::new(Absent)
    }
}

impl Handle {
    async fn request(
        &self,
        what: &str,
        container: &ContainerId,
        effect: fn(&mut State, &SessionId, &ContainerId) -> Result<()>,
    ) -> Result<()> {
        let (id, container) = (self.id.clone(), container.clone());
        self.link
            .send(Port::Engine, format!("{id} {what} {container}"), move |state| {
                effect(state, &id, &container)
            })
            .await
    }
}

#[async_trait]
impl Container for Handle {
    async fn inspect(&self) -> Result<Option<Sighting>> {
        let inspect =
            |state: &mut State| Ok(state.containers.get(&self.id).map(|found| found.sighting.clone()));
        self.link.ask(Port::Engine, format!("{} inspect", self.id), inspect).await
    }

    async fn create(&self, spec: &ContainerSpec) -> Result<ContainerId> {
        self.on_disk("prepare a spool", |state, id| {
            state.homes.entry(id.clone()).or_default().spools.entry(spec.generation).or_default();
            Ok(())
        })
        .await?;
        let (id, spec) = (self.id.clone(), spec.clone());
        self.link
            .send(Port::Engine, format!("{id} create"), move |state| state.create_container(id, spec))
            .await
    }

    async fn start(&self, id: &ContainerId) -> Result<()> {
        self.request("start", id, State::start_container).await
    }

    async fn stop(&self, id: &ContainerId, _: Duration) -> Result<()> {
        self.request("stop", id, |state, session, id| {
            state.stop_container(session, id);
            Ok(())
        })
        .await
    }

    async fn remove(&self, id: &ContainerId) -> Result<()> {
        self.request("remove", id, |state, session, id| {
            state.stop_container(session, id);
            state.containers.retain(|_, container| container.sighting.id != *id);
            Ok(())
        })
        .await
    }

    async fn last_words(&self, _: &ContainerId) -> Result<String> {
        Ok(String::new())
    }

    async fn remove_children(&self) -> Result<()> {
        let remove = |state: &mut State| {
            if state.spells.children_are_stuck {
                Err(Code::DockerFailed.error("one is stuck"))
            } else {
                Ok(())
            }
        };
        self.link.ask(Port::Engine, format!("{} remove its children", self.id), remove).await
    }

    async fn remove_volumes(&self) -> Result<()> {
        self.link.ask(Port::Engine, format!("{} remove its volumes", self.id), |_| Ok(())).await
    }

    async fn forget(&self, up_to: Generation) -> Result<()> {
        self.on_disk("remove its spools", |state, id| {
            if let Some(home) = state.homes.get_mut(id) {
                home.spools.retain(|&generation, _| generation > up_to);
            }
            Ok(())
        })
        .await
    }

    async fn chore(&self, site: &ChoreSite, chore: &Chore) -> Result<Finished> {
        let port = if site.live.is_some() { Port::Worker } else { Port::Engine };
        let report =
            self.link.ask(port, format!("{} {chore:?}", self.id), |state| state.do_chore(&self.id, chore));
        Ok(Finished { report: report.await?, artifact: None })
    }

    fn worker(&self, generation: Generation) -> Arc<dyn Worker> {
        Arc::new(FakeWorker { link: self.link.clone(), id: self.id.clone(), generation })
    }
}
