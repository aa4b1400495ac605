//! What systemd hands the daemon and expects of it. Outside a unit, all of this does nothing.

use std::os::unix::net::UnixListener;

use anyhow::Context;
use berth_actors::{
    root::{Ping, Root},
    runtime::Addr,
};
use listenfd::ListenFd;
use sd_notify::NotifyState;

/// The control socket, if systemd holds it so that clients can wait through a restart.
pub(super) fn listener() -> anyhow::Result<Option<UnixListener>> {
    ListenFd::from_env()
        .take_unix_listener(0)
        .context("the socket that systemd passed is not a Unix stream socket")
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
