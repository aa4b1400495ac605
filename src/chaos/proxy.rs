//! A Docker socket that misbehaves on request, in front of the real one.
//!
//! A request matches if it has the method, and its path and query contain the given text.

use std::{
    collections::HashMap,
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::Shutdown,
    os::unix::net::{UnixListener, UnixStream},
    path::{Path, PathBuf},
    sync::{Arc, Condvar, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use serde_json::json;

pub struct Proxy {
    socket: PathBuf,
    shared: Arc<Shared>,
}

/// Keeps matching requests from the engine until it is dropped.
pub struct Hold {
    pattern: Pattern,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    engine: PathBuf,
    state: Mutex<State>,
    released: Condvar,
}

#[derive(Default)]
struct State {
    listener: Option<Arc<UnixListener>>,
    clients: HashMap<usize, Arc<UnixStream>>,
    accepted: usize,
    delay: Duration,
    rules: Vec<Rule>,
    holds: Vec<Pattern>,
    /// Request lines.
    seen: Vec<String>,
}

#[derive(Clone, PartialEq)]
struct Pattern {
    method: String,
    path: String,
}

struct Rule {
    pattern: Pattern,
    times: usize,
    fault: Fault,
}

#[derive(Clone)]
enum Fault {
    LoseReply,
    Fail { status: u16, message: String },
}

impl Pattern {
    fn new(method: &str, path: &str) -> Self {
        Self { method: method.into(), path: path.into() }
    }

    fn matches(&self, request: &str) -> bool {
        request
            .split_once(' ')
            .is_some_and(|(method, rest)| method == self.method && rest.contains(&self.path))
    }
}

impl Proxy {
    pub fn start(socket: &Path, engine: &Path) -> io::Result<Self> {
        let shared = Arc::new(Shared { engine: engine.into(), ..Shared::default() });
        let proxy = Self { socket: socket.into(), shared };
        proxy.restore()?;
        Ok(proxy)
    }

    pub fn socket(&self) -> PathBuf {
        self.socket.clone()
    }

    /// For `DOCKER_HOST`.
    pub fn host(&self) -> String {
        format!("unix://{}", self.socket().display())
    }

    /// Drops every connection and refuses new ones, as a stopped engine does.
    pub fn cut(&self) {
        let mut state = self.shared.state();
        if let Some(listener) = state.listener.take() {
            rustix::net::shutdown(&listener, rustix::net::Shutdown::Both).ok();
        }
        for (_, client) in state.clients.drain() {
            client.shutdown(Shutdown::Both).ok();
        }
    }

    /// Ends a cut.
    pub fn restore(&self) -> io::Result<()> {
        let draft = self.socket.with_extension("next");
        let listener = Arc::new(UnixListener::bind(&draft)?);
        assert!(self.shared.state().listener.replace(Arc::clone(&listener)).is_none(), "it was not cut");
        fs::rename(draft, &self.socket)?;
        let shared = Arc::clone(&self.shared);
        thread::spawn(move || {
            while let Ok((client, _)) = listener.accept() {
                shared.admit(client);
            }
        });
        Ok(())
    }

    /// Makes every later reply start this late.
    pub fn delay(&self, delay: Duration) {
        self.shared.state().delay = delay;
    }

    /// The engine carries out the next matching request, but its client hears nothing.
    pub fn lose_reply(&self, method: &str, path: &str) {
        let rule = Rule { pattern: Pattern::new(method, path), times: 1, fault: Fault::LoseReply };
        self.shared.state().rules.push(rule);
    }

    /// Answers the next `times` matching requests with this error. The engine never sees them.
    pub fn fail(&self, method: &str, path: &str, times: usize, status: u16, message: &str) {
        let fault = Fault::Fail { status, message: message.into() };
        self.shared.state().rules.push(Rule { pattern: Pattern::new(method, path), times, fault });
    }

    /// Forgets the delay, and the failures and losses that are still to come.
    pub fn heal(&self) {
        let mut state = self.shared.state();
        state.rules.clear();
        state.delay = Duration::ZERO;
    }

    #[must_use]
    pub fn hold(&self, method: &str, path: &str) -> Hold {
        let pattern = Pattern::new(method, path);
        self.shared.state().holds.push(pattern.clone());
        Hold { pattern, shared: Arc::clone(&self.shared) }
    }

    /// Every request line so far, such as "POST /v1.41/containers/create?name=a HTTP/1.1".
    pub fn requests(&self) -> Vec<String> {
        self.shared.state().seen.clone()
    }

    /// Held and failed requests count too.
    pub fn count(&self, method: &str, path: &str) -> usize {
        let pattern = Pattern::new(method, path);
        self.requests().iter().filter(|request| pattern.matches(request)).count()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.shared.state().holds.retain(|pattern| *pattern != self.pattern);
        self.shared.released.notify_all();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    fn admit(self: &Arc<Self>, client: UnixStream) {
        let (shared, client) = (Arc::clone(self), Arc::new(client));
        let mut state = self.state();
        if state.listener.is_none() {
            return;
        }
        state.accepted += 1;
        let number = state.accepted;
        state.clients.insert(number, Arc::clone(&client));
        thread::spawn(move || {
            shared.relay(number, &client).ok();
            shared.state().clients.remove(&number);
        });
    }

    /// Records a request, waits out any hold on it, and says what is to go wrong.
    fn judge(&self, number: usize, request: &str) -> io::Result<Option<Fault>> {
        // These come at moments of their own, and would use up a fault that was meant for a session's.
        if request.contains("gateway") {
            return Ok(None);
        }
        let mut state = self.state();
        state.seen.push(request.into());
        let held = |state: &mut State| state.holds.iter().any(|pattern| pattern.matches(request));
        let mut state =
            self.released.wait_while(state, held).unwrap_or_else(|poisoned| poisoned.into_inner());
        if !state.clients.contains_key(&number) {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        let rule = state.rules.iter_mut().find(|rule| rule.times > 0 && rule.pattern.matches(request));
        Ok(rule.map(|rule| {
            rule.times -= 1;
            rule.fault.clone()
        }))
    }

    /// Each connection is made to carry one request, so only its first head needs parsing.
    fn relay(&self, number: usize, mut client: &UnixStream) -> io::Result<()> {
        let mut from_client = BufReader::new(client);
        let Some(head) = block(&mut from_client) else { return Ok(()) };
        let fault = self.judge(number, &head[0])?;
        if let Some(Fault::Fail { status, message }) = &fault {
            let body = json!({"message": message}).to_string();
            let headers = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
            write!(client, "HTTP/1.1 {status} Fault\r\nConnection: close\r\n{headers}\r\n\r\n{body}")?;
            return io::copy(&mut from_client, &mut io::sink()).map(drop);
        }
        let mut engine = &UnixStream::connect(&self.engine)?;
        write!(engine, "{}\r\nConnection: close\r\n\r\n", head.join("\r\n"))?;
        thread::scope(|scope| {
            scope.spawn(move || {
                pump(from_client, engine);
                engine.shutdown(Shutdown::Both).ok();
            });
            let mut first = [0];
            if engine.read_exact(&mut first).is_ok() && fault.is_none() {
                let delay = self.state().delay;
                thread::sleep(delay);
                pump(first.chain(engine), client);
            }
            client.shutdown(Shutdown::Both)
        })
    }
}

/// Not `io::copy`, whose `splice` can hold bytes back and outlast a shutdown.
fn pump(mut from: impl Read, mut to: &UnixStream) {
    let mut buffer = [0; 1 << 14];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        if to.write_all(&buffer[..count]).is_err() {
            break;
        }
    }
}

/// The lines before the next empty one, or nothing if the connection ends first.
pub fn block(reader: &mut impl BufRead) -> Option<Vec<String>> {
    let mut lines = Vec::new();
    for line in reader.lines() {
        match line.ok()? {
            line if line.is_empty() => return Some(lines),
            line => lines.push(line),
        }
    }
    None
}
