//! An open history file, as a backend.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use rusqlite::{Connection, config::DbConfig};
use yagpcc_model::Timestamp;

use super::{
    check::FileCheck,
    connection::query,
    errors::{classify, unavailable},
    masking,
    open::{open_to_read, open_to_write},
    schema::IS_LONG,
    trim::{DiskRoom, Trimmer},
    write::write_batch,
};
use crate::{
    backend::{Backend, Extent, OpenMode, TrimLimits, TrimOutcome, WritableBackend},
    batch::Batch,
    error::{MAX_READ_TIME, Result},
    settings::HistorySettings,
    sql::{Row, Sql},
};

/// How many of `SQLite`'s instructions run between two looks at a reader's deadline.
const INSTRUCTIONS_PER_CHECK: i32 = 100_000;
const MAX_DEFAULT_RESERVE_BYTES: u64 = 1 << 30;

pub struct HistoryFile {
    connection: Connection,
    path: PathBuf,
    /// The inode that was opened, which tells whether the path still leads to it.
    inode: u64,
    settings: HistorySettings,
    /// Whether old rows remain to be masked, which `trim` goes on with.
    is_masking: bool,
    /// The check of the whole file, until it has found that sound. It is dropped after the connection.
    check: Option<FileCheck>,
}

impl HistoryFile {
    pub fn open(path: &Path, settings: &HistorySettings, mode: OpenMode) -> Result<Self> {
        let (connection, mut check) = match mode {
            OpenMode::Read => (open_to_read(path)?, None),
            OpenMode::Write => open_to_write(path)?,
        };
        let inode = path.metadata().map_err(|error| unavailable(path, &error))?.ino();
        let is_masking = mode == OpenMode::Write
            && masking::is_unfinished(&connection).map_err(|error| classify(path, &error))?;
        if is_masking {
            if let Some(check) = check.take() {
                check.wait(Duration::MAX)?;
            }
            masking::resume(&connection).map_err(|error| classify(path, &error))?;
            tracing::info!(
                "history's stored texts are being masked; until then it is written, and cannot be read"
            );
        }
        Ok(Self { connection, path: path.into(), inode, settings: settings.clone(), is_masking, check })
    }

    /// Fails if the check has found damage by now.
    fn heed_check(&mut self) -> Result<()> {
        match self.check.as_ref().map(|check| check.wait(Duration::ZERO)) {
            Some(Err(error)) if error.is_refusal() => return Err(error),
            // A check that could not read the file has found no damage, and the writer meets that fault itself.
            Some(Ok(true) | Err(_)) => self.check = None,
            Some(Ok(false)) | None => {}
        }
        Ok(())
    }

    /// Classifies a failure, and sees to it that a damaged file is left as it is.
    fn checked<T>(&self, result: rusqlite::Result<T>) -> Result<T> {
        result.map_err(|error| {
            let error = classify(&self.path, &error);
            if error.is_refusal() {
                // Closing would otherwise copy the log into the damaged file. If this fails, it does.
                let _ = self.connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
            }
            error
        })
    }

    fn disk_room(&self) -> Result<DiskRoom> {
        let disk = nix::sys::statvfs::statvfs(&self.path).map_err(|error| unavailable(&self.path, &error))?;
        let size = disk.blocks().saturating_mul(disk.fragment_size());
        Ok(DiskRoom {
            free: disk.blocks_available().saturating_mul(disk.fragment_size()),
            reserve: self.settings.min_free_bytes.unwrap_or((size / 20).min(MAX_DEFAULT_RESERVE_BYTES)),
        })
    }
}

impl Drop for HistoryFile {
    fn drop(&mut self) {
        if self.check.is_some() {
            // Closing would otherwise copy the log into a file that may be damaged. If this fails, it does.
            let _ = self.connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
        }
    }
}

impl Backend for HistoryFile {
    fn is_gone(&self) -> bool {
        !self.path.metadata().is_ok_and(|metadata| metadata.ino() == self.inode)
    }

    fn begin_question(&mut self) -> Result<()> {
        let began = Instant::now();
        let is_late = move || began.elapsed() > MAX_READ_TIME;
        let installed = self.connection.progress_handler(INSTRUCTIONS_PER_CHECK, Some(is_late));
        self.checked(installed.and_then(|()| self.connection.execute_batch("begin")))
    }

    fn unindexed(&self, column: &str) -> String {
        format!("+{column}")
    }

    fn is_long_statement(&self) -> &'static str {
        IS_LONG
    }

    fn query(&mut self, sql: &Sql, on_row: &mut dyn FnMut(Row)) -> Result<()> {
        self.checked(query(&self.connection, sql, on_row))
    }
}

impl WritableBackend for HistoryFile {
    fn write(&mut self, batch: &Batch, changes: &[Sql]) -> Result<()> {
        self.heed_check()?;
        let room = self.disk_room()?;
        if room.free < room.reserve {
            let why = format!(
                "its disk has {} free, and --history-min-free is {}",
                ByteSize(room.free),
                ByteSize(room.reserve)
            );
            return Err(unavailable(&self.path, &why));
        }
        self.checked(write_batch(&self.connection, batch, changes))
    }

    fn apply(&mut self, changes: &[Sql]) -> Result<()> {
        self.checked(write_batch(&self.connection, &Batch::default(), changes))
    }

    fn is_upgrading(&self) -> bool {
        self.is_masking
    }

    fn trim(&mut self, now: Timestamp, limits: TrimLimits) -> Result<Extent> {
        self.heed_check()?;
        let trimmer = Trimmer { connection: &self.connection, settings: &self.settings, now, limits };
        if self.is_masking {
            let is_complete = self.checked(masking::advance(&self.connection, self.disk_room()?.free))?;
            if is_complete {
                self.is_masking = false;
                tracing::info!("history is upgraded, and its stored texts are masked");
            }
        } else if self.check.is_none() {
            return self.checked(trimmer.trim(self.disk_room()?));
        }
        // During the check, whatever is deleted would only make the log grow.
        self.checked(trimmer.extent(TrimOutcome::Unfinished))
    }
}

#[cfg(test)]
impl HistoryFile {
    /// Does one small transaction of an upgrade, and returns whether that is complete.
    pub fn upgrade_step(&self) -> bool {
        masking::step(&self.connection, 3).unwrap()
    }

    /// Counts `SQLite`'s instructions: a measure of work that no other load on the machine changes.
    pub fn count_steps(&mut self) -> std::sync::Arc<std::sync::atomic::AtomicU64> {
        let steps = std::sync::Arc::<std::sync::atomic::AtomicU64>::default();
        let counted = std::sync::Arc::clone(&steps);
        let count = move || {
            counted.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            false
        };
        self.connection.progress_handler(1, Some(count)).unwrap();
        steps
    }
}
