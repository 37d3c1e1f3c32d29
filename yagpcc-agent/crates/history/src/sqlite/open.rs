//! Opens a file: checks that it is this agent's and undamaged, and makes or upgrades its tables.

use std::{
    fs, io,
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::Path,
    time::Duration,
};

use rusqlite::{Connection, OpenFlags};

use super::{
    check::FileCheck,
    connection::stored_columns,
    errors::{classify, refused, unavailable},
    masking, schema,
};
use crate::{
    error::{HistoryError, Result},
    migrations::{FILE_VERSION, file_upgrade},
    sql::Dialect,
    tables::RECORD_TABLES,
};

/// The mark of a history file in `SQLite`'s header: "YAGP" in ASCII.
const APPLICATION_ID: i64 = 0x5941_4750;
/// The settings of the writer's connection, of which the first two count only for a new file.
///
/// A commit waits for no disk: it survives a kill of the agent, and a loss of power leaves the file whole,
/// without its last moments.
const WRITER_PRAGMAS: &str = "pragma page_size = 8192; pragma auto_vacuum = incremental; pragma journal_mode = wal; \
    pragma synchronous = normal; pragma journal_size_limit = 16777216; pragma cache_size = -4096;";
/// More than the writer has statements, so that none is prepared twice.
const MAX_CACHED_STATEMENTS: usize = 64;
/// How long the first write waits for the check of the file.
const MAX_WAIT_FOR_CHECK: Duration = Duration::from_millis(500);
const OWNER_ONLY: u32 = 0o600;

pub fn open_to_read(path: &Path) -> Result<Connection> {
    if !path.exists() {
        return Err(HistoryError::Empty);
    }
    let (connection, version) = inspect(path)?;
    if version == 0 {
        return Err(HistoryError::Empty);
    }
    if !is_up_to_date(&connection, version).map_err(|error| classify(path, &error))? {
        return Err(unavailable(path, &"it is being upgraded"));
    }
    Ok(connection)
}

/// Returns the writer's connection, and the check of the file if that is still going on.
pub fn open_to_write(path: &Path) -> Result<(Connection, Option<FileCheck>)> {
    create_if_absent(path).map_err(|error| unavailable(path, &error))?;
    let (reader, version) = inspect(path)?;
    let check = FileCheck::start(reader, path)?;
    // An upgrade writes too much to be held in the log.
    let patience = if version == FILE_VERSION { MAX_WAIT_FOR_CHECK } else { Duration::MAX };
    let is_checked = check.wait(patience)?;
    restrict_to_owner(path).map_err(|error| unavailable(path, &error))?;
    let connection = connect_and_upgrade(path, version).map_err(|error| classify(path, &error))?;
    Ok((connection, (!is_checked).then_some(check)))
}

/// Opens a file without changing it, and returns its version too. That of an empty file is 0.
fn inspect(path: &Path) -> Result<(Connection, usize)> {
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags).map_err(|error| classify(path, &error))?;
    let select = "select application_id, user_version, (select count(*) from sqlite_schema) \
        from pragma_application_id, pragma_user_version";
    let (application_id, version, objects): (i64, i64, i64) =
        connection.query_row(select, [], |row| row.try_into()).map_err(|error| classify(path, &error))?;
    let is_empty = application_id == 0 && version == 0 && objects == 0;
    if application_id != APPLICATION_ID && !is_empty {
        return Err(refused(path, "is not this agent's history"));
    }
    match usize::try_from(version) {
        Ok(known @ ..=FILE_VERSION) => Ok((connection, known)),
        _ => Err(HistoryError::too_new(&path.display(), version, FILE_VERSION)),
    }
}

/// Makes an empty file that only its owner can read. `SQLite` gives its other two files the same mode.
fn create_if_absent(path: &Path) -> io::Result<()> {
    match fs::File::options().write(true).create_new(true).mode(OWNER_ONLY).open(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

fn restrict_to_owner(path: &Path) -> io::Result<()> {
    for suffix in ["", "-wal", "-shm"] {
        let mut name = path.as_os_str().to_owned();
        name.push(suffix);
        if let Err(error) = fs::set_permissions(name, fs::Permissions::from_mode(OWNER_ONLY))
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error);
        }
    }
    Ok(())
}

fn connect_and_upgrade(path: &Path, version: usize) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    connection.execute_batch(WRITER_PRAGMAS)?;
    connection.set_prepared_statement_cache_capacity(MAX_CACHED_STATEMENTS);

    // With nothing to change this writes nothing, so a file opens on a full disk too.
    let transaction = connection.unchecked_transaction()?;
    if version < FILE_VERSION {
        let steps = if version == 0 { schema::create() } else { file_upgrade(version) };
        connection.execute_batch(&steps)?;
        connection.execute_batch(&format!(
            "pragma application_id = {APPLICATION_ID}; pragma user_version = {FILE_VERSION};"
        ))?;
    }
    for statement in metric_additions(&connection)? {
        connection.execute_batch(&statement)?;
    }
    transaction.commit()?;
    Ok(connection)
}

/// The statements that add the metrics' columns that the file lacks.
fn metric_additions(connection: &Connection) -> rusqlite::Result<Vec<String>> {
    let mut statements = Vec::new();
    for table in RECORD_TABLES {
        statements
            .extend(table.add_missing_metrics(&stored_columns(connection, table.name)?, Dialect::Sqlite));
    }
    Ok(statements)
}

fn is_up_to_date(connection: &Connection, version: usize) -> rusqlite::Result<bool> {
    Ok(version == FILE_VERSION
        && !masking::is_unfinished(connection)?
        && metric_additions(connection)?.is_empty())
}
