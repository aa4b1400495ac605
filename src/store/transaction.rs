use berth_actors::{
    lifecycle::LifecycleEvent,
    model::{Code, Event, Name, RepoUse, Result, SessionId, SessionRecord},
    ports::Transaction,
    session::Accepted,
};
use rusqlite::{Connection, OptionalExtension, Params, params};

use super::{failed, records, transcript};
use crate::chaos::crash;

pub(super) struct Writing<'a> {
    pub sql: &'a Connection,
    pub transcript_limit: u64,
    /// Kept only while somebody follows all sessions. It is gathered here, and not by `/store`, so that no
    /// restart of that actor can lose the news of a commit.
    pub news: Option<Vec<LifecycleEvent>>,
    /// What it changes, if crash points are armed.
    pub crash_point: Option<String>,
}

impl Writing<'_> {
    fn execute(&self, statement: &str, values: impl Params) -> Result<()> {
        self.sql
            .prepare_cached(statement)
            .and_then(|mut statement| statement.execute(values))
            .map(drop)
            .map_err(failed)
    }

    /// `what` is given the session's record as it is stored at this moment.
    fn note<I: IntoIterator<Item = LifecycleEvent>>(
        &mut self,
        id: &SessionId,
        what: impl FnOnce(Option<&SessionRecord>) -> I,
    ) -> Result<()> {
        if let Some(news) = &mut self.news {
            news.extend(what(records::by_id(self.sql, id)?.as_ref()));
        }
        Ok(())
    }

    fn count(&self, query: &str, values: impl Params) -> Result<usize> {
        let count = self
            .sql
            .prepare_cached(query)
            .and_then(|mut query| query.query_row(values, |row| row.get::<_, i64>(0)));
        Ok(count.map_err(failed)? as usize)
    }
}

impl Transaction for Writing<'_> {
    fn load(&mut self, id: &SessionId) -> Result<Option<SessionRecord>> {
        records::by_id(self.sql, id)
    }

    fn opened_with(&mut self, open_key: &str) -> Result<Option<SessionRecord>> {
        Ok(records::select(self.sql, "SELECT record FROM sessions WHERE open_key = ?", [open_key])?.pop())
    }

    fn is_name_taken(&mut self, name: &Name) -> Result<bool> {
        Ok(self.count("SELECT count(*) FROM sessions WHERE name = ?1 OR id = ?1", [name.as_str()])? > 0)
    }

    fn count_live(&mut self) -> Result<usize> {
        self.count("SELECT count(*) FROM sessions WHERE live", [])
    }

    fn count_pinned(&mut self) -> Result<usize> {
        self.count("SELECT count(*) FROM sessions WHERE record ->> 'pinned'", [])
    }

    fn save(&mut self, record: &SessionRecord) -> Result<()> {
        self.note(&record.id, |before| LifecycleEvent::saved(before, record))?;
        if crash::is_armed() {
            self.crash_point = Some(crash::of_record(self.load(&record.id)?.as_ref(), record));
        }
        let json = serde_json::to_string(record).map_err(|error| Code::Internal.error(error))?;
        self.execute(
            "INSERT INTO sessions (id, name, open_key, live, record) VALUES (?1, ?2, ?3, ?4, ?5)
             ON CONFLICT (id) DO UPDATE SET live = ?4, record = ?5",
            params![
                record.id.as_str(),
                record.name.as_ref().map(Name::as_str),
                record.open_key,
                record.is_live(),
                json
            ],
        )
    }

    fn rename(&mut self, record: &SessionRecord) -> Result<()> {
        self.execute(
            "UPDATE sessions SET name = ?2, open_key = ?3 WHERE id = ?1",
            params![record.id.as_str(), record.name.as_ref().map(Name::as_str), record.open_key],
        )
    }

    fn repo_uses(&mut self) -> Result<Vec<RepoUse>> {
        records::column(self.sql, "SELECT repo_use FROM repo_uses", [], |json| serde_json::from_str(json))
    }

    fn replace_repo_uses(&mut self, uses: &[RepoUse]) -> Result<()> {
        self.crash_point = crash::is_armed().then(|| "store: repositories in use".into());
        self.execute("DELETE FROM repo_uses", [])?;
        uses.iter().try_for_each(|used| {
            let json = serde_json::to_string(used).map_err(|error| Code::Internal.error(error))?;
            self.execute("INSERT INTO repo_uses VALUES (?)", [json])
        })
    }

    fn delete(&mut self, id: &SessionId) -> Result<()> {
        self.note(id, |record| LifecycleEvent::removed(record?, jiff::Timestamp::now()))?;
        self.crash_point = crash::is_armed().then(|| "store: delete".into());
        self.execute("DELETE FROM chunks WHERE session = ?", [id.as_str()])?;
        self.execute("DELETE FROM turns WHERE session = ?", [id.as_str()])?;
        self.execute("DELETE FROM sessions WHERE id = ?", [id.as_str()])?;
        // Gives the space back to the disk. Each row that it yields is one page freed.
        self.sql.pragma_query(None, "incremental_vacuum", |_| Ok(())).map_err(failed)
    }

    fn turn_with(&mut self, id: &SessionId, key: &str) -> Result<Option<Accepted>> {
        let mut query = self
            .sql
            .prepare_cached("SELECT turn, seq FROM turns WHERE session = ? AND key = ?")
            .map_err(failed)?;
        let turn = query.query_row([id.as_str(), key], |row| {
            Ok(Accepted { turn: row.get::<_, i64>(0)? as u64, seq: row.get::<_, i64>(1)? as u64 })
        });
        turn.optional().map_err(failed)
    }

    fn remember_turn(&mut self, id: &SessionId, key: &str, Accepted { turn, seq }: Accepted) -> Result<()> {
        self.execute(
            "INSERT OR IGNORE INTO turns VALUES (?, ?, ?, ?)",
            params![id.as_str(), key, turn as i64, seq as i64],
        )
    }

    fn append(&mut self, id: &SessionId, events: &[Event]) -> Result<()> {
        self.note(id, |record| {
            events.iter().filter_map(|event| LifecycleEvent::appended(record?, event)).collect::<Vec<_>>()
        })?;
        transcript::append(self.sql, id, events, self.transcript_limit).map_err(failed)
    }
}
