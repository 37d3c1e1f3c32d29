//! The connection on which a question is asked.

use crate::{
    backend::Backend,
    error::Result,
    sql::{Row, Sql},
};

/// How much of each text a list shows.
pub const MAX_LISTED_CHARACTERS: usize = 4096;

/// A connection to history for one question.
pub struct Reader {
    pub(crate) backend: Box<dyn Backend>,
}

impl Reader {
    /// Runs a query, and returns what `read` makes of each row.
    pub(super) fn collect<T>(&mut self, sql: &Sql, mut read: impl FnMut(Row) -> T) -> Result<Vec<T>> {
        let mut results = Vec::new();
        self.backend.query(sql, &mut |row| results.push(read(row)))?;
        Ok(results)
    }
}
