//! Runs queries and pragmas on a connection, and converts values to `SQLite`'s and back.

use rusqlite::{
    Connection, ToSql,
    types::{Assign, FromSql, ValueRef},
};

use crate::sql::{Row, Sql, Value};

impl ToSql for Value<'_> {
    fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
        let value = match self {
            Self::Null => ValueRef::Null,
            Self::Integer(number) | Self::Time(number) => ValueRef::Integer(*number),
            Self::Real(number) => ValueRef::Real(*number),
            Self::Text(text) => ValueRef::Text(text.as_bytes()),
            Self::Blob(bytes) => ValueRef::Blob(bytes),
        };
        value.to_sql(assign)
    }
}

fn decode(stored: ValueRef<'_>) -> Value<'_> {
    match stored {
        ValueRef::Integer(number) => Value::Integer(number),
        ValueRef::Real(number) => Value::Real(number),
        ValueRef::Text(text) => Value::Text(String::from_utf8_lossy(text)),
        ValueRef::Blob(bytes) => Value::Blob(bytes.into()),
        ValueRef::Null => Value::Null,
    }
}

pub fn query(connection: &Connection, sql: &Sql, on_row: &mut dyn FnMut(Row)) -> rusqlite::Result<()> {
    let mut statement = connection.prepare_cached(&sql.text)?;
    // To `SQLite`, `$1` is a name, and its position is where it first occurs.
    for (index, value) in sql.parameters.iter().enumerate() {
        statement.raw_bind_parameter(&*format!("${}", index + 1), value)?;
    }
    let mut rows = statement.raw_query();
    while let Some(row) = rows.next()? {
        on_row(Row(&mut (0..).map_while(|column| row.get_ref(column).ok().map(decode))));
    }
    Ok(())
}

pub fn pragma<T: FromSql>(connection: &Connection, name: &str) -> rusqlite::Result<T> {
    connection.query_row(&format!("pragma {name}"), [], |row| row.get(0))
}

/// The names of the columns that a table has in the file.
pub fn stored_columns(connection: &Connection, table: &str) -> rusqlite::Result<Vec<String>> {
    let mut select = connection.prepare_cached("select name from pragma_table_info(?)")?;
    select.query_map([table], |row| row.get(0))?.collect()
}

/// Gives up to this many free pages back to the file system.
pub fn release_free_pages(connection: &Connection, pages: u32) -> rusqlite::Result<()> {
    let mut vacuum = connection.prepare(&format!("pragma incremental_vacuum({pages})"))?;
    // It releases one page for each row that is fetched.
    let mut rows = vacuum.query([])?;
    while rows.next()?.is_some() {}
    Ok(())
}
