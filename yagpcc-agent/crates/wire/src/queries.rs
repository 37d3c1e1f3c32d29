//! A statement or a bucket as a `QueryStat`, whether it is from memory or from history.

use yagpcc_model::{
    AgentIdentity, BucketCalls, Execution, Generator, Metric, QueryContext, QueryDetails, QueryKind,
    Timestamp,
};
use yagpcc_proto::{QueryInfo, QueryStat, StatKind, TotalQueryData};

use crate::{
    metrics::{breakdown, to_wire},
    plans::statement_progress,
    quality::{Freshness, data_quality},
    segments::{segment_metrics, whole_as_segment},
    texts::{add_plan, describe_sql},
    values::{aggregated_metrics, count, generator, key, skew, status, time},
    waits::live_wait,
};

pub fn query_stat(
    query: &QueryDetails,
    context: &QueryContext,
    identity: &AgentIdentity,
    now: Timestamp,
) -> QueryStat {
    let is_running = !query.status.is_final();
    let freshness = is_running.then_some(Freshness { observed: query.observed, stale: context.stale });
    let mut stat = QueryStat {
        cluster_id: identity.cluster_id.clone(),
        hostname: identity.hostname.clone(),
        query_key: Some(key(query.key)),
        query_info: Some(QueryInfo {
            server_query_id: query.server_query_id,
            generator: generator(query.generator).into(),
            optimizer_fell_back: query.generator == Some(Generator::Fallback),
            ..describe_sql(&query.sql, &query.owner, usize::MAX)
        }),
        session_state: context.session_state.clone(),
        query_status: status(query.status).into(),
        start_time: Some(time(query.submitted)),
        completed: !is_running,
        total_query_metrics: Some(to_wire(&query.total)),
        slices: count(query.slices),
        progress: query
            .progress()
            .map(|progress| Box::new(statement_progress(progress, context.lock.as_ref()))),
        query_level: query.depth.into(),
        data_quality: Some(data_quality(&query.quality, Some(&query.sql), &query.coverage, freshness, now)),
        ..QueryStat::default()
    };
    if let Some(failure) = &query.failure {
        stat.message.clone_from(&failure.message);
        stat.sqlstate.clone_from(&failure.sqlstate);
    }
    if is_running && let Some(lock) = context.lock.clone() {
        stat.lock_wait = Some(Box::new(live_wait(&lock, usize::MAX, now)));
        stat.blocked_by_sess_id = lock.blocker.into();
        stat.wait_mode = lock.wanted_mode;
        stat.locked_item = lock.item;
        stat.locked_mode = lock.blocker_mode;
    }
    // The sum of many processes' times says nothing of where a statement's own time went.
    if !query.is_distributed {
        stat.time_breakdown = breakdown(&query.total, query.total[Metric::Elapsed], (-1, -1));
    }
    match &query.kind {
        QueryKind::Precise(execution) => add_execution(&mut stat, query, execution),
        QueryKind::Aggregated(BucketCalls { timing, last_end }) => {
            stat.stat_kind = StatKind::SkAggregated.into();
            stat.collect_time = Some(time(now));
            stat.end_time = Some(time(*last_end));
            stat.calls = timing.calls;
            stat.aggregated_metrics = Some(aggregated_metrics(timing));
        }
    }
    stat
}

fn add_execution(stat: &mut QueryStat, query: &QueryDetails, execution: &Execution) {
    stat.stat_kind = StatKind::SkPrecise.into();
    stat.calls = execution.calls;
    stat.collect_time = Some(time(query.observed));
    if query.status.is_final() {
        stat.end_time = stat.collect_time;
    }
    stat.skew = execution.skew.map(skew);
    stat.parent_key = execution.parent.map(|ccnt| key(query.key.session.query(ccnt)));

    let info = stat.query_info.get_or_insert_default();
    info.submit_time = stat.start_time;
    info.start_time = execution.started.map(time);
    info.end_time = stat.end_time;
    if let Some(plan) = &execution.plan {
        add_plan(info, plan, &execution.analysis, usize::MAX);
    }
}

/// Makes the [`query_stat`] together with each segment's part of it.
pub fn query_data(
    query: &QueryDetails,
    context: &QueryContext,
    identity: &AgentIdentity,
    now: Timestamp,
) -> TotalQueryData {
    let mut stat = query_stat(query, context, identity, now);
    let segment_query_metrics = match &query.kind {
        QueryKind::Precise(execution) => segment_metrics(execution, &mut stat, &context.hosts, identity),
        // A bucket keeps only its total.
        QueryKind::Aggregated(_) if query.is_distributed => Vec::new(),
        QueryKind::Aggregated(_) => vec![whole_as_segment(&stat)],
    };
    TotalQueryData { query_stat: Some(stat), segment_query_metrics }
}
