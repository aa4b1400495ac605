use async_trait::async_trait;
use bytes::Bytes;

use crate::{
    model::{Event, Name, RepoUse, Result, SessionId, SessionRecord},
    session::Accepted,
};

pub type Work = Box<dyn FnOnce(&mut dyn Transaction) -> Result<()> + Send>;

/// The right to write, which only the store has.
#[async_trait]
pub trait Database: Send + Sync {
    /// Runs `work` in one transaction, after all earlier ones, even those whose caller gave up. On
    /// success its writes are on disk. On failure none of them is.
    async fn transact(&self, work: Work) -> Result<()>;
}

pub trait Transaction {
    fn load(&mut self, id: &SessionId) -> Result<Option<SessionRecord>>;
    fn opened_with(&mut self, open_key: &str) -> Result<Option<SessionRecord>>;
    fn is_name_taken(&mut self, name: &Name) -> Result<bool>;
    fn count_live(&mut self) -> Result<usize>;
    fn count_pinned(&mut self) -> Result<usize>;
    fn save(&mut self, record: &SessionRecord) -> Result<()>;
    /// Makes it be found by the name and the open key that it has now. `save` leaves those as they were.
    fn rename(&mut self, record: &SessionRecord) -> Result<()>;
    fn repo_uses(&mut self) -> Result<Vec<RepoUse>>;
    fn replace_repo_uses(&mut self, uses: &[RepoUse]) -> Result<()>;
    /// Takes its turns and its transcript too.
    fn delete(&mut self, id: &SessionId) -> Result<()>;
    fn turn_with(&mut self, id: &SessionId, key: &str) -> Result<Option<Accepted>>;
    fn remember_turn(&mut self, id: &SessionId, key: &str, turn: Accepted) -> Result<()>;
    /// Past the transcript's limit, this gives up the oldest expendable events.
    fn append(&mut self, id: &SessionId, events: &[Event]) -> Result<()>;
}

/// Reads, which never wait for the store.
#[async_trait]
pub trait Records: Send + Sync {
    /// Whether this daemon found no database and made one.
    fn is_new(&self) -> bool;
    async fn get(&self, id: &SessionId) -> Result<Option<SessionRecord>>;
    /// Oldest first.
    async fn all(&self) -> Result<Vec<SessionRecord>>;
    async fn live(&self) -> Result<Vec<SessionRecord>>;
    /// Oldest first. They are among [`Self::all`] and [`Self::live`] too.
    async fn standbys(&self) -> Result<Vec<SessionRecord>>;
    async fn ids(&self) -> Result<Vec<SessionId>>;
    /// Those that have a preview, oldest first.
    async fn previewed(&self) -> Result<Vec<SessionRecord>>;
    /// The session with this id, else the one with this name, else a few whose ids begin like this.
    /// Never a standby.
    async fn matching(&self, selector: &str) -> Result<Vec<SessionId>>;
    /// The next events after `after`, if there are any. A `gap` stands in for those given up.
    async fn events(&self, id: &SessionId, after: u64) -> Result<Option<Page>>;
}

/// Events as JSON, each followed by a newline, numbered `first_seq` to `last_seq`.
#[derive(Debug, Clone, PartialEq)]
pub struct Page {
    pub first_seq: u64,
    pub last_seq: u64,
    pub lines: Bytes,
}
