//! Moves `Horizons::rolled_until` forward, and keeps the sums behind it true when a row is written there.

use std::{collections::BTreeMap, ops::Range};

use foldhash::HashMap;
use yagpcc_model::{Moment, QueryKey, QueryRecord, Timestamp};

use super::{
    additions::{Additions, Direction},
    blocks::{self, Block, MOMENTS, NEW_MOMENTS, Span},
    cube::Losses,
    moments::{self, MomentsEncoder},
    templates,
};
use crate::{
    backend::{Backend, WritableBackend, select_time},
    batch::Batch,
    error::Result,
    horizons::Horizons,
    records::{TextSet, stored_time},
    sql::{Row, Sql, Value, comma_list},
    tables::{STATEMENTS, StatementRow},
    tier::RollupTier,
};

/// One step sums this many rows at most, so that new records never wait long.
const MAX_ROWS_PER_STEP: usize = 10_000;
/// One step covers this many hours at most, and this many blocks of new moments.
const MAX_HOURS_PER_STEP: u64 = 3;
const MAX_NEW_MOMENTS_PER_STEP: usize = 300;
/// A minute is rolled up this long after its end, by when its buckets have stopped changing.
const SETTLE_NANOS: i64 = 30_000_000_000;
/// How long after its time a bucket, or a row that lacks some host, can still be written again.
const REWRITE_NANOS: i64 = 300_000_000_000;
/// Greenplum slows down over longer lists of conditions.
const KEYS_PER_STATEMENT: usize = 200;

/// The time up to which rows are rolled up, unless the size limit needs their room sooner.
pub const fn usual_target(now: Timestamp) -> Timestamp {
    Timestamp::at_minute(Timestamp(now.0 - SETTLE_NANOS).minute())
}

fn select_rows(
    backend: &mut dyn Backend,
    condition: impl FnOnce(&mut Sql) -> String,
    each: &mut dyn FnMut(Row),
) -> Result<()> {
    let select = Sql::build(|sql| {
        format!("select {} from statements where {}", STATEMENTS.column_list(), condition(sql))
    });
    backend.query(&select, each)
}

fn ended_in(sql: &mut Sql, period: &Range<Timestamp>) -> String {
    format!("ended >= {} and ended < {}", sql.bind(period.start), sql.bind(period.end))
}

/// The time of the row that has this many before it, among those that have not been rolled up and are before `target`.
fn time_of_row(
    backend: &mut dyn Backend,
    period: &Range<Timestamp>,
    offset: usize,
) -> Result<Option<Timestamp>> {
    let select = Sql::build(|sql| {
        format!(
            "select ended from statements where {} order by ended limit 1 offset {offset}",
            ended_in(sql, period)
        )
    });
    select_time(backend, &select)
}

/// Likewise for the blocks of new moments. After a step of the clock, some can be behind `rolled_until`.
fn time_of_new_moments(
    backend: &mut dyn Backend,
    before: Timestamp,
    offset: usize,
) -> Result<Option<Timestamp>> {
    let select = Sql::build(|sql| {
        let chosen = blocks::starting_in(sql, NEW_MOMENTS, &(Timestamp(0)..before));
        format!("select began from rollups where {chosen} order by began limit 1 offset {offset}")
    });
    select_time(backend, &select)
}

/// Rolls up some of what is before `target`, in one transaction. Returns whether that was all.
pub fn step(backend: &mut dyn WritableBackend, horizons: &Horizons, target: Timestamp) -> Result<bool> {
    let target = Timestamp(target.0 / 1000 * 1000);
    let waiting = horizons.rolled_until..target;
    let firsts = [time_of_row(backend, &waiting, 0)?, time_of_new_moments(backend, target, 0)?];
    let Some(first) = firsts.into_iter().flatten().min() else { return Ok(true) };
    let ends = [
        Some(Span::Hour.floor(first).plus_nanos(MAX_HOURS_PER_STEP * Span::Hour.nanos().cast_unsigned())),
        time_of_row(backend, &waiting, MAX_ROWS_PER_STEP)?.map(|time| time.plus_nanos(1000)),
        time_of_new_moments(backend, target, MAX_NEW_MOMENTS_PER_STEP)?,
    ];
    let end = ends.into_iter().flatten().fold(target, Timestamp::min);

    let mut additions = Additions::default();
    let rows = horizons.rolled_until..end;
    select_rows(backend, |sql| ended_in(sql, &rows), &mut |mut row| {
        additions.add_row(&row.read(), Direction::In);
    })?;
    let mut changes = vec![horizons.roll_to(end.max(horizons.rolled_until))];
    changes.extend(roll_moments(backend, horizons, end, &mut additions)?);
    changes.extend(additions.into_changes(backend, horizons)?);
    if horizons.rolled_until == Timestamp(0) {
        changes.push(Horizons::advance("began", first));
    }
    backend.apply(&changes)?;
    Ok(end == target)
}

/// The moments of five minutes that one step rolls up.
#[derive(Default)]
struct RolledMoments {
    encoder: MomentsEncoder,
    period: Option<Range<Timestamp>>,
}

/// Adds the new moments before a time to the sums, and returns the statements that join their blocks.
fn roll_moments(
    backend: &mut dyn Backend,
    horizons: &Horizons,
    before: Timestamp,
    additions: &mut Additions,
) -> Result<Vec<Sql>> {
    let period = Timestamp(0)..before;
    let mut by_span = BTreeMap::<Timestamp, RolledMoments>::new();
    blocks::read(backend, NEW_MOMENTS, &period, |row| {
        moments::decode(&row.data, |moment| {
            additions.add_moment(moment);
            let rolled = by_span.entry(Span::FiveMinutes.floor(moment.time)).or_default();
            rolled.encoder.add(moment);
            let end = moment.time.plus_nanos(1000);
            let so_far = rolled.period.take().unwrap_or(moment.time..end);
            rolled.period = Some(so_far.start.min(moment.time)..so_far.end.max(end));
        });
    })?;

    let delete = Sql::build(|sql| {
        format!("delete from rollups where {}", blocks::starting_in(sql, NEW_MOMENTS, &period))
    });
    let mut changes = vec![delete];
    for RolledMoments { encoder, period } in by_span.into_values() {
        if let Some(period) = period.filter(|period| period.start >= horizons.minutes_since) {
            let data = encoder.finish();
            let block = Block {
                kind: MOMENTS,
                period,
                tier: RollupTier::Minutes,
                losses: Losses::NONE,
                records: 0,
                data,
            };
            changes.extend(block.replace());
        }
    }
    Ok(changes)
}

/// The statements that store moments which have just been taken. A block stays within a minute, and so is rolled up whole.
pub fn store_moments(backend: &mut dyn Backend, taken: &[Moment]) -> Result<Vec<Sql>> {
    let minute = |moment: &Moment| moments::stored_time(moment).minute();
    let mut changes = Vec::new();
    for chunk in taken.chunk_by(|one, other| minute(one) == minute(other) && one.taken < other.taken) {
        let start = moments::stored_time(&chunk[0]);
        let end = moments::stored_time(&chunk[chunk.len() - 1]).plus_nanos(1000);
        let data = moments::encode_new(chunk);
        let block = Block {
            kind: NEW_MOMENTS,
            period: start..end,
            tier: RollupTier::Lasting,
            losses: Losses::NONE,
            records: 0,
            data,
        };
        changes.extend(block.replace());
    }
    let shapes = taken.iter().flat_map(|moment| &moment.samples).map(|sample| &sample.shape);
    let named = shapes.filter(|shape| shape.id != 0).map(|shape| (shape.id, &*shape.template)).collect();
    let last = taken.iter().map(moments::stored_time).max().unwrap_or_default();
    changes.extend(templates::keep_new(backend, named, Span::Hour.around(last).end)?);
    Ok(changes)
}

/// Copies of the young rows that are in the sums, and that may be written again after the size limit has deleted them.
/// Only a history that fills up within minutes has any.
#[derive(Default)]
pub struct ThinnedRows(HashMap<QueryKey, (Timestamp, Vec<Value<'static>>)>);

impl ThinnedRows {
    /// Copies such rows, before a trim that may delete what is before `deletable_before`.
    pub fn remember(
        &mut self,
        backend: &mut dyn Backend,
        deletable_before: Timestamp,
        now: Timestamp,
    ) -> Result<()> {
        let young = Timestamp(now.0 - REWRITE_NANOS)..deletable_before;
        self.0.retain(|_, (ended, _)| *ended >= young.start);
        if young.is_empty() {
            return Ok(());
        }
        let condition =
            |sql: &mut Sql| ended_in(sql, &young) + " and (histogram is not null or missing_hosts <> '')";
        select_rows(backend, condition, &mut |mut row| {
            let row: StatementRow = row.read();
            let (key, ended) = (row.key, row.ended);
            self.0.insert(key, (ended, STATEMENTS.values(row).into_iter().map(Value::into_owned).collect()));
        })
    }

    /// The statements that correct the sums for the rows of a batch that are behind `rolled_until`, or replace one that is.
    pub fn amend(&self, backend: &mut dyn Backend, horizons: &Horizons, batch: &Batch) -> Result<Vec<Sql>> {
        let rolled_until = horizons.rolled_until;
        let records = batch.finished.iter().map(|(record, _)| record);
        let suspects: Vec<_> = records.filter(|record| earliest_end(record) < rolled_until).collect();
        if suspects.is_empty() {
            return Ok(Vec::new());
        }
        let mut additions = Additions::default();
        for chunk in suspects.chunks(KEYS_PER_STATEMENT) {
            let mut unstored: Vec<_> = chunk.iter().map(|record| record.key()).collect();
            let since = chunk.iter().map(|record| earliest_end(record)).min().unwrap_or_default();
            let keys = unstored
                .iter()
                .map(|key| format!("({}, {}, {})", key.session.epoch, key.session.id, key.ccnt));
            let keys = format!("select * from (values {}) wanted", comma_list(keys));
            // The time lets a warehouse leave out the older partitions.
            let ended = backend.unindexed("ended");
            let condition =
                |sql: &mut Sql| format!("(tmid, ssid, ccnt) in ({keys}) and {ended} >= {}", sql.bind(since));
            select_rows(backend, condition, &mut |mut row| {
                let row: StatementRow = row.read();
                unstored.retain(|&key| key != row.key);
                if row.ended < rolled_until {
                    additions.add_row(&row, Direction::Out);
                }
            })?;
            for (_, values) in unstored.iter().filter_map(|key| self.0.get(key)) {
                additions.add_row(&Row(&mut values.iter().cloned()).read(), Direction::Out);
            }
        }
        if batch.times().any(|time| time < rolled_until) {
            for row in batch.statement_rows(&mut TextSet::default()).filter(|row| row.ended < rolled_until) {
                additions.add_row(&row, Direction::In);
            }
        }
        additions.into_changes(backend, horizons)
    }
}

/// The earliest time that a row with this record's key can have. None can have ended before the statement began.
pub fn earliest_end(record: &QueryRecord) -> Timestamp {
    match record {
        QueryRecord::Precise(statement) => statement.submitted.min(statement.observed),
        QueryRecord::Aggregated(..) => stored_time(record),
    }
}
