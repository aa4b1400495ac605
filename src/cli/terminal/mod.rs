//! Connects the user's terminal to one in a container.

mod conversation;
mod keys;
mod screen;

use std::{
    future::pending,
    io::{self, IsTerminal},
    pin::pin,
    time::Duration,
};

use berth_actors::{
    limits,
    model::{Code, Result},
    protocol::ExecCommand,
};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use reqwest::Upgraded;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};

use self::conversation::{Conversation, Ending};
pub use self::{keys::DetachKeys, screen::Screen};
use super::{
    client::{Attempts, Client, Retry},
    console::Console,
    exit,
    reach::Setback,
    route::Session,
};
use crate::{link, wire::terminal::Open};

/// How long the worker has to hear that the client is leaving.
const FAREWELL: Duration = Duration::from_secs(1);
/// The first of the keys that detach means something to a shell too, so it is not held back for longer.
const HOLD: Duration = Duration::from_millis(500);
const END_OF_FILE: u8 = 4;

/// How a terminal relates to its client.
pub enum Kind {
    /// It ends with its client, and gets the client's signals and the end of its input.
    Command,
    Shell {
        name: String,
        keys: DetachKeys,
    },
}

/// Gives the code to exit with.
pub async fn attach(
    client: &Client,
    console: Console,
    session: &Session,
    kind: Kind,
    command: ExecCommand,
) -> Result<u8> {
    let connection = client.exec_connection(session).await?;
    let (name, keys) = match kind {
        Kind::Command => (None, None),
        Kind::Shell { name, keys } => (Some(name), Some(keys)),
    };
    let is_shell = name.is_some();
    let failed = |error| Code::Internal.error(format_args!("can't attach to the terminal: {error}"));
    let mut signals = link::signals().map_err(failed)?;
    let mut resizes = signal(SignalKind::window_change()).map_err(failed)?;
    let screen = Screen::borrow().map_err(failed)?;
    let input = link::input().map_err(failed)?;

    let open = Open { key: limits::random_key(), name, command, ..Open::default() };
    let conversation = Conversation::new(&screen, console, open);
    let mut code_on_leaving = exit::SUCCESS;
    let ending = {
        let controls = async {
            let mut keyboard = pin!(keyboard(&conversation, input, keys));
            loop {
                tokio::select! {
                    () = &mut keyboard => break,
                    _ = resizes.recv() => conversation.resized(),
                    Some(number) = signals.next() => {
                        if is_shell {
                            code_on_leaving = 128 + number as u8;
                            break;
                        }
                        conversation.signal(number);
                    }
                }
            }
            conversation.leave();
            sleep(FAREWELL).await;
        };
        tokio::select! {
            () = controls => Ok(None),
            ending = ride(client, session, &conversation, connection, is_shell) => ending,
        }
    };
    let needs_new_line = screen.needs_new_line() && !matches!(ending, Ok(Some(_)));
    drop(conversation);
    drop(screen);
    if needs_new_line && !console.json {
        console.print_aside("\n");
    }
    Ok(match ending? {
        Some(code) => u8::try_from(code).unwrap_or(exit::FAILURE),
        None => {
            console.note("detached; the terminal goes on, and the same `berth shell` joins it again");
            code_on_leaving
        }
    })
}

/// Gives the program's exit code, unless the client left first.
async fn ride(
    client: &Client,
    session: &Session,
    conversation: &Conversation<'_>,
    mut connection: Upgraded,
    is_shell: bool,
) -> Result<Option<i32>> {
    let mut attempts = Attempts::new(Retry::ForEver);
    loop {
        let before = conversation.progress();
        match conversation.carry_on(connection).await? {
            Ending::Exited(code) => return Ok(Some(code)),
            Ending::Left => return Ok(None),
            Ending::Cut if is_shell => {}
            Ending::Cut => {
                return Err(Code::WorkerUnavailable.error("the connection closed before the command ended"));
            }
        }
        if conversation.progress() != before {
            attempts.made_progress();
        }
        attempts.pause(Setback::Lost, client).await?;
        connection = client.exec_connection_if_awake(session).await?;
    }
}

/// Returns only when the keys that detach were pressed.
async fn keyboard(
    conversation: &Conversation<'_>,
    input: impl Stream<Item = Bytes>,
    keys: Option<DetachKeys>,
) {
    let ends_input = keys.is_none();
    // What comes from a pipe is data.
    let mut keys = keys.filter(|_| io::stdin().is_terminal()).unwrap_or_default();
    let (mut input, mut mid_line) = (pin!(input), false);
    loop {
        let mut passed = Vec::new();
        let next = if keys.is_holding() { timeout(HOLD, input.next()).await } else { Ok(input.next().await) };
        let detaches = match next {
            Ok(Some(typed)) => keys.filter(&typed, &mut passed),
            Ok(None) => break,
            Err(_) => {
                keys.release(&mut passed);
                false
            }
        };
        mid_line = passed.last() != Some(&b'\n');
        conversation.type_in(&passed).await;
        if detaches {
            return;
        }
    }
    if ends_input {
        // In the middle of a line, the first only delivers that line.
        conversation.type_in(&[END_OF_FILE; 2][..1 + usize::from(mid_line)]).await;
    }
    pending().await
}
