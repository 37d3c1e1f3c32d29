//! History in a file.

mod trim;
mod upgrade;

use std::{
    fs, io,
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Instant,
};

use bytesize::ByteSize;
use rusqlite::{
    Connection, ErrorCode, OpenFlags, ToSql,
    config::DbConfig,
    params, params_from_iter,
    types::{Assign, ValueRef},
};
use yagpcc_model::Timestamp;

use crate::{
    Batch, Database, Extent, HistoryError, HistorySettings, READ_WITHIN, Result,
    records::Texts,
    schema,
    schema::{Dialect, SESSIONS, SLICES, STATEMENTS, Table},
    value::{Row, Sql, Value},
};

/// "YAGP".
const APPLICATION_ID: i64 = 0x5941_4750;
/// The first two count only for a new file. A commit waits for no disk: it survives a kill of the
/// agent, and a loss of power leaves the file whole, without its last moments.
const SET_UP: &str = "pragma page_size = 8192; pragma auto_vacuum = incremental; pragma journal_mode = wal; \
    pragma synchronous = normal; pragma journal_size_limit = 16777216; pragma cache_size = -4096;";

/// More than the writer has statements, so that none is prepared twice.
const CACHED_STATEMENTS: usize = 64;

impl ToSql for Value<'_> {
    fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
        let value = match self {
            Self::Null => ValueRef::Null,
            Self::Integer(number) | Self::Time(number) => ValueRef::Integer(*number),
            Self::Real(number) => ValueRef::Real(*number),
            Self::Text(text) => ValueRef::Text(text.as_bytes()),
        };
        value.to_sql(assign)
    }
}

fn value(cell: ValueRef<'_>) -> Value<'_> {
    match cell {
        ValueRef::Integer(number) => Value::Integer(number),
        ValueRef::Real(number) => Value::Real(number),
        ValueRef::Text(text) => Value::Text(String::from_utf8_lossy(text)),
        ValueRef::Null | ValueRef::Blob(_) => Value::Null,
    }
}

fn refused(path: &Path, why: &str) -> HistoryError {
    HistoryError::Refused(format!(
        "{} {why}; it is left untouched. Move it away and restart, or pass another --history",
        path.display()
    ))
}

fn unavailable(path: &Path, why: &dyn std::fmt::Display) -> HistoryError {
    HistoryError::Unavailable(format!("cannot use {}: {why}", path.display()))
}

fn being_upgraded(path: &Path) -> HistoryError {
    unavailable(path, &"it is being upgraded")
}

fn classify(path: &Path, error: &rusqlite::Error) -> HistoryError {
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
            refused(path, &format!("is damaged ({error})"))
        }
        Some(ErrorCode::ConstraintViolation | ErrorCode::TooBig | ErrorCode::TypeMismatch) => {
            HistoryError::BadRow(error.to_string())
        }
        Some(ErrorCode::OperationInterrupted) => HistoryError::TooSlow,
        _ => unavailable(path, error),
    }
}

fn unless(expected: io::ErrorKind, outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == expected { Ok(()) } else { Err(error) })
}

fn pragma<T: rusqlite::types::FromSql>(connection: &Connection, name: &str) -> rusqlite::Result<T> {
    connection.query_row(&format!("pragma {name}"), [], |row| row.get(0))
}

/// Gives up to this many free pages back to the file system.
fn release_free_pages(connection: &Connection, pages: u32) -> rusqlite::Result<()> {
    let mut vacuum = connection.prepare(&format!("pragma incremental_vacuum({pages})"))?;
    vacuum.query([])?.mapped(|_| Ok(())).try_for_each(|step| step)
}

fn keep_texts(connection: &Connection, texts: &Texts, until: Timestamp) -> rusqlite::Result<()> {
    let mut keep = connection.prepare_cached(
        "insert into texts values (?1, ?2, ?3, ?4) on conflict do update \
         set needed_until = max(needed_until, ?2), tier = max(tier, ?4) where needed_until < ?2 or tier < ?4",
    )?;
    for (id, stored) in &texts.by_id {
        keep.execute(params![id, Value::from(until), &*stored.text, stored.tier.number()])?;
    }
    Ok(())
}

/// Opens it without changing it, and says which version it has.
fn inspect(path: &Path) -> Result<(Connection, usize)> {
    let read = || {
        let connection = Connection::open_with_flags(
            path,
            OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX,
        )?;
        let facts = "select application_id, user_version, (select count(*) from sqlite_schema) from pragma_application_id, pragma_user_version";
        let facts = connection.query_row(facts, [], |row| <(i64, i64, i64)>::try_from(row))?;
        Ok((connection, facts))
    };
    let (connection, (application, version, tables)) = read().map_err(|error| classify(path, &error))?;
    if application != APPLICATION_ID && (application, version, tables) != (0, 0, 0) {
        return Err(refused(path, "is not this agent's history"));
    }
    let known = usize::try_from(version).ok().filter(|&version| version <= schema::VERSION);
    Ok((connection, known.ok_or_else(|| schema::too_new(&path.display(), version, schema::VERSION))?))
}

pub struct File {
    connection: Connection,
    path: PathBuf,
    inode: u64,
    settings: HistorySettings,
    /// Old rows remain to be masked, and `trim` goes on with that.
    is_upgrading: bool,
}

impl File {
    pub fn open(path: &Path, settings: &HistorySettings, for_writing: bool) -> Result<Self> {
        let connection = if for_writing { Self::open_to_write(path)? } else { Self::open_to_read(path)? };
        let inode = path.metadata().map_err(|error| unavailable(path, &error))?.ino();
        let is_upgrading = upgrade::is_unfinished(&connection).map_err(|error| classify(path, &error))?;
        if is_upgrading && !for_writing {
            return Err(being_upgraded(path));
        }
        if is_upgrading {
            upgrade::resume(&connection).map_err(|error| classify(path, &error))?;
            tracing::info!(
                "history's stored texts are being masked; until then it is written, and cannot be read"
            );
        }
        Ok(Self { connection, path: path.into(), inode, settings: settings.clone(), is_upgrading })
    }

    fn open_to_read(path: &Path) -> Result<Connection> {
        let (connection, version) =
            if path.exists() { inspect(path)? } else { return Err(HistoryError::Empty) };
        match version {
            0 => Err(HistoryError::Empty),
            schema::VERSION => Ok(connection),
            _ => Err(being_upgraded(path)),
        }
    }

    fn open_to_write(path: &Path) -> Result<Connection> {
        // SQLite gives its other two files the mode of this one.
        let made = fs::File::options().write(true).create_new(true).mode(0o600).open(path);
        unless(io::ErrorKind::AlreadyExists, made.map(drop)).map_err(|error| unavailable(path, &error))?;
        let (failed, (inspected, version)) = (|error| classify(path, &error), inspect(path)?);
        let verdict: String = pragma(&inspected, "quick_check(1)").map_err(failed)?;
        if verdict != "ok" {
            return Err(refused(
                path,
                &format!("is damaged ({})", verdict.lines().last().unwrap_or_default()),
            ));
        }
        drop(inspected);
        for ending in ["", "-wal", "-shm"] {
            let mut name = path.as_os_str().to_owned();
            name.push(ending);
            unless(io::ErrorKind::NotFound, fs::set_permissions(name, fs::Permissions::from_mode(0o600)))
                .map_err(|error| unavailable(path, &error))?;
        }
        let set_up = || {
            let connection = Connection::open_with_flags(
                path,
                OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
            )?;
            connection.execute_batch(SET_UP)?;
            connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
            if version < schema::VERSION {
                let steps = match version {
                    1..schema::FIRST_MASKED_VERSION => upgrade::preparation(version),
                    _ => schema::migration(version, Dialect::Sqlite),
                };
                let version = schema::VERSION;
                connection.execute_batch(&format!("begin; {steps} pragma application_id = {APPLICATION_ID}; pragma user_version = {version}; commit;"))?;
            }
            Ok(connection)
        };
        set_up().map_err(failed)
    }

    fn checked<T>(&self, result: rusqlite::Result<T>) -> Result<T> {
        result.map_err(|error| classify(&self.path, &error)).inspect_err(|error| {
            if matches!(error, HistoryError::Refused(_)) {
                // Closing would otherwise copy the log into the damaged file. If this fails, it does.
                let _ = self.connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
            }
        })
    }

    /// What its disk has free, and what must stay so: the disk may be the database's own.
    fn room(&self) -> Result<(u64, u64)> {
        let disk = nix::sys::statvfs::statvfs(&self.path).map_err(|error| unavailable(&self.path, &error))?;
        let [size, free] = [disk.blocks(), disk.blocks_available()]
            .map(|blocks| blocks.saturating_mul(disk.fragment_size()));
        Ok((free, self.settings.min_free_bytes.unwrap_or((size / 20).min(1 << 30))))
    }

    fn insert<'a>(&self, table: &Table, rows: impl Iterator<Item = Vec<Value<'a>>>) -> rusqlite::Result<()> {
        let mut rows = rows.peekable();
        if rows.peek().is_none() {
            return Ok(());
        }
        let (name, columns, places) = (table.name, table.list(""), vec!["?"; table.width()].join(", "));
        let mut insert =
            self.connection.prepare_cached(&format!("insert into {name} ({columns}) values ({places})"))?;
        rows.try_for_each(|row| insert.execute(params_from_iter(row)).map(drop))
    }

    fn write_all(&self, batch: &Batch) -> rusqlite::Result<()> {
        let (transaction, mut texts) = (self.connection.unchecked_transaction()?, Texts::default());
        let mut delete =
            self.connection.prepare_cached("delete from statements where (tmid, ssid, ccnt) = (?, ?, ?)")?;
        for key in batch.finished.iter().map(|(found, _)| found.key()) {
            delete.execute([key.session.epoch, key.session.id, key.ccnt])?;
        }
        let mut delete =
            self.connection.prepare_cached("delete from sessions where (taken, tmid, ssid) = (?, ?, ?)")?;
        for snapshot in &batch.snapshots {
            let session = snapshot.key.session;
            delete.execute(params![Value::from(snapshot.taken), session.epoch, session.id])?;
        }
        // Slices go first, since their statement's trigger counts them.
        self.insert(&SLICES, batch.slice_rows())?;
        self.insert(&STATEMENTS, batch.statement_rows(&mut texts))?;
        self.insert(&SESSIONS, batch.session_rows(&mut texts))?;
        keep_texts(&self.connection, &texts, batch.texts_needed_until(1))?;
        transaction.commit()
    }
}

impl Database for File {
    fn has_summaries(&self) -> bool {
        true
    }

    fn is_gone(&self) -> bool {
        !self.path.metadata().is_ok_and(|now| now.ino() == self.inode)
    }

    fn begin_call(&mut self) -> Result<()> {
        let began = Instant::now();
        let set = self.connection.progress_handler(100_000, Some(move || began.elapsed() > READ_WITHIN));
        self.checked(set)
    }

    fn read(&mut self, sql: &Sql, each: &mut dyn FnMut(Row)) -> Result<()> {
        let mut read = || {
            let mut statement = self.connection.prepare_cached(&sql.text)?;
            for (place, value) in sql.parameters.iter().enumerate() {
                statement.raw_bind_parameter(&*format!("${}", place + 1), value)?;
            }
            let mut rows = statement.raw_query();
            while let Some(row) = rows.next()? {
                each(Row(&mut (0..).map_while(|column| row.get_ref(column).ok().map(value))));
            }
            Ok(())
        };
        let outcome = read();
        self.checked(outcome)
    }

    fn write(&mut self, batch: &Batch) -> Result<()> {
        let (free, reserve) = self.room()?;
        if free < reserve {
            let why = format!(
                "its disk has {} free, and --history-min-free is {}",
                ByteSize(free),
                ByteSize(reserve)
            );
            return Err(unavailable(&self.path, &why));
        }
        self.checked(self.write_all(batch))
    }

    fn trim(&mut self, now: Timestamp) -> Result<Option<Extent>> {
        if self.is_upgrading {
            let (free, _) = self.room()?;
            if !self.checked(upgrade::advance(&self.connection, free))? {
                return Ok(Some(Extent { is_unfinished: true, ..self.checked(self.extent())? }));
            }
            self.is_upgrading = false;
            tracing::info!("history is upgraded, and its stored texts are masked");
        }
        self.checked(self.delete_oldest(now, self.room()?)).map(Some)
    }
}

#[cfg(test)]
impl File {
    /// Does one small transaction of an upgrade, and returns whether that is complete.
    pub fn upgrade_step(&self) -> bool {
        upgrade::step(&self.connection, 3).unwrap()
    }

    /// A measure of work that no other load on the machine changes.
    pub fn count_steps(&mut self) -> std::sync::Arc<std::sync::atomic::AtomicU64> {
        let steps = std::sync::Arc::<std::sync::atomic::AtomicU64>::default();
        let counted = std::sync::Arc::clone(&steps);
        let count = move || counted.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == u64::MAX;
        self.connection.progress_handler(1, Some(count)).unwrap();
        steps
    }
}
