//! Logged statements, transactions and sessions' totals as protobuf.

use yagpcc_model::{Cost, LoggedStatement, Place, SessionTotals, Transaction, TransactionOutcome};
use yagpcc_proto::ext::v1 as ext;

use crate::{
    metrics::real,
    quality::marks,
    values::{key, session_key, status, time},
    waits::brief_query,
};

fn cost(cost: &Cost) -> ext::Cost {
    let figures = Cost::METRICS.into_iter().zip(cost.figures);
    ext::Cost {
        figures: figures
            .map(|(metric, figure)| (metric.name().into(), real(metric, figure as f64)))
            .collect(),
        data_quality: Some(marks(&cost.marks())),
    }
}

pub fn listed_query(statement: &LoggedStatement) -> ext::ListedQuery {
    let sibling = |ccnt: i32| key(statement.key.session.query(ccnt));
    let mut cost = cost(&statement.cost);
    if statement.cost.quality.outcome_missing {
        cost.data_quality.get_or_insert_default().missing.push("status".into());
    }
    ext::ListedQuery {
        query: Some(brief_query(statement.key, &statement.sql)),
        query_status: status(statement.status).into(),
        start_time: Some(time(statement.started)),
        end_time: statement.status.is_final().then(|| time(statement.ended)),
        calls: statement.calls,
        cost: Some(cost),
        query_level: statement.depth.into(),
        parent_key: statement.parent.map(sibling),
        cursor_key: statement.cursor.map(sibling),
        left_out_before: None,
    }
}

pub fn transaction(transaction: &Transaction) -> ext::Transaction {
    let outcome = match transaction.outcome {
        TransactionOutcome::Open => ext::TransactionOutcome::Open,
        TransactionOutcome::Committed => ext::TransactionOutcome::Committed,
        TransactionOutcome::RolledBack => ext::TransactionOutcome::RolledBack,
        TransactionOutcome::Prepared => ext::TransactionOutcome::Prepared,
        TransactionOutcome::Unknown => ext::TransactionOutcome::Unknown,
    };
    ext::Transaction {
        session_key: Some(session_key(transaction.session)),
        user: transaction.owner.user.clone(),
        database: transaction.owner.database.clone(),
        application_name: transaction.owner.application.clone(),
        first_query: Some(brief_query(transaction.session.query(transaction.first_ccnt), &transaction.sql)),
        start_time: Some(time(transaction.began)),
        end_time: Some(time(transaction.ended)),
        outcome: outcome.into(),
        seconds: transaction.ended.since(transaction.began).as_secs_f64(),
        idle_seconds: transaction.idle_nanos as f64 / 1e9,
        statement_count: transaction.statements,
        cost: Some(cost(&transaction.cost)),
        is_complete: transaction.is_complete,
        has_blocked: transaction.has_blocked,
    }
}

pub fn session_totals(totals: &SessionTotals) -> ext::SessionTotals {
    ext::SessionTotals {
        session_key: Some(session_key(totals.key)),
        pid: totals.pid.into(),
        user: totals.owner.user.clone(),
        database: totals.owner.database.clone(),
        application_name: totals.owner.application.clone(),
        start_time: Some(time(totals.started)),
        end_time: Some(time(totals.observed)),
        is_over: totals.is_over,
        statement_count: totals.last_place.since(Place::START),
        cost: Some(cost(&totals.cost)),
    }
}
