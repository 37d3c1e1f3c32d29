//! Finished statements and buckets that history has yet to store, or to store again.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use yagpcc_model::{Metric, MetricSet, QueryKey, SegmentWork, Timestamp};

use crate::{Coverage, QueryRecord, Span, Store, coverage::Completeness};

/// While history is stuck, the least valuable records are dropped to stay within both of these.
const MAX_ENTRIES: usize = 30_000;
const MAX_BYTES: usize = 64 << 20;

/// History counts a statement as slow from this elapsed time. Its files depend on the value.
pub const SLOW_NANOS: u64 = 100_000_000;

/// Orders records from the least valuable to the most: slow statements after all else, and otherwise
/// by the time that they stand for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Priority {
    is_slow: bool,
    elapsed_nanos: u64,
    key: QueryKey,
}

#[derive(Default)]
pub struct Journal {
    /// A bucket is under the key of its first statement.
    waiting: HashMap<QueryKey, QueryRecord>,
    by_priority: BTreeSet<Priority>,
    /// These were handed out without some host's part, and will be again when that is in.
    incomplete: HashMap<QueryKey, QueryRecord>,
    /// The size of the records in both maps.
    bytes: usize,
    pub dropped: u64,
}

/// Which hosts its figures lacked when it was stored.
#[derive(Clone, Debug, Default)]
pub struct Attendance {
    pub expected: usize,
    pub missing: Vec<String>,
}

/// How much is handed out at once. One record is handed out whatever its size.
#[derive(Clone, Copy)]
pub struct BatchLimit {
    pub records: usize,
    pub bytes: usize,
}

impl QueryRecord {
    pub fn key(&self) -> QueryKey {
        match self {
            Self::Precise(statement) => statement.key,
            Self::Aggregated(key, _) => *key,
        }
    }

    /// Whether it is a single statement that took [`SLOW_NANOS`] or longer.
    pub fn is_slow(&self) -> bool {
        matches!(self, Self::Precise(statement) if statement.metrics[Metric::Elapsed] >= SLOW_NANOS)
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Precise(statement) => {
                statement.text_bytes() + statement.segment_work().map_or(0, SegmentWork::bytes)
            }
            Self::Aggregated(_, bucket) => bucket.text_bytes(),
        }
    }

    fn priority(&self) -> Priority {
        let metrics = match self {
            Self::Precise(statement) => &statement.metrics,
            Self::Aggregated(_, bucket) => &bucket.metrics,
        };
        Priority { is_slow: self.is_slow(), elapsed_nanos: metrics[Metric::Elapsed], key: self.key() }
    }

    /// When segments worked for it, if it has any.
    fn span(&self) -> Option<Span> {
        match self {
            Self::Precise(it) => Span::of(it).map(|span| Span { last_end: Some(it.observed), ..span }),
            Self::Aggregated(_, it) => Span::of_bucket(it),
        }
    }

    /// A cursor's segments work on after its end, and the agent may not live to store the rest.
    fn marked_if_at_work(mut self) -> Self {
        if let Self::Precise(statement) = &mut self
            && statement.segment_work().is_some_and(SegmentWork::is_running)
        {
            let quality = &mut Arc::make_mut(statement).quality;
            quality.partial |= MetricSet::PER_PROCESS.without(quality.missing);
        }
        self
    }

    /// Whether no more of its work can come, given that every host has reported up to `settled`.
    fn is_settled(&self, settled: Timestamp) -> bool {
        self.span().and_then(|span| span.last_end).is_none_or(|ended| Coverage::last_work(ended) <= settled)
    }
}

impl Journal {
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    fn is_over_limit(&self) -> bool {
        self.waiting.len() + self.incomplete.len() > MAX_ENTRIES || self.bytes > MAX_BYTES
    }

    pub(super) fn remove(&mut self, key: QueryKey) -> Option<QueryRecord> {
        let old = self.waiting.remove(&key).or_else(|| self.incomplete.remove(&key))?;
        self.by_priority.remove(&old.priority());
        self.bytes -= old.bytes();
        Some(old)
    }

    /// Adds a record, in place of any with its key.
    pub(super) fn add(&mut self, found: QueryRecord) {
        self.remove(found.key());
        self.bytes += found.bytes();
        self.by_priority.insert(found.priority());
        self.waiting.insert(found.key(), found);

        if self.is_over_limit() && !self.incomplete.is_empty() {
            // These are stored, and only stay marked as incomplete.
            self.bytes -= self.incomplete.drain().map(|(_, found)| found.bytes()).sum::<usize>();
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
        for (key, found) in self.incomplete.extract_if(|_, found| found.is_settled(settled)) {
            self.by_priority.insert(found.priority());
            self.waiting.insert(key, found);
        }
    }

    fn take(
        &mut self,
        coverage: &Coverage,
        own_name: &str,
        limit: BatchLimit,
    ) -> Vec<(QueryRecord, Attendance)> {
        let now = Timestamp::now();
        let settled = coverage.settled(now);
        self.requeue_settled(settled);

        let mut taken = Vec::new();
        let mut taken_bytes = 0;
        while taken.len() < limit.records
            && taken_bytes < limit.bytes
            && let Some(most) = self.by_priority.pop_last()
            && let Some(found) = self.remove(most.key)
        {
            let hosts = found.span().map(|span| coverage.completeness_of(span, now));
            if !found.is_settled(settled) && hosts.as_ref().is_some_and(|hosts| hosts.oldest.is_some()) {
                self.bytes += found.bytes();
                self.incomplete.insert(most.key, found.clone());
            }
            let attendance = match hosts {
                Some(Completeness { hosts, missing, .. }) => Attendance {
                    expected: hosts,
                    missing: missing.into_iter().map(|host| host.unwrap_or(own_name).into()).collect(),
                },
                None => Attendance { expected: 1, missing: Vec::new() },
            };
            taken_bytes += found.bytes();
            taken.push((found.marked_if_at_work(), attendance));
        }
        taken
    }
}

impl Store {
    /// Puts the buckets that have changed in the journal.
    pub fn journal_buckets(&mut self) {
        let Some(journal) = &mut self.journal else { return };
        for buckets in [&mut self.buckets, &mut self.error_buckets] {
            buckets.take_changed(|bucket| {
                journal.add(QueryRecord::Aggregated(bucket.earliest.0, Box::new(bucket)));
            });
        }
    }

    /// Takes the most valuable of the records that wait.
    pub fn take_journal(&mut self, own_name: &str, limit: BatchLimit) -> Vec<(QueryRecord, Attendance)> {
        match &mut self.journal {
            Some(journal) => journal.take(&self.coverage, own_name, limit),
            None => Vec::new(),
        }
    }
}
