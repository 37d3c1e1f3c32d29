//! `GetRelatedQueries`: what belongs with one statement, from history and from memory together.

use std::time::Duration;

use tokio::time::timeout;
use tonic::Status;
use yagpcc_history::{Effort, HistoryError};
use yagpcc_model::{
    LoggedStatement, Metric, QueryDetails, QueryKind, SessionRecords, Timestamp, Transaction,
    TransactionOutcome,
};
use yagpcc_proto::ext::v1 as ext;
use yagpcc_wire::{listed_query, recorded_wait, transaction};

use super::history_session::LeftOutCounter;
use crate::{api::Api, requests::query_key};

/// What memory has of a running statement is not held up for longer by a warehouse that is slow.
pub(super) const HISTORY_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_LISTED: usize = 200;
const MAX_WAITS: usize = 20;

/// Whether a time is in a span, allowing for history's keeping only microseconds.
fn is_during(time: Timestamp, began: Timestamp, ended: Option<Timestamp>) -> bool {
    time.plus_nanos(1000) > began && ended.is_none_or(|ended| time < ended.plus_nanos(1000))
}

fn end_of(statement: &LoggedStatement) -> Option<Timestamp> {
    statement.status.is_final().then_some(statement.ended)
}

/// The statements that ran inside one, each after its parent.
fn steps_of<'a>(own: &LoggedStatement, statements: &'a [LoggedStatement]) -> Vec<&'a LoggedStatement> {
    // The steps of all the calls of a repeated step are summed together.
    if own.depth > 0 && own.calls > 1 {
        return Vec::new();
    }
    let inside: Vec<_> = statements
        .iter()
        .filter(|it| it.depth > own.depth && is_during(it.started, own.started, end_of(own)))
        .collect();
    let lacks_parent =
        |step: &LoggedStatement| inside.iter().all(|other| Some(other.key.ccnt) != step.parent);
    let is_outermost =
        |step: &&LoggedStatement| step.parent == Some(own.key.ccnt) || (own.depth == 0 && lacks_parent(step));
    let mut stack: Vec<_> = inside.iter().copied().filter(is_outermost).rev().collect();
    let mut steps = Vec::new();
    while let Some(step) = stack.pop() {
        steps.push(step);
        stack.extend(
            inside
                .iter()
                .rev()
                .filter(|child| child.parent == Some(step.key.ccnt) && child.depth > step.depth),
        );
    }
    steps
}

/// The calls inside a statement that its listed steps do not account for.
fn steps_left_out(query: &QueryDetails, steps: &[&LoggedStatement]) -> Option<ext::LeftOut> {
    let listed: u64 = steps.iter().map(|step| step.calls).sum();
    let is_counted = query.status.is_final() && matches!(query.kind, QueryKind::Precise(_));
    let count = if is_counted { query.total[Metric::InheritedCalls].saturating_sub(listed) } else { 0 };
    let may_be_more =
        !steps.is_empty() && (query.quality.missing | query.quality.partial).contains(Metric::InheritedCalls);
    (count > 0 || may_be_more).then_some(ext::LeftOut { count, may_be_more })
}

/// A transaction's statements around one that began at `time`.
fn statements_of(
    block: &Transaction,
    time: Timestamp,
    statements: &[LoggedStatement],
) -> Vec<ext::ListedQuery> {
    let is_member = |it: &&LoggedStatement| {
        it.depth == 0 && it.ended > block.began && it.started <= block.ended.plus_nanos(1000)
    };
    let is_after =
        |it: &&LoggedStatement| block.outcome != TransactionOutcome::Open && it.started >= block.ended;
    let members: Vec<_> = statements.iter().filter(is_member).filter(|it| !is_after(it)).collect();
    let own = members.partition_point(|member| member.started < time);
    let first = own.saturating_sub(MAX_LISTED / 2).min(members.len().saturating_sub(MAX_LISTED));
    let mut counter = LeftOutCounter::after(None);
    members[first..].iter().take(MAX_LISTED).map(|member| counter.list(member)).collect()
}

fn describe(query: &QueryDetails, own: &LoggedStatement, records: &SessionRecords) -> ext::RelatedQueries {
    let statements = &records.statements;
    let waits = records.waits.iter().filter(|wait| {
        let is_inside =
            own.depth > 0 && wait.ended > own.started && end_of(own).is_none_or(|end| wait.began < end);
        wait.key == own.key || is_inside
    });
    let block = records.transactions.iter().rfind(|block| {
        own.ended > block.began
            && own.started
                < block.ended.plus_nanos(u64::from(block.outcome == TransactionOutcome::Open) * 1000)
    });
    let mut steps = steps_of(own, statements);
    steps.truncate(MAX_LISTED);
    let fetches = statements.iter().filter(|it| it.cursor == Some(own.key.ccnt));
    ext::RelatedQueries {
        waits: waits.take(MAX_WAITS).map(recorded_wait).collect(),
        transaction: block.map(transaction),
        transaction_queries: block
            .map(|block| statements_of(block, own.started, statements))
            .unwrap_or_default(),
        steps_left_out: steps_left_out(query, &steps),
        steps: steps.into_iter().map(listed_query).collect(),
        cursor: statements.iter().find(|it| Some(it.key.ccnt) == own.cursor).map(listed_query),
        fetches: fetches.take(MAX_LISTED).map(listed_query).collect(),
        lacks_history: false,
        own: None,
        rule_hits: Vec::new(),
    }
}

pub async fn related(
    api: &Api,
    request: ext::GetRelatedQueriesRequest,
) -> Result<ext::RelatedQueries, Status> {
    let (query, context) = api.find_query(query_key(request.query_key)?).await?;
    let key = query.key;
    let (live, precise) = {
        let store = api.store.read();
        (store.session_records(key.session, Timestamp::now()), store.precise_statements_of(key.session))
    };
    let find_own = |records: &SessionRecords| records.statements.iter().find(|it| it.key == key).cloned();
    let known = find_own(&live).or_else(|| LoggedStatement::of_details(&query));
    let read = {
        let known = known.clone();
        api.history.read(Effort::LookUp, move |reader| reader.related(key, known))
    };
    let (stored, rule_hits) = tokio::join!(timeout(HISTORY_TIMEOUT, read), super::rules::hits_on(api, key));
    let (mut records, lacks_history) = match stored {
        Ok(Ok(stored)) => (stored, false),
        Ok(Err(HistoryError::Refused(_))) => (SessionRecords::default(), false),
        Ok(Err(_)) | Err(_) => (SessionRecords::default(), true),
    };
    records.update(live);
    if let Some(wait) = records.waits.last_mut().filter(|wait| !wait.is_over && context.lock.is_some()) {
        wait.ended = Timestamp::now();
    }
    let listed = find_own(&records);
    let Some(own) = listed.clone().or(known) else {
        return Ok(ext::RelatedQueries { lacks_history, rule_hits, ..ext::RelatedQueries::default() });
    };
    // A step that is kept by itself can also be one of the calls of a logged step.
    let has_steps = !steps_of(&own, &records.statements).is_empty();
    records.add_unlogged(precise.into_iter().filter(|it| it.depth == 0 || !has_steps).collect());
    Ok(ext::RelatedQueries {
        lacks_history,
        rule_hits,
        own: listed.as_ref().map(listed_query),
        ..describe(&query, &own, &records)
    })
}
