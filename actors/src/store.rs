//! `/store`: the only writer of the database. Every message may arrive twice, so callers ride through a
//! restart by sending it again.

mod pool;

use std::{sync::Arc, time::Duration};

pub use pool::{ClaimStandby, LoadRepoUses, RecoverClaim, SaveRepoUses};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::{
    clock, limits,
    model::{Code, Error, Name, Result, SessionId, SessionRecord, SessionState},
    ports::{Database, Transaction},
    runtime::{Actor, Context, Handler, Reply, message},
    session::{Accepted, Change, Draft},
};

pub struct Store {
    database: Arc<dyn Database>,
    transactions: u64,
    /// Why the last write failed, if it did.
    problem: Option<String>,
}

message! {
    /// A repeated open key gives the session that it opened the first time.
    #[derive(Clone)]
    pub Create { record: SessionRecord } -> Arc<SessionRecord>
}

message! {
    #[derive(Clone)]
    pub Load { id: SessionId } -> Arc<SessionRecord>
}

message! {
    #[derive(Clone)]
    pub OpenedWith { key: String } -> Option<SessionId>
}

message! {
    #[derive(Clone)]
    pub Commit { id: SessionId, change: Change } -> Arc<SessionRecord>
}

message! {
    #[derive(Clone)]
    pub Enqueue { id: SessionId, key: String, text: Arc<str> } -> (Arc<SessionRecord>, Accepted)
}

message! {
    #[derive(Clone)]
    pub SetPin { id: SessionId, pinned: bool, most: usize } -> Arc<SessionRecord>
}

message! {
    #[derive(Clone)]
    pub Delete { id: SessionId } -> ()
}

impl Actor for Store {
    const KIND: &'static str = "store";
    /// A busy disk can take seconds over one sync.
    const STALL_LIMIT: Duration = Duration::from_secs(15);
    type Args = Arc<dyn Database>;

    async fn start(database: Self::Args, _: &mut Context<Self>) -> Result<Self> {
        Ok(Self { database, transactions: 0, problem: None })
    }

    fn status(&self) -> Value {
        json!({ "transactions": self.transactions, "problem": self.problem })
    }
}

impl Store {
    async fn transact<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut dyn Transaction) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = oneshot::channel();
        let work = Box::new(|tx: &mut dyn Transaction| work(tx).map(|value| drop(sender.send(value))));
        let result = self.database.transact(work).await;
        self.transactions += 1;
        result?;
        receiver.await.map_err(|_| Code::Internal.error("the database committed without doing the work"))
    }

    async fn write<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut dyn Transaction) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let result = self.transact(work).await;
        match &result {
            Ok(_) => self.problem = None,
            Err(Error { code: Code::StoreFailed, message, .. }) if self.problem.as_ref() != Some(message) => {
                tracing::error!(cause = message, "the database can't be written");
                self.problem = Some(message.clone());
            }
            Err(_) => {}
        }
        result
    }
}

pub(crate) fn unknown_session(selector: &str) -> Error {
    let selector: String = selector.chars().take(80).collect();
    Code::UnknownSession.error(format_args!("there is no session {selector:?}; `berth ls` lists them"))
}

fn name_taken(name: &Name) -> Error {
    Code::NameTaken.error(format_args!(
        "a session is already named \"{name}\"; pick another name, or remove it with `berth rm {name}`"
    ))
}

fn existing(tx: &mut dyn Transaction, id: &SessionId) -> Result<SessionRecord> {
    tx.load(id)?.ok_or_else(|| unknown_session(id.as_str()))
}

/// Stores the record and its events together, or nothing if nothing changed.
fn edit<T>(
    tx: &mut dyn Transaction,
    id: &SessionId,
    change: impl FnOnce(&mut Draft) -> Result<T>,
) -> Result<(Arc<SessionRecord>, T)> {
    let before = existing(tx, id)?;
    let mut draft = Draft::new(before.clone(), clock::now());
    let value = change(&mut draft)?;
    draft.learned_turns().iter().try_for_each(|(key, turn)| tx.remember_turn(id, key, *turn))?;
    let Some((record, events)) = draft.differing_from(&before) else { return Ok((Arc::new(before), value)) };
    if !before.is_live() && record.state() == SessionState::Starting {
        admit_one_more(tx)?;
    }
    tx.save(&record)?;
    tx.append(id, &events)?;
    Ok((Arc::new(record), value))
}

fn admit_one_more(tx: &mut dyn Transaction) -> Result<()> {
    if tx.count_live()? < limits::LIVE_SESSIONS {
        return Ok(());
    }
    Err(Code::LimitExceeded.error(format_args!(
        "{} sessions are live, which is the limit; put one to sleep with `berth sleep`",
        limits::LIVE_SESSIONS
    )))
}

impl Handler<Create> for Store {
    async fn handle(
        &mut self,
        create: Create,
        reply: Reply<Arc<SessionRecord>>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        let mut record = create.record;
        let created = self.write(move |tx| {
            if let Some(earlier) = tx.load(&record.id)? {
                return Ok(Arc::new(earlier));
            }
            if let Some(key) = &record.open_key
                && let Some(earlier) = tx.opened_with(key)?
            {
                return Ok(Arc::new(earlier));
            }
            if let Some(name) = &record.name
                && tx.is_name_taken(name)?
            {
                if !record.recovered {
                    return Err(name_taken(name));
                }
                record.name = None;
            }
            if record.is_live() {
                admit_one_more(tx)?;
            }
            tx.save(&record)?;
            Ok(Arc::new(record))
        });
        reply.send(created.await);
        Ok(())
    }
}

impl Handler<Load> for Store {
    async fn handle(
        &mut self,
        load: Load,
        reply: Reply<Arc<SessionRecord>>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        reply.send(self.transact(move |tx| existing(tx, &load.id).map(Arc::new)).await);
        Ok(())
    }
}

impl Handler<OpenedWith> for Store {
    async fn handle(
        &mut self,
        OpenedWith { key }: OpenedWith,
        reply: Reply<Option<SessionId>>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        reply.send(self.transact(move |tx| Ok(tx.opened_with(&key)?.map(|record| record.id))).await);
        Ok(())
    }
}

impl Handler<Commit> for Store {
    async fn handle(
        &mut self,
        commit: Commit,
        reply: Reply<Arc<SessionRecord>>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        let committed = self.write(move |tx| edit(tx, &commit.id, |draft| draft.apply(commit.change)));
        reply.send(committed.await.map(|(record, ())| record));
        Ok(())
    }
}

impl Handler<Enqueue> for Store {
    async fn handle(
        &mut self,
        Enqueue { id, key, text }: Enqueue,
        reply: Reply<(Arc<SessionRecord>, Accepted)>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        let enqueued = self.write(move |tx| {
            if let Some(earlier) = tx.turn_with(&id, &key)? {
                return Ok((Arc::new(existing(tx, &id)?), earlier));
            }
            let (record, accepted) = edit(tx, &id, |draft| draft.enqueue(&key, &text))?;
            tx.remember_turn(&id, &key, accepted)?;
            Ok((record, accepted))
        });
        reply.send(enqueued.await);
        Ok(())
    }
}

impl Handler<SetPin> for Store {
    async fn handle(
        &mut self,
        SetPin { id, pinned, most }: SetPin,
        reply: Reply<Arc<SessionRecord>>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        let set = self.write(move |tx| {
            if pinned && !existing(tx, &id)?.pinned && tx.count_pinned()? >= most {
                return Err(Code::LimitExceeded.error(format_args!(
                    "max_pinned allows {most} pinned sessions; release one with `berth unpin`, or raise that"
                )));
            }
            edit(tx, &id, |draft| draft.pin(pinned))
        });
        reply.send(set.await.map(|(record, ())| record));
        Ok(())
    }
}

impl Handler<Delete> for Store {
    async fn handle(&mut self, delete: Delete, reply: Reply<()>, _: &mut Context<Self>) -> Result<()> {
        reply.send(self.write(move |tx| tx.delete(&delete.id)).await);
        Ok(())
    }
}
