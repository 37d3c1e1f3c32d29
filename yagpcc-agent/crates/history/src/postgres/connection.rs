//! One connection to a warehouse, and the ways to run SQL on it. The files beside this one add the rest of its work.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
};

use jiff::civil::Date;
use tokio_postgres::{Client, binary_copy::BinaryCopyInWriter, types::Type};
use tokio_stream::StreamExt;
use yagpcc_model::Timestamp;

use super::{encoding::type_of, errors::PgResult};
use crate::{
    sql::{Dialect, Row, Sql, Value},
    tier::TierSizes,
};

/// The server's process at the other end of a connection. Its start tells it from a later one with the same pid.
#[derive(Clone, Copy)]
pub struct WarehouseProcess {
    pub pid: i32,
    pub started: Timestamp,
}

pub struct WarehouseConnection {
    pub client: Client,
    pub dialect: Dialect,
    pub process: WarehouseProcess,
    /// The days that have partitions.
    pub days: BTreeSet<Date>,
    /// The sizes of the days that have been measured, and not written since.
    pub day_sizes: BTreeMap<Date, TierSizes>,
}

impl WarehouseConnection {
    /// Runs statements that have no parameters and return no rows.
    pub async fn execute(&self, statements: &str) -> PgResult<()> {
        self.client.batch_execute(statements).await
    }

    pub async fn query(&self, sql: &Sql, on_row: &mut dyn FnMut(Row)) -> PgResult<()> {
        let parameters = sql.parameters.iter().map(|value| (value, type_of(value)));
        let mut rows = pin!(self.client.query_typed_raw(&sql.text, parameters).await?);
        while let Some(row) = rows.try_next().await? {
            on_row(Row(&mut (0..row.len()).map(|column| row.try_get(column).unwrap_or_default())));
        }
        Ok(())
    }

    /// Adds rows to a table with `COPY`.
    pub async fn copy(
        &self,
        table: &str,
        columns: &str,
        rows: impl Iterator<Item = Vec<Value<'_>>>,
    ) -> PgResult<()> {
        let mut rows = rows.peekable();
        let Some(first) = rows.peek() else { return Ok(()) };
        // The format does not name the types, and a value knows its own.
        let types = vec![Type::UNKNOWN; first.len()];
        let sink = self.client.copy_in(&format!("copy {table} ({columns}) from stdin binary")).await?;
        let mut writer = pin!(BinaryCopyInWriter::new(sink, &types));
        for row in rows {
            writer.as_mut().write_raw(&row).await?;
        }
        writer.finish().await?;
        Ok(())
    }

    /// The statements that rewrite a table with only the rows that meet a condition. Unlike `delete`, they
    /// give the room back at once and leave no dead tuples; unlike a new table, they keep its grants and views.
    pub fn keep_only(&self, table: &str, condition: &str) -> String {
        format!(
            "create table kept_rows as select * from {table} where {condition} {}; \
             truncate {table}; insert into {table} select * from kept_rows; drop table kept_rows;",
            self.dialect.any_distribution()
        )
    }
}
