//! Writes a batch to a warehouse.
//!
//! Greenplum 6 has no `on conflict`, and `COPY` has none anywhere, so what is stored already is looked up first.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use yagpcc_model::{QueryKey, QueryRecord, Timestamp};

use super::{connection::WarehouseConnection, errors::PgResult, partitions::day_of};
use crate::{
    batch::Batch,
    records::{Snapshot, TextSet},
    rollup::roller::earliest_end,
    sql::{Sql, Value},
    tables::{Columns, SESSIONS, SLICES, STATEMENTS, TEXTS, Table},
};

const MINUTES_PER_DAY: i64 = 1440;

/// Some keys, as an array for each of their columns.
#[derive(Default)]
struct KeyArrays {
    tmids: Vec<i64>,
    ssids: Vec<i64>,
    ccnts: Vec<i64>,
}

impl KeyArrays {
    fn of(keys: impl Iterator<Item = QueryKey>) -> Self {
        let mut arrays = Self::default();
        for key in keys {
            arrays.tmids.push(key.session.epoch.into());
            arrays.ssids.push(key.session.id.into());
            arrays.ccnts.push(key.ccnt.into());
        }
        arrays
    }
}

impl WarehouseConnection {
    /// Writes a batch and makes some changes in one transaction, which a failure leaves open.
    pub async fn write(&mut self, batch: &Batch, changes: &[Sql]) -> PgResult<()> {
        for day in batch.times().map(day_of).collect::<BTreeSet<_>>() {
            self.add_day(day).await?;
            self.day_sizes.remove(&day);
        }
        // The lock makes a retry wait for a transaction that we gave up on, and that may yet commit.
        self.execute("begin; lock table yagpcc_schema in exclusive mode").await?;
        self.delete_replaced_statements(batch).await?;
        self.delete_replaced_snapshots(&batch.snapshots).await?;
        let mut texts = TextSet::default();
        self.copy_rows(&STATEMENTS, batch.statement_rows(&mut texts)).await?;
        self.copy_rows(&SLICES, batch.slice_rows()).await?;
        self.copy_rows(&SESSIONS, batch.session_rows(&mut texts)).await?;
        self.store_texts(texts, batch.texts_needed_until(MINUTES_PER_DAY)).await?;
        for change in changes {
            self.query(change, &mut |_| {}).await?;
        }
        self.execute("commit").await
    }

    async fn copy_rows<'a>(
        &self,
        table: &Table,
        rows: impl Iterator<Item = impl Columns<'a>>,
    ) -> PgResult<()> {
        self.copy(table.name, &table.column_list(), rows.map(|row| table.values(row))).await
    }

    async fn delete_replaced_statements(&self, batch: &Batch) -> PgResult<()> {
        let records = || batch.finished.iter().map(|(record, _)| record);
        let Some(since) = records().map(earliest_end).min() else { return Ok(()) };
        let KeyArrays { tmids, ssids, ccnts } = KeyArrays::of(records().map(QueryRecord::key));
        let has_key =
            "(tmid, ssid, ccnt) in (select unnest($2::int8[]), unnest($3::int8[]), unnest($4::int8[]))";

        let select = format!("select ended from statements where ended >= $1 and {has_key}");
        let replaced = self.client.query(&select, &[&Value::from(since), &tmids, &ssids, &ccnts]).await?;
        let ends = replaced.iter().map(|row| row.try_get(0)).collect::<PgResult<Vec<SystemTime>>>()?;
        let Some(first_end) = ends.iter().min() else { return Ok(()) };
        for table in [STATEMENTS.name, SLICES.name] {
            let delete = format!("delete from {table} where ended = any($1) and {has_key} and ended >= $5");
            self.client.execute(&delete, &[&ends, &tmids, &ssids, &ccnts, first_end]).await?;
        }
        Ok(())
    }

    async fn delete_replaced_snapshots(&self, snapshots: &[Snapshot]) -> PgResult<()> {
        let delete = "delete from sessions where taken = $1 \
            and (tmid, ssid) in (select unnest($2::int8[]), unnest($3::int8[]))";
        for simultaneous in snapshots.chunk_by(|earlier, later| earlier.taken == later.taken) {
            let keys = KeyArrays::of(simultaneous.iter().map(|snapshot| snapshot.key));
            self.client
                .execute(delete, &[&Value::from(simultaneous[0].taken), &keys.tmids, &keys.ssids])
                .await?;
        }
        Ok(())
    }

    /// Inserts the texts that are new, and raises the time and the tier of those that are stored already.
    async fn store_texts(&self, mut texts: TextSet<'_>, needed_until: Timestamp) -> PgResult<()> {
        if texts.by_id.is_empty() {
            return Ok(());
        }
        let ids: Vec<_> = texts.by_id.keys().copied().collect();
        let until = Value::from(needed_until);
        let mut stale_by_tier = BTreeMap::<i64, Vec<i64>>::new();
        let select = "select id, needed_until < $2, tier from texts where id = any($1)";
        for row in self.client.query(select, &[&ids, &until]).await? {
            let id = row.try_get(0)?;
            let Some(text) = texts.by_id.remove(&id) else { continue };
            let expires_sooner: bool = row.try_get(1)?;
            let stored_tier: i64 = row.try_get(2)?;
            if expires_sooner || stored_tier < text.tier.number() {
                stale_by_tier.entry(text.tier.number()).or_default().push(id);
            }
        }
        let update = "update texts set needed_until = greatest(needed_until, $2), tier = greatest(tier, $3) \
            where id = any($1)";
        for (tier, stale_ids) in stale_by_tier {
            self.client.execute(update, &[&stale_ids, &until, &tier]).await?;
        }
        self.copy_rows(&TEXTS, texts.into_rows(needed_until)).await
    }
}
