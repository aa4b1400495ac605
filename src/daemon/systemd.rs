//! What systemd hands the daemon and expects of it. Outside a unit, all of this does nothing.

use std::{os::unix::net::UnixListener, time::Duration};

use anyhow::Context;
use berth_actors::{
    model::Error,
    root::{Ping, Root},
    runtime::Addr,
};
use listenfd::ListenFd;
use sd_notify::NotifyState;

use crate::api::ControlSocket;

/// `EX_CONFIG`, which the units name in `RestartPreventExitStatus`.
const NEEDS_A_PERSON: i32 = 78;
/// Keeps even a client that asks in a loop below the socket unit's limit of 20 activations in 2 s.
const REFUSE_FOR: Duration = Duration::from_millis(500);

/// The control socket, if systemd holds it so that clients can wait through a restart.
pub(super) fn listener() -> anyhow::Result<Option<UnixListener>> {
    ListenFd::from_env()
        .take_unix_listener(0)
        .context("the socket that systemd passed is not a Unix stream socket")
}

/// Tells the journal and every waiting client why, and exits. A client left unanswered would have systemd
/// start the daemon over and over, until it gave up on the socket.
pub(super) async fn refuse_to_start(socket: ControlSocket, cause: Error) -> ! {
    let error = cause.code.error(format_args!("the daemon can't start: {cause}"));
    tracing::error!("{error}");
    notify(NotifyState::Status(&error.message));
    let _ = tokio::time::timeout(REFUSE_FOR, socket.refuse(error)).await;
    socket.drain().await;
    std::process::exit(NEEDS_A_PERSON)
}

pub(super) fn ready() {
    notify(NotifyState::Ready);
}

pub(super) fn stopping() {
    notify(NotifyState::Stopping);
}

/// Each meal is earned by a round trip through the tree, so a daemon that is stuck gets killed.
pub(super) async fn feed_watchdog(root: &Addr<Root>) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    loop {
        match root.call(Ping {}).await {
            Ok(_) => notify(NotifyState::Watchdog),
            Err(error) => tracing::warn!(cause = %error, "the watchdog goes unfed"),
        }
        tokio::time::sleep(limit / 4).await;
    }
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(cause = %error, "systemd could not be notified");
    }
}
