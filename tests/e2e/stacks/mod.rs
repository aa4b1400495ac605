//! A session's services, on the real Docker Compose.

mod binds;
mod faults;
mod images;
mod life;

use crate::support::{Berth, Session, Setup};

fn start(setup: Setup) -> Berth {
    let berth = setup.start();
    berth.provide_compose();
    berth
}

fn open<'a>(berth: &'a Berth, files: &[(&str, &str)]) -> Session<'a> {
    berth.open_with(&["--agent", "shell", "--repo", &berth.repo_with_services(files).path])
}

/// A Compose file with one service, `web`, that answers on port 80.
fn web(image: &str, more: &str) -> String {
    format!("services:\n  web:\n    image: {image}\n    command: httpd -f -h /etc\n{more}")
}

#[track_caller]
fn assert_nothing_left_in_docker(session: &Session) {
    for kind in ["container", "network", "volume"] {
        assert_eq!(session.berth.labelled(kind, &format!("berth.session={}", session.id)), [""; 0], "{kind}");
    }
}
