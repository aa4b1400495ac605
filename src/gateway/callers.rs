//! Who is calling, and how much of the gateway each may hold.

use std::{
    collections::{BTreeMap, HashMap},
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use berth_actors::model::SessionId;
use rustix::event::{PollFd, PollFlags, Timespec};
use sha2::{Digest, Sha256};
use tokio::{net::UnixStream, sync::oneshot};

use super::{
    Pass,
    policy::Policies,
    proxy::{self, Answer},
    wire,
};

/// More than a relay opens, so only a program that goes around the relay meets it.
const CONNECTIONS_PER_SESSION: usize = 512;
const STRANGERS: usize = 1024;
const GREETING_WITHIN: Duration = Duration::from_secs(10);
const CHECK_INTERVAL: Duration = Duration::from_secs(10);

pub struct Callers {
    directory: PathBuf,
    policies: Policies,
    present: Mutex<Present>,
}

#[derive(Default)]
struct Present {
    arrivals: u64,
    /// Those who have shown no pass yet, oldest first. Dropping the sender turns one away.
    strangers: BTreeMap<u64, oneshot::Sender<()>>,
    sessions: HashMap<SessionId, usize>,
}

/// One of a session's connections.
struct Seat<'a>(&'a Callers, SessionId);

impl Callers {
    pub fn new(directory: PathBuf) -> Self {
        Self { policies: Policies::new(&directory), directory, present: Mutex::default() }
    }

    fn present(&self) -> MutexGuard<'_, Present> {
        self.present.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn any(&self) -> bool {
        let present = self.present();
        !present.strangers.is_empty() || !present.sessions.is_empty()
    }

    /// A relay greets at once, so silent connections can crowd out only each other.
    pub fn admit(self: &Arc<Self>, connection: UnixStream) {
        let (keep, turned_away) = oneshot::channel();
        let mut present = self.present();
        present.arrivals += 1;
        let arrival = present.arrivals;
        present.strangers.insert(arrival, keep);
        if present.strangers.len() > STRANGERS {
            present.strangers.pop_first();
        }
        tokio::spawn(self.clone().attend(connection, arrival, turned_away));
    }

    async fn attend(
        self: Arc<Self>,
        mut connection: UnixStream,
        arrival: u64,
        turned_away: oneshot::Receiver<()>,
    ) {
        let greet = async {
            let greeting = wire::read_greeting(&mut connection).await?;
            match self.check(&greeting).and_then(|pass| Ok((self.seat(&pass.session)?, pass))) {
                Ok(admitted) => Some(admitted),
                Err(answer) => answer.send(&mut connection).await.ok().and(None),
            }
        };
        let admitted = tokio::select! {
            biased;
            admitted = tokio::time::timeout(GREETING_WITHIN, greet) => admitted.ok().flatten(),
            _ = turned_away => None,
        };
        self.present().strangers.remove(&arrival);
        let Some((_seat, pass)) = admitted else { return };
        let policy = match self.policies.current() {
            Ok(policy) => policy,
            Err(error) => {
                let problem = format!("its policies are unreadable: {error}; run `berth send / reload`");
                return drop(Answer::unavailable(problem).send(&mut connection).await);
            }
        };
        let Ok(socket) = connection.as_fd().try_clone_to_owned() else { return };
        tokio::select! {
            () = proxy::serve(connection, &policy, &pass.profile) => {}
            () = self.departure(&socket, &pass.session) => {}
        }
    }

    fn check(&self, (session, secret): &(SessionId, String)) -> Result<Pass, Answer> {
        // Comparing digests tells nothing of the secret by its timing.
        (Pass::read(&Pass::path(&self.directory, session)).ok())
            .filter(|pass| Sha256::digest(&pass.secret) == Sha256::digest(secret))
            .ok_or_else(|| Answer::forbidden("Berth does not know this caller; restart the session".into()))
    }

    fn seat(&self, session: &SessionId) -> Result<Seat<'_>, Answer> {
        let mut present = self.present();
        let taken = present.sessions.entry(session.clone()).or_default();
        if *taken == CONNECTIONS_PER_SESSION {
            return Err(Answer::unavailable(format_args!(
                "the session has {taken} connections open; close some"
            )));
        }
        *taken += 1;
        Ok(Seat(self, session.clone()))
    }

    /// A server that never closes its side must not keep the seat of a caller that has gone.
    async fn departure(&self, socket: &OwnedFd, session: &SessionId) {
        let mut gone = false;
        loop {
            // What it sent last has one more interval to get out.
            tokio::time::sleep(CHECK_INTERVAL).await;
            if gone || !Pass::path(&self.directory, session).exists() {
                return;
            }
            let mut probe = [PollFd::new(socket, PollFlags::empty())];
            gone = rustix::event::poll(&mut probe, Some(&Timespec::default())) == Ok(1);
        }
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let sessions = &mut self.0.present().sessions;
        match sessions.get_mut(&self.1) {
            Some(taken @ 2..) => *taken -= 1,
            _ => drop(sessions.remove(&self.1)),
        }
    }
}
