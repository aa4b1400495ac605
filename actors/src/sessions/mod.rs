//! `/sessions`: opens sessions, finds them, and supervises each on a restart budget of its own.

mod census;
mod open;
mod reset;

use std::sync::{Arc, OnceLock, atomic::AtomicBool};

use futures_util::future::join_all;
pub use open::Open;
pub use reset::{Reset, ResetReport};
use serde_json::{Value, json};

use crate::{
    model::{Code, ContainerId, Result, SessionId, SessionState},
    ports::Sighting,
    runtime::{
        Actor, Addr, AddressBook, AnyActor, Context, Handler, Policy, Reply, Route, Task, message,
        public_message,
    },
    session::{Change, Session, SessionView, Show},
    store::unknown_session,
    stream::{AwaitConnect, Stream},
    suggest,
    world::World,
};

pub const PATH: &str = "/sessions";

#[derive(Clone)]
pub struct Args {
    pub world: Arc<World>,
    /// Whether stale workers were swept. It outlives this actor, because that happens once per boot.
    pub swept: Arc<AtomicBool>,
    /// The containers that were there before a database that this daemon had to make.
    pub spared: Arc<OnceLock<Vec<ContainerId>>>,
}

pub struct Sessions {
    args: Args,
    /// The sessions that were live when this actor started.
    adopted: Vec<SessionId>,
    census: Option<Task>,
    adoption: Vec<Reply<()>>,
}

public_message! {
    /// List the sessions, oldest first.
    "ls" List {
        /// Only those in one of these states. All of them, if not given.
        #[serde(default)]
        #[schemars(example = ["busy"])]
        states: Vec<SessionState>,
    } -> Vec<SessionView>
}

message! {
    /// Gives the session's actor, starting it if it has none.
    #[derive(Clone)]
    pub Find { selector: String } -> Addr<Session>
}

message! {
    /// Every container that Docker had a moment ago.
    pub Census { sightings: Vec<Sighting> } -> ()
}

message! {
    #[derive(Clone)]
    pub AwaitAdoption {} -> ()
}

impl Actor for Sessions {
    const KIND: &'static str = "sessions";
    /// Its start reads every live record and looks through the state directory.
    const STALL_LIMIT: std::time::Duration = std::time::Duration::from_secs(30);
    type Args = Args;

    async fn start(args: Args, cx: &mut Context<Self>) -> Result<Self> {
        census::recover_directories(&args.world).await?;
        census::recover_claims(&args.world).await?;
        let live = args.world.records.live().await?.into_iter();
        let adopted = live.filter(|record| !record.is_standby()).map(|record| record.id).collect();
        let sessions = Self { args, adopted, census: None, adoption: Vec::new() };
        for id in &sessions.adopted {
            sessions.ensure(id, cx).await?;
        }
        Ok(sessions)
    }

    fn status(&self) -> Value {
        json!({ "adopted": self.adopted.len(), "comparing_with_docker": self.census.is_some() })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![Route::to::<Open>(), Route::to::<List>(), Route::to::<Reset>()]
    }

    /// One session's crash loop is its own affair. Its container and its turn are left running.
    async fn child_gave_up(&mut self, name: &str, failure: &str) -> Result<()> {
        if let Ok(id) = name.parse() {
            let reason = format!("its actors kept crashing: {failure}");
            // If this can't be stored, the next comparison with Docker gives the session another try.
            let _ = self.args.world.commit(&id, Change::CrashLoop { reason }).await;
        }
        Ok(())
    }
}

impl Sessions {
    async fn ensure(&self, id: &SessionId, cx: &mut Context<Self>) -> Result<Addr<Session>> {
        cx.spawn(id.as_str(), Policy::TRANSIENT, (self.args.world.clone(), id.clone())).await
    }
}

pub(crate) fn session_path(id: &SessionId) -> String {
    format!("{PATH}/{id}")
}

/// Where the actors of this session are, or of this standby.
pub(crate) fn path_of(book: &AddressBook, id: &SessionId) -> String {
    let as_standby = format!("{}/{id}", crate::pool::PATH);
    if book.get(&as_standby).is_some() { as_standby } else { session_path(id) }
}

/// The actor of the session with this id, unique id prefix or name.
pub async fn find(book: &AddressBook, selector: &str) -> Result<Addr<Session>> {
    if let Some(session) = book.find(&format!("{PATH}/{selector}")) {
        return Ok(session);
    }
    let sessions =
        book.find::<Sessions>(PATH).ok_or_else(|| Code::ActorStopped.error("the daemon is stopping"))?;
    sessions.insist(Find { selector: selector.into() }).await
}

/// A sleeping session's actors may stop just as they are asked. The request never reached them, so it is
/// sent again, which starts new ones.
pub async fn despite_retirement<T, F: Future<Output = Result<T>>>(request: impl Fn() -> F) -> Result<T> {
    for _ in 0..3 {
        match request().await {
            Err(error) if error.code == Code::ActorStopped => {}
            result => return result,
        }
    }
    request().await
}

/// The actor at a path, in which a session may go by any selector and may have no actors yet.
pub async fn locate(book: &AddressBook, path: &str) -> Result<Arc<dyn AnyActor>> {
    let mut path = format!("/{}", path.trim_matches('/'));
    if let Some(actor) = book.get(&path) {
        return Ok(actor);
    }
    let mut scope = String::new();
    if let Some(rest) = path.strip_prefix("/sessions/") {
        let (selector, below) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let session = find(book, selector).await?;
        if !below.is_empty() {
            // Its children exist once it answers.
            session.insist(Show {}).await?;
        }
        scope = session.path().into();
        path = format!("{scope}{below}");
    }
    book.get(&path).ok_or_else(|| {
        if !scope.is_empty() && book.get(&scope).is_none() {
            return Code::ActorStopped.error(format_args!("{scope} has stopped"));
        }
        // Clients outlast the tree, whose root goes first if it fails, and whose `/api` if it is stopped.
        if book.get("/").is_none() || book.get("/api").is_none() {
            return Code::ActorStopped.error("the daemon is stopping");
        }
        let depth = scope.matches('/').count() + 1;
        let near = book.tree().into_iter().map(|vitals| vitals.path);
        let near = near.filter(|near| near.starts_with(&scope) && near.matches('/').count() == depth);
        Code::UnknownActor
            .error(format_args!("there is no actor at {path:?}; {}", suggest::hint(&path, near)))
    })
}

impl Handler<Find> for Sessions {
    async fn handle(
        &mut self,
        Find { selector }: Find,
        reply: Reply<Addr<Session>>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        match self.args.world.records.matching(&selector).await.as_deref() {
            Ok([id]) => reply.ok(self.ensure(id, cx).await?),
            Ok([]) => reply.send(Err(unknown_session(&selector))),
            Ok([first, second, ..]) => reply.send(Err(Code::InvalidRequest
                .error(format_args!("{selector:?} begins both {first} and {second}; type more of the id")))),
            Err(error) => reply.send(Err(error.clone())),
        }
        Ok(())
    }
}

impl Handler<List> for Sessions {
    async fn handle(
        &mut self,
        List { states }: List,
        reply: Reply<Vec<SessionView>>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let world = self.args.world.clone();
        cx.background(reply.send_when(async move {
            let mut records = world.records.all().await?;
            records.retain(|record| !record.is_standby());
            // A claimed standby was stored long before it became a session.
            records.sort_by_key(|record| record.created_at);
            let wanted =
                records.iter().filter(|record| states.is_empty() || states.contains(&record.state()));
            Ok(wanted.map(|record| SessionView::of(record, &world.host)).collect())
        }));
        Ok(())
    }
}

impl Handler<AwaitAdoption> for Sessions {
    async fn handle(&mut self, _: AwaitAdoption, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        if self.census.is_some() {
            self.adoption.push(reply);
            return Ok(());
        }
        let adoptions: Vec<_> =
            self.adopted.iter().map(|id| await_stream(cx.book().clone(), session_path(id))).collect();
        cx.background(async move {
            join_all(adoptions).await;
            reply.ok(());
        });
        Ok(())
    }
}

/// A session in trouble holds up neither the others nor the daemon.
async fn await_stream(book: AddressBook, path: String) -> Option<()> {
    book.find::<Session>(&path)?.call(Show {}).await.ok()?;
    book.find::<Stream>(&format!("{path}/stream"))?.call(AwaitConnect {}).await.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_request_that_finds_the_tree_gone_may_be_sent_again() {
        for path in ["/", "/sessions", "/sessions/name/lease"] {
            let refusal = locate(&AddressBook::default(), path).await.err();
            assert_eq!(refusal.map(|error| error.code), Some(Code::ActorStopped), "{path}");
        }
    }
}
