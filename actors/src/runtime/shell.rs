//! The ractor actor that runs one incarnation of one of ours.

use std::marker::PhantomData;

use ractor::{ActorCell, ActorErr, ActorProcessingErr, ActorRef, ActorRuntime, SupervisionEvent};
use tokio::{
    sync::{OwnedMutexGuard, mpsc, oneshot},
    task::JoinHandle,
};

use super::{
    Actor, Addr, AddressBook, AnyActor, Context, Restart, RunState,
    book::Node,
    children::{Children, Started},
    stall,
};
use crate::model::{Code, Error, Result};

pub(super) enum Bell {
    Mail,
    /// This child's backoff is over.
    Restart(String),
}

pub(super) struct Launch<A: Actor> {
    pub addr: Addr<A>,
    pub book: AddressBook,
    pub restart: Restart,
    pub args: A::Args,
}

impl<A: Actor> Clone for Launch<A> {
    fn clone(&self) -> Self {
        Self {
            addr: self.addr.clone(),
            book: self.book.clone(),
            restart: self.restart,
            args: self.args.clone(),
        }
    }
}

type StartReport = Option<oneshot::Sender<Result<()>>>;

struct Shell<A: Actor>(PhantomData<fn() -> A>);

struct Incarnation<A: Actor> {
    launch: Launch<A>,
    report: StartReport,
    running: Option<Running<A>>,
}

struct Running<A> {
    actor: A,
    cx: Context<A>,
    /// Last, so that it is released only after the actor and its tasks are dropped.
    _turn: OwnedMutexGuard<()>,
}

pub(super) async fn spawn<A: Actor>(
    launch: Launch<A>,
    report: StartReport,
    parent: Option<ActorCell>,
) -> Result<(ActorCell, JoinHandle<()>)> {
    // Unnamed, because ractor's names are process-wide.
    let (shell, incarnation) = (Shell(PhantomData), Incarnation { launch, report, running: None });
    let spawned = match parent {
        Some(parent) => ActorRuntime::spawn_linked(None, shell, incarnation, parent).await,
        None => ActorRuntime::spawn(None, shell, incarnation).await,
    };
    spawned.map(|(actor, ended)| (actor.get_cell(), ended)).map_err(|error| Code::Internal.error(error))
}

/// Runs a start or a handler. One that fails, hangs or panics takes the actor's descendants with it.
async fn attempt<A: Actor, T>(addr: &Addr<A>, work: impl Future<Output = Result<T>>) -> Result<T> {
    struct Fall<'a>(&'a Node);
    impl Drop for Fall<'_> {
        fn drop(&mut self) {
            self.0.kill_descendants();
        }
    }
    let fall = Fall(addr.node());
    let value = stall::watch(A::STALL_LIMIT, work).await?;
    std::mem::forget(fall);
    Ok(value)
}

impl<A: Actor> Incarnation<A> {
    fn finish(&self, myself: &ActorRef<Bell>) {
        if self.launch.restart != Restart::Permanent {
            self.launch.addr.0.close();
        }
        myself.stop(None);
    }
}

impl<A: Actor> ractor::Actor for Shell<A> {
    type Msg = Bell;
    type State = Incarnation<A>;
    type Arguments = Incarnation<A>;

    /// This runs inside the parent, so the actor's own start is left to `post_start`.
    async fn pre_start(
        &self,
        myself: ActorRef<Bell>,
        state: Self::State,
    ) -> Result<Self::State, ActorProcessingErr> {
        state.launch.addr.0.attach(myself);
        Ok(state)
    }

    async fn post_start(
        &self,
        myself: ActorRef<Bell>,
        state: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let Launch { addr, book, args, .. } = state.launch.clone();
        let turn = addr.node().turn.clone().lock_owned().await;
        let mut cx = Context::new(addr.clone(), Children::new(book, addr.0.clone(), myself.clone()));
        let start = async {
            let actor = A::start(args, &mut cx).await?;
            if std::mem::take(&mut addr.node().life().next_start_fails) {
                return Err(Code::Internal.error("an injected failure to start"));
            }
            Ok(actor)
        };
        let started = Box::pin(attempt(&addr, start)).await;
        if started.is_ok() {
            cx.children.close_unwanted();
            let mut life = addr.node().life();
            if life.state != RunState::Stopped {
                life.state = RunState::Running;
            }
        }
        if let Some(report) = state.report.take() {
            let _ = report.send(started.as_ref().map(drop).map_err(Error::clone));
        }
        if cx.finished {
            state.finish(&myself);
        } else {
            state.running = Some(Running { actor: started?, cx, _turn: turn });
        }
        Ok(())
    }

    async fn handle(
        &self,
        myself: ActorRef<Bell>,
        bell: Bell,
        state: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let Some(Running { actor, cx, .. }) = &mut state.running else { return Ok(()) };
        match bell {
            Bell::Mail => {
                if let Some(letter) = state.launch.addr.0.pop() {
                    attempt(&state.launch.addr, letter.deliver(actor, cx)).await?;
                }
            }
            Bell::Restart(name) => cx.children.restart(&name).await?,
        }
        if cx.finished {
            state.finish(&myself);
        }
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<Bell>,
        event: SupervisionEvent,
        state: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let (Some(Running { actor, cx, .. }), Some((id, failure))) = (&mut state.running, exit_of(event))
        else {
            return Ok(());
        };
        if let Some(name) = cx.children.exited(id, failure.as_deref()).await? {
            let gave_up = actor.child_gave_up(&name, failure.as_deref().unwrap_or("it exited"));
            Box::pin(attempt(&state.launch.addr, gave_up)).await?;
        }
        Ok(())
    }

    async fn post_stop(&self, _: ActorRef<Bell>, state: &mut Self::State) -> Result<(), ActorProcessingErr> {
        if let Some(mut running) = state.running.take() {
            running.cx.children.stop_all().await;
        }
        Ok(())
    }
}

/// Which child ended, and why if it didn't finish by itself.
fn exit_of(event: SupervisionEvent) -> Option<(ractor::ActorId, Option<String>)> {
    match event {
        SupervisionEvent::ActorTerminated(child, _, reason) => Some((child.get_id(), reason)),
        SupervisionEvent::ActorFailed(child, error) => {
            let failure = match error.downcast::<ActorErr>() {
                Ok(error) => error.to_string(),
                Err(error) if error.is::<Error>() => error.to_string(),
                Err(payload) => format!("panicked: {payload}"),
            };
            Some((child.get_id(), Some(failure)))
        }
        _ => None,
    }
}

/// A running tree, held by whoever must exit when its root does.
pub struct Tree<A> {
    root: Addr<A>,
    cell: ActorCell,
    ended: mpsc::Receiver<Option<String>>,
    keeper: ActorRef<()>,
}

/// Stands above the root, only to hear how it ended.
struct Keeper(mpsc::Sender<Option<String>>);

impl ractor::Actor for Keeper {
    type Msg = ();
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<()>, (): ()) -> Result<(), ActorProcessingErr> {
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<()>,
        event: SupervisionEvent,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        if let Some((_, failure)) = exit_of(event) {
            let _ = self.0.try_send(failure);
        }
        Ok(())
    }
}

impl<A: Actor> Tree<A> {
    /// Returns once the root and the children that it waits for are running.
    pub async fn start(book: AddressBook, args: A::Args) -> Result<Self> {
        let (sender, ended) = mpsc::channel(1);
        let (keeper, _) = ActorRuntime::spawn(None, Keeper(sender), ())
            .await
            .map_err(|error| Code::Internal.error(error))?;
        let root = book.open::<A>("/".into());
        let launch = Launch { addr: root.clone(), book, restart: Restart::Permanent, args };
        let (report, started) = oneshot::channel();
        let (cell, _) = spawn(launch, Some(report), Some(keeper.get_cell())).await?;
        let tree = Self { root, cell, ended, keeper };
        Started(Some(started)).wait("/").await?;
        Ok(tree)
    }

    pub fn root(&self) -> &Addr<A> {
        &self.root
    }

    /// Asks the root to stop its children in reverse order, and then itself.
    pub fn stop(&self) {
        self.cell.stop(None);
    }

    /// Waits for the root to end. It is an error unless the root finished or was asked to stop.
    pub async fn ended(&mut self) -> Result<()> {
        let failure = self.ended.recv().await.flatten();
        self.root.0.close();
        failure.map_or(Ok(()), |failure| {
            Err(Code::Internal.error(format_args!("the root actor failed: {failure}")))
        })
    }
}

impl<A> Drop for Tree<A> {
    fn drop(&mut self) {
        self.keeper.kill();
    }
}
