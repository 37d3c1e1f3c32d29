//! Reads whole rows: a statement by its key, or a page of statements or of snapshots.

use std::{cmp::Reverse, ops::Range, sync::Arc};

use yagpcc_model::{Metric, QueryDetails, QueryKey, QueryKind, Timestamp, plan::PlanReading};

use super::{
    connection::{MAX_LISTED_CHARACTERS, Reader},
    filter::{Filter, during},
    position::Position,
};
use crate::{
    error::Result,
    records::{Snapshot, StoredSlices, details_from_row, parse_reading},
    rollup::leaders::Leader,
    sql::{Row, Sql, comma_list},
    tables::{RowTexts, SESSIONS, SLICES, STATEMENTS, Table, columns_of},
};

const MINUTE_NANOS: i64 = 60_000_000_000;
/// A query of a ranking looks at this many periods at most.
const MAX_PERIODS_PER_QUERY: usize = 100;

/// More characters than any text has. PostgreSQL 12 multiplies the number by 4 in 32 bits.
const ALL_CHARACTERS: usize = 1 << 24;

impl Reader {
    /// Looks up one statement or bucket, with its whole texts, its segments' figures and its plan's.
    pub fn find(&mut self, key: QueryKey) -> Result<Option<QueryDetails>> {
        let mut sql = Sql::default();
        let chosen = format!("select * from statements where {}", has_key(&mut sql, key));
        let sql = sql.with_text(with_texts(&STATEMENTS, &chosen, ALL_CHARACTERS));
        let Some(mut stored) = self.collect(&sql, |row| read_stored(row, ALL_CHARACTERS))?.pop() else {
            return Ok(None);
        };
        if let QueryKind::Precise(execution) = &mut stored.kind {
            if stored.is_distributed {
                self.slices_of(key, stored.observed)?.attach_to(execution);
            }
            if let Some(reading) = self.reading_of(key, stored.observed)? {
                Arc::make_mut(execution.plan.get_or_insert_default()).reading = Some(reading);
            }
        }
        Ok(Some(stored))
    }

    fn reading_of(&mut self, key: QueryKey, ended: Timestamp) -> Result<Option<PlanReading>> {
        let select = Sql::build(|sql| {
            format!(
                "select tree.text, figures.text from statements join texts tree on tree.id = plan_tree_id \
                 join texts figures on figures.id = plan_figures_id where ended = {} and {}",
                sql.bind(ended),
                has_key(sql, key)
            )
        });
        let parse = |mut row: Row| parse_reading(&row.read::<String>(), &row.read::<String>());
        Ok(self.collect(&select, parse)?.pop().flatten())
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

    /// Lists a page of the statements and buckets that overlap the period, with the highest figure for `order` first,
    /// and then the newest.
    pub fn list(
        &mut self,
        filter: &Filter,
        order: Option<Metric>,
        after: Option<Position>,
        limit: usize,
    ) -> Result<Vec<QueryDetails>> {
        self.cover_rows(&filter.period)?;
        let filter = self.resolve(filter)?;
        let page = ListPage { table: &STATEMENTS, order, after, limit, is_sorted_by_database: true };
        // A bucket is stored under its first end, and its last is within two minutes of that.
        let Range { start, end } = filter.period;
        let near =
            Timestamp((start.0 - 2 * MINUTE_NANOS).max(0))..Timestamp(end.0.saturating_add(MINUTE_NANOS));

        let mut found = Vec::new();
        let is_long = self.backend.is_long_statement();
        // Few statements outlast the period. To sort them by time, SQLite would walk all later rows, and not their index.
        let unsorted = ListPage { is_sorted_by_database: false, ..page };
        self.extend_page(&mut found, &unsorted, &filter, |sql| {
            format!("ended >= {} and {is_long}", sql.bind(near.end))
        })?;
        match order {
            Some(metric) => self.rank(&mut found, &page, &filter, metric, &near)?,
            None => self.extend_page(&mut found, &page, &filter, |sql| during(sql, "ended", &near))?,
        }
        if found.is_empty() {
            return Ok(Vec::new());
        }
        let select = Sql::build(|sql| {
            let times = sql.bind_all(found.iter().map(|position| position.time()));
            let keys = comma_list(found.iter().map(|position| position.key_literal()));
            let tmid = self.backend.unindexed("tmid");
            page.with_texts(&format!(
                "select * from statements where ended in ({times}) and ({tmid}, ssid, ccnt) in (select * from (values {keys}) page)"
            ))
        });
        self.collect(&select, |row| read_stored(row, MAX_LISTED_CHARACTERS))
    }

    /// Adds to a page the rows that end when `ends` says, and keeps the best of them all.
    fn extend_page(
        &mut self,
        found: &mut Vec<Position>,
        page: &ListPage,
        filter: &Filter,
        ends: impl FnOnce(&mut Sql) -> String,
    ) -> Result<()> {
        let figure = page.order.map_or("0", Metric::column);
        let select = Sql::build(|sql| {
            let (start, end) = (sql.bind(filter.period.start), sql.bind(filter.period.end));
            let overlaps = format!("submitted < {end} and coalesce(last_ended, ended) >= {start}");
            let mut conditions = format!("{} and {overlaps}{}", ends(sql), filter.and_all_but_period(sql));
            if let Some(last) = found.get(page.limit.saturating_sub(1)).filter(|_| page.order.is_some()) {
                conditions = format!("{figure} >= {} and {conditions}", sql.bind(last.figure));
            }
            format!(
                "select {figure}, ended, tmid, ssid, ccnt from statements {}",
                page.clauses(sql, &conditions)
            )
        });
        found.extend(self.collect(&select, |mut row| Position::new(row.read(), row.read(), row.read()))?);
        found.sort_unstable_by_key(|&position| Reverse(position));
        found.dedup();
        found.truncate(page.limit);
        Ok(())
    }

    /// Fills a page from the periods with the highest bounds, until no other can have a row for it.
    fn rank(
        &mut self,
        found: &mut Vec<Position>,
        page: &ListPage,
        filter: &Filter,
        metric: Metric,
        whole: &Range<Timestamp>,
    ) -> Result<()> {
        let mut periods = self.bounded_periods(whole, metric)?;
        // A filter can leave many spans to read, so each round takes twice as many as the last.
        let mut spans_per_round = 1;
        loop {
            let last = found.get(page.limit.saturating_sub(1));
            let bar = last.map(|last| Leader { figure: last.figure.unsigned_abs(), ended: last.time() });
            // The rest of a span is behind its last leader, unless they ended at the same time.
            periods.retain(|bounded| bar.is_none_or(|bar| bounded.bound > bar));
            let mut instants = Vec::new();
            while instants.len() < MAX_PERIODS_PER_QUERY
                && let Some(bounded) = periods.pop_if(|bounded| bounded.is_one_instant())
            {
                instants.push(bounded.period.start);
            }
            if !instants.is_empty() {
                self.extend_page(found, page, filter, |sql| {
                    format!("ended in ({})", sql.bind_all(instants))
                })?;
                continue;
            }
            if periods.is_empty() {
                return Ok(());
            }
            let mut spans = Vec::new();
            while spans.len() < spans_per_round
                && let Some(index) = periods.iter().rposition(|bounded| !bounded.is_one_instant())
            {
                spans.push(periods.remove(index).period);
            }
            for span in join_adjacent(spans) {
                periods.retain(|bounded| !(bounded.is_one_instant() && span.contains(&bounded.period.start)));
                self.extend_page(found, page, filter, |sql| during(sql, "ended", &span))?;
            }
            spans_per_round *= 2;
        }
    }

    /// Lists a page of the snapshots of sessions, the newest first.
    pub fn snapshots(
        &mut self,
        filter: &Filter,
        after: Option<Position>,
        limit: usize,
    ) -> Result<Vec<Snapshot>> {
        self.cover_rows(&filter.period)?;
        self.coverage.slow_since = None;
        let filter = self.resolve(filter)?;
        let page = ListPage { table: &SESSIONS, order: None, after, limit, is_sorted_by_database: true };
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
    /// If not, the query gives all rows that match, and the reader keeps the best.
    is_sorted_by_database: bool,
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
        let chosen = format!("where {conditions}{}", self.and_after_position(sql));
        if self.is_sorted_by_database {
            format!("{chosen} {} limit {}", self.order_by(), self.limit)
        } else {
            chosen
        }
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

fn join_adjacent(mut periods: Vec<Range<Timestamp>>) -> Vec<Range<Timestamp>> {
    periods.sort_by_key(|period| period.start);
    periods.dedup_by(|later, earlier| {
        let is_adjacent = earlier.end == later.start;
        if is_adjacent {
            earlier.end = later.end;
        }
        is_adjacent
    });
    periods
}

fn has_key(sql: &mut Sql, key: QueryKey) -> String {
    format!(
        "tmid = {} and ssid = {} and ccnt = {}",
        sql.bind(key.session.epoch),
        sql.bind(key.session.id),
        sql.bind(key.ccnt)
    )
}
