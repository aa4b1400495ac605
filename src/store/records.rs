//! Reads, on connections of their own.

use std::{path::Path, sync::PoisonError};

use async_trait::async_trait;
use berth_actors::{
    model::{Code, Result, SessionId, SessionRecord},
    ports::{Page, Records},
};
use rusqlite::{Connection, OpenFlags, Params};

use super::{Sqlite, failed, file, transcript};

pub(super) fn column<T>(
    sql: &Connection,
    query: &str,
    values: impl Params,
    parse: fn(&str) -> serde_json::Result<T>,
) -> Result<Vec<T>> {
    let mut query = sql.prepare_cached(query).map_err(failed)?;
    let rows = query.query_map(values, |row| Ok(parse(row.get_ref(0)?.as_str()?))).map_err(failed)?;
    rows.map(|row| {
        let unreadable = |error| format!("a record can't be read ({error})");
        row.map_err(failed)?
            .map_err(|error| file::damaged(Path::new(sql.path().unwrap_or_default()), unreadable(error)))
    })
    .collect()
}

pub(super) fn select(sql: &Connection, query: &str, values: impl Params) -> Result<Vec<SessionRecord>> {
    column(sql, query, values, |json| serde_json::from_str(json))
}

pub(super) fn by_id(sql: &Connection, id: &SessionId) -> Result<Option<SessionRecord>> {
    Ok(select(sql, "SELECT record FROM sessions WHERE id = ?", [id.as_str()])?.pop())
}

fn ids(sql: &Connection, query: &str, values: impl Params) -> Result<Vec<SessionId>> {
    column(sql, query, values, |id| serde_json::from_value(id.into()))
}

impl Sqlite {
    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _permit = self.reader_permits.acquire().await;
        let idle = || self.idle_readers.lock().unwrap_or_else(PoisonError::into_inner);
        let (connection, path) = (idle().pop(), self.path.clone());
        let reading = tokio::task::spawn_blocking(move || {
            let connection = connection
                .map_or_else(|| file::connect(&path, OpenFlags::SQLITE_OPEN_READ_ONLY), Ok)
                .map_err(failed)?;
            read(&connection).map(|value| (value, connection))
        });
        let (value, connection) = reading.await.map_err(|error| Code::Internal.error(error))??;
        idle().push(connection);
        Ok(value)
    }
}

#[async_trait]
impl Records for Sqlite {
    fn is_new(&self) -> bool {
        self.is_new
    }

    async fn get(&self, id: &SessionId) -> Result<Option<SessionRecord>> {
        let id = id.clone();
        self.read(move |sql| by_id(sql, &id)).await
    }

    async fn all(&self) -> Result<Vec<SessionRecord>> {
        self.read(|sql| select(sql, "SELECT record FROM sessions ORDER BY rowid", [])).await
    }

    async fn live(&self) -> Result<Vec<SessionRecord>> {
        self.read(|sql| select(sql, "SELECT record FROM sessions WHERE live", [])).await
    }

    async fn standbys(&self) -> Result<Vec<SessionRecord>> {
        let query = "SELECT record FROM sessions WHERE record -> 'standby' IS NOT NULL ORDER BY rowid";
        self.read(|sql| select(sql, query, [])).await
    }

    async fn ids(&self) -> Result<Vec<SessionId>> {
        self.read(|sql| ids(sql, "SELECT id FROM sessions", [])).await
    }

    async fn previewed(&self) -> Result<Vec<SessionRecord>> {
        let query =
            "SELECT record FROM sessions WHERE json_array_length(record, '$.previews') ORDER BY rowid";
        self.read(|sql| select(sql, query, [])).await
    }

    async fn matching(&self, selector: &str) -> Result<Vec<SessionId>> {
        let selector = selector.to_owned();
        self.read(move |sql| {
            let exact = ids(
                sql,
                "SELECT id FROM sessions WHERE (id = ?1 OR name = ?1) AND record -> 'standby' IS NULL
                 ORDER BY id = ?1 DESC LIMIT 1",
                [&selector],
            )?;
            if !exact.is_empty() || selector.is_empty() {
                return Ok(exact);
            }
            // Every hex digit sorts before "g".
            ids(
                sql,
                "SELECT id FROM sessions WHERE id > ?1 AND id < ?1 || 'g' AND record -> 'standby' IS NULL
                 ORDER BY id LIMIT 2",
                [&selector],
            )
        })
        .await
    }

    async fn events(&self, id: &SessionId, after: u64) -> Result<Option<Page>> {
        let id = id.clone();
        self.read(move |sql| transcript::page(sql, &id, after).map_err(failed)).await
    }
}
