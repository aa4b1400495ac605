//! Terminals, which outlive their clients' connections.
//!
//! A program waits for its fastest client rather than push unseen output out of the scrollback. It doesn't wait
//! for a slower one, nor for long for one that has stalled or lost its connection: those skip ahead.

mod attachment;
mod pty;
mod scrollback;

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    pin::pin,
    rc::{Rc, Weak},
    time::Duration,
};

use berth_actors::{
    limits::{self, TERMINALS},
    model::{Code, Result},
    protocol::ExecCommand,
};
use rustix::process::{Pid, Signal};
use tokio::{
    process::Child,
    sync::{Notify, watch},
    task::{spawn_local, yield_now},
    time::{Instant, sleep, timeout_at},
};

pub use self::attachment::serve;
use self::{pty::Pty, scrollback::Scrollback};
use super::spawn::{self, NotStarted, Spawner};
use crate::wire::terminal::{Open, Size};

const PATIENCE: Duration = Duration::from_secs(30);
const READ_BYTES: usize = 64 << 10;
/// More than the kernel holds, so this is all that a program wrote before it exited.
const LAST_READS: usize = 4;
const USUAL_SIZE: Size = Size { rows: 24, columns: 80 };
/// Long enough for a program to notice a size.
const REDRAW: Duration = Duration::from_millis(100);
const REMEMBERED_CLIENTS: usize = 64;
/// Ended terminals, for clients that were cut off before they heard the exit code.
const REMEMBERED_ENDINGS: usize = 4;

/// Oldest first.
#[derive(Default)]
pub struct Terminals(RefCell<Vec<Rc<Terminal>>>);

struct Terminal {
    name: Option<String>,
    command: ExecCommand,
    pty: Weak<Pty>,
    size: Cell<Size>,
    /// The program, until it exits.
    leader: Cell<Option<Pid>>,
    scrollback: RefCell<Scrollback>,
    /// Marked as changed for new output too. The code comes after the last of that.
    exit_code: watch::Sender<Option<i32>>,
    /// Those that have not left, whether connected or not.
    clients: RefCell<VecDeque<Rc<Client>>>,
    audience: Cell<Audience>,
    connections: Cell<usize>,
    shown: Cell<u64>,
    progress: Notify,
}

struct Client {
    key: String,
    /// How much of its input the program has got.
    typed: Cell<u64>,
}

#[derive(Clone, Copy)]
enum Audience {
    Present,
    Expected { until: Instant },
    Absent,
}

impl Terminals {
    pub fn any_alive(&self) -> bool {
        self.0.borrow().iter().any(|terminal| terminal.is_alive())
    }

    pub fn any_attached(&self) -> bool {
        self.0.borrow().iter().filter(|terminal| terminal.is_alive()).any(|terminal| {
            terminal.connections.get() > 0
                || matches!(terminal.audience.get(), Audience::Expected { until } if Instant::now() < until)
        })
    }

    /// Finds or starts the terminal that a client asks for.
    fn open(&self, spawner: &Spawner, open: &Open) -> Result<Rc<Terminal>> {
        limits::check_key(&open.key)?;
        let mut terminals = self.0.borrow_mut();
        if let Some(known) = terminals.iter().find(|terminal| terminal.client(&open.key).is_some()) {
            return Ok(known.clone());
        }
        if open.shown.is_some() {
            return Err(Code::WorkerUnavailable.error("the terminal ended with its container"));
        }
        let alive = || terminals.iter().filter(|terminal| terminal.is_alive());
        if let Some(name) = &open.name
            && let Some(running) = alive().find(|terminal| terminal.name == open.name)
        {
            if open.command != ExecCommand::default() && open.command != running.command {
                return Err(Code::NameTaken.error(format_args!(
                    "the terminal {name:?} is running already; join it with no command, directory or variable, \
                     or give another --name"
                )));
            }
            return Ok(running.clone());
        }
        if open.name.is_some() && alive().filter(|terminal| terminal.name.is_some()).count() >= TERMINALS {
            return Err(Code::LimitExceeded
                .error(format_args!("a session may have {TERMINALS} terminals; exit from one of them")));
        }
        let mut surplus = (terminals.len() - alive().count()).saturating_sub(REMEMBERED_ENDINGS);
        terminals.retain(|terminal| {
            let is_forgotten = surplus > 0 && !terminal.is_alive();
            surplus -= usize::from(is_forgotten);
            !is_forgotten
        });
        Ok(terminals.push_mut(Terminal::start(spawner, open)?).clone())
    }

    fn forget_abandoned(&self) {
        self.0.borrow_mut().retain(|terminal| terminal.is_alive() || !terminal.clients.borrow().is_empty());
    }
}

impl Terminal {
    fn start(spawner: &Spawner, open: &Open) -> Result<Rc<Self>> {
        let size = open.size.unwrap_or(USUAL_SIZE);
        let pty = Pty::open(size)
            .map(Rc::new)
            .map_err(|error| Code::Internal.error(format_args!("can't open a terminal: {error}")))?;
        let terminal = Rc::new(Self {
            name: open.name.clone(),
            command: open.command.clone(),
            pty: Rc::downgrade(&pty),
            size: Cell::new(size),
            leader: Cell::default(),
            scrollback: RefCell::default(),
            exit_code: watch::Sender::new(None),
            clients: RefCell::default(),
            audience: Cell::new(Audience::Present),
            connections: Cell::default(),
            shown: Cell::default(),
            progress: Notify::new(),
        });
        match pty.start(spawner, &open.command) {
            Ok(child) => {
                terminal.leader.set(child.id().and_then(|id| Pid::from_raw(id as i32)));
                spawn_local(terminal.clone().run(pty, child));
            }
            Err(NotStarted { code, reason }) => {
                terminal.publish(format!("berth: {reason}\r\n").as_bytes());
                terminal.exit_code.send_replace(Some(code));
            }
        }
        Ok(terminal)
    }

    fn is_alive(&self) -> bool {
        self.leader.get().is_some()
    }

    fn client(&self, key: &str) -> Option<Rc<Client>> {
        self.clients.borrow().iter().find(|client| client.key == key).cloned()
    }

    async fn run(self: Rc<Self>, pty: Rc<Pty>, mut child: Child) {
        let mut buffer = vec![0; READ_BYTES];
        let status = {
            let (mut exit, mut relay) = (pin!(child.wait()), pin!(self.relay(&pty, &mut buffer)));
            tokio::select! {
                status = &mut exit => status,
                () = &mut relay => exit.await,
            }
        };
        self.leader.set(None);
        for _ in 0..LAST_READS {
            self.await_room().await;
            let count = pty.read(&mut buffer);
            self.publish(&buffer[..count]);
        }
        self.exit_code.send_replace(Some(spawn::exit_code(status)));
    }

    async fn relay(&self, pty: &Pty, buffer: &mut [u8]) {
        loop {
            self.await_room().await;
            let Ok(mut ready) = pty.master.readable().await else { return };
            let count = pty.read(buffer);
            self.publish(&buffer[..count]);
            if count == buffer.len() {
                yield_now().await;
            } else if ready.ready().is_read_closed() {
                return;
            } else {
                ready.clear_ready();
            }
        }
    }

    fn publish(&self, output: &[u8]) {
        if !output.is_empty() {
            self.scrollback.borrow_mut().push(output);
            self.exit_code.send_modify(|_| {});
        }
    }

    /// Waits until one more read would push out nothing that an awaited client has yet to show.
    async fn await_room(&self) {
        while self.scrollback.borrow().end() - self.shown.get() > (scrollback::BYTES - READ_BYTES) as u64 {
            let until = match self.audience.get() {
                Audience::Absent => return,
                Audience::Expected { until } => until,
                Audience::Present => Instant::now() + PATIENCE,
            };
            // A command's only output is its client, so it waits as it would on a pipe.
            if timeout_at(until, self.progress.notified()).await.is_err() && self.name.is_some() {
                self.audience.set(Audience::Absent);
            }
        }
    }

    fn note_shown(&self, offset: u64) {
        self.shown.update(|shown| shown.max(offset.min(self.scrollback.borrow().end())));
        self.audience.set(Audience::Present);
        self.progress.notify_one();
    }

    fn connect(&self, open: &Open) -> Rc<Client> {
        self.connections.update(|count| count + 1);
        self.client(&open.key).unwrap_or_else(|| {
            let mut clients = self.clients.borrow_mut();
            if clients.len() == REMEMBERED_CLIENTS {
                clients.pop_front();
            }
            let client = Rc::new(Client { key: open.key.clone(), typed: Cell::new(open.taken) });
            clients.push_back(client.clone());
            client
        })
    }

    fn disconnect(&self, client: &Client, has_left: bool) {
        let has_left = has_left || self.name.is_none();
        if has_left {
            self.clients.borrow_mut().retain(|other| other.key != client.key);
        }
        if self.name.is_none() {
            self.signal(Signal::KILL);
        }
        self.connections.update(|count| count - 1);
        if self.connections.get() == 0 {
            let until = Instant::now() + PATIENCE;
            self.audience.set(if has_left { Audience::Absent } else { Audience::Expected { until } });
            self.progress.notify_one();
        }
    }

    fn signal(&self, signal: Signal) {
        if let Some(leader) = self.leader.get() {
            let _ = rustix::process::kill_process_group(leader, signal);
        }
    }

    fn resize(&self, size: Size) {
        self.size.set(size);
        self.pty.upgrade().inspect(|pty| pty.resize(size));
    }

    /// Many programs repaint only if the size really changes. A change of height reflows nothing.
    async fn redraw(self: Rc<Self>) {
        let size = self.size.get();
        self.pty.upgrade().inspect(|pty| pty.resize(Size { rows: size.rows.abs_diff(1), ..size }));
        sleep(REDRAW).await;
        self.resize(self.size.get());
    }
}
