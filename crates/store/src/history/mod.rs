//! History: one SQLite file for each host. One server writes samples to it, and every command logs its actions there.
//!
//! Nothing that goes wrong here may stop the live view or an action.

mod events;
mod log;
mod peaks;
mod points;
mod read;
mod recorder;
mod write;

use std::{
    fs::{self, OpenOptions},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
pub use log::{ActionOutcome, OpenEntry};
pub use recorder::Recorder;
use rusqlite::{Connection, ErrorCode, TransactionBehavior, config::DbConfig, ffi};
use vramscope_protocol::Time;
use vramscope_system::datadir;

const SCHEMA_VERSION: u32 = 2;
const FROM_VERSION_1: &str = "ALTER TABLE points ADD COLUMN swapped INTEGER; PRAGMA user_version = 2";
/// "VRAM", in the file's header.
const APPLICATION_ID: u32 = 0x5652_414d;
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct History {
    path: PathBuf,
}

fn milliseconds(time: Time) -> i64 {
    (time * 1000.0).round() as i64
}

fn seconds(milliseconds: i64) -> Time {
    milliseconds as f64 / 1000.0
}

fn damaged(why: String) -> anyhow::Error {
    rusqlite::Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_CORRUPT), Some(why)).into()
}

fn is_damage(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref::<rusqlite::Error>().and_then(rusqlite::Error::sqlite_error_code);
    matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

impl History {
    /// The host is in its name, since a home may be shared between hosts, and SQLite's locks are not.
    pub fn new(data_dir: Option<&Path>) -> Self {
        let folder = data_dir.map_or_else(datadir::path, Into::into);
        Self { path: folder.join(format!("history-{}.sqlite", vramscope_system::host_name())) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn beside(&self, ending: &str) -> PathBuf {
        let mut name = self.path.clone().into_os_string();
        name.push(ending);
        name.into()
    }

    /// For reading: `None` if there is no history yet.
    fn existing(&self) -> Result<Option<Connection>> {
        self.path.exists().then(|| self.connect()).transpose()
    }

    fn connect(&self) -> Result<Connection> {
        self.path.parent().map(datadir::make).transpose().context("its directory cannot be created")?;
        // Command lines are in it. SQLite gives its other files the same mode.
        let _ = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&self.path);
        let mut connection = Connection::open(&self.path)?;
        // Otherwise closing would write into a file that has been found damaged.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        let number =
            |connection: &Connection, name| connection.pragma_query_value(None, name, |row| row.get::<_, u32>(0));
        if number(&connection, "schema_version")? == 0 {
            connection.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL")?;
            let creation = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            if number(&creation, "user_version")? == 0 {
                creation.execute_batch(include_str!("schema.sql"))?;
                creation.pragma_update(None, "application_id", APPLICATION_ID)?;
                creation.pragma_update(None, "user_version", SCHEMA_VERSION)?;
            }
            creation.commit()?;
        }
        let header = |connection: &Connection| {
            anyhow::Ok((number(connection, "application_id")?, number(connection, "user_version")?))
        };
        if header(&connection)? == (APPLICATION_ID, 1) {
            let migration = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            // Another process may have been first.
            if header(&migration)? == (APPLICATION_ID, 1) {
                migration.execute_batch(FROM_VERSION_1)?;
            }
            migration.commit()?;
        }
        match header(&connection)? {
            (APPLICATION_ID, SCHEMA_VERSION) => Ok(connection),
            (APPLICATION_ID, newer) if newer > SCHEMA_VERSION => {
                bail!(
                    "the file has schema version {newer}, but this vramscope supports {SCHEMA_VERSION}. Upgrade \
                       vramscope"
                )
            }
            _ => Err(damaged("the file is not a vramscope database".into())),
        }
    }

    /// Renames the file, so that a new one is started. Returns its new name.
    fn set_aside(&self) -> Result<PathBuf> {
        let aside = format!(".damaged-{}", milliseconds(vramscope_system::now()));
        for ending in ["-wal", "-shm"] {
            let _ = fs::rename(self.beside(ending), self.beside(&format!("{aside}{ending}")));
        }
        fs::rename(&self.path, self.beside(&aside))?;
        Ok(self.beside(&aside))
    }
}

#[cfg(test)]
mod tests;
