//! The connection on which a question is asked.

use yagpcc_model::sql::CUT_ENDING;

use crate::{
    backend::Backend,
    error::Result,
    sql::{Row, Sql},
};

/// How much of each text a list shows.
pub const MAX_LISTED_CHARACTERS: usize = 4096;

/// An expression for as much of a template as a list shows. The template of a cut text keeps its ending.
pub fn listed_template(column: &str) -> String {
    let kept = MAX_LISTED_CHARACTERS - CUT_ENDING.len();
    format!(
        "case when length({column}) > {MAX_LISTED_CHARACTERS} and {column} like '%{CUT_ENDING}' \
         then substr({column}, 1, {kept}) || '{CUT_ENDING}' else substr({column}, 1, {MAX_LISTED_CHARACTERS}) end"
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
