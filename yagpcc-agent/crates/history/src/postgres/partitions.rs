//! Names, lists, adds and drops the partitions of each day.

use jiff::{civil::Date, tz::TimeZone};
use yagpcc_model::Timestamp;

use super::{connection::WarehouseConnection, errors::PgResult};
use crate::{
    sql::Dialect,
    tables::{RECORD_TABLES, Table},
};

pub fn day_of(time: Timestamp) -> Date {
    jiff::Timestamp::from_second(time.seconds()).unwrap_or_default().to_zoned_datetime(TimeZone::UTC).date()
}

/// The midnight that starts a day.
pub fn start_time(day: Date) -> Timestamp {
    let midnight = day.to_zoned_datetime(TimeZone::UTC).map(|midnight| midnight.timestamp().as_second());
    Timestamp(midnight.unwrap_or(0).saturating_mul(1_000_000_000))
}

/// The name that Greenplum's `alter table` knows a day's partition by.
fn partition_name(day: Date) -> String {
    day.strftime("d%Y%m%d").to_string()
}

/// The table that holds a day's partition. Greenplum chooses this name, and on PostgreSQL it is made the same.
pub fn partition_table(table: &Table, day: Date) -> String {
    format!("{}_1_prt_{}", table.name, partition_name(day))
}

/// The SQL literal for the midnight that starts a day.
fn start_of(day: Date) -> String {
    format!("'{day} 00:00+00'")
}

/// The SQL literal for the midnight that ends a day.
pub fn end_of(day: Date) -> String {
    start_of(day.tomorrow().unwrap_or(day))
}

impl WarehouseConnection {
    /// Finds out which days have partitions.
    pub async fn load_days(&mut self) -> PgResult<()> {
        let sql = "select relname::text from pg_inherits join pg_class on pg_class.oid = inhrelid \
            where inhparent = 'statements'::regclass";
        let parse_day = |row: &tokio_postgres::Row| {
            Date::strptime("statements_1_prt_d%Y%m%d", row.try_get::<_, &str>(0).ok()?).ok()
        };
        self.days = self.client.query(sql, &[]).await?.iter().filter_map(parse_day).collect();
        Ok(())
    }

    /// Adds a day's partitions, unless it has them.
    pub async fn add_day(&mut self, day: Date) -> PgResult<()> {
        if self.days.contains(&day) {
            return Ok(());
        }
        let start = start_of(day);
        let end = end_of(day);
        let add = |table: &Table| {
            let name = table.name;
            if self.dialect == Dialect::Greenplum {
                format!(
                    "alter table {name} add partition {} start ({start}) end ({end});",
                    partition_name(day)
                )
            } else {
                let partition = partition_table(table, day);
                format!("create table {partition} partition of {name} for values from ({start}) to ({end});")
            }
        };
        self.execute(&RECORD_TABLES.map(add).concat()).await?;
        self.days.insert(day);
        Ok(())
    }

    /// Drops the oldest day's partitions, and deletes the texts that no later day needs.
    pub async fn drop_day(&mut self, day: Date) -> PgResult<()> {
        let drop_partition = |table: &Table| {
            if self.dialect == Dialect::Greenplum {
                format!("alter table {} drop partition {};", table.name, partition_name(day))
            } else {
                format!("drop table {};", partition_table(table, day))
            }
        };
        let delete_texts = format!("delete from texts where needed_until <= {}", end_of(day));
        self.execute(&(RECORD_TABLES.map(drop_partition).concat() + &delete_texts)).await?;
        self.days.remove(&day);
        self.day_sizes.remove(&day);
        Ok(())
    }
}
