//! `/engine`: the connection to Docker, its events, and its images.
//!
//! An outage is a state here, never a failure of the actor. Events are only hints: whoever gets one looks
//! at Docker itself. Since events can be missed, `/sessions` gets a full listing after every connect and
//! at intervals.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::{
    container::{ContainerActor, Look},
    model::{Code, Error, ImageId, ProgressSink, Result, SessionId, User},
    pool::{self, Pool},
    ports::{Engine, EngineEvent, EngineInfo, HostFiles, Sample},
    runtime::{
        Actor, Addr, AddressBook, Backoff, Context, Handler, PATIENT, Reply, Route, Task, message,
        public_message,
    },
    session::{OutOfMemory, Session},
    sessions::{Census, Sessions, path_of},
};

const CENSUS_INTERVAL: Duration = Duration::from_secs(30);
const RECONNECT: Backoff = Backoff { second: Duration::from_millis(100), ceiling: Duration::from_secs(2) };

#[derive(Clone)]
pub struct Args {
    pub engine: Arc<dyn Engine>,
    pub sessions: Addr<Sessions>,
}

pub struct EngineActor {
    args: Args,
    contact: Contact,
    /// Since contact last held for a while.
    losses: usize,
    watch: Task,
    waiting: Vec<Reply<EngineInfo>>,
    fetches: HashMap<(String, User), Fetch>,
}

enum Contact {
    Connecting,
    Up(EngineInfo, tokio::time::Instant),
    Down(Error),
}

/// One import or pull, shared by all who want that image.
struct Fetch {
    progress: ProgressSink,
    waiting: Vec<Reply<ImageId>>,
    _task: Task,
}

public_message! {
    /// Report Docker's version, or why it can't be reached. During an outage this tries to connect at once.
    "check" Check {} -> EngineInfo
}

public_message! {
    /// Connect anew and compare every record with what Docker has.
    "reconcile" Reconcile {} -> EngineInfo
}

message! {
    #[derive(Clone)]
    pub FetchImage { name: String, user: User } -> ImageId, within PATIENT
}

message! {
    #[derive(Clone)]
    pub FindImage { name: String, user: User } -> Option<ImageId>
}

message! {
    #[derive(Clone)]
    pub StampHostFiles { files: HostFiles } -> u64
}

message! {
    #[derive(Clone)]
    pub Weigh {} -> Sample
}

message! { Connected { info: EngineInfo } -> () }
message! { Lost { error: Error } -> () }
message! { Fetched { image: (String, User), result: Result<ImageId> } -> () }

message! { pub MeasureVolumes {} -> Vec<(SessionId, u64)>, within PATIENT }

impl Actor for EngineActor {
    const KIND: &'static str = "engine";
    type Args = Args;

    async fn start(args: Args, cx: &mut Context<Self>) -> Result<Self> {
        let watch = watch_after(Duration::ZERO, &args, cx);
        Ok(Self {
            args,
            contact: Contact::Connecting,
            losses: 0,
            watch,
            waiting: Vec::new(),
            fetches: HashMap::new(),
        })
    }

    fn status(&self) -> Value {
        let fetching: Vec<_> = self.fetches.keys().map(|(name, _)| name).collect();
        match &self.contact {
            Contact::Connecting => json!({ "docker": "connecting", "fetching": fetching }),
            Contact::Up(info, _) => json!({ "docker": "up", "engine": info, "fetching": fetching }),
            Contact::Down(error) => {
                json!({ "docker": "down", "problem": error.message, "fetching": fetching })
            }
        }
    }

    fn routes() -> Vec<Route<Self>> {
        vec![Route::to::<Check>(), Route::to::<Reconcile>()]
    }
}

fn watch_after(delay: Duration, args: &Args, cx: &Context<EngineActor>) -> Task {
    let (args, me, book) = (args.clone(), cx.me().clone(), cx.book().clone());
    cx.task(async move {
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let Err(error) = watch(args, me, book).await;
        Lost { error }
    })
}

async fn watch(args: Args, me: Addr<EngineActor>, book: AddressBook) -> Result<std::convert::Infallible> {
    let info = args.engine.connect().await?;
    // Subscribe, then list: what happens in between is then in one or the other.
    let mut events = args.engine.events();
    args.sessions.tell(Census { sightings: args.engine.list().await? });
    pass_on(EngineEvent::ImagesChanged, &book);
    me.tell(Connected { info });

    let mut census = tokio::time::interval_at(tokio::time::Instant::now() + CENSUS_INTERVAL, CENSUS_INTERVAL);
    census.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            _ = census.tick() => args.sessions.tell(Census { sightings: args.engine.list().await? }),
            event = events.next() => {
                pass_on(event.ok_or_else(|| Code::DockerUnavailable.error("Docker closed its event stream"))??, &book);
            }
        }
    }
}

fn pass_on(event: EngineEvent, book: &AddressBook) {
    match event {
        EngineEvent::ImagesChanged => {
            if let Some(pool) = book.find::<Pool>(pool::PATH) {
                pool.tell(pool::ImagesChanged {});
            }
        }
        EngineEvent::Died { session, container } => {
            if let Some(actor) =
                book.find::<ContainerActor>(&format!("{}/container", path_of(book, &session)))
            {
                actor.tell(Look { container });
            }
        }
        EngineEvent::OutOfMemory { session, container } => {
            if let Some(actor) = book.find::<Session>(&path_of(book, &session)) {
                actor.tell(OutOfMemory { container });
            }
        }
    }
}

impl Handler<Connected> for EngineActor {
    async fn handle(
        &mut self,
        Connected { info }: Connected,
        _: Reply<()>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        tracing::info!(version = info.version, "connected to Docker");
        self.waiting.drain(..).for_each(|reply| reply.ok(info.clone()));
        self.contact = Contact::Up(info, tokio::time::Instant::now());
        Ok(())
    }
}

impl Handler<Lost> for EngineActor {
    async fn handle(&mut self, Lost { error }: Lost, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        if matches!(&self.contact, Contact::Up(_, since) if since.elapsed() > RECONNECT.ceiling) {
            self.losses = 0;
        }
        if !matches!(self.contact, Contact::Down(_)) {
            tracing::warn!(cause = %error, "Docker is out of reach");
        }
        self.waiting.drain(..).for_each(|reply| reply.send(Err(error.clone())));
        self.contact = Contact::Down(error);
        self.watch = watch_after(RECONNECT.delay(self.losses), &self.args, cx);
        self.losses += 1;
        Ok(())
    }
}

impl Handler<Check> for EngineActor {
    async fn handle(&mut self, _: Check, reply: Reply<EngineInfo>, cx: &mut Context<Self>) -> Result<()> {
        match &self.contact {
            Contact::Up(info, _) => reply.ok(info.clone()),
            Contact::Down(_) if self.waiting.is_empty() => return self.handle(Reconcile {}, reply, cx).await,
            _ => self.waiting.push(reply),
        }
        Ok(())
    }
}

impl Handler<Reconcile> for EngineActor {
    async fn handle(&mut self, _: Reconcile, reply: Reply<EngineInfo>, cx: &mut Context<Self>) -> Result<()> {
        self.waiting.push(reply);
        self.watch = watch_after(Duration::ZERO, &self.args, cx);
        Ok(())
    }
}

impl Handler<Weigh> for EngineActor {
    async fn handle(&mut self, _: Weigh, reply: Reply<Sample>, cx: &mut Context<Self>) -> Result<()> {
        let engine = self.args.engine.clone();
        cx.background(reply.send_when(async move { engine.memory().await }));
        Ok(())
    }
}

impl Handler<FindImage> for EngineActor {
    async fn handle(
        &mut self,
        find: FindImage,
        reply: Reply<Option<ImageId>>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let engine = self.args.engine.clone();
        cx.background(reply.send_when(async move { engine.local_image(&find.name, find.user).await }));
        Ok(())
    }
}

impl Handler<StampHostFiles> for EngineActor {
    async fn handle(
        &mut self,
        stamp: StampHostFiles,
        reply: Reply<u64>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let engine = self.args.engine.clone();
        cx.background(reply.send_when(async move { engine.stamp_host_files(stamp.files).await }));
        Ok(())
    }
}

impl Handler<FetchImage> for EngineActor {
    async fn handle(
        &mut self,
        fetch: FetchImage,
        reply: Reply<ImageId>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let fetch = self.fetches.entry((fetch.name, fetch.user)).or_insert_with_key(|image| {
            let progress = ProgressSink::default();
            let (engine, image, sink) = (self.args.engine.clone(), image.clone(), progress.clone());
            let task = cx
                .task(async move { Fetched { result: engine.image(&image.0, image.1, sink).await, image } });
            Fetch { progress, waiting: Vec::new(), _task: task }
        });
        reply.show_progress_of(&fetch.progress);
        fetch.waiting.push(reply);
        Ok(())
    }
}

impl Handler<Fetched> for EngineActor {
    async fn handle(&mut self, fetched: Fetched, _: Reply<()>, _: &mut Context<Self>) -> Result<()> {
        if let Some(fetch) = self.fetches.remove(&fetched.image) {
            fetch.waiting.into_iter().for_each(|reply| reply.send(fetched.result.clone()));
        }
        Ok(())
    }
}

impl Handler<MeasureVolumes> for EngineActor {
    async fn handle(
        &mut self,
        _: MeasureVolumes,
        reply: Reply<Vec<(SessionId, u64)>>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let engine = self.args.engine.clone();
        cx.background(reply.send_when(async move { engine.volume_sizes().await }));
        Ok(())
    }
}
