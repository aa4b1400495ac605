//! One standby, from its record to its claim or its removal. Its own actors do the work.

use std::{collections::HashSet, time::Duration};

use tokio::time::Instant;

use super::{
    Demand, ImagesChanged, Pool, Retire, Stage, StandbyStopped,
    policy::{Kind, Slot},
};
use crate::{
    engine::FindImage,
    model::{Code, Error, ImageId, Result, SessionId, SessionRecord, StopCause},
    runtime::{Addr, Context, Handler, Policy, Reply, Task, message},
    session::{AwaitInstall, Change, Remove, Session, Stored, Wake},
    settings::HOST_IMAGE,
};

const REMOVAL_RETRY: Duration = Duration::from_secs(2);
const IMAGE_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// What goes with a slot, and that the policy need not know.
pub(super) struct Tending {
    born: Instant,
    image_name: String,
    image: Option<ImageId>,
    /// Awaits the end of its stage.
    work: Option<Task>,
    image_check: Option<Task>,
    mourners: Vec<Reply<bool>>,
    removal_failed: bool,
}

impl Tending {
    pub fn is_stuck(&self) -> bool {
        self.removal_failed
    }
}

message! { Started { id: SessionId, image: Result<Option<ImageId>> } -> () }
message! { Installed { id: SessionId, result: Result<()> } -> () }
message! { ImageChecked { id: SessionId, is_current: bool } -> () }
message! { ImagePollDue {} -> () }
message! { pub(super) Failed { id: SessionId, cause: Error } -> () }
message! { RemovalEnded { id: SessionId, result: Result<()> } -> () }
message! { RetryRemoval { id: SessionId } -> () }

/// One whose install failed is worse than a cold start, whose own may work.
async fn await_install(actor: Addr<Session>) -> Result<()> {
    match actor.insist(AwaitInstall {}).await?.last_install {
        Some(install) if !install.worked() => {
            let why = install.reason.or(install.exit_code.map(|code| format!("exit code {code}")));
            Err(Code::WorkspaceUnavailable
                .error(format_args!("its install failed: {}", why.unwrap_or_default())))
        }
        _ => Ok(()),
    }
}

impl Pool {
    pub(super) fn slot(&mut self, id: &SessionId) -> Option<&mut Slot> {
        self.slots.iter_mut().find(|slot| slot.id == *id)
    }

    async fn actor(&self, id: &SessionId, cx: &mut Context<Self>) -> Result<Addr<Session>> {
        cx.spawn(id.as_str(), Policy::TRANSIENT, (self.args.world.clone(), id.clone())).await
    }

    fn enter(&mut self, id: &SessionId, stage: Stage, work: Option<Task>) {
        if let Some(slot) = self.slot(id) {
            slot.stage = stage;
        }
        if let Some(tending) = self.tending.get_mut(id) {
            tending.work = work;
        }
    }

    /// The same for a new record, one of the last incarnation's, and one of an earlier daemon's.
    pub(super) async fn adopt(&mut self, record: &SessionRecord, cx: &mut Context<Self>) -> Result<()> {
        let (Some(standby), id) = (record.standby, record.id.clone()) else { return Ok(()) };
        self.slots.push(Slot {
            id: id.clone(),
            kind: Kind::of(record),
            stamp: standby.stamp,
            since: record.created_at,
            stage: Stage::Starting,
            doubted: false,
            condemned: false,
        });
        let tending = Tending {
            born: Instant::now(),
            image_name: record.spec.image.clone(),
            image: None,
            work: None,
            image_check: None,
            mourners: Vec::new(),
            removal_failed: false,
        };
        self.tending.insert(id.clone(), tending);
        if standby.daemon != self.args.daemon || crate::session::machine::admit_use(record).is_err() {
            return self.retire(&id, cx).await;
        }
        let actor = self.actor(&id, cx).await?;
        let start = cx.task(async move {
            let view = actor.insist(Wake {}).await;
            Started { id, image: view.map(|view| view.container.map(|container| container.image)) }
        });
        self.enter(&record.id, Stage::Starting, Some(start));
        Ok(())
    }

    /// Ends its actors, and leaves its container and its directories as they are.
    pub(super) fn forget(&mut self, id: &SessionId, cx: &mut Context<Self>) -> Option<Slot> {
        cx.dismiss(id.as_str());
        let mourners = self.tending.remove(id).into_iter().flat_map(|tending| tending.mourners);
        mourners.for_each(|reply| reply.ok(false));
        self.slots.extract_if(.., |slot| slot.id == *id).next()
    }

    pub(super) async fn retire(&mut self, id: &SessionId, cx: &mut Context<Self>) -> Result<()> {
        let (world, doomed) = (self.args.world.clone(), id.clone());
        let removal = match world.commit(id, Change::RetireStandby).await {
            Ok(record) if !record.is_standby() => {
                self.forget(id, cx);
                return Ok(());
            }
            Ok(record) => {
                let actor = self.actor(id, cx).await?;
                actor.tell(Stored { record });
                Ok(actor)
            }
            Err(error) => Err(error),
        };
        let work = cx.task(async move {
            let removed = async { removal?.insist(Remove { discard: true }).await }.await;
            // Its actor may have finished the removal, and stopped, before it was asked.
            let is_gone = world.load(&doomed).await.is_err_and(|error| error.code == Code::UnknownSession);
            RemovalEnded { id: doomed, result: if is_gone { Ok(()) } else { removed.map(drop) } }
        });
        self.enter(id, Stage::Leaving, Some(work));
        Ok(())
    }

    /// Holds it against its kind.
    fn blame(&mut self, id: &SessionId, cause: String) {
        let Some(Slot { kind, .. }) = self.slot(id).cloned() else { return };
        let born = self.tending.get(id).map(|tending| tending.born);
        if let Some((demand, born)) = self.demand(&kind).zip(born) {
            demand.strike(born, cause);
        }
    }

    async fn fail(&mut self, id: &SessionId, cause: Error, cx: &mut Context<Self>) -> Result<()> {
        let Some(Slot { kind, stage, .. }) = self.slot(id).cloned() else { return Ok(()) };
        match cause.code {
            _ if stage == Stage::Leaving => return Ok(()),
            Code::DockerUnavailable | Code::StoreFailed => self.pause(&kind, cause, cx),
            _ => {
                tracing::warn!(session = %id, %cause, "a standby failed");
                self.blame(id, cause.message);
            }
        }
        self.retire(id, cx).await?;
        self.hush(cx);
        self.settle(cx).await
    }

    /// Withholds it from claims until Docker has said that its image's name still means its image.
    fn doubt_image(&mut self, id: &SessionId, cx: &Context<Self>) {
        // The host image is named by its content.
        let Some(tending) = self.tending.get_mut(id).filter(|tending| tending.image_name != HOST_IMAGE)
        else {
            return;
        };
        let Some(own) = tending.image.clone() else { return };
        let (world, checked) = (self.args.world.clone(), id.clone());
        let find = FindImage { name: tending.image_name.clone(), user: world.host.managed_user() };
        tending.image_check = Some(cx.task(async move {
            ImageChecked { id: checked, is_current: world.engine.insist(find).await == Ok(Some(own)) }
        }));
        if let Some(slot) = self.slot(id) {
            slot.doubted = true;
        }
    }

    /// Some engines send no event when a BuildKit build takes over a name.
    fn poll_images(&mut self, cx: &Context<Self>) {
        let images: HashSet<_> = (self.slots.iter().filter(|slot| slot.stage != Stage::Leaving))
            .filter_map(|slot| self.tending.get(&slot.id).filter(|tending| tending.image_name != HOST_IMAGE))
            .filter_map(|tending| Some((tending.image_name.clone(), tending.image.clone()?)))
            .collect();
        let world = self.args.world.clone();
        self.image_poll = (!images.is_empty()).then(|| {
            cx.task(async move {
                for (name, own) in images {
                    let found = world.engine.call(FindImage { name, user: world.host.managed_user() }).await;
                    if found.is_ok_and(|found| found != Some(own)) {
                        world.pool.tell(ImagesChanged {});
                    }
                }
                tokio::time::sleep(IMAGE_POLL_INTERVAL).await;
                ImagePollDue {}
            })
        });
    }
}

impl Handler<Started> for Pool {
    async fn handle(
        &mut self,
        Started { id, image }: Started,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let Some(tending) = self.tending.get_mut(&id) else { return Ok(()) };
        tending.image = match image {
            Ok(image) => image,
            Err(cause) => return self.fail(&id, cause, cx).await,
        };
        self.doubt_image(&id, cx);
        self.poll_images(cx);
        let (actor, installing) = (self.actor(&id, cx).await?, id.clone());
        let install =
            cx.task(async move { Installed { id: installing, result: await_install(actor).await } });
        self.enter(&id, Stage::Installing, Some(install));
        self.settle(cx).await
    }
}

impl Handler<Installed> for Pool {
    async fn handle(
        &mut self,
        Installed { id, result }: Installed,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        if let Err(cause) = result {
            return self.fail(&id, cause, cx).await;
        }
        self.enter(&id, Stage::Ready, None);
        self.settle(cx).await
    }
}

impl Handler<Failed> for Pool {
    async fn handle(
        &mut self,
        Failed { id, cause }: Failed,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.fail(&id, cause, cx).await
    }
}

impl Handler<StandbyStopped> for Pool {
    async fn handle(&mut self, stopped: StandbyStopped, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let cause = match stopped.cause {
            StopCause::StartFailed { error } => error,
            cause => Code::WorkerUnavailable.error(cause),
        };
        self.fail(&stopped.id, cause, cx).await
    }
}

impl Handler<ImagesChanged> for Pool {
    async fn handle(&mut self, _: ImagesChanged, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        for id in self.tending.keys().cloned().collect::<Vec<_>>() {
            self.doubt_image(&id, cx);
        }
        self.demands.iter_mut().for_each(Demand::resume);
        self.settle(cx).await
    }
}

impl Handler<ImagePollDue> for Pool {
    async fn handle(&mut self, _: ImagePollDue, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        self.poll_images(cx);
        Ok(())
    }
}

impl Handler<ImageChecked> for Pool {
    async fn handle(&mut self, checked: ImageChecked, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        if let Some(slot) = self.slot(&checked.id) {
            slot.doubted = false;
            slot.condemned |= !checked.is_current;
        }
        self.settle(cx).await
    }
}

impl Handler<Retire> for Pool {
    async fn handle(
        &mut self,
        Retire { id }: Retire,
        reply: Reply<bool>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let Some(tending) = self.tending.get_mut(&id) else {
            reply.ok(false);
            return Ok(());
        };
        tending.mourners.push(reply);
        if let Some(slot) = self.slot(&id) {
            slot.condemned = true;
        }
        // Or a standby that tips memory over the line would be made and reclaimed for ever.
        self.blame(&id, "a standby had to be given up".into());
        self.hush(cx);
        self.settle(cx).await
    }
}

impl Handler<RemovalEnded> for Pool {
    async fn handle(&mut self, ended: RemovalEnded, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let RemovalEnded { id, result } = ended;
        let Some(tending) = self.tending.get_mut(&id) else { return Ok(()) };
        tending.mourners.drain(..).for_each(|reply| reply.send(result.clone().map(|()| true)));
        match result {
            Ok(()) => drop(self.forget(&id, cx)),
            Err(cause) => {
                if !std::mem::replace(&mut tending.removal_failed, true) {
                    tracing::warn!(session = %id, %cause, "a retired standby stays for now");
                }
                tending.work = Some(cx.after(REMOVAL_RETRY, RetryRemoval { id }));
            }
        }
        self.settle(cx).await
    }
}

impl Handler<RetryRemoval> for Pool {
    async fn handle(
        &mut self,
        RetryRemoval { id }: RetryRemoval,
        _: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.retire(&id, cx).await
    }
}
