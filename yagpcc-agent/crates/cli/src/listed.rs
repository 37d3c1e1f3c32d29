//! Tables of listed statements, as `history --session` and `query` print them.

use yagpcc_model::Metric;
use yagpcc_present::{Cell, listings, local_time, units};
use yagpcc_proto::ext::v1::{LeftOut, ListedQuery};

pub fn header() -> Vec<&'static str> {
    [&["started", "key", "status", "calls"][..], &Metric::COMMON.map(|(name, _)| name), &["query"]].concat()
}

/// A time with its milliseconds, since the statements of a job can be that close.
pub fn precise_time(time: Option<prost_types::Timestamp>) -> Cell {
    let cell = local_time::cell(time);
    let millis = time.map(|time| format!(".{:03}", time.nanos / 1_000_000)).unwrap_or_default();
    Cell { readable: cell.readable.clone() + &millis, ..cell }
}

/// A statement's row. People see `prefix` before its text.
pub fn row(query: &ListedQuery, prefix: &str) -> Vec<Cell> {
    let mut row = vec![
        precise_time(query.start_time),
        Cell::text(units::key(listings::key(query))),
        Cell::text(listings::status(query)),
        Cell::count(query.calls),
    ];
    row.extend(listings::costs(query.cost.as_ref()));
    let mut text = Cell::elastic(listings::text(query));
    text.readable.insert_str(0, prefix);
    row.push(text);
    row
}

/// The row that stands for statements that are left out.
pub fn left_out_row(left_out: LeftOut, what: &str) -> Vec<Cell> {
    let mut row = vec![Cell::default(); header().len() - 1];
    row.push(Cell::elastic(&format!("({})", listings::describe_left_out(left_out, what))));
    row
}

/// Whether the agent may have missed statements before most of these, as it does at the lower levels.
pub fn has_many_gaps(queries: &[ListedQuery]) -> bool {
    let gaps =
        queries.iter().filter(|query| query.left_out_before.is_some_and(|left_out| left_out.count == 0));
    gaps.count() > 2.max(queries.len() / 2)
}

/// The rows of statements in order, for people, with a row wherever some are left out.
pub fn rows_with_gaps(
    queries: &[ListedQuery],
    prefix: impl Fn(&ListedQuery) -> &'static str,
) -> Vec<Vec<Cell>> {
    let hides_gaps = has_many_gaps(queries);
    let mut rows = Vec::new();
    for query in queries {
        let left_out = query.left_out_before.filter(|left_out| left_out.count > 0 || !hides_gaps);
        rows.extend(left_out.map(|left_out| left_out_row(left_out, "statement")));
        rows.push(row(query, prefix(query)));
    }
    rows
}
