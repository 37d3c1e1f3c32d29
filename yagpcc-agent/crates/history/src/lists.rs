//! Reads rows one by one: a statement by its key, or a page of statements or of snapshots.

use std::{fmt, str::FromStr};

use yagpcc_model::{Metric, QueryKey, Timestamp};
use yagpcc_store::QueryRecord;

use crate::{
    Filter, Reader, Result, Snapshot, Stored,
    filter::during,
    records,
    records::Parts,
    schema::{HOURLY, SECOND_MICROS, SESSIONS, SLICES, STATEMENTS, Table},
    value::{Sql, Value},
};

pub const LISTED_CHARACTERS: usize = 4096;
/// More than any text has. PostgreSQL 12 multiplies it by 4 in 32 bits.
const ALL_CHARACTERS: usize = 1 << 24;

/// Where a page ends: the last row's figure, time and key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position([i64; 5]);

impl Position {
    fn new(figure: u64, time: Timestamp, QueryKey { session, ccnt }: QueryKey) -> Self {
        Self([
            figure.try_into().unwrap_or(i64::MAX),
            time.0 / 1000,
            session.epoch.into(),
            session.id.into(),
            ccnt.into(),
        ])
    }

    pub fn of(stored: &Stored, order: Option<Metric>) -> Self {
        let metrics = match &stored.found {
            QueryRecord::Precise(statement) => &statement.metrics,
            QueryRecord::Aggregated(_, bucket) => &bucket.metrics,
        };
        Self::new(
            order.map_or(0, |metric| metrics[metric]),
            records::time_of(&stored.found),
            stored.found.key(),
        )
    }

    pub fn of_snapshot(snapshot: &Snapshot) -> Self {
        Self::new(0, snapshot.taken, snapshot.key)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|number| format!("{number:x}")).join("."))
    }
}

impl FromStr for Position {
    type Err = ();

    fn from_str(text: &str) -> std::result::Result<Self, ()> {
        let numbers = text.splitn(6, '.').map(|part| u64::from_str_radix(part, 16).map(u64::cast_signed));
        let position = Self(
            numbers.collect::<std::result::Result<Vec<_>, _>>().map_err(drop)?.try_into().map_err(drop)?,
        );
        (0..=i64::MAX / 1000).contains(&position.0[1]).then_some(position).ok_or(())
    }
}

/// The table's rows among `chosen`, after the texts that those of its columns name.
fn with_texts(table: &Table, chosen: &str, text_ids: &[&str], characters: usize) -> String {
    let texts: Vec<_> =
        text_ids.iter().map(|id| format!("substr({id}_text.text, 1, {})", characters + 1)).collect();
    let joins: Vec<_> = text_ids
        .iter()
        .map(|id| format!("left join texts {id}_text on {id}_text.id = chosen.{id}"))
        .collect();
    format!(
        "select {}, {} from ({chosen}) chosen {}",
        texts.join(", "),
        table.list("chosen."),
        joins.join(" ")
    )
}

const STATEMENT_TEXTS: [&str; 6] =
    ["text_id", "query_id", "message_id", "plan_id", "plan_text_id", "analysis_id"];

/// The rows that `wanted` picks, from only the seconds that can have one.
///
/// The seconds with the highest peaks give a first page. The true one ends no lower than that does, so
/// a second whose peak is lower has no part in it.
fn from_peaks(column: &str, [start, end]: &[String; 2], wanted: &str, limit: usize) -> String {
    let seconds = format!("second > {start} - {SECOND_MICROS} and second < {end}");
    // Given the period as a condition of its own, or a choice of index, `SQLite` would read every row.
    let join = format!(
        "cross join statements indexed by sqlite_autoindex_statements_1 \
         on ended >= max(second, {start}) and ended < min(second + {SECOND_MICROS}, {end})"
    );
    let peak = format!("most_{column}");
    format!(
        "with first_page as materialized (select {column} as figure, ended as time \
         from (select second from peaks where {seconds} order by {peak} desc, second desc limit {}) {join} {wanted}), \
         bar as materialized (select * from first_page order by figure desc, time desc limit 1 offset {}) \
         select statements.* from (select second from peaks where {seconds} and ({peak}, second + {SECOND_MICROS}) > \
         (coalesce((select figure from bar), -1), coalesce((select time from bar), 0))) {join} {wanted}",
        2 * limit,
        limit.saturating_sub(1),
    )
}

/// `conditions` have been bound in `sql`, and so has `period`. With that, `peaks` is used.
fn page(
    mut sql: Sql,
    table: &Table,
    (conditions, period): (&str, Option<[String; 2]>),
    order: Option<Metric>,
    after: Option<Position>,
    limit: usize,
) -> Sql {
    let columns: Vec<_> = order.map(Metric::column).into_iter().chain(table.key()).collect();
    let later = after.map(|Position([figure, micros, tmid, ssid, ccnt])| {
        let values = order.map(|_| figure.into()).into_iter().chain([
            Value::Time(micros),
            tmid.into(),
            ssid.into(),
            ccnt.into(),
        ]);
        let places: Vec<_> = values.take(columns.len()).map(|value| sql.bind(value)).collect();
        format!(" and ({}) < ({})", columns.join(", "), places.join(", "))
    });
    let order = format!("order by {} desc", columns.join(" desc, "));
    let wanted = format!("where {conditions}{} {order} limit {limit}", later.unwrap_or_default());
    let chosen = period.map_or_else(
        || format!("select * from {} {wanted}", table.name),
        |period| from_peaks(columns[0], &period, &wanted, limit),
    );
    let text_ids = if table.name == STATEMENTS.name { &STATEMENT_TEXTS[..] } else { &STATEMENT_TEXTS[..2] };
    sql.with(format!("{} {order}", with_texts(table, &chosen, text_ids, LISTED_CHARACTERS)))
}

fn has_key(sql: &mut Sql, key: QueryKey) -> String {
    format!(
        "tmid = {} and ssid = {} and ccnt = {}",
        sql.bind(key.session.epoch),
        sql.bind(key.session.id),
        sql.bind(key.ccnt)
    )
}

impl Reader {
    pub fn find(&mut self, key: QueryKey) -> Result<Option<Stored>> {
        let mut sql = Sql::default();
        let chosen = format!("select * from statements where {}", has_key(&mut sql, key));
        let sql = sql.with(with_texts(&STATEMENTS, &chosen, &STATEMENT_TEXTS, ALL_CHARACTERS));
        let Some(mut stored) = self.all(&sql, |row| records::read_statement(row, ALL_CHARACTERS))?.pop()
        else {
            return Ok(None);
        };
        if stored.is_distributed {
            let (mut sql, mut parts) = (Sql::default(), Parts::default());
            let (ended, key) = (sql.bind(records::time_of(&stored.found)), has_key(&mut sql, key));
            self.0.read(
                &sql.with(format!("select {} from slices where ended = {ended} and {key}", SLICES.list(""))),
                &mut |row| parts.read(row),
            )?;
            parts.complete(&mut stored);
        }
        Ok(Some(stored))
    }

    /// The highest of `order` first, and then the newest.
    pub fn list(
        &mut self,
        filter: &Filter,
        order: Option<Metric>,
        after: Option<Position>,
        limit: usize,
    ) -> Result<Vec<Stored>> {
        let mut sql = Sql::default();
        // A shape has an index of its own.
        let has_peaks = self.0.has_summaries()
            && filter.query_ids.is_empty()
            && order.is_some_and(|it| HOURLY.contains(&it));
        let period = has_peaks.then(|| [filter.period.start, filter.period.end].map(|time| sql.bind(time)));
        let in_period =
            if has_peaks { "true".into() } else { during(&mut sql, STATEMENTS.time(), &filter.period) };
        let conditions = in_period + &filter.on_statements(&mut sql);
        self.all(&page(sql, &STATEMENTS, (&conditions, period), order, after, limit), |row| {
            records::read_statement(row, LISTED_CHARACTERS)
        })
    }

    pub fn snapshots(
        &mut self,
        filter: &Filter,
        after: Option<Position>,
        limit: usize,
    ) -> Result<Vec<Snapshot>> {
        let mut sql = Sql::default();
        let conditions =
            during(&mut sql, SESSIONS.time(), &filter.period) + &filter.on_owner_and_text(&mut sql);
        self.all(&page(sql, &SESSIONS, (&conditions, None), None, after, limit), |row| {
            Snapshot::read(row, LISTED_CHARACTERS)
        })
    }
}
