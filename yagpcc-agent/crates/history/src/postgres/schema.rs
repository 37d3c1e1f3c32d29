//! Makes a warehouse's tables, or brings them up to date, in one transaction.

use super::{connection::WarehouseConnection, errors::PgResult};
use crate::{
    events,
    horizons::Horizons,
    migrations::{FIRST_MASKED_WAREHOUSE_VERSION, WAREHOUSE_VERSION, warehouse_upgrade},
    sql::Dialect,
    tables::{RECORD_TABLES, REJECTED, ROLLUPS, SHAPES, TEXTS, Table},
};

/// The condition that a statement has lasted over a minute.
pub const IS_LONG: &str = "ended - submitted > interval '1 minute'";

impl WarehouseConnection {
    /// The version of the tables, which is 0 if the schema has none of them.
    pub async fn version(&self) -> PgResult<i64> {
        // A query of a table that does not exist would leave an error in the server's log.
        let has_table = "select to_regclass('yagpcc_schema') is not null";
        if !self.client.query_one(has_table, &[]).await?.try_get::<_, bool>(0)? {
            return Ok(0);
        }
        let row = self.client.query_opt("select version from yagpcc_schema", &[]).await?;
        row.map_or(Ok(0), |row| row.try_get(0))
    }

    /// Makes the tables, and their schema if it does not exist.
    pub async fn create_tables(&self, schema: &str) -> PgResult<()> {
        self.execute("begin").await?;
        // Even "if not exists" needs the right to create a schema.
        let find = "select 1 from pg_namespace where nspname = $1";
        if self.client.query_opt(find, &[&schema]).await?.is_none() {
            self.execute(&format!("create schema \"{schema}\"")).await?;
        }
        self.execute(&create(self.dialect)).await?;
        self.execute("commit").await
    }

    /// Brings the tables from this version to the newest, and adds the metrics' columns that they lack.
    pub async fn upgrade(&self, version: usize) -> PgResult<()> {
        // An upgrade that an earlier agent began may still be running.
        self.execute("begin; lock table yagpcc_schema in exclusive mode").await?;
        self.execute(&warehouse_upgrade(version, self.dialect)).await?;
        if version < FIRST_MASKED_WAREHOUSE_VERSION {
            self.mask_texts().await?;
        }
        for statement in self.metric_additions().await? {
            self.execute(&statement).await?;
        }
        self.execute(&format!("update yagpcc_schema set version = {WAREHOUSE_VERSION}; commit")).await
    }

    /// The statements that add the metrics' columns that the tables lack.
    pub async fn metric_additions(&self) -> PgResult<Vec<String>> {
        let mut statements = Vec::new();
        for table in RECORD_TABLES {
            let select =
                format!("select attname::text from pg_attribute where attrelid = '{}'::regclass", table.name);
            let rows = self.client.query_typed(&select, &[]).await?;
            let stored_columns = rows.iter().map(|row| row.try_get(0)).collect::<PgResult<Vec<String>>>()?;
            statements.extend(table.add_missing_metrics(&stored_columns, self.dialect));
        }
        Ok(statements)
    }
}

/// The statements that make a new warehouse's tables and indexes.
fn create(dialect: Dialect) -> String {
    let anywhere = dialect.any_distribution();
    let by_id = if dialect == Dialect::Greenplum { "distributed by (id)" } else { "" };
    // `statements_by_key` is not unique, since on a partitioned table that would need the time in it.
    // Greenplum 6 misreads an index's condition in a new partition of a table that has lost a column.
    let long_index = if dialect == Dialect::Greenplum {
        "(submitted)".into()
    } else {
        format!("(ended, submitted) where {IS_LONG}")
    };
    format!(
        "create table yagpcc_schema (version bigint) {anywhere};
         insert into yagpcc_schema values ({WAREHOUSE_VERSION});
         {record_tables}
         create index statements_by_key on statements (tmid, ssid, ccnt);
         create index statements_by_shape on statements (query_id, ended);
         create index long_statements on statements {long_index};
         create table texts ({text_columns}) {by_id};
         create index texts_by_need on texts (needed_until);
         create table rejected ({rejected_columns}) {anywhere};
         create table rollups ({rollup_columns}) {anywhere};
         create index rollups_by_kind on rollups (kind, began);
         create index rollups_by_tier on rollups (tier, ended, bytes);
         create table shapes ({shape_columns}) {by_id};
         create index shapes_by_tier on shapes (tier, needed_until, bytes);
         create table renamed_shapes (old_id bigint, new_id bigint) {anywhere};
         create index renamed_shapes_by_id on renamed_shapes (old_id);
         {horizons} {events}",
        rollup_columns = ROLLUPS.declarations(dialect),
        shape_columns = SHAPES.declarations(dialect),
        horizons = Horizons::create(dialect),
        events = events::create(dialect),
        record_tables = RECORD_TABLES.map(|table| create_partitioned(table, dialect)).concat(),
        text_columns = TEXTS.declarations(dialect),
        rejected_columns = REJECTED.declarations(dialect),
    )
}

fn create_partitioned(table: &Table, dialect: Dialect) -> String {
    let mut layout = format!("partition by range ({})", table.time_column());
    if dialect == Dialect::Greenplum {
        // The table cannot have no partition, so it starts with one that stays empty.
        layout = format!(
            "distributed by (ssid, ccnt) {layout} (partition empty start ('1969-01-01+00') end ('1969-01-02+00'))"
        );
    }
    format!(
        "create table {name} ({columns}) {layout}; create index {name}_by_time on {name} ({key});",
        name = table.name,
        columns = table.declarations(dialect),
        key = table.key.join(", "),
    )
}
