//! The part of a statement's page about its waits, steps, cursor and transaction.

use maud::{Markup, html};
use yagpcc_present::{listings, local_time, waits};
use yagpcc_proto::{
    QueryStat,
    ext::v1::{LeftOut, ListedQuery, RelatedQueries, Wait},
};

use crate::widgets::{badge, figure, sql_link, table};

const MAX_INDENT: usize = 12;
const HEADINGS: [&str; 10] =
    ["Started", "Status", "#Calls", "#Time", "#CPU", "#Read", "#Written", "#Spill", "#Rows", "Statement"];

fn wait_table(wait: &Wait, is_going_on: bool) -> Markup {
    let length =
        if is_going_on { waits::waited(wait.seconds, wait.precision()) } else { waits::length(wait) };
    let rows = waits::blocker_lines(wait).into_iter().map(|line| {
        html! {
            tr {
                td { (line.role) } td { (line.text) }
                td.sql { @if let Some(blocker) = line.blocker {
                    (sql_link(blocker.statement.as_ref().and_then(|it| it.query_key), &waits::locking_statement(blocker)))
                } }
            }
        }
    });
    let title = format!("Waited {} for {}", length.readable, waits::wanted(wait));
    table(&title, &["", "Who", "Took the lock"], rows, "Nobody was seen in its way.")
}

fn left_out_row(left_out: Option<LeftOut>, what: &str) -> Markup {
    html! { @if let Some(left_out) = left_out { tr { td.quiet colspan=(HEADINGS.len()) { (listings::describe_left_out(left_out, what)) } } } }
}

fn query_table(title: &str, queries: &[ListedQuery], stat: &QueryStat, after: Option<Markup>) -> Markup {
    let rows = queries.iter().map(|query| {
        let depth = usize::try_from(query.query_level - stat.query_level - 1).unwrap_or(0).min(MAX_INDENT);
        html! {
            (left_out_row(query.left_out_before.filter(|left_out| left_out.count > 0), "statement"))
            tr.root[listings::key(query) == stat.query_key] {
                td { (local_time::cell(query.start_time).readable) } td { (badge(listings::status(query))) } td.n { (query.calls) }
                @for cell in listings::costs(query.cost.as_ref()) { td.n { (figure(&cell)) } }
                td.sql { span.branch { ("   ".repeat(depth)) } (sql_link(listings::key(query), listings::text(query))) }
            }
        }
    });
    html! { @if !queries.is_empty() { (table(title, &HEADINGS, rows.chain(after), "")) } }
}

pub fn render(stat: &QueryStat, related: &RelatedQueries) -> Markup {
    // A wait is recorded only once it has lasted a second.
    let young = stat.lock_wait.as_deref().filter(|_| related.waits.last().is_none_or(|last| last.is_over));
    html! {
        @for wait in related.waits.iter().chain(young) { (wait_table(wait, !wait.is_over && stat.lock_wait.is_some())) }
        (query_table("Steps", &related.steps, stat, Some(left_out_row(related.steps_left_out, "step"))))
        (query_table("Its cursor", related.cursor.as_slice(), stat, None))
        (query_table("Its cursor was used by", &related.fetches, stat, None))
        @if let Some(transaction) = &related.transaction {
            @let title = format!("Transaction: {}; {}", listings::describe_transaction(transaction), listings::describe_cost(transaction.cost.as_ref()));
            (query_table(&title, &related.transaction_queries, stat, None))
        }
    }
}
