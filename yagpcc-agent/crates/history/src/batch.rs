//! What one transaction writes.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use yagpcc_model::{HostCoverage, LiveState, QueryRecord, SegmentKey, Timestamp};

use crate::{
    pending::{BatchLimit, PendingWrites},
    records,
    records::{Snapshot, TextSet},
    tables::{SessionRow, SliceRow, StatementRow},
};

#[derive(Default)]
pub struct Batch {
    /// The statements and buckets, sorted by time, which is the order of the table.
    pub finished: Vec<(QueryRecord, HostCoverage)>,
    pub snapshots: Vec<Snapshot>,
    hosts: Arc<BTreeMap<SegmentKey, String>>,
    own_hostname: String,
}

impl Batch {
    /// Takes the most valuable of the pending records.
    pub fn take_from(
        pending: &Mutex<PendingWrites>,
        live: &dyn LiveState,
        own_hostname: &str,
        limit: BatchLimit,
    ) -> Self {
        let mut finished = Vec::new();
        let mut hosts = BTreeMap::new();
        // The store's lock comes before that of `pending`, as it does when the store publishes.
        live.with_hosts(&mut |progress, segments| {
            finished = pending.lock().take(progress, own_hostname, limit);
            hosts = segments.map(|segment| (segment.key, segment.host.clone())).collect();
        });
        finished.sort_by_key(|(record, _)| records::stored_time(record));
        Self { finished, snapshots: Vec::new(), hosts: Arc::new(hosts), own_hostname: own_hostname.into() }
    }

    /// Takes the later half of its records out of it.
    pub fn split_off_half(&mut self) -> Self {
        let kept = self.len() / 2;
        let kept_finished = kept.min(self.finished.len());
        Self {
            finished: self.finished.split_off(kept_finished),
            snapshots: self.snapshots.split_off(kept - kept_finished),
            hosts: Arc::clone(&self.hosts),
            own_hostname: self.own_hostname.clone(),
        }
    }

    pub const fn len(&self) -> usize {
        self.finished.len() + self.snapshots.len()
    }

    /// The times that its rows are stored under.
    pub fn times(&self) -> impl Iterator<Item = Timestamp> {
        self.finished
            .iter()
            .map(|(record, _)| records::stored_time(record))
            .chain(self.snapshots.iter().map(|snapshot| snapshot.taken))
    }

    /// Its rows of `statements`. Rows are made as they are written, since a large cluster's
    /// would not fit in memory together.
    pub fn statement_rows<'a>(&'a self, texts: &mut TextSet<'a>) -> impl Iterator<Item = StatementRow<'a>> {
        self.finished.iter().map(|(record, coverage)| records::statement_row(record, coverage, texts))
    }

    pub fn slice_rows(&self) -> impl Iterator<Item = SliceRow<'_>> {
        let distributed = self.finished.iter().filter_map(|(record, _)| match record {
            QueryRecord::Precise(statement) if statement.distribution.is_some() => Some(statement),
            _ => None,
        });
        distributed.flat_map(|statement| {
            records::slice_rows(statement, |segment| self.hosts.get(&segment).unwrap_or(&self.own_hostname))
        })
    }

    pub fn session_rows<'a>(&'a self, texts: &mut TextSet<'a>) -> impl Iterator<Item = SessionRow<'a>> {
        self.snapshots.iter().map(|snapshot| snapshot.to_row(texts))
    }

    /// A time after all of its rows, rounded up so that a text in steady use is seldom touched.
    pub fn texts_needed_until(&self, round_to_minutes: i64) -> Timestamp {
        Timestamp::at_minute(
            (self.times().max().unwrap_or_default().minute() / round_to_minutes + 1) * round_to_minutes,
        )
    }
}
