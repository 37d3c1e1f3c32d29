//! Reads whole rows: a statement by its key, or a page of statements or of snapshots.

use std::ops::Range;

use yagpcc_model::{Metric, QueryDetails, QueryKey, QueryKind, Timestamp};

use super::{
    connection::{MAX_LISTED_CHARACTERS, Reader},
    filter::Filter,
    position::Position,
};
use crate::{
    error::Result,
    records::{Snapshot, StoredSlices, details_from_row},
    sql::{Row, Sql, comma_list},
    tables::{
        RowTexts, SECOND_MICROS, SESSIONS, SLICES, STATEMENTS, SUMMARY_METRICS, Table, columns_of,
        peak_column,
    },
};

/// More characters than any text has. PostgreSQL 12 multiplies the number by 4 in 32 bits.
const ALL_CHARACTERS: usize = 1 << 24;

impl Reader {
    /// Looks up one statement or bucket, with its whole texts and its segments' figures.
    pub fn find(&mut self, key: QueryKey) -> Result<Option<QueryDetails>> {
        let mut sql = Sql::default();
        let chosen = format!("select * from statements where {}", has_key(&mut sql, key));
        let sql = sql.with_text(with_texts(&STATEMENTS, &chosen, ALL_CHARACTERS));
        let Some(mut stored) = self.collect(&sql, |row| read_stored(row, ALL_CHARACTERS))?.pop() else {
            return Ok(None);
        };
        if stored.is_distributed
            && let QueryKind::Precise(execution) = &mut stored.kind
        {
            self.slices_of(key, stored.observed)?.attach_to(execution);
        }
        Ok(Some(stored))
    }

    fn slices_of(&mut self, key: QueryKey, ended: Timestamp) -> Result<StoredSlices> {
        let mut sql = Sql::default();
        let ended = sql.bind(ended);
        let has_key = has_key(&mut sql, key);
        let select =
            format!("select {} from slices where ended = {ended} and {has_key}", SLICES.column_list());
        let mut slices = StoredSlices::default();
        self.backend.query(&sql.with_text(select), &mut |mut row| slices.add(row.read()))?;
        Ok(slices)
    }

    /// Lists a page of statements and buckets, with the highest figure for `order` first, and then the newest.
    pub fn list(
        &mut self,
        filter: &Filter,
        order: Option<Metric>,
        after: Option<Position>,
        limit: usize,
    ) -> Result<Vec<QueryDetails>> {
        let page = ListPage { table: &STATEMENTS, order, after, limit };
        let mut sql = Sql::default();
        // A shape has an index of its own, which is quicker than `peaks`.
        let can_use_peaks = self.backend.has_summaries() && filter.query_ids.is_empty();
        let chosen = match order {
            Some(metric) if can_use_peaks && SUMMARY_METRICS.contains(&metric) => {
                let period = sql.bind(filter.period.start)..sql.bind(filter.period.end);
                let conditions = format!("true{}", filter.and_all_but_period(&mut sql));
                select_by_peaks(metric, &period, &page.clauses(&mut sql, &conditions), limit)
            }
            _ => {
                let conditions = filter.on_statements(&mut sql);
                format!("select * from statements {}", page.clauses(&mut sql, &conditions))
            }
        };
        self.collect(&sql.with_text(page.with_texts(&chosen)), |row| read_stored(row, MAX_LISTED_CHARACTERS))
    }

    /// Lists a page of the snapshots of sessions, the newest first.
    pub fn snapshots(
        &mut self,
        filter: &Filter,
        after: Option<Position>,
        limit: usize,
    ) -> Result<Vec<Snapshot>> {
        let page = ListPage { table: &SESSIONS, order: None, after, limit };
        let mut sql = Sql::default();
        let conditions = filter.on_sessions(&mut sql);
        let chosen = format!("select * from sessions {}", page.clauses(&mut sql, &conditions));
        self.collect(&sql.with_text(page.with_texts(&chosen)), |mut row| {
            let texts = row.read();
            Snapshot::from_row(row.read(), texts, MAX_LISTED_CHARACTERS)
        })
    }
}

/// Which rows of a sorted table are wanted.
struct ListPage {
    table: &'static Table,
    order: Option<Metric>,
    after: Option<Position>,
    limit: usize,
}

impl ListPage {
    fn sort_columns(&self) -> impl Iterator<Item = &'static str> {
        self.order.map(Metric::column).into_iter().chain(self.table.key.iter().copied())
    }

    fn order_by(&self) -> String {
        format!("order by {}", comma_list(self.sort_columns().map(|column| format!("{column} desc"))))
    }

    /// The condition that leaves out the earlier pages, after an `and`.
    fn and_after_position(&self, sql: &mut Sql) -> String {
        let Some(position) = self.after else { return String::new() };
        let mut placeholders = Vec::new();
        if self.order.is_some() {
            placeholders.push(sql.bind(position.figure));
        }
        // The key of `sessions` has no `ccnt`.
        for value in position.key_values().into_iter().take(self.table.key.len()) {
            placeholders.push(sql.bind(value));
        }
        format!(" and ({}) < ({})", comma_list(self.sort_columns()), placeholders.join(", "))
    }

    /// The `where`, `order by` and `limit` that choose the page among the rows that meet some conditions.
    fn clauses(&self, sql: &mut Sql, conditions: &str) -> String {
        format!("where {conditions}{} {} limit {}", self.and_after_position(sql), self.order_by(), self.limit)
    }

    /// Joins the page's rows to their texts, and sorts them again.
    fn with_texts(&self, chosen: &str) -> String {
        format!("{} {}", with_texts(self.table, chosen, MAX_LISTED_CHARACTERS), self.order_by())
    }
}

/// A query that gives the [`RowTexts`] and then the table's columns, for each row that `chosen` gives.
fn with_texts(table: &Table, chosen: &str, max_characters: usize) -> String {
    let mut selected = Vec::new();
    let mut joins = Vec::new();
    for text in columns_of::<RowTexts>() {
        let id = format!("{}_id", text.name);
        if table.has_column(&id) {
            selected.push(format!("substr({id}_text.text, 1, {})", max_characters + 1));
            joins.push(format!("left join texts {id}_text on {id}_text.id = chosen.{id}"));
        } else {
            selected.push("cast(null as text)".into());
        }
    }
    selected.extend(table.column_names().map(|name| format!("chosen.{name}")));
    format!("select {} from ({chosen}) chosen {}", selected.join(", "), joins.join(" "))
}

/// Reads a row that [`with_texts`] gives for `statements`.
fn read_stored(mut row: Row, max_characters: usize) -> QueryDetails {
    let texts = row.read();
    details_from_row(row.read(), texts, max_characters)
}

/// A query for the statements that `clauses` choose, which reads only the seconds that can have one.
///
/// The seconds with the highest peaks give a first page. The true page ends no lower than that one does, so
/// a second whose peak is lower has no part in it. `period` has the placeholders of its two ends.
fn select_by_peaks(metric: Metric, period: &Range<String>, clauses: &str, limit: usize) -> String {
    let Range { start, end } = period;
    let column = metric.column();
    let peak = peak_column(metric);
    let seconds = format!("second > {start} - {SECOND_MICROS} and second < {end}");
    // Given the period as a condition of its own, or a choice of index, `SQLite` would read every row.
    let join = format!(
        "cross join statements indexed by sqlite_autoindex_statements_1 \
         on ended >= max(second, {start}) and ended < min(second + {SECOND_MICROS}, {end})"
    );
    format!(
        "with first_page as materialized (select {column} as figure, ended as time \
         from (select second from peaks where {seconds} order by {peak} desc, second desc limit {}) {join} {clauses}), \
         bar as materialized (select * from first_page order by figure desc, time desc limit 1 offset {}) \
         select statements.* from (select second from peaks where {seconds} and ({peak}, second + {SECOND_MICROS}) > \
         (coalesce((select figure from bar), -1), coalesce((select time from bar), 0))) {join} {clauses}",
        2 * limit,
        limit.saturating_sub(1),
    )
}

fn has_key(sql: &mut Sql, key: QueryKey) -> String {
    format!(
        "tmid = {} and ssid = {} and ccnt = {}",
        sql.bind(key.session.epoch),
        sql.bind(key.session.id),
        sql.bind(key.ccnt)
    )
}
