//! The finished statements and buckets that history has yet to store, or to store again.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use parking_lot::Mutex;
use yagpcc_model::{
    Bucket, FinishedQuery, HostCoverage, HostProgress, Metric, MetricSet, QueryKey, QueryRecord, QuerySerial,
    Retention, SegmentWork, Statement, StoreSubscriber, Timestamp, WorkSpan,
};

/// While history is stuck, the least valuable records are dropped to stay within both of these.
const MAX_RECORDS: usize = 30_000;
const MAX_BYTES: usize = 64 << 20;

/// How much is taken at once. One record is taken whatever its size.
#[derive(Clone, Copy)]
pub struct BatchLimit {
    pub records: usize,
    pub bytes: usize,
}

/// Orders records from the least valuable to the most: slow statements after all else, and otherwise
/// by the time that they stand for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Priority {
    is_slow: bool,
    elapsed_nanos: u64,
    key: QueryKey,
}

impl Priority {
    fn of(record: &QueryRecord) -> Self {
        let metrics = match record {
            QueryRecord::Precise(statement) => &statement.metrics,
            QueryRecord::Aggregated(_, bucket) => &bucket.metrics,
        };
        Self { is_slow: record.is_slow(), elapsed_nanos: metrics[Metric::Elapsed], key: record.key() }
    }
}

fn bytes_of(record: &QueryRecord) -> usize {
    match record {
        QueryRecord::Precise(statement) => statement.text_bytes() + statement.slice_bytes(),
        QueryRecord::Aggregated(_, bucket) => bucket.text_bytes(),
    }
}

/// When segments worked for a record. A cursor counts as over at its end, and [`mark_if_at_work`] tells the rest.
fn span_of(record: &QueryRecord) -> Option<WorkSpan> {
    let mut span = record.work_span()?;
    span.last_end = span.last_end.or(Some(span.first_end));
    Some(span)
}

/// Whether no more of a record's work can come, given that every host has reported up to `settled`.
fn is_settled(record: &QueryRecord, settled: Timestamp) -> bool {
    span_of(record).and_then(|span| span.last_end).is_none_or(|ended| WorkSpan::last_work(ended) <= settled)
}

/// Marks a cursor whose segments work on after its end, since the agent may not live to store the rest.
fn mark_if_at_work(record: &mut QueryRecord) {
    if let QueryRecord::Precise(statement) = record
        && statement.segment_work().is_some_and(SegmentWork::is_running)
    {
        let quality = &mut Arc::make_mut(statement).quality;
        quality.partial |= MetricSet::PER_PROCESS.without(quality.missing);
    }
}

/// The records that the store has published, and that the writer has not taken.
#[derive(Default)]
pub struct PendingWrites {
    /// A bucket is under the key of its first statement.
    waiting: HashMap<QueryKey, QueryRecord>,
    by_priority: BTreeSet<Priority>,
    /// These were taken without some host's part, and wait again once that host has reported.
    incomplete: HashMap<QueryKey, QueryRecord>,
    /// The size of the records in both maps.
    bytes: usize,
    dropped: u64,
    /// Whether history has given up, and so takes no more.
    is_closed: bool,
}

impl PendingWrites {
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// How many records have been lost because too many waited.
    pub const fn dropped(&self) -> u64 {
        self.dropped
    }

    /// Drops every record, and all that come later.
    pub fn close(&mut self) {
        *self = Self { is_closed: true, ..Self::default() };
    }

    fn is_over_limit(&self) -> bool {
        self.waiting.len() + self.incomplete.len() > MAX_RECORDS || self.bytes > MAX_BYTES
    }

    fn remove(&mut self, key: QueryKey) -> Option<QueryRecord> {
        let record = self.waiting.remove(&key).or_else(|| self.incomplete.remove(&key))?;
        self.by_priority.remove(&Priority::of(&record));
        self.bytes -= bytes_of(&record);
        Some(record)
    }

    /// Adds a record, in place of any with its key.
    fn add(&mut self, record: QueryRecord) {
        if self.is_closed {
            return;
        }
        self.remove(record.key());
        self.bytes += bytes_of(&record);
        self.by_priority.insert(Priority::of(&record));
        self.waiting.insert(record.key(), record);

        if self.is_over_limit() && !self.incomplete.is_empty() {
            // These are stored, and only stay marked as incomplete.
            self.bytes -= self.incomplete.drain().map(|(_, record)| bytes_of(&record)).sum::<usize>();
        }
        while self.is_over_limit()
            && let Some(least) = self.by_priority.pop_first()
        {
            self.remove(least.key);
            self.dropped += 1;
        }
    }

    /// Makes the incomplete records whose hosts have all reported wait again.
    fn requeue_settled(&mut self, settled: Timestamp) {
        for (key, record) in self.incomplete.extract_if(|_, record| is_settled(record, settled)) {
            self.by_priority.insert(Priority::of(&record));
            self.waiting.insert(key, record);
        }
    }

    /// Takes the most valuable records, each with the hosts that it has so far.
    pub fn take(
        &mut self,
        hosts: &dyn HostProgress,
        own_hostname: &str,
        limit: BatchLimit,
    ) -> Vec<(QueryRecord, HostCoverage)> {
        let now = Timestamp::now();
        let settled = hosts.settled(now);
        self.requeue_settled(settled);

        let mut taken = Vec::new();
        let mut taken_bytes = 0;
        while taken.len() < limit.records
            && taken_bytes < limit.bytes
            && let Some(most) = self.by_priority.pop_last()
            && let Some(mut record) = self.remove(most.key)
        {
            let coverage =
                span_of(&record).map(|span| hosts.coverage_of(span, own_hostname, now)).unwrap_or_default();
            if coverage.reported_through.is_some() && !is_settled(&record, settled) {
                self.bytes += bytes_of(&record);
                self.incomplete.insert(most.key, record.clone());
            }
            taken_bytes += bytes_of(&record);
            mark_if_at_work(&mut record);
            taken.push((record, coverage));
        }
        taken
    }
}

/// Puts what the store publishes among the pending writes. A folded statement is stored as part of its
/// bucket, and so takes no lock here.
pub struct HistorySubscriber(pub Arc<Mutex<PendingWrites>>);

impl HistorySubscriber {
    fn add_if_precise(&self, query: FinishedQuery) {
        if query.retention == Retention::Precise {
            self.0.lock().add(QueryRecord::Precise(Arc::clone(query.statement)));
        }
    }
}

impl StoreSubscriber for HistorySubscriber {
    fn on_finished(&mut self, query: FinishedQuery, _: QuerySerial) {
        self.add_if_precise(query);
    }

    fn before_revision(&mut self, key: QueryKey, retention: Retention) {
        if retention == Retention::Precise {
            self.0.lock().remove(key);
        }
    }

    fn on_revised(&mut self, query: FinishedQuery) {
        self.add_if_precise(query);
    }

    fn on_interrupted(&mut self, statement: &Arc<Statement>) {
        // If this agent or another sees the end, that replaces this record.
        self.0.lock().add(QueryRecord::Precise(Arc::clone(statement)));
    }

    fn on_bucket(&mut self, bucket: &Bucket) {
        self.0.lock().add(QueryRecord::Aggregated(bucket.first_key, Box::new(bucket.clone())));
    }
}
