//! Makes a statement or a bucket from its row of `statements`.

use std::{collections::BTreeMap, mem, sync::Arc};

use yagpcc_model::{
    Analysis, Failure, Generator, Histogram, Metric, MetricSet, Owner, Plan, Quality, SegmentKey, Skew,
    Statement, Timing, sql::SqlText,
};
use yagpcc_store::{Attendance, Bucket, QueryRecord};

use super::{
    names::{parse_generator, parse_level, parse_status},
    texts::read_sql,
};
use crate::tables::{RowTexts, StatementRow};

/// A statement or a bucket that was read from history.
#[derive(Clone)]
pub struct Stored {
    /// The record. A statement here has its total as its own figures, and no segments.
    pub found: QueryRecord,
    pub generator: Option<Generator>,
    pub slices: usize,
    pub skew: Option<Skew>,
    pub is_distributed: bool,
    pub attendance: Attendance,
    /// The same statement with its segments' figures. Only a look-up by key reads them.
    pub(super) with_segments: Option<Arc<Statement>>,
    /// The host of each of those segments.
    pub hosts: BTreeMap<SegmentKey, String>,
}

impl Stored {
    /// The record with its segments' figures, if they were read.
    pub fn in_parts(&self) -> QueryRecord {
        match &self.with_segments {
            Some(statement) => QueryRecord::Precise(Arc::clone(statement)),
            None => self.found.clone(),
        }
    }

    pub(crate) fn from_row(row: StatementRow, mut texts: RowTexts, max_characters: usize) -> Self {
        let mut sql =
            read_sql(mem::take(&mut texts.text), mem::take(&mut texts.query), row.query_id, max_characters);
        sql.cut |= row.is_text_cut;
        let is_bucket = row.histogram.as_ref().is_some_and(|json| !json.is_empty());
        Self {
            generator: generator(&row),
            slices: row.slices,
            skew: skew(&row),
            is_distributed: row.is_distributed,
            attendance: Attendance {
                expected: row.expected_hosts,
                missing: row.missing_hosts.split_whitespace().map(Into::into).collect(),
            },
            with_segments: None,
            hosts: BTreeMap::new(),
            found: if is_bucket {
                QueryRecord::Aggregated(row.key, Box::new(bucket(row, sql, texts)))
            } else {
                QueryRecord::Precise(Arc::new(statement(row, sql, texts)))
            },
        }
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

fn statement(row: StatementRow, sql: SqlText, texts: RowTexts) -> Statement {
    let mut plan = None;
    if !texts.plan_text.is_empty() {
        plan = Some(Arc::new(Plan {
            id: row.plan_id.unwrap_or_default().cast_unsigned(),
            template: texts.plan,
            text: texts.plan_text,
            analysis: Analysis::Stored(texts.analysis),
        }));
    }
    Statement {
        key: row.key,
        parent: row.parent_ccnt,
        depth: row.depth,
        owner: owner(&row),
        sql,
        server_query_id: row.server_query_id,
        status: parse_status(&row.status),
        failure: failure(&row, texts.message).map(Box::new),
        submitted: row.submitted,
        started: row.started,
        observed: row.ended,
        activity_start: None,
        quality: quality(&row),
        metrics: row.metrics.into_owned(),
        distribution: None,
        plan,
    }
}

fn bucket(row: StatementRow, sql: SqlText, texts: RowTexts) -> Bucket {
    let extremes = [row.min_ns.unwrap_or_default(), row.max_ns.unwrap_or_default()];
    let deviation = row.stddev_ns.unwrap_or_default();
    Bucket {
        start: row.submitted,
        sql,
        owner: owner(&row),
        server_query_id: row.server_query_id,
        nested: row.depth > 0,
        status: parse_status(&row.status),
        failure: failure(&row, texts.message).map(Arc::new),
        earliest: (row.key, row.ended),
        latest: row.key,
        timing: Timing::restore(row.calls, row.metrics[Metric::Elapsed], extremes, deviation),
        histogram: parse_histogram(row.histogram.as_deref().unwrap_or_default()),
        quality: quality(&row),
        generator: generator(&row),
        slices: row.slices,
        is_distributed: row.is_distributed,
        first: row.ended,
        last: row.ended,
        has_news: false,
        metrics: row.metrics.into_owned(),
    }
}

fn owner(row: &StatementRow) -> Arc<Owner> {
    Arc::new(Owner {
        user: row.user_name.to_string(),
        database: row.database_name.to_string(),
        resource_group: row.resource_group.to_string(),
    })
}

fn generator(row: &StatementRow) -> Option<Generator> {
    row.generator.as_deref().and_then(parse_generator)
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
    let mut missing = row.missing;
    // Rows from before version 2 have neither the processes' times nor marks for them.
    if row.metrics[Metric::ProcessTime] == 0 {
        missing |= MetricSet::TIMES;
    }
    Quality {
        level: parse_level(&row.collector_level),
        missing,
        sampled: row.sampled,
        partial: row.partial,
        batch: row.is_batch,
        outcome_missing: row.is_outcome_missing,
    }
}
