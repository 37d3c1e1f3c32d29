//! Keeps a table of events within the retention, and within its share of the size limit.

use yagpcc_model::Timestamp;

use super::EventTable;
use crate::{
    backend::{Backend, WritableBackend, collect, select_time},
    error::Result,
    sql::Sql,
    tables::columns,
};

/// At the size limit, one in this many rows of one importance goes at a time.
const STEPS_PER_IMPORTANCE: u64 = 10;

columns! {
    /// The rows of one importance.
    struct Extent {
        importance: u32,
        rows: u64,
        bytes: u64,
    }
}

impl EventTable {
    fn extents(&self, backend: &mut dyn Backend) -> Result<Vec<Extent>> {
        let Self { table, bytes, .. } = self;
        let select = format!(
            "select importance, count(*), cast(sum({bytes}) as bigint) from {} group by importance",
            table.name
        );
        collect(backend, &Sql::plain(select), |mut row| row.read())
    }

    pub(crate) fn size(&self, backend: &mut dyn Backend) -> Result<u64> {
        Ok(self.extents(backend)?.iter().map(|extent| extent.bytes).sum())
    }

    /// The time before which the size limit has deleted some rows, or 0.
    pub(crate) fn listed_since(&self, backend: &mut dyn Backend) -> Result<Timestamp> {
        let select = format!("select listed_since from thinned where table_name = '{}'", self.table.name);
        Ok(select_time(backend, &Sql::plain(select))?.unwrap_or_default())
    }

    /// The statement that deletes the rows which meet a condition, and were last seen before a time.
    pub(crate) fn delete_before(&self, condition: &str, time: Timestamp) -> Sql {
        let Self { table, time_column, .. } = self;
        Sql::build(|sql| {
            format!("delete from {} where ({condition}) and {time_column} < {}", table.name, sql.bind(time))
        })
    }

    /// Deletes the oldest rows of the importance that takes the most room, and the less important ones of their time.
    /// In that comparison, each step of importance halves the size.
    pub(crate) fn shrink(&self, backend: &mut dyn WritableBackend) -> Result<()> {
        let (name, time_column) = (self.table.name, self.time_column);
        let extents = self.extents(backend)?;
        let Some(Extent { importance, rows, .. }) =
            extents.iter().max_by_key(|extent| extent.bytes >> extent.importance.min(8))
        else {
            return Ok(());
        };
        let select = format!(
            "select {time_column} from {name} where coalesce(importance, 0) = {importance} order by {time_column} limit 1 offset {}",
            rows / STEPS_PER_IMPORTANCE
        );
        let Some(last) = select_time(backend, &Sql::plain(select))? else { return Ok(()) };
        let before = last.plus_nanos(1000);
        let listed_since = self.listed_since(backend)?.max(before);
        backend.apply(&[
            self.delete_before(&format!("coalesce(importance, 0) <= {importance}"), before),
            Sql::plain(format!("delete from thinned where table_name = '{name}'")),
            Sql::build(|sql| format!("insert into thinned values ('{name}', {})", sql.bind(listed_since))),
        ])
    }
}
