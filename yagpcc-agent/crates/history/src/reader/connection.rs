//! The connection on which a question is asked.

use crate::{
    backend::Backend,
    error::Result,
    sql::{Row, Sql},
};

/// How much of each text a list shows.
pub const MAX_LISTED_CHARACTERS: usize = 4096;

/// An expression for as much of a template as a list shows. A long one loses its middle, since an ORM's statements often
/// differ only at their ends. That also keeps the ending which marks the template of a cut text.
pub fn listed_template(column: &str) -> String {
    const GAP: &str = " /* ... */ ";
    const TAIL: usize = MAX_LISTED_CHARACTERS / 4;
    let head = MAX_LISTED_CHARACTERS - GAP.len() - TAIL;
    format!(
        "case when length({column}) > {MAX_LISTED_CHARACTERS} \
         then substr({column}, 1, {head}) || '{GAP}' || substr({column}, length({column}) - {TAIL} + 1) \
         else {column} end"
    )
}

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
