//! A live session as a `SessionState`.

use std::sync::{Arc, LazyLock};

use yagpcc_model::{Activity, AgentIdentity, Level, Metric, SessionDetails, Statement, Timestamp};
use yagpcc_proto::{DataQuality, QueryDesc, SessionInfo, SessionState};

use crate::{
    metrics::to_wire,
    plans::statement_progress,
    quality::{Freshness, data_quality, metric_names},
    runtime::{WorkState, runtime_metrics},
    texts::{describe_sql, query_info},
    values::{aggregated_metrics, count, key, session_key, status, time},
    waits::live_wait,
};

/// Past this much text in one stack, its statements are cut short so that the row still fits.
const MAX_STACK_TEXT_BYTES: usize = 1 << 20;
const CUT_STACK_TEXT_BYTES: usize = 512;
/// A session's row has this many of those who are in its way. Its statement's reply has more.
const MAX_LISTED_HOLDERS: usize = 10;

static NO_ROW: LazyLock<Activity> = LazyLock::new(Activity::default);

pub fn session_state(session: SessionDetails, identity: &AgentIdentity, now: Timestamp) -> SessionState {
    let shown = session.shown.as_deref();
    let info = match shown {
        Some(shown) => Some(query_info(shown, usize::MAX)),
        None => session.earlier_sql.as_ref().map(|sql| describe_sql(sql, &session.owner, usize::MAX)),
    };
    let failure = shown.and_then(|shown| shown.failure.as_deref());
    let shown_total = shown.map(Statement::total);
    let running_total = shown_total.as_deref().filter(|_| !session.stack.is_empty());
    SessionState {
        time: Some(time(now)),
        cluster_id: identity.cluster_id.clone(),
        hostname: identity.hostname.clone(),
        session_key: Some(session_key(session.key)),
        // These three are there even when empty, since clients of upstream count on that.
        running_query: Some(shown.map(|shown| key(shown.key)).unwrap_or_default()),
        running_query_info: Some(info.unwrap_or_default()),
        query_metrics: Some(shown_total.as_deref().map(to_wire).unwrap_or_default()),
        runtime_metrics: running_total.map(|total| runtime_metrics(total, WorkState::Active)),
        running_query_status: shown.map_or(0, |shown| status(shown.status).into()),
        total_metrics: Some(to_wire(&session.total)),
        last_metrics: Some(to_wire(&session.last_hour)),
        running_query_level: session.depth.into(),
        running_queries_stack: stack(&session.stack),
        blocked_session_level: session.lock.as_ref().map_or(0, |lock| lock.depth.into()),
        running_query_error: failure.map(|failure| failure.message.clone()).unwrap_or_default(),
        running_query_slices: shown.map_or(0, |shown| count(shown.slice_count())),
        aggregated_metrics: Some(aggregated_metrics(&session.timing)),
        data_quality: Some(session_quality(&session, now)),
        progress: shown
            .and_then(Statement::progress)
            .map(|progress| Box::new(statement_progress(progress, session.lock.as_ref()))),
        session_info: Some(session_info(session, now)),
    }
}

fn stack(statements: &[Arc<Statement>]) -> Vec<QueryDesc> {
    let text_bytes: usize = statements.iter().map(|running| running.text_bytes()).sum();
    let max_bytes = if text_bytes > MAX_STACK_TEXT_BYTES { CUT_STACK_TEXT_BYTES } else { usize::MAX };
    let describe = |running: &Arc<Statement>| QueryDesc {
        query_key: Some(key(running.key)),
        query_info: Some(query_info(running, max_bytes)),
        query_status: status(running.status).into(),
        query_level: running.depth.into(),
        query_start: Some(time(running.submitted)),
    };
    statements.iter().map(describe).collect()
}

/// The quality of the shown statement, and after it what holds only for the session's totals.
fn session_quality(session: &SessionDetails, now: Timestamp) -> DataQuality {
    let shown = session.shown.as_deref();
    let totals = &session.quality;
    let own = shown.map_or(totals, |shown| &shown.quality);
    // An idle session's figures are as fresh as the news that it is still idle.
    let observed = session.stack.first().map_or(now, |running| running.observed);
    let freshness = Freshness { observed, stale: session.stale };

    let mut quality =
        data_quality(own, shown.map(|shown| &shown.sql), &session.coverage, Some(freshness), now);
    quality.missing.extend(metric_names(totals.missing.without(own.missing), "total_metrics."));
    quality.sampled.extend(metric_names(totals.sampled.without(own.sampled), "total_metrics."));
    quality.partial.extend(metric_names(totals.partial.without(own.partial), "total_metrics."));
    if session.is_last_hour_partial {
        quality.partial.push("last_metrics".into());
    }
    if totals.level <= Level::Sampled || totals.partial.contains(Metric::Elapsed) {
        quality.partial.push("aggregated_metrics".into());
    }
    quality.lost_records = session.lost_records;
    quality.is_partial = !quality.partial.is_empty();
    quality
}

fn session_info(session: SessionDetails, now: Timestamp) -> SessionInfo {
    let row = session.activity.as_deref().unwrap_or(&NO_ROW);
    let waits = if session.is_activity_current { row } else { &NO_ROW };
    let lock_wait = session.lock.as_ref().map(|lock| Box::new(live_wait(lock, MAX_LISTED_HOLDERS, now)));
    let lock = session.lock.unwrap_or_default();
    SessionInfo {
        pid: session.pid.into(),
        database: session.owner.database.clone(),
        user: session.owner.user.clone(),
        application_name: session.application,
        client_addr: session.client_address,
        client_hostname: row.client_hostname.clone(),
        client_port: session.client_port.into(),
        backend_start: session.started.map(time),
        xact_start: row.transaction_start.map(time),
        query_start: session.query_start.map(time),
        state_change: row.state_change.map(time),
        waiting: !session.waiting_reason.is_empty(),
        waiting_reason: session.waiting_reason,
        state: session.state,
        backend_xid: row.xid.clone(),
        backend_xmin: row.xmin.clone(),
        rsgid: row.resource_group_id,
        rsgname: row.login.owner.resource_group.clone(),
        rsgqueueduration: row.resource_group_queued.clone(),
        blocked_by_sess_id: lock.blocker.into(),
        wait_mode: lock.wanted_mode,
        locked_item: lock.item,
        locked_mode: lock.blocker_mode,
        wait_event: waits.wait_event.clone(),
        wait_event_type: waits.wait_event_type.clone(),
        backend_type: session.backend_type,
        lock_wait,
    }
}
