//! Makes a row of `statements` from a statement or a bucket.

use std::borrow::Cow;

use yagpcc_model::{
    Bucket, HostCoverage, PackedMarks, QueryKey, QueryRecord, SegmentWork, Statement, Timestamp,
};

use super::{
    names::{generator_name, status_name},
    plan_reading,
    texts::TextSet,
};
use crate::{labels::tags_to_json, tables::StatementRow, tier::Tier};

/// The time that a record is stored under: when it ended, or when the first statement of its bucket did.
pub fn stored_time(record: &QueryRecord) -> Timestamp {
    match record {
        QueryRecord::Precise(statement) => statement.observed,
        QueryRecord::Aggregated(_, bucket) => bucket.first_end,
    }
}

/// Makes a record's row, and adds the texts that it refers to.
pub fn statement_row<'a>(
    record: &'a QueryRecord,
    hosts: &HostCoverage,
    texts: &mut TextSet<'a>,
) -> StatementRow<'a> {
    let tier = Tier::of(record);
    match record {
        QueryRecord::Precise(statement) => precise_row(statement, hosts, texts, tier),
        QueryRecord::Aggregated(_, bucket) => bucket_row(record.key(), bucket, hosts, texts, tier),
    }
}

fn precise_row<'a>(
    statement: &'a Statement,
    hosts: &HostCoverage,
    texts: &mut TextSet<'a>,
    tier: Tier,
) -> StatementRow<'a> {
    let sql_ids = texts.add_sql(&statement.sql, tier);
    let failure = statement.failure.as_deref();
    let message_id = failure.and_then(|failure| texts.add(failure.message.as_str(), tier));
    let plan_ids = texts.add_plan(statement, tier);
    let reading_ids = plan_reading::add(statement, texts, tier).unwrap_or_default();
    let skew = statement.segment_work().and_then(SegmentWork::skew);
    StatementRow {
        ended: statement.observed,
        key: statement.key,
        depth: statement.depth,
        calls: statement.calls,
        status: status_name(statement.status).into(),
        query_id: sql_ids.query_id,
        text_id: sql_ids.text_id,
        user_name: Cow::from(&statement.owner.user),
        database_name: Cow::from(&statement.owner.database),
        metrics: statement.total(),
        resource_group: Cow::from(&statement.owner.resource_group),
        submitted: statement.submitted,
        server_query_id: statement.server_query_id,
        generator: statement.generator().and_then(generator_name).map(Cow::from),
        slices: statement.slice_count(),
        collector_level: statement.quality.level.name().into(),
        marks: PackedMarks::of(&statement.quality),
        is_batch: statement.quality.batch,
        is_outcome_missing: statement.quality.outcome_missing,
        is_text_cut: statement.sql.cut,
        is_distributed: statement.distribution.is_some(),
        expected_hosts: hosts.expected,
        missing_hosts: hosts.missing.join(" "),
        histogram: None,
        min_ns: None,
        max_ns: None,
        stddev_ns: None,
        started: statement.started,
        parent_ccnt: statement.parent,
        sqlstate: failure.map(|failure| Cow::from(&failure.sqlstate)),
        message_id,
        skew: skew.map(|skew| skew.ratio),
        skew_slice: skew.map(|skew| skew.slice),
        skew_segindex: skew.map(|skew| skew.busiest),
        plan_id: plan_ids.template,
        plan_text_id: plan_ids.text,
        analysis_id: plan_ids.analysis,
        last_ended: None,
        application: Some(Cow::from(&statement.owner.application)),
        client_address: Some(Cow::from(&statement.owner.client_address)),
        role_name: Cow::from(&statement.owner.role),
        resource_queue: Cow::from(&statement.owner.resource_queue),
        tags: tags_to_json(&statement.sql.tags).into(),
        is_costliest: None,
        plan_tree_id: reading_ids.tree,
        plan_figures_id: reading_ids.figures,
        table_reads_id: reading_ids.tables,
    }
}

fn bucket_row<'a>(
    key: QueryKey,
    bucket: &'a Bucket,
    hosts: &HostCoverage,
    texts: &mut TextSet<'a>,
    tier: Tier,
) -> StatementRow<'a> {
    let sql_ids = texts.add_bucket_sql(&bucket.sql, tier);
    let failure = bucket.failure.as_deref();
    let message_id = failure.and_then(|failure| texts.add(failure.message.as_str(), tier));
    StatementRow {
        ended: bucket.first_end,
        key,
        depth: bucket.nested.into(),
        calls: bucket.timing.calls,
        status: status_name(bucket.status).into(),
        query_id: sql_ids.query_id,
        text_id: sql_ids.text_id,
        user_name: Cow::from(&bucket.owner.user),
        database_name: Cow::from(&bucket.owner.database),
        metrics: Cow::Borrowed(&bucket.metrics),
        resource_group: Cow::from(&bucket.owner.resource_group),
        submitted: bucket.began,
        server_query_id: bucket.server_query_id,
        generator: bucket.generator.and_then(generator_name).map(Cow::from),
        slices: bucket.slices,
        collector_level: bucket.quality.level.name().into(),
        marks: PackedMarks::of(&bucket.quality),
        is_batch: bucket.quality.batch,
        is_outcome_missing: bucket.quality.outcome_missing,
        is_text_cut: bucket.sql.cut,
        is_distributed: bucket.is_distributed,
        expected_hosts: hosts.expected,
        missing_hosts: hosts.missing.join(" "),
        histogram: Some(serde_json::to_string(bucket.histogram.bins()).unwrap_or_default()),
        min_ns: Some(bucket.timing.min),
        max_ns: Some(bucket.timing.max),
        stddev_ns: Some(bucket.timing.standard_deviation()),
        started: None,
        parent_ccnt: None,
        sqlstate: failure.map(|failure| Cow::from(&failure.sqlstate)),
        message_id,
        skew: None,
        skew_slice: None,
        skew_segindex: None,
        plan_id: None,
        plan_text_id: None,
        analysis_id: None,
        last_ended: Some(bucket.ended),
        application: Some(Cow::from(&bucket.owner.application)),
        client_address: Some(Cow::from(&bucket.owner.client_address)),
        role_name: Cow::from(&bucket.owner.role),
        resource_queue: Cow::from(&bucket.owner.resource_queue),
        tags: tags_to_json(&bucket.sql.tags.for_sums()).into(),
        is_costliest: None,
        plan_tree_id: None,
        plan_figures_id: None,
        table_reads_id: None,
    }
}
