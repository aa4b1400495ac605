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
    lifecycle::LifecycleEvent,
    limits,
    model::{Code, Error, Result},
    ports::{Database, Work},
};
use rusqlite::{Connection, ErrorCode, TransactionBehavior};
use tokio::sync::{Semaphore, broadcast, mpsc, oneshot};

const READERS: usize = 4;
/// A follower that falls further behind than this is cut off.
const UNREAD_NEWS: usize = 4096;

type Job = Box<dyn FnOnce(&mut Connection) + Send>;

pub struct Sqlite {
    path: PathBuf,
    is_new: bool,
    transcript_limit: u64,
    writer: mpsc::UnboundedSender<Job>,
    idle_readers: Mutex<Vec<Connection>>,
    reader_permits: Semaphore,
    followers: broadcast::Sender<LifecycleEvent>,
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
            followers: broadcast::Sender::new(UNREAD_NEWS),
        })
    }

    /// News of every transaction that begins after this returns.
    pub async fn follow(&self) -> Result<broadcast::Receiver<LifecycleEvent>> {
        let news = self.followers.subscribe();
        // One that is under way gathers no news, so the follower's next read must come after it.
        self.write(|_| Ok(())).await?;
        Ok(news)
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
        let (transcript_limit, followers) = (self.transcript_limit, self.followers.clone());
        self.write(move |connection| {
            let sql = connection.transaction_with_behavior(TransactionBehavior::Deferred).map_err(failed)?;
            let news = (followers.receiver_count() > 0).then(Vec::new);
            let mut writing = transaction::Writing { sql: &sql, transcript_limit, news, crash_point: None };
            work(&mut writing)?;
            let (news, point) = (writing.news, crate::chaos::crash::Point::before(|| writing.crash_point));
            sql.commit().map_err(failed)?;
            point.after();
            news.into_iter().flatten().for_each(|event| drop(followers.send(event)));
            Ok(())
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
