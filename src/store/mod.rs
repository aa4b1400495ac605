//! The database: one SQLite file, with one thread that writes and a few connections that read.

mod file;
mod records;
#[cfg(test)]
mod tests;
mod transaction;
mod transcript;

use std::{
    panic::AssertUnwindSafe,
    path::{Path, PathBuf},
    sync::Mutex,
};

use async_trait::async_trait;
use berth_actors::{
    limits,
    model::{Code, Error, Result},
    ports::{Database, Work},
};
use rusqlite::{Connection, ErrorCode, TransactionBehavior};
use tokio::sync::{Semaphore, mpsc, oneshot};

const READERS: usize = 4;

type Job = Box<dyn FnOnce(&mut Connection) + Send>;

pub struct Sqlite {
    path: PathBuf,
    is_new: bool,
    transcript_limit: u64,
    writer: mpsc::UnboundedSender<Job>,
    idle_readers: Mutex<Vec<Connection>>,
    reader_permits: Semaphore,
}

impl Sqlite {
    /// Creates the file if it is absent, and migrates it. A damaged one is refused and left as it is.
    pub fn open(path: &Path) -> Result<Self> {
        let (mut connection, is_new) = file::open(path, file::MIGRATIONS)?;
        let (writer, mut jobs) = mpsc::unbounded_channel::<Job>();
        let write = move || {
            while let Some(job) = jobs.blocking_recv() {
                // A panic fails its own job, whose transaction rolls back, and no other.
                let _ = std::panic::catch_unwind(AssertUnwindSafe(|| job(&mut connection)));
            }
        };
        std::thread::Builder::new()
            .name("store".into())
            .spawn(write)
            .map_err(|error| Code::Internal.error(error))?;
        Ok(Self {
            path: path.into(),
            is_new,
            transcript_limit: limits::TRANSCRIPT_BYTES,
            writer,
            idle_readers: Mutex::default(),
            reader_permits: Semaphore::new(READERS),
        })
    }

    /// Moves everything into the main file, so that a stopped daemon's database is that one file.
    pub async fn checkpoint(&self) -> Result<()> {
        self.write(|connection| connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").map_err(failed))
            .await
    }

    async fn write(&self, job: impl FnOnce(&mut Connection) -> Result<()> + Send + 'static) -> Result<()> {
        let (sender, receiver) = oneshot::channel();
        let _ = self.writer.send(Box::new(move |connection| drop(sender.send(job(connection)))));
        receiver.await.map_err(|_| Code::Internal.error("a database transaction panicked"))?
    }
}

#[async_trait]
impl Database for Sqlite {
    async fn transact(&self, work: Work) -> Result<()> {
        let transcript_limit = self.transcript_limit;
        self.write(move |connection| {
            let sql = connection.transaction_with_behavior(TransactionBehavior::Deferred).map_err(failed)?;
            work(&mut transaction::Writing { sql: &sql, transcript_limit })?;
            sql.commit().map_err(failed)
        })
        .await
    }
}

fn failed(error: rusqlite::Error) -> Error {
    Code::StoreFailed.error(match error.sqlite_error_code() {
        Some(ErrorCode::DiskFull) => {
            "the disk that holds Berth's state is full; free some space there".into()
        }
        Some(ErrorCode::DatabaseCorrupt) => {
            format!("the database is damaged ({error}); restore it from a backup")
        }
        _ => format!(
            "the database failed: {error}; check the disk that holds Berth's state and its free space"
        ),
    })
}
