//! `berth top`.

mod frame;

use std::{
    io::{self, IsTerminal},
    pin::pin,
    time::Duration,
};

use berth_actors::{
    enforcer::{self, EnforcerView},
    model::{Code, Result, SessionState},
    pool::{self, PoolView},
    root::ListTree,
    runtime::{Public, Vitals},
    session::SessionView,
    sessions,
};
use clap::Args;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};

use self::frame::{Frame, Key};
use super::{
    client::{Client, Retry},
    console::Console,
    exit,
    route::ActorPath,
    terminal::Screen,
    text,
};
use crate::link;

const INTERVAL: Duration = Duration::from_secs(1);
/// A hung actor is worth watching, so it must not hold up the rest of the screen.
const PART_WITHIN: Duration = Duration::from_secs(2);
/// The alternate screen, with no cursor and no wrapping. [`Screen`] undoes it.
const TAKE_OVER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";

/// Watch the supervision tree, memory and the pool
///
/// The arrows, j, k, Page Up, Page Down, Home and End scroll, and q quits. With --json, or when the output is not a
/// terminal, it prints once.
#[derive(Args)]
#[command(after_help = "Examples:
  berth top
  berth top --json | jq .memory.usage")]
pub struct Top {}

/// A part is missing if its actor did not answer in time.
#[derive(Serialize)]
struct Snapshot {
    actors: Vec<Vitals>,
    sessions: Option<Vec<SessionView>>,
    memory: Option<EnforcerView>,
    pool: Option<PoolView>,
}

impl Top {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let snapshot = Snapshot::take(client, Retry::ForAMinute).await?;
        if console.json {
            console.print(text::json_line(&serde_json::json!(snapshot).to_string()))?;
        } else if io::stdout().is_terminal() && io::stdin().is_terminal() {
            let failed = |error| Code::Internal.error(format_args!("can't use the terminal: {error}"));
            return watch(client, Frame::of(&snapshot)).await.map_err(failed);
        } else {
            console.print(Frame::of(&snapshot).plain())?;
        }
        Ok(exit::SUCCESS)
    }
}

impl Snapshot {
    async fn take(client: &Client, retry: Retry) -> Result<Self> {
        use SessionState::*;
        let tree = async { client.ask(&ActorPath::ROOT, &ListTree {}, retry).await?.parse() };
        let (actors, sessions, memory, pool) = tokio::join!(
            tree,
            part(
                client,
                sessions::PATH,
                sessions::List { states: vec![Starting, Idle, Busy, Asleep, Failed] }
            ),
            part(client, "/enforcer", enforcer::View {}),
            part(client, pool::PATH, pool::Show {}),
        );
        Ok(Self { actors: actors?, sessions, memory, pool })
    }
}

async fn part<M: Public>(client: &Client, path: &str, message: M) -> Option<M::Reply> {
    let actor = ActorPath::parse(path).ok()?;
    timeout(PART_WITHIN, client.ask(&actor, &message, Retry::Never)).await.ok()?.ok()?.parse().ok()
}

async fn watch(client: &Client, mut frame: Frame) -> io::Result<u8> {
    let (mut signals, mut resizes) = (link::signals()?, signal(SignalKind::window_change())?);
    let screen = Screen::borrow()?;
    let mut input = pin!(link::input()?);
    let mut snapshots = pin!(stream::repeat(()).then(|()| async {
        sleep(INTERVAL).await;
        timeout(2 * PART_WITHIN, Snapshot::take(client, Retry::Never)).await.ok().and_then(Result::ok)
    }));
    let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut first_row = 0;
    screen.show(TAKE_OVER.into()).await?;
    loop {
        let (rows, columns) = Screen::size().map_or((24, 80), |size| (size.rows.into(), size.columns.into()));
        screen.show(frame.draw(&mut first_row, rows, columns, has_colour).into()).await?;
        tokio::select! {
            Some(snapshot) = snapshots.next() => match snapshot {
                Some(snapshot) => frame = Frame::of(&snapshot),
                None => frame.mark_stale(),
            },
            typed = input.next() => {
                let Some(typed) = typed else { return Ok(exit::SUCCESS) };
                for key in frame::keys(&typed) {
                    match key {
                        Key::Quit => return Ok(exit::SUCCESS),
                        Key::Lines(lines) => first_row = first_row.saturating_add_signed(lines),
                        Key::Pages(pages) => {
                            first_row = first_row.saturating_add_signed(pages * frame.room(rows) as isize);
                        }
                    }
                }
            }
            _ = resizes.recv() => {}
            Some(number) = signals.next() => return Ok(128 + number as u8),
        }
    }
}
