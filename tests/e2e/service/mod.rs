//! Berth as it is deployed: from the package, under a real systemd, and not as root.

mod machine;
mod package;
mod systemd;
mod users;

use machine::Machine;

use crate::support::{Process, Session, numbers};

/// A turn that stops halfway, with a client following it.
struct HalfTurn<'a> {
    session: &'a Session<'a>,
    container: String,
    follower: Process,
}

impl<'a> HalfTurn<'a> {
    /// It must be the session's first.
    fn start(session: &'a Session<'a>) -> Self {
        let follower = session.follow("seq 1 500; until [ -e /tmp/go ]; do sleep 0.05; done; seq 501 1000");
        follower.await_stdout("500\n");
        Self { session, container: session.container(), follower }
    }

    /// Asserts that nothing was lost, repeated or replaced since the start.
    fn finish(self) {
        self.session.sh("touch /tmp/go").ok();
        assert_eq!(self.follower.finish().ok().stdout, numbers(1..=1000));
        self.session.transcript().assert_completed(1, &numbers(1..=1000));
        assert_eq!(self.session.container(), self.container);
    }
}
