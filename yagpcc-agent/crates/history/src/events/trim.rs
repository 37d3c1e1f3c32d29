//! Keeps a table of events within the retention, and within its share of the size limit.

use yagpcc_model::Timestamp;

use super::EventTable;
use crate::{
    backend::{Backend, WritableBackend, collect, select_time},
    error::Result,
    sql::Sql,
    tables::columns,
};

/// At the size limit, one in this many rows goes at a time.
const STEPS_PER_TABLE: u64 = 20;

columns! {
    /// What the size limit has left of a table of events. A time is 0 if nothing has gone.
    #[derive(Clone, Copy, Debug, Default)]
    pub struct EventHorizons {
        /// The rows of little value have gone before this.
        minor_since: Timestamp,
        /// All rows have gone before this.
        complete_since: Timestamp,
    }
}

columns! {
    #[derive(Default)]
    struct Extent {
        rows: u64,
        bytes: u64,
    }
}

impl EventTable {
    fn extent(&self, backend: &mut dyn Backend, condition: &str) -> Result<Extent> {
        let select = format!(
            "select count(*), cast(sum({}) as bigint) from {} where {condition}",
            self.bytes, self.table.name
        );
        Ok(collect(backend, &Sql::plain(select), |mut row| row.read())?.pop().unwrap_or_default())
    }

    pub(crate) fn size(&self, backend: &mut dyn Backend) -> Result<u64> {
        Ok(self.extent(backend, "true")?.bytes)
    }

    pub(crate) fn horizons(&self, backend: &mut dyn Backend) -> Result<EventHorizons> {
        let select = format!(
            "select minor_since, complete_since from thinned where table_name = '{}'",
            self.table.name
        );
        Ok(collect(backend, &Sql::plain(select), |mut row| row.read())?.pop().unwrap_or_default())
    }

    /// The statement that deletes the rows which meet a condition, and were last seen before a time.
    pub(crate) fn delete_before(&self, condition: &str, time: Timestamp) -> Sql {
        let Self { table, time_column, .. } = self;
        Sql::build(|sql| {
            format!("delete from {} where ({condition}) and {time_column} < {}", table.name, sql.bind(time))
        })
    }

    /// Deletes some of the oldest rows.
    pub(crate) fn shrink(&self, backend: &mut dyn WritableBackend) -> Result<()> {
        let (name, time_column) = (self.table.name, self.time_column);
        let all = self.extent(backend, "true")?;
        let minor = self.extent(backend, self.is_minor)?;
        let takes_minor = minor.bytes > all.bytes / 2;
        let (condition, rows) = if takes_minor { (self.is_minor, minor.rows) } else { ("true", all.rows) };
        let select = format!(
            "select {time_column} from {name} where {condition} order by {time_column} limit 1 offset {}",
            rows / STEPS_PER_TABLE
        );
        let Some(last) = select_time(backend, &Sql::plain(select))? else { return Ok(()) };
        let before = last.plus_nanos(1000);

        let mut horizons = self.horizons(backend)?;
        horizons.minor_since = horizons.minor_since.max(before);
        if !takes_minor {
            horizons.complete_since = horizons.complete_since.max(before);
        }
        let times = [horizons.minor_since, horizons.complete_since];
        backend.apply(&[
            self.delete_before(condition, before),
            Sql::plain(format!("delete from thinned where table_name = '{name}'")),
            Sql::build(|sql| format!("insert into thinned values ('{name}', {})", sql.bind_all(times))),
        ])
    }
}
