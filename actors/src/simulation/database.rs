//! A database in memory, whose transactions happen whole or not at all.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;

use super::{
    faults::Flaw,
    world::{Link, Port, State},
};
use crate::{
    clock,
    model::{Code, Event, EventKind, Name, RepoUse, Result, SessionId, SessionRecord},
    ports::{Database, Page, Records, Transaction, Work},
    session::Accepted,
};

/// Turns and transcripts outlast their session, for the audit.
#[derive(Debug, Default, PartialEq)]
pub struct Tables {
    /// Oldest first.
    pub records: Vec<Arc<SessionRecord>>,
    pub turns: BTreeMap<(SessionId, String), Accepted>,
    pub transcripts: BTreeMap<SessionId, Vec<Event>>,
}

impl Tables {
    pub fn record(&self, id: &SessionId) -> Option<&SessionRecord> {
        self.records.iter().find(|record| record.id == *id).map(|record| &**record)
    }
}

struct Pending<'a> {
    stored: &'a Tables,
    records: Vec<Arc<SessionRecord>>,
    turns: BTreeMap<(SessionId, String), Accepted>,
    events: Vec<(SessionId, Event)>,
    /// For the history.
    writes: Vec<String>,
}

impl Pending<'_> {
    fn find(&self, wanted: impl Fn(&SessionRecord) -> bool) -> Result<Option<SessionRecord>> {
        Ok(self.records.iter().find(|record| wanted(record)).map(|record| SessionRecord::clone(record)))
    }
}

impl Transaction for Pending<'_> {
    fn load(&mut self, id: &SessionId) -> Result<Option<SessionRecord>> {
        self.find(|record| record.id == *id)
    }

    fn opened_with(&mut self, key: &str) -> Result<Option<SessionRecord>> {
        self.find(|record| record.open_key.as_deref() == Some(key))
    }

    fn is_name_taken(&mut self, name: &Name) -> Result<bool> {
        Ok(self.records.iter().any(|record| record.name.as_ref() == Some(name)))
    }

    fn count_live(&mut self) -> Result<usize> {
        Ok(self.records.iter().filter(|record| record.is_live()).count())
    }

    fn count_pinned(&mut self) -> Result<usize> {
        Ok(self.records.iter().filter(|record| record.pinned).count())
    }

    fn save(&mut self, record: &SessionRecord) -> Result<()> {
        let SessionRecord { id, generation, phase, cursor, lease, .. } = record;
        self.writes
            .push(format!("{id} is {phase:?} in generation {generation}, {cursor:?}, {:?}", lease.state));
        match self.records.iter_mut().find(|earlier| earlier.id == *id) {
            Some(earlier) => *earlier = Arc::new(record.clone()),
            None => self.records.push(Arc::new(record.clone())),
        }
        Ok(())
    }

    fn rename(&mut self, record: &SessionRecord) -> Result<()> {
        self.writes.push(format!("{} is claimed", record.id));
        Ok(())
    }

    fn repo_uses(&mut self) -> Result<Vec<RepoUse>> {
        Ok(Vec::new())
    }

    fn replace_repo_uses(&mut self, _: &[RepoUse]) -> Result<()> {
        super::absent::not_simulated()
    }

    fn delete(&mut self, id: &SessionId) -> Result<()> {
        self.writes.push(format!("{id} is deleted"));
        self.records.retain(|record| record.id != *id);
        Ok(())
    }

    fn turn_with(&mut self, id: &SessionId, key: &str) -> Result<Option<Accepted>> {
        let key = (id.clone(), key.to_owned());
        Ok(self.turns.get(&key).or(self.stored.turns.get(&key)).copied())
    }

    fn remember_turn(&mut self, id: &SessionId, key: &str, turn: Accepted) -> Result<()> {
        self.writes.push(format!("{id} has {key} as turn {}", turn.turn));
        self.turns.insert((id.clone(), key.into()), turn);
        Ok(())
    }

    fn append(&mut self, id: &SessionId, events: &[Event]) -> Result<()> {
        self.events.extend(events.iter().map(|event| (id.clone(), event.clone())));
        Ok(())
    }
}

impl State {
    fn transact(&mut self, work: Work) -> Result<()> {
        let (stored, records) = (&self.tables, self.tables.records.clone());
        let mut pending =
            Pending { stored, records, turns: BTreeMap::new(), events: Vec::new(), writes: Vec::new() };
        work(&mut pending)?;
        let Pending { records, turns, events, writes, .. } = pending;
        if !writes.is_empty() && clock::now() < self.spells.full_database {
            return Err(Code::StoreFailed.error("the disk is full"));
        }
        self.tables.records = records;
        self.tables.turns.extend(turns);
        for (id, mut event) in events {
            if let (EventKind::Output { text, .. }, Some(Flaw::DatabaseDropsOutput)) =
                (&mut event.kind, self.flaw)
            {
                text.retain(|digit| digit != '3');
            }
            self.tables.transcripts.entry(id).or_default().push(event);
        }
        writes.into_iter().for_each(|write| self.log(write));
        Ok(())
    }
}

#[async_trait]
impl Database for Link {
    async fn transact(&self, work: Work) -> Result<()> {
        self.ask(Port::Store, "transaction".into(), |state| state.transact(work)).await
    }
}

impl Link {
    async fn select(
        &self,
        what: &str,
        wanted: impl Fn(&SessionRecord) -> bool,
    ) -> Result<Vec<SessionRecord>> {
        let select = move |state: &mut State| {
            let records = state.tables.records.iter().filter(|record| wanted(record));
            Ok(records.map(|record| SessionRecord::clone(record)).collect())
        };
        self.ask(Port::Store, format!("read {what}"), select).await
    }
}

fn ids(records: Vec<SessionRecord>) -> Vec<SessionId> {
    records.into_iter().map(|record| record.id).collect()
}

#[async_trait]
impl Records for Link {
    fn is_new(&self) -> bool {
        false
    }

    async fn get(&self, id: &SessionId) -> Result<Option<SessionRecord>> {
        Ok(self.select(id.as_str(), |record| record.id == *id).await?.pop())
    }

    async fn all(&self) -> Result<Vec<SessionRecord>> {
        self.select("all", |_| true).await
    }

    async fn live(&self) -> Result<Vec<SessionRecord>> {
        self.select("the live", SessionRecord::is_live).await
    }

    async fn standbys(&self) -> Result<Vec<SessionRecord>> {
        self.select("the standbys", SessionRecord::is_standby).await
    }

    async fn ids(&self) -> Result<Vec<SessionId>> {
        self.all().await.map(ids)
    }

    async fn previewed(&self) -> Result<Vec<SessionRecord>> {
        Ok(Vec::new())
    }

    async fn matching(&self, selector: &str) -> Result<Vec<SessionId>> {
        self.select(selector, |record| record.id.as_str() == selector && !record.is_standby()).await.map(ids)
    }

    async fn events(&self, id: &SessionId, after: u64) -> Result<Option<Page>> {
        let page = |tables: &Tables| {
            let event = tables.record(id).and(tables.transcripts.get(id))?.get(after as usize)?;
            let line = serde_json::to_string(event).unwrap() + "\n";
            Some(Page { first_seq: event.seq, last_seq: event.seq, lines: line.into() })
        };
        self.ask(Port::Store, format!("read {id} after {after}"), |state| Ok(page(&state.tables))).await
    }
}
