//! `/previews`: gives ports their URLs, and tells the listener where each leads.
//!
//! The sessions' records are the whole truth. Every start and every change reads them and hands the
//! listener all of its routes.

mod passage;

use std::{collections::HashMap, net::SocketAddr, ops::Range, sync::Arc, time::Duration};

pub use passage::Passage;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    model::{Code, Endpoint, Error, Preview, Result, SessionId},
    ports::Entrance,
    runtime::{Actor, AddressBook, Context, Handler, Reply, Route, Status, Task, message, public_message},
    session::{Change, Show},
    sessions,
    world::World,
};

pub const PATH: &str = "/previews";
/// Below the ports that the kernel lends to outgoing connections, so none takes it while the daemon is down.
const PORTS: Range<u16> = 20000..30000;
const PORTS_TRIED: usize = 20;
const RETRY: Duration = Duration::from_secs(1);

pub struct Previews {
    world: Arc<World>,
    entrance: Arc<dyn Entrance>,
    /// By session, in the order they were opened.
    previews: Vec<(SessionId, Preview)>,
    /// Where it listens, or would if it could.
    address: Option<SocketAddr>,
    problem: Option<Error>,
    retry: Option<Task>,
}

public_message! {
    /// Give a port a URL, or the one that it has. Whoever holds the URL can reach that port.
    "open" OpenPreview {
        /// An id, a unique prefix of one, or a name.
        #[schemars(example = &"scratch")]
        session: String,
        /// "3000" for a port of the session, or "web:3000" for one of a service.
        #[schemars(example = &"web:3000")]
        endpoint: Endpoint,
        /// Show the server the URL's own host name, in place of localhost.
        #[serde(default)]
        keep_host: bool,
    } -> PreviewView
}

public_message! {
    /// List the previews with their URLs.
    "ls" ListPreviews {
        /// Those of every session, if not given.
        session: Option<String>,
    } -> Vec<PreviewView>
}

public_message! {
    /// End a URL for good, and cut its connections. The reply lists the endpoints that had one.
    "revoke" RevokePreviews {
        /// An id, a unique prefix of one, or a name.
        #[schemars(example = &"scratch")]
        session: String,
        /// All of the session's, if not given.
        endpoint: Option<Endpoint>,
    } -> Vec<Endpoint>
}

message! { Removed { session: SessionId } -> () }
message! { Reconcile {} -> () }

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PreviewView {
    pub session: SessionId,
    pub endpoint: Endpoint,
    pub url: String,
    pub keep_host: bool,
}

/// What to do if another program has the port that the URLs name.
#[derive(PartialEq)]
enum IfTaken {
    Wait,
    /// Someone wants a URL that works now.
    Move,
}

/// Says that a session's record is gone.
pub(crate) fn forget(book: &AddressBook, session: &SessionId) {
    if let Some(previews) = book.find::<Previews>(PATH) {
        previews.tell(Removed { session: session.clone() });
    }
}

async fn identify(book: &AddressBook, selector: &str) -> Result<SessionId> {
    let show = || async { sessions::find(book, selector).await?.insist(Show {}).await };
    Ok(sessions::despite_retirement(show).await?.id)
}

impl Actor for Previews {
    const KIND: &'static str = "previews";
    /// It may wait for the disk to sync a file.
    const STALL_LIMIT: Duration = Duration::from_secs(15);
    type Args = (Arc<World>, Arc<dyn Entrance>);

    async fn start((world, entrance): Self::Args, cx: &mut Context<Self>) -> Result<Self> {
        let (mut settings, me) = (world.settings.clone(), cx.me().clone());
        settings.mark_unchanged();
        cx.background(async move {
            while settings.changed().await.is_ok() {
                me.tell(Reconcile {});
            }
        });
        // Once it answers, whatever an earlier incarnation sent it is stored.
        world.store.insist(Status {}).await?;
        let mut previews =
            Self { world, entrance, previews: Vec::new(), address: None, problem: None, retry: None };
        let _ = previews.reconcile(IfTaken::Wait, cx).await;
        Ok(previews)
    }

    fn status(&self) -> Value {
        json!({
            "address": self.address,
            "previews": self.previews.len(),
            "connections": self.entrance.connections(),
            "problem": self.problem.as_ref().map(|error| &error.message),
        })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![Route::to::<OpenPreview>(), Route::to::<ListPreviews>(), Route::to::<RevokePreviews>()]
    }
}

impl Previews {
    /// A failure is also kept for `status`, and tried again.
    async fn reconcile(&mut self, if_taken: IfTaken, cx: &Context<Self>) -> Result<()> {
        let result = async {
            self.publish().await?;
            if self.previews.is_empty() && self.address.is_none() {
                return Ok(());
            }
            self.listen(if_taken, cx.book()).await
        };
        let result = result.await;
        let problem = result.clone().err();
        if let Some(error) = problem.as_ref().filter(|_| problem != self.problem) {
            tracing::warn!(cause = %error, "previews can't be served");
        }
        self.retry = problem.as_ref().map(|_| cx.after(RETRY, Reconcile {}));
        self.problem = problem;
        result
    }

    async fn publish(&mut self) -> Result<()> {
        self.previews = (self.world.records.previewed().await?.into_iter())
            .flat_map(|record| record.previews.into_iter().map(move |preview| (record.id.clone(), preview)))
            .collect();
        let passages = self.previews.iter().map(|(session, preview)| {
            let Preview { endpoint, keep_host, .. } = preview.clone();
            (preview.label(), Passage { session: session.clone(), endpoint, keep_host })
        });
        self.entrance.route(HashMap::from_iter(passages));
        Ok(())
    }

    async fn listen(&mut self, if_taken: IfTaken, book: &AddressBook) -> Result<()> {
        let settings = self.world.settings().previews.clone();
        let known = match settings.port {
            Some(port) => Some(port),
            None => self.entrance.remembered_port().await,
        };
        if let Some(port) = known {
            let result = self.entrance.listen(*self.address.insert((settings.address, port).into()), book);
            if result.is_ok() || settings.port.is_some() || if_taken == IfTaken::Wait {
                return result;
            }
        }
        let attempt = || {
            let address = SocketAddr::new(settings.address, fastrand::u16(PORTS));
            self.entrance.listen(address, book).map(|()| address)
        };
        let address = (1..PORTS_TRIED).find_map(|_| attempt().ok()).map_or_else(attempt, Ok)?;
        self.entrance.remember_port(address.port()).await?;
        if let Some(taken) = known {
            tracing::warn!(taken, %address, "another program has the previews' port, so their URLs changed");
        }
        self.address = Some(address);
        Ok(())
    }

    fn views(&self, of: Option<&SessionId>) -> Vec<PreviewView> {
        let (settings, Some(address)) = (self.world.settings(), self.address) else { return Vec::new() };
        let wanted = self.previews.iter().filter(|(session, _)| of.is_none_or(|of| of == session));
        let views = wanted.map(|(session, preview)| PreviewView {
            session: session.clone(),
            endpoint: preview.endpoint.clone(),
            url: settings.previews.url_of(&preview.label(), address.port()),
            keep_host: preview.keep_host,
        });
        views.collect()
    }

    async fn open(&mut self, open: OpenPreview, cx: &Context<Self>) -> Result<PreviewView> {
        let OpenPreview { session, endpoint, keep_host } = open;
        let id = identify(cx.book(), &session).await?;
        let preview = Preview { endpoint: endpoint.clone(), token: self.entrance.new_token()?, keep_host };
        self.world.commit(&id, Change::OpenPreview(preview)).await?;
        self.reconcile(IfTaken::Move, cx).await?;
        (self.views(Some(&id)).into_iter().find(|view| view.endpoint == endpoint))
            .ok_or_else(|| crate::store::unknown_session(&session))
    }

    async fn list(&mut self, session: Option<String>, cx: &Context<Self>) -> Result<Vec<PreviewView>> {
        let id = match session {
            Some(selector) => Some(identify(cx.book(), &selector).await?),
            None => None,
        };
        // Having no listener is no reason to hide what exists.
        match self.reconcile(IfTaken::Wait, cx).await {
            Err(error) if self.address.is_none() => Err(error),
            _ => Ok(self.views(id.as_ref())),
        }
    }

    async fn revoke(&mut self, revoke: RevokePreviews, cx: &Context<Self>) -> Result<Vec<Endpoint>> {
        let id = identify(cx.book(), &revoke.session).await?;
        let endpoints: Vec<_> = (self.world.load(&id).await?.previews.iter())
            .map(|preview| preview.endpoint.clone())
            .filter(|endpoint| revoke.endpoint.as_ref().is_none_or(|wanted| wanted == endpoint))
            .collect();
        if let Some(endpoint) = revoke.endpoint.filter(|_| endpoints.is_empty()) {
            return Err(Code::InvalidRequest
                .error(format_args!("{endpoint} has no preview; `berth preview {id}` lists those that do")));
        }
        self.world.commit(&id, Change::RevokePreviews(endpoints.clone())).await?;
        // A failure is reported now, and mended by the retry.
        cx.me().tell(Reconcile {});
        self.publish().await.map(|()| endpoints)
    }
}

impl Handler<OpenPreview> for Previews {
    async fn handle(
        &mut self,
        open: OpenPreview,
        reply: Reply<PreviewView>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        reply.send(self.open(open, cx).await);
        Ok(())
    }
}

impl Handler<ListPreviews> for Previews {
    async fn handle(
        &mut self,
        ListPreviews { session }: ListPreviews,
        reply: Reply<Vec<PreviewView>>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        reply.send(self.list(session, cx).await);
        Ok(())
    }
}

impl Handler<RevokePreviews> for Previews {
    async fn handle(
        &mut self,
        revoke: RevokePreviews,
        reply: Reply<Vec<Endpoint>>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        reply.send(self.revoke(revoke, cx).await);
        Ok(())
    }
}

impl Handler<Removed> for Previews {
    async fn handle(&mut self, removed: Removed, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        if self.previews.iter().any(|(session, _)| *session == removed.session) {
            cx.me().tell(Reconcile {});
        }
        Ok(())
    }
}

impl Handler<Reconcile> for Previews {
    async fn handle(&mut self, _: Reconcile, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let _ = self.reconcile(IfTaken::Wait, cx).await;
        Ok(())
    }
}
