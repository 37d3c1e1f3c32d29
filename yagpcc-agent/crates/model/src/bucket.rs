//! The sum of many short statements that are alike.

use std::sync::Arc;

use crate::{
    Failure, Generator, Histogram, Metric, Metrics, Owner, PackedSlices, Quality, QueryKey, Statement,
    StatementStatus, Timestamp, Timing, WorkSpan, sql::SqlText,
};

/// The text of a bucket that takes statements of any shape, once there is no room for more shapes.
pub const OVERFLOW_TEXT: &str = "Other queries";

/// The short statements of one period, shape, owner, set of tags and outcome. `M` is the form of its figures.
#[derive(Clone, Debug)]
pub struct Bucket<M = Metrics> {
    /// The start of its period.
    pub start: Timestamp,
    /// The text of its first statement, with the tags that all its statements are summed by.
    pub sql: SqlText,
    pub owner: Arc<Owner>,
    pub server_query_id: i64,
    pub nested: bool,
    pub status: StatementStatus,
    /// The error of its first statement. The others have the same SQLSTATE.
    pub failure: Option<Arc<Failure>>,
    /// The key of its first statement. History stores the bucket under this key and `first_end`.
    pub first_key: QueryKey,
    /// When its first statement ended.
    pub first_end: Timestamp,
    pub latest_key: QueryKey,
    pub timing: Timing,
    pub histogram: Histogram,
    pub quality: Quality,
    pub generator: Option<Generator>,
    /// The most slices that any of its statements had.
    pub slices: usize,
    pub is_distributed: bool,
    /// The earliest start of a statement. An estimate knows only of those that were seen.
    pub began: Timestamp,
    /// The latest end of a statement.
    pub ended: Timestamp,
    pub metrics: M,
}

impl Bucket {
    /// Makes an empty bucket for statements like `first`.
    pub fn like(first: &Statement, start: Timestamp) -> Self {
        Self {
            start,
            sql: first.sql.clone(),
            owner: Arc::clone(&first.owner),
            server_query_id: first.server_query_id,
            nested: first.depth > 0,
            status: first.status,
            failure: first.failure.clone().map(Arc::from),
            first_key: first.key,
            first_end: first.observed,
            latest_key: first.key,
            timing: Timing::default(),
            histogram: Histogram::default(),
            quality: first.quality,
            generator: first.generator(),
            slices: 1,
            is_distributed: first.distribution.is_some(),
            began: first.submitted,
            ended: first.observed,
            metrics: Metrics::default(),
        }
    }

    /// Makes this a bucket for statements of any shape, which keeps its owner, its status and its figures.
    #[must_use]
    pub fn into_overflow(self) -> Self {
        let sql = SqlText { text: OVERFLOW_TEXT.into(), ..SqlText::default() };
        Self { sql, server_query_id: 0, failure: None, ..self }
    }

    /// This bucket as it is shown under the key of one of its statements. Its text is the first one's, so any other
    /// has the template.
    #[must_use]
    pub fn shown_under(mut self, key: QueryKey) -> Self {
        if key != self.first_key && self.sql.shape.id != 0 {
            self.sql.text = Arc::from(&*self.sql.shape.template);
        }
        self
    }

    #[must_use]
    pub fn shown_under_latest(self) -> Self {
        let key = self.latest_key;
        self.shown_under(key)
    }

    /// Makes an empty bucket for statements like those of this one.
    #[must_use]
    pub fn emptied(&self, start: Timestamp) -> Self {
        let empty = self.with_metrics(Metrics::default());
        Self { start, timing: Timing::default(), histogram: Histogram::default(), ..empty }
    }

    #[inline]
    pub fn add(&mut self, statement: &Statement) {
        let metrics = statement.total();
        self.latest_key = statement.key;
        if let Some(nanos) = statement.nanos_per_call() {
            self.histogram.add(nanos, statement.calls);
        }
        self.timing.add_calls(statement.calls, metrics[Metric::Elapsed]);
        self.metrics.merge(&metrics);
        self.quality.merge(&statement.quality);
        self.began = self.began.min(statement.submitted);
        self.ended = self.ended.max(statement.observed);
        if self.is_distributed {
            self.slices = self.slices.max(statement.slice_count());
            self.generator = self.generator.or(statement.generator());
        }
    }

    /// Adds the statements of a bucket that is alike.
    pub fn merge(&mut self, other: &Self) {
        self.latest_key = other.latest_key;
        self.histogram.merge(&other.histogram);
        self.timing.merge(&other.timing);
        self.metrics.merge(&other.metrics);
        self.quality.merge(&other.quality);
        self.began = self.began.min(other.began);
        self.ended = self.ended.max(other.ended);
        self.slices = self.slices.max(other.slices);
        self.generator = self.generator.or(other.generator);
        self.is_distributed |= other.is_distributed;
    }

    /// Adds finished slices that were reported after their statement had been added.
    pub fn add_work(&mut self, work: &PackedSlices) {
        self.metrics.merge(&work.total);
        self.slices = self.slices.max(1 + work.slices.len());
        if let Some(quality) = &work.quality {
            self.quality.add_segments(quality);
        }
    }
}

impl<M> Bucket<M> {
    /// The memory that its texts and its error take.
    pub fn text_bytes(&self) -> usize {
        self.sql.bytes() + self.failure.as_ref().map_or(0, |failure| failure.message.len())
    }

    /// When segments may have worked for its statements. `None` on PostgreSQL.
    pub const fn work_span(&self) -> Option<WorkSpan> {
        if !self.is_distributed {
            return None;
        }
        Some(WorkSpan { began: self.began, first_end: self.began, last_end: Some(self.ended) })
    }

    /// Copies the bucket, with its figures in another form.
    pub fn with_metrics<N>(&self, metrics: N) -> Bucket<N> {
        Bucket {
            start: self.start,
            sql: self.sql.clone(),
            owner: Arc::clone(&self.owner),
            server_query_id: self.server_query_id,
            nested: self.nested,
            status: self.status,
            failure: self.failure.clone(),
            first_key: self.first_key,
            first_end: self.first_end,
            latest_key: self.latest_key,
            timing: self.timing,
            histogram: self.histogram.clone(),
            quality: self.quality,
            generator: self.generator,
            slices: self.slices,
            is_distributed: self.is_distributed,
            began: self.began,
            ended: self.ended,
            metrics,
        }
    }
}
