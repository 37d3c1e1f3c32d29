//! Makes the details of a statement or a bucket from its row of `statements`.

use std::{collections::BTreeMap, sync::Arc};

use yagpcc_model::{
    BucketCalls, Execution, Failure, Histogram, HostCoverage, Metric, MetricSet, Owner, Plan, Quality,
    QueryDetails, QueryKind, SegmentKey, SegmentWork, Skew, SliceStats, StatementProcesses, Timestamp,
    Timing, sql::CUT_ENDING,
};

use super::{
    names::{parse_generator, parse_level, parse_status},
    texts::read_sql,
};
use crate::{
    labels::{NOT_RECORDED, tags_from_json},
    tables::{RowTexts, StatementRow},
};

pub fn details_from_row(row: StatementRow, texts: RowTexts, max_characters: usize) -> QueryDetails {
    let mut sql = read_sql(texts.text, texts.query, row.query_id, max_characters);
    let is_bucket = row.histogram.as_ref().is_some_and(|json| !json.is_empty());
    // A bucket's text is its template, which has lost its ending if a list has shortened it.
    if is_bucket && row.is_text_cut && sql.shortened {
        sql.text = [&sql.text, CUT_ENDING].concat().into();
    }
    sql.cut = row.is_text_cut;
    sql.tags = tags_from_json(&row.tags);
    let kind = if is_bucket {
        // An older row tells only the minute of its statements.
        let last_end = row.last_ended.unwrap_or(Timestamp::at_minute(row.ended.minute() + 1));
        QueryKind::Aggregated(BucketCalls { timing: timing(&row), last_end })
    } else {
        let id = row.plan_id.unwrap_or_default().cast_unsigned();
        let plan = Plan { id, template: texts.plan, text: texts.plan_text, ..Plan::default() };
        QueryKind::Precise(Box::new(execution(&row, plan, texts.analysis)))
    };
    let missing = row.missing_hosts.split_whitespace().map(Into::into).collect();
    QueryDetails {
        key: row.key,
        depth: row.depth,
        owner: Arc::new(owner_of(&row)),
        sql,
        server_query_id: row.server_query_id,
        status: parse_status(&row.status),
        failure: failure(&row, texts.message),
        submitted: row.submitted,
        observed: row.ended,
        quality: quality(&row),
        generator: row.generator.as_deref().and_then(parse_generator),
        slices: row.slices,
        is_distributed: row.is_distributed,
        coverage: HostCoverage { expected: row.expected_hosts, missing, reported_through: None },
        total: row.metrics.into_owned(),
        kind,
    }
}

/// Reads the column `histogram`, which has pairs of a bin's lowest nanoseconds and its count.
pub fn parse_histogram(json: &str) -> Histogram {
    let mut histogram = Histogram::default();
    for (nanos, count) in serde_json::from_str::<Vec<(u64, u64)>>(json).unwrap_or_default() {
        histogram.add(nanos, count);
    }
    histogram
}

/// Until its rows of `slices` are read, a statement's backend has the total.
fn execution(row: &StatementRow, plan: Plan, analysis: String) -> Execution {
    let backend = SliceStats {
        slice: -1,
        status: parse_status(&row.status),
        began: row.submitted,
        observed: row.ended,
        metrics: row.metrics.as_ref().clone(),
    };
    Execution {
        calls: row.calls,
        parent: row.parent_ccnt,
        started: row.started,
        plan: if plan.text.is_empty() { None } else { Some(Arc::new(plan)) },
        analysis,
        json_plans: None,
        skew: skew(row),
        processes: StatementProcesses {
            coordinator: SegmentKey::COORDINATOR,
            backend,
            work: SegmentWork::default(),
        },
        stored_hosts: BTreeMap::new(),
    }
}

fn timing(row: &StatementRow) -> Timing {
    let extremes = row.min_ns.unwrap_or_default()..=row.max_ns.unwrap_or_default();
    Timing::restore(row.calls, row.metrics[Metric::Elapsed], extremes, row.stddev_ns.unwrap_or_default())
}

pub fn owner_of(row: &StatementRow) -> Owner {
    Owner {
        user: row.user_name.to_string(),
        database: row.database_name.to_string(),
        resource_group: row.resource_group.to_string(),
        resource_queue: row.resource_queue.to_string(),
        role: row.role_name.to_string(),
        application: row.application.as_deref().unwrap_or(NOT_RECORDED).into(),
        client_address: row.client_address.as_deref().unwrap_or(NOT_RECORDED).into(),
    }
}

fn skew(row: &StatementRow) -> Option<Skew> {
    Some(Skew { ratio: row.skew.unwrap_or_default(), slice: row.skew_slice?, busiest: row.skew_segindex? })
}

fn failure(row: &StatementRow, message: String) -> Option<Failure> {
    let sqlstate = row.sqlstate.as_deref().unwrap_or_default();
    if message.is_empty() && sqlstate.is_empty() {
        return None;
    }
    Some(Failure { sqlstate: sqlstate.into(), message })
}

fn quality(row: &StatementRow) -> Quality {
    let mut marks = row.marks.unpack();
    // Rows from before version 2 have neither the processes' times nor marks for them.
    if row.metrics[Metric::ProcessTime] == 0 {
        marks.missing |= MetricSet::TIMES;
    }
    Quality {
        level: parse_level(&row.collector_level),
        batch: row.is_batch,
        outcome_missing: row.is_outcome_missing,
        ..marks
    }
}
