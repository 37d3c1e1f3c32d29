//! Waits and their blockers as protobuf.

use yagpcc_model::{Blocker, BlockerSpan, BriefSql, LockWait, Precision, QueryKey, RecordedWait, Timestamp};
use yagpcc_proto::ext::v1 as ext;

use crate::values::{key, time};

pub fn brief_query(query_key: QueryKey, sql: &BriefSql) -> ext::BriefQuery {
    ext::BriefQuery {
        query_key: Some(key(query_key)),
        query_id: sql.query_id,
        query_text: sql.text.to_string(),
        query_text_cut: sql.is_cut,
    }
}

pub fn blocker(blocker: &Blocker) -> ext::Blocker {
    let prepared = blocker.prepared.as_ref().map(|prepared| ext::PreparedTransaction {
        gid: prepared.gid.clone(),
        xid: prepared.xid,
        prepared_time: prepared.prepared_at.map(time),
    });
    ext::Blocker {
        sess_id: blocker.session.into(),
        pid: blocker.pid.into(),
        user: blocker.user.clone(),
        application_name: blocker.application.clone(),
        state: blocker.state.clone(),
        mode: blocker.mode.clone(),
        is_ahead_in_queue: blocker.is_ahead_in_queue,
        xact_start: blocker.transaction_start.map(time),
        prepared,
        statement: blocker.statement.as_ref().map(|statement| brief_query(statement.key, &statement.sql)),
        is_statement_guessed: blocker.statement.as_ref().is_some_and(|statement| statement.is_guess),
    }
}

pub const fn wait_precision(precision: Precision) -> ext::WaitPrecision {
    match precision {
        Precision::Exact => ext::WaitPrecision::Exact,
        Precision::Estimated => ext::WaitPrecision::Estimated,
        Precision::AtLeast => ext::WaitPrecision::AtLeast,
    }
}

/// Describes a wait that is going on, with up to `max_holders` of its holders.
pub fn live_wait(wait: &LockWait, max_holders: usize, now: Timestamp) -> ext::Wait {
    ext::Wait {
        lock_type: wait.lock_type.clone(),
        mode: wait.wanted_mode.clone(),
        relation: wait.relation.clone(),
        is_relation_guessed: wait.is_relation_guessed(),
        segindex: wait.segment,
        start_time: Some(time(wait.began)),
        end_time: Some(time(now)),
        seconds: now.since(wait.began).as_secs_f64(),
        precision: wait_precision(wait.start_precision).into(),
        holders: wait.holders.iter().take(max_holders).map(|holder| blocker(holder)).collect(),
        holder_count: wait.holder_count,
        root: wait.root.as_deref().map(blocker),
        ..ext::Wait::default()
    }
}

fn root_spans(blockers: &[BlockerSpan]) -> Vec<ext::RootSpan> {
    let mut roots: Vec<_> =
        blockers.iter().filter_map(|span| Some((span.root_during.as_ref()?, span))).collect();
    roots.sort_by_key(|(during, _)| during.start);
    let spans = roots.into_iter().map(|(during, span)| ext::RootSpan {
        blocker: Some(blocker(&span.blocker)),
        seconds: during.end.since(during.start).as_secs_f64(),
    });
    spans.collect()
}

pub fn recorded_wait(wait: &RecordedWait) -> ext::Wait {
    let roots = root_spans(&wait.blockers);
    let longest = roots.iter().max_by(|one, other| one.seconds.total_cmp(&other.seconds));
    let holders = wait.blockers.iter().filter(|span| span.held_until.is_some());
    ext::Wait {
        lock_type: wait.lock_type.clone(),
        mode: wait.mode.clone(),
        relation: wait.relation.clone(),
        is_relation_guessed: wait.is_relation_guessed,
        segindex: wait.segment,
        start_time: Some(time(wait.began)),
        end_time: Some(time(wait.ended)),
        is_over: wait.is_over,
        seconds: wait.length().as_secs_f64(),
        precision: wait_precision(wait.precision).into(),
        holders: holders.map(|span| blocker(&span.blocker)).collect(),
        holder_count: wait.holder_count,
        root: longest.and_then(|span| span.blocker.clone()),
        root_spans: if roots.len() > 1 { roots } else { Vec::new() },
        statement: Some(brief_query(wait.key, &wait.sql)),
        user: wait.owner.user.clone(),
        database: wait.owner.database.clone(),
        application_name: wait.owner.application.clone(),
    }
}
