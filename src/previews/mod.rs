//! The way in from a browser: one listener, which routes each request by its host name.
//!
//! ```text
//! browser ── listener ── Unix socket ── worker, or the stack's relay ── the port
//! ```

mod disguise;
mod page;
mod proxy;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    fs,
    io::{self, Write},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use async_trait::async_trait;
use berth_actors::{
    model::{Code, Result},
    ports::{Connection, Entrance},
    previews::Passage,
    protocol::Secret,
    runtime::AddressBook,
};
use futures_util::{FutureExt, future::BoxFuture};
use tokio::{net::TcpListener, sync::Semaphore};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{layout::StateDir, socket};

const PORT_FILE: &str = "preview-port";

#[derive(Clone, Copy)]
struct Limits {
    /// Further clients wait their turn.
    connections: usize,
    /// Further requests are refused, so that one server can't take every connection.
    per_preview: usize,
    /// For a request's head, and so also for an idle connection.
    head_within: Duration,
    /// For a response's head. An upload, a first build or a long poll comes before it.
    answer_within: Duration,
}

const LIMITS: Limits = Limits {
    connections: 2048,
    per_preview: 256,
    head_within: Duration::from_secs(30),
    answer_within: Duration::from_mins(10),
};

type Dial = Arc<dyn Fn(Passage) -> BoxFuture<'static, Result<Connection>> + Send + Sync>;

pub struct PreviewListener {
    state: PathBuf,
    shared: Arc<Shared>,
    accepting: Mutex<Option<(SocketAddr, Vec<AbortOnDropHandle<()>>)>>,
}

/// What every connection shares.
struct Shared {
    limits: Limits,
    seats: Arc<Semaphore>,
    routes: Mutex<HashMap<String, Arc<Route>>>,
}

struct Route {
    passage: Passage,
    seats: Arc<Semaphore>,
    revoked: CancellationToken,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl PreviewListener {
    pub fn new(state: &StateDir) -> Self {
        Self::with_limits(state.path().into(), LIMITS)
    }

    fn with_limits(state: PathBuf, limits: Limits) -> Self {
        let seats = Arc::new(Semaphore::new(limits.connections));
        let shared = Arc::new(Shared { limits, seats, routes: Mutex::default() });
        Self { state, shared, accepting: Mutex::default() }
    }

    fn accept(&self, listener: TcpListener, dial: Dial) -> AbortOnDropHandle<()> {
        let shared = self.shared.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                let client = socket::accept(|| listener.accept()).await;
                let seat = shared.seats.clone().acquire_owned().await.expect("it is never closed");
                tokio::spawn(proxy::converse(client, seat, shared.clone(), dial.clone()));
            }
        }))
    }
}

fn bind(address: SocketAddr) -> io::Result<Vec<TcpListener>> {
    let listen = |address: SocketAddr| {
        let listener = std::net::TcpListener::bind(address)?;
        listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener))
    };
    let mut listeners = vec![listen(address)?];
    // Browsers try this first for a name in `.localhost`, so whoever held it would be sent the tokens.
    if address.ip() == Ipv4Addr::LOCALHOST {
        match listen((Ipv6Addr::LOCALHOST, address.port()).into()) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
            // The host may have IPv6 turned off.
            result => listeners.extend(result),
        }
    }
    Ok(listeners)
}

#[async_trait]
impl Entrance for PreviewListener {
    fn listen(&self, address: SocketAddr, book: &AddressBook) -> Result<()> {
        let mut accepting = lock(&self.accepting);
        if accepting.as_ref().is_some_and(|(current, _)| *current == address) {
            return Ok(());
        }
        // The old address may overlap the new one, and the config no longer allows it.
        *accepting = None;
        let listeners = bind(address).map_err(|error| {
            Code::InvalidConfig.error(format_args!(
                "can't listen for previews at {address}: {error}; free it, or set previews.address to another"
            ))
        })?;
        let book = book.clone();
        let dial: Dial = Arc::new(move |passage| {
            let book = book.clone();
            async move { passage.connect(&book).await }.boxed()
        });
        let tasks = listeners.into_iter().map(|listener| self.accept(listener, dial.clone()));
        *accepting = Some((address, tasks.collect()));
        Ok(())
    }

    fn route(&self, passages: HashMap<String, Passage>) {
        let mut routes = lock(&self.shared.routes);
        for (_, gone) in routes.extract_if(|label, route| passages.get(label) != Some(&route.passage)) {
            gone.revoked.cancel();
        }
        for (label, passage) in passages {
            routes.entry(label).or_insert_with(|| {
                let seats = Arc::new(Semaphore::new(self.shared.limits.per_preview));
                Arc::new(Route { passage, seats, revoked: CancellationToken::new() })
            });
        }
    }

    async fn remembered_port(&self) -> Option<u16> {
        tokio::fs::read_to_string(self.state.join(PORT_FILE)).await.ok()?.trim().parse().ok()
    }

    async fn remember_port(&self, port: u16) -> Result<()> {
        let state = self.state.clone();
        let write = move || {
            let mut draft = tempfile::NamedTempFile::new_in(&state)?;
            writeln!(draft, "{port}")?;
            draft.as_file().sync_all()?;
            draft.persist(state.join(PORT_FILE))?;
            fs::File::open(state)?.sync_all()
        };
        let written = tokio::task::spawn_blocking(write).await.unwrap_or_else(|error| Err(error.into()));
        written.map_err(|error| {
            Code::StoreFailed
                .error(format_args!("can't store the previews' port in {:?}: {error}", self.state))
        })
    }

    fn new_token(&self) -> Result<Secret> {
        let mut random = [0; 16];
        getrandom::fill(&mut random).map_err(|error| Code::Internal.error(error))?;
        Ok(Secret::new(format!("{:032x}", u128::from_le_bytes(random))))
    }

    fn connections(&self) -> usize {
        self.shared.limits.connections - self.shared.seats.available_permits()
    }
}
