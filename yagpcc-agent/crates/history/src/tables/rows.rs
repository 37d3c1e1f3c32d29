//! The columns of each table.

use std::borrow::Cow;

use yagpcc_model::{Metrics, PackedMarks, QueryKey, Timestamp};

use super::{
    columns::{ColumnType, Scalar, columns, columns_of},
    table::Table,
};
use crate::{sql::Value, tier::Tier};

pub static STATEMENTS: Table =
    Table::new("statements", &["ended", "tmid", "ssid", "ccnt"], columns_of::<StatementRow>);
pub static SLICES: Table =
    Table::new("slices", &["ended", "tmid", "ssid", "ccnt", "dbid", "pid", "slice"], columns_of::<SliceRow>);
pub static SESSIONS: Table = Table::new("sessions", &["taken", "tmid", "ssid"], columns_of::<SessionRow>);
pub static TEXTS: Table = Table::new("texts", &["id"], columns_of::<TextRow>);
pub static ROLLUPS: Table = Table::new("rollups", &["kind", "began"], columns_of::<RollupRow>);
pub static SHAPES: Table = Table::new("shapes", &["id"], columns_of::<ShapeRow>);
pub static REJECTED: Table = Table::new("rejected", &[], columns_of::<RejectedRow>);

/// The columns of `statements` that refer to `texts`.
pub const TEXT_ID_COLUMNS: [&str; 9] = [
    "text_id",
    "query_id",
    "message_id",
    "plan_id",
    "plan_text_id",
    "analysis_id",
    "plan_tree_id",
    "plan_figures_id",
    "table_reads_id",
];

/// The tables whose rows have metrics, and are ordered, partitioned and trimmed by a time.
pub static RECORD_TABLES: [&Table; 3] = [&STATEMENTS, &SLICES, &SESSIONS];

columns! {
    /// A statement or a bucket, with its total over all segments.
    ///
    /// `SQLite` decodes a row only as far as it must, so the columns that most questions need come first.
    pub struct StatementRow<'a> {
        /// When the statement ended, or the first statement of the bucket.
        ended: Timestamp,
        key: QueryKey,
        /// 0 for a top-level statement. A bucket of nested statements has 1.
        depth: u32,
        calls: u64,
        status: Cow<'a, str>,
        query_id: i64,
        text_id: Option<i64>,
        user_name: Cow<'a, str>,
        database_name: Cow<'a, str>,
        metrics: Cow<'a, Metrics>,
        resource_group: Cow<'a, str>,
        submitted: Timestamp,
        server_query_id: i64,
        generator: Option<Cow<'a, str>>,
        slices: usize,
        collector_level: Cow<'a, str>,
        marks: PackedMarks,
        is_batch: bool,
        is_outcome_missing: bool,
        is_text_cut: bool,
        is_distributed: bool,
        expected_hosts: usize,
        /// The names of the hosts that have not reported, separated by spaces.
        missing_hosts: String,
        /// A bucket's durations, as JSON. Only buckets have this column and the next three.
        histogram: Option<String>,
        min_ns: Option<u64>,
        max_ns: Option<u64>,
        stddev_ns: Option<f64>,
        started: Option<Timestamp>,
        parent_ccnt: Option<i32>,
        sqlstate: Option<Cow<'a, str>>,
        message_id: Option<i64>,
        skew: Option<f64>,
        skew_slice: Option<i32>,
        skew_segindex: Option<i32>,
        plan_id: Option<i64>,
        plan_text_id: Option<i64>,
        analysis_id: Option<i64>,
        /// When the last statement of a bucket ended. Older rows have null here, and in the columns below.
        last_ended: Option<Timestamp>,
        application: Option<Cow<'a, str>>,
        client_address: Option<Cow<'a, str>>,
        /// The role in effect, which is empty if that is the user.
        role_name: Cow<'a, str>,
        resource_queue: Cow<'a, str>,
        /// A JSON object, or empty.
        tags: Cow<'a, str>,
        /// 1 if it is one of its hour's costliest, and so outlasts the other rows.
        is_costliest: Option<bool>,
        /// The plan's nodes, their last reading, and what that says of tables, each as JSON in `texts`.
        plan_tree_id: Option<i64>,
        plan_figures_id: Option<i64>,
        table_reads_id: Option<i64>,
    }
}

columns! {
    /// One process's part in one slice of a Greenplum statement. The client's backend is slice -1, with pid 0.
    pub struct SliceRow<'a> {
        /// When the whole statement ended.
        ended: Timestamp,
        key: QueryKey,
        dbid: i32,
        pid: i32,
        slice: i32,
        segindex: i32,
        host: Cow<'a, str>,
        status: Cow<'a, str>,
        began: Timestamp,
        observed: Timestamp,
        metrics: Cow<'a, Metrics>,
    }
}

columns! {
    /// A session in a snapshot, with the session's totals.
    pub struct SessionRow<'a> {
        taken: Timestamp,
        key: QueryKey,
        pid: i32,
        user_name: Cow<'a, str>,
        database_name: Cow<'a, str>,
        application: Cow<'a, str>,
        client_address: Cow<'a, str>,
        started: Option<Timestamp>,
        state: Cow<'a, str>,
        waiting_reason: Cow<'a, str>,
        wait_event: Cow<'a, str>,
        blocked_by: Option<i32>,
        query_id: i64,
        text_id: Option<i64>,
        metrics: Cow<'a, Metrics>,
    }
}

columns! {
    /// A distinct statement text, template, plan or error message.
    pub struct TextRow<'a> {
        id: TextKey,
        /// A time after that of every row that refers to it.
        needed_until: Timestamp,
        text: Cow<'a, str>,
        /// The highest tier of the rows that refer to it.
        tier: Tier,
    }
}

columns! {
    /// A block of sums or of samples. The blob comes last, so that the rest is read without it.
    pub struct RollupRow<'a> {
        kind: Cow<'a, str>,
        began: Timestamp,
        ended: Timestamp,
        tier: i64,
        /// What it no longer tells apart, as the bits of `Losses`.
        losses: u32,
        /// How many rows or samples it sums.
        records: u64,
        bytes: usize,
        data: Cow<'a, [u8]>,
    }
}

columns! {
    /// The template of a shape or of a plan that a row of `rollups` refers to.
    pub struct ShapeRow {
        id: TextKey,
        needed_until: Timestamp,
        /// The highest tier of the blocks that refer to it.
        tier: i64,
        bytes: usize,
        text: String,
    }
}

columns! {
    /// A record that the database refused.
    pub struct RejectedRow {
        rejected_at: Timestamp,
        table_name: String,
        key: QueryKey,
        reason: String,
        content: String,
    }
}

columns! {
    /// The texts that a row refers to, as a query joins them to it. Each field's id is in the column that has
    /// the field's name and `_id`.
    #[derive(Default)]
    pub struct RowTexts {
        text: String,
        /// The statement's template.
        query: String,
        message: String,
        /// The plan's template.
        plan: String,
        plan_text: String,
        analysis: String,
    }
}

/// The primary key of `texts`.
#[derive(Default)]
pub struct TextKey(pub i64);

impl From<TextKey> for Value<'_> {
    fn from(key: TextKey) -> Self {
        key.0.into()
    }
}

impl Scalar<'_> for TextKey {
    const TYPE: ColumnType = ColumnType::PrimaryKey;

    fn from_value(value: Value) -> Option<Self> {
        i64::from_value(value).map(Self)
    }
}

impl From<Tier> for Value<'_> {
    fn from(tier: Tier) -> Self {
        tier.number().into()
    }
}

impl Scalar<'_> for Tier {
    const TYPE: ColumnType = ColumnType::Tier;

    fn from_value(value: Value) -> Option<Self> {
        i64::from_value(value).map(Self::from_number)
    }
}
