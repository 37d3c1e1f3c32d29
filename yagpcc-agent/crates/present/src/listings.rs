//! The rows and words of the listings of a session, a transaction, a function's steps and a cursor's fetches.

use yagpcc_model::Metric;
use yagpcc_proto::{
    QueryStatus,
    ext::v1::{Cost, LeftOut, ListedQuery, Transaction, TransactionOutcome},
};

use crate::{Cell, Mark, MarkedSums, units};

/// The cells of the metrics that have short names, in the order of [`Metric::COMMON`].
pub fn costs(cost: Option<&Cost>) -> [Cell; Metric::COMMON.len()] {
    let sums = MarkedSums { quality: cost.and_then(|cost| cost.data_quality.as_ref()), page_size: 0 };
    Metric::COMMON.map(|(_, metric)| match cost.and_then(|cost| cost.figures.get(metric.name())) {
        Some(&figure) => sums.amount(metric, figure),
        None => Cell::missing(),
    })
}

/// A cost in one line, as in "time 2.00 s, cpu 1.50 s, ...".
pub fn describe_cost(cost: Option<&Cost>) -> String {
    let named =
        Metric::COMMON.iter().zip(costs(cost)).map(|((name, _), cell)| format!("{name} {}", cell.readable));
    named.collect::<Vec<_>>().join(", ")
}

pub fn status(query: &ListedQuery) -> &'static str {
    match query.query_status() {
        // A listing does not know what a statement waits for before it starts.
        QueryStatus::Submit => "running",
        status => units::status(status, query.cost.as_ref().and_then(|cost| cost.data_quality.as_ref())),
    }
}

pub fn text(query: &ListedQuery) -> &str {
    query.query.as_ref().map_or("", |query| &query.query_text)
}

pub fn key(query: &ListedQuery) -> Option<yagpcc_proto::QueryKey> {
    query.query.as_ref()?.query_key
}

/// Says how many of `what` a listing leaves out.
pub fn describe_left_out(left_out: LeftOut, what: &str) -> String {
    let plural = if left_out.count == 1 { "" } else { "s" };
    match left_out {
        LeftOut { count: 0, .. } => format!("any {what}s that the agent did not see are left out"),
        LeftOut { count, may_be_more: true } => format!("at least {count} {what}{plural} left out"),
        LeftOut { count, .. } => format!("{count} {what}{plural} left out"),
    }
}

pub fn outcome(transaction: &Transaction) -> &'static str {
    match transaction.outcome() {
        TransactionOutcome::Open => "open",
        TransactionOutcome::Committed => "committed",
        TransactionOutcome::RolledBack => "rolled back",
        TransactionOutcome::Prepared => "prepared",
        TransactionOutcome::Unknown => "ended",
    }
}

/// A transaction's length, its idle time and its count of statements, with their marks.
pub fn transaction_figures(transaction: &Transaction) -> [Cell; 3] {
    let lacks_some = !transaction.is_complete;
    [
        units::seconds(transaction.seconds)
            .marked_if(lacks_some, Mark::Sampled)
            .marked_if(transaction.outcome() == TransactionOutcome::Open, Mark::Partial),
        units::seconds(transaction.idle_seconds).marked_if(lacks_some, Mark::Partial),
        Cell::count(transaction.statement_count).marked_if(lacks_some, Mark::Partial),
    ]
}

/// A transaction in one line, without its cost.
pub fn describe_transaction(transaction: &Transaction) -> String {
    let [length, idle, statements] = transaction_figures(transaction).map(|cell| cell.readable);
    let blocked = if transaction.has_blocked { ", blocked others" } else { "" };
    format!("{}, lasted {length}, idle {idle}, statements {statements}{blocked}", outcome(transaction))
}
