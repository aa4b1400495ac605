//! A chore in a running worker's container, which takes no call to the engine.

use berth_actors::{
    chore::{Chore, Finished},
    limits,
    model::{Result, SessionId},
    ports::Worker,
    protocol::ExecCommand,
};

use super::WorkerLink;
use crate::{
    chores::{self, Order, Results, Taken},
    layout::inside,
};

struct Unclaimed(Results);

impl Unclaimed {
    fn take(self) -> Taken {
        self.0.take()
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        self.0.discard();
    }
}

impl WorkerLink {
    /// `None` means that this container can't do it: it is gone, is of another build, or has no git.
    pub async fn chore(&self, build: &str, session: &SessionId, chore: &Chore) -> Option<Result<Finished>> {
        if self.status().await.ok()?.build? != build {
            return None;
        }
        let key = limits::random_key();
        let order = Order {
            session: session.clone(),
            chore: chore.clone(),
            results: Results::named(inside::RUN, &key),
            // An image need not have a /tmp.
            temporary: inside::RUN.into(),
            owned: Vec::new(),
            lifeline: None,
        };
        let results = Unclaimed(Results::named(&self.0.run_dir, &key));
        let command =
            ExecCommand { argv: chores::command_line(None), env: Default::default(), workdir: None };
        self.exec(&command, &order.to_json()).await.ok()?;
        match tokio::task::spawn_blocking(move || results.take()).await.ok()? {
            Taken::Result(result) => Some(result),
            Taken::NoGit | Taken::Nothing => None,
        }
    }
}
