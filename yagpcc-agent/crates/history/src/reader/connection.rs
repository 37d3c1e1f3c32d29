//! The connection on which a question is asked.

use foldhash::HashMap;
use yagpcc_model::OVERFLOW_TEXT;

use super::{coverage::Coverage, filter::Filter};
use crate::{
    backend::{self, Backend},
    error::Result,
    horizons::Horizons,
    migrations::reshape,
    sql::{Row, Sql, id_list},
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
    pub(super) horizons: Horizons,
    /// What the answers so far lack.
    pub(super) coverage: Coverage,
}

impl Reader {
    pub(crate) fn new(mut backend: Box<dyn Backend>) -> Result<Self> {
        let horizons = Horizons::read(&mut *backend)?;
        Ok(Self { backend, horizons, coverage: Coverage::default() })
    }

    /// Runs a query, and returns what `read` makes of each row.
    pub(super) fn collect<T>(&mut self, sql: &Sql, read: impl FnMut(Row) -> T) -> Result<Vec<T>> {
        backend::collect(&mut *self.backend, sql, read)
    }

    /// A filter that also has the present ids of any shapes that it names by an earlier version's.
    pub(super) fn resolve(&mut self, filter: &Filter) -> Result<Filter> {
        Ok(Filter { query_ids: reshape::resolve(&mut *self.backend, &filter.query_ids)?, ..filter.clone() })
    }

    /// Looks up templates of shapes or of plans, as a list shows them. The id 0 is that of the other queries.
    pub(super) fn templates(&mut self, ids: impl IntoIterator<Item = u64>) -> Result<HashMap<u64, String>> {
        self.texts(ids, &listed_template("text"))
    }

    /// Looks up an expression of `text` for each of these ids.
    pub(super) fn texts(
        &mut self,
        ids: impl IntoIterator<Item = u64>,
        expression: &str,
    ) -> Result<HashMap<u64, String>> {
        let mut texts = HashMap::from_iter([(0, OVERFLOW_TEXT.to_owned())]);
        let mut wanted: Vec<_> = ids.into_iter().collect();
        for table in ["shapes", "texts"] {
            wanted.retain(|id| !texts.contains_key(id));
            if wanted.is_empty() {
                break;
            }
            let ids = id_list(wanted.iter().map(|id| id.cast_signed()));
            let select = Sql::plain(format!("select id, {expression} from {table} where id in ({ids})"));
            texts.extend(self.collect(&select, |mut row| (row.read_id(), row.read()))?);
        }
        Ok(texts)
    }
}
