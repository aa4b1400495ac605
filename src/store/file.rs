//! Creates, checks and migrates the database file.

use std::{
    fmt::Display,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use berth_actors::model::{Code, Error, Result};
use rusqlite::{Connection, ErrorCode, OpenFlags, config::DbConfig};

use super::failed;

/// Entry `n` takes a database from version `n` to `n + 1`. A released entry never changes.
pub(super) const MIGRATIONS: &[&str] = &[include_str!("schema_1.sql"), include_str!("schema_2.sql")];

const APPLICATION_ID: i64 = i32::from_be_bytes(*b"Brth") as i64;
const PAGE_BYTES: u64 = 8192;
/// In a larger file only the records are checked at boot. Damage to a transcript shows when it is read.
const FULL_CHECK_BYTES: u64 = 64 << 20;

/// Gives the writing connection, and whether the file is new.
pub(super) fn open(path: &Path, migrations: &[&str]) -> Result<(Connection, bool)> {
    let unusable =
        |error: io::Error| Code::StoreFailed.error(format_args!("can't use the database {path:?}: {error}"));
    let is_new = !path.try_exists().map_err(unusable)?;
    if is_new {
        create(path, migrations).map_err(unusable)?;
    }
    // SQLite would take an empty file for a new database, and delete its log.
    let bytes = fs::metadata(path).map_err(unusable)?.len();
    if bytes < PAGE_BYTES {
        return Err(damaged(path, "it is truncated"));
    }
    let judge = |error: rusqlite::Error| match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => damaged(path, error),
        _ => failed(error),
    };
    let mut connection = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE).map_err(judge)?;
    let number =
        |pragma| connection.pragma_query_value(None, pragma, |row| row.get::<_, i64>(0)).map_err(judge);
    if number("application_id")? != APPLICATION_ID {
        return Err(damaged(path, "it is not Berth's"));
    }
    let version = number("user_version")? as usize;
    if version > migrations.len() {
        return Err(Code::StoreFailed.error(format_args!(
            "the database {path:?} has schema version {version}, and this build knows up to {}; run a newer Berth",
            migrations.len()
        )));
    }
    let check = if bytes <= FULL_CHECK_BYTES {
        "PRAGMA integrity_check(1)"
    } else {
        "PRAGMA integrity_check(sessions)"
    };
    let finding: String = connection.query_row(check, [], |row| row.get(0)).map_err(judge)?;
    if finding != "ok" {
        return Err(damaged(path, finding.lines().last().unwrap_or_default()));
    }

    // FULL, because a prompt that was acknowledged must outlive a power cut.
    let tuning = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 67108864";
    connection
        .execute_batch(tuning)
        .and_then(|()| migrate(&mut connection, version, migrations))
        .map_err(judge)?;
    Ok((connection, is_new))
}

pub(super) fn connect(path: &Path, mode: OpenFlags) -> rusqlite::Result<Connection> {
    let connection = Connection::open_with_flags(path, mode | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    // Closing must not write to a file that was just found to be damaged.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    Ok(connection)
}

pub(super) fn damaged(path: &Path, cause: impl Display) -> Error {
    Code::StoreFailed.error(format_args!(
        "the database {path:?} is damaged: {cause}; restore it from a backup, or move it aside and Berth will list \
         the sessions on disk as recovered"
    ))
}

/// The file appears whole or not at all, so an empty one always means damage.
fn create(path: &Path, migrations: &[&str]) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    let draft = tempfile::Builder::new().prefix(".new-database").tempfile_in(directory)?;
    let build = || {
        let mut connection = Connection::open(draft.path())?;
        connection.execute_batch(&format!(
            "PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = OFF;
             PRAGMA synchronous = OFF; PRAGMA application_id = {APPLICATION_ID}"
        ))?;
        migrate(&mut connection, 0, migrations)
    };
    build().map_err(io::Error::other)?;
    draft.as_file().sync_all()?;

    // The log of a database that was moved aside would be replayed into the new one.
    match fs::rename(beside(path, "-wal"), beside(path, "-wal.old")) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    draft.persist_noclobber(path)?;
    File::open(directory)?.sync_all()
}

fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// All the steps or none, so that a failed upgrade leaves a file that the older build still opens.
fn migrate(connection: &mut Connection, from: usize, migrations: &[&str]) -> rusqlite::Result<()> {
    if from == migrations.len() {
        return Ok(());
    }
    let transaction = connection.transaction()?;
    for step in &migrations[from..] {
        transaction.execute_batch(step)?;
    }
    transaction.pragma_update(None, "user_version", migrations.len() as i64)?;
    transaction.commit()
}
