//! What the store publishes, and what a subscriber may ask of it in turn.

use std::{num::NonZeroU64, sync::Arc, time::Duration};

use crate::{
    Bucket, HostProgress, Importance, LoggedStatement, Metric, Metrics, Owner, PackedSlices, QueryKey,
    RecordedWait, SegmentConfig, SessionDetails, SessionTotals, Statement, Timestamp, Transaction,
};

/// How the store keeps a statement that has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    /// By itself, with its own figures.
    Precise,
    /// As one of the many in a bucket.
    Folded,
}

/// A statement that has ended. The agent's own statements are never published.
#[derive(Clone, Copy)]
pub struct FinishedQuery<'a> {
    pub statement: &'a Arc<Statement>,
    pub retention: Retention,
}

/// The place of a finished statement among all that the store has published.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QuerySerial(pub NonZeroU64);

/// Receives what the store publishes. Every call is made under the store's lock, and so must be quick
/// and must not call the store.
pub trait StoreSubscriber: Send + Sync {
    /// The elapsed time from which this subscriber needs statements one by one. It is asked once.
    fn precise_from(&self) -> Duration {
        Duration::MAX
    }

    /// A statement has ended. This is called once for each, and so for tens of thousands a second.
    fn on_finished(&mut self, query: FinishedQuery, serial: QuerySerial);

    /// A finished statement is about to change, and [`Self::on_revised`] comes next. A subscriber lets go of its
    /// copy here, so that the change is made in place: otherwise each host's report would copy all the slices.
    fn before_revision(&mut self, _key: QueryKey, _retention: Retention) {}

    /// A finished statement has gained late work of its segments, an annotation or a mark of the audit.
    fn on_revised(&mut self, _query: FinishedQuery) {}

    /// Finished slices have been reported after their statement. This is for a subscriber that has summed it.
    fn on_late_work(&mut self, _serial: QuerySerial, _work: &PackedSlices) {}

    /// A source has let go of a running statement, which is given as it stood. The agent may be about to
    /// exit. If it does not, [`Self::on_finished`] follows under the same key.
    fn on_interrupted(&mut self, _statement: &Arc<Statement>) {}

    /// Short top-level statements have been estimated, and come to [`Self::on_finished`] neither before nor after.
    /// This is for a subscriber that sums statements itself: the bucket of [`Self::on_bucket`] includes the estimate.
    fn on_estimate(&mut self, _estimate: &Bucket) {}

    /// A bucket has changed. Buckets are published each minute, and on [`LiveState::publish_buckets`].
    fn on_bucket(&mut self, _bucket: &Bucket) {}

    /// A session of that owner has used this much more.
    fn on_usage(&mut self, _owner: &Owner, _usage: &Usage) {}

    /// A top-level statement is running. This is called for each of them just before [`Self::on_load`].
    fn on_running(&mut self, _statement: &Statement) {}

    /// The sessions have been counted, as they are every few seconds.
    fn on_load(&mut self, _load: SessionLoad) {}

    /// A wait has lasted a second, has gone on since the last call, or has ended.
    fn on_wait(&mut self, _wait: &RecordedWait) {}

    /// A statement has been chosen for a listing, or has changed since. It has come to [`Self::on_finished`] or into an
    /// estimate too, and so must not be counted.
    fn on_logged(&mut self, _statement: &LoggedStatement, _importance: Importance) {}

    /// A transaction that is worth keeping has gone on or has ended. Its statements come to [`Self::on_logged`].
    fn on_transaction(&mut self, _transaction: &Transaction) {}

    /// A session that has something in the listings has used this much in all.
    fn on_session_totals(&mut self, _totals: &SessionTotals) {}

    /// The store has applied a batch of reports, and is about to be unlocked.
    fn on_batch_end(&mut self) {}
}

/// Reads the hosts' progress, and the segments of every cluster.
pub type ReadHosts<'a> = dyn FnMut(&dyn HostProgress, &mut dyn Iterator<Item = &SegmentConfig>) + 'a;

/// What history's writer asks of the store. Each call takes the store's lock.
pub trait LiveState: Send + Sync {
    /// Has the buckets that have changed published now.
    fn publish_buckets(&self);

    /// Calls `read` with the hosts' progress and the clusters' segments. Nothing is published meanwhile,
    /// so the progress is true of whatever has been.
    fn with_hosts(&self, read: &mut ReadHosts);

    /// Returns up to `limit` of the clients' sessions that are not idle, or have done something after `since`.
    fn busy_sessions(&self, since: Timestamp, limit: usize) -> BusySessions;

    /// Notes that a backend is one of the agent's own, whose statements are not kept.
    fn claim_backend(&self, pid: i32, started: Timestamp);

    /// Whether the server of that backend is shutting down. `None` if no watched server has the backend.
    fn is_shutting_down(&self, pid: i32, started: Timestamp) -> Option<bool>;
}

/// The answer of [`LiveState::busy_sessions`].
#[derive(Default)]
pub struct BusySessions {
    pub sessions: Vec<SessionDetails>,
    /// How many more were past the limit.
    pub left_out: usize,
}

/// How many sessions were in a statement at one time.
#[derive(Clone, Copy, Debug, Default)]
pub struct SessionLoad {
    pub at: Timestamp,
    pub running: u64,
    pub waiting: u64,
}

/// Amounts of the few metrics that are counted by database and user.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage([u64; Self::METRICS.len()]);

impl Usage {
    const METRICS: [Metric; 8] = [
        Metric::Cpu,
        Metric::Rchar,
        Metric::Wchar,
        Metric::ReadBytes,
        Metric::WriteBytes,
        Metric::SpillBytes,
        Metric::SentTotalBytes,
        Metric::Retransmits,
    ];

    pub fn of(metrics: &Metrics) -> Self {
        Self(Self::METRICS.map(|metric| metrics[metric]))
    }

    pub const fn cpu(&self) -> u64 {
        self.0[0]
    }

    pub fn add(&mut self, more: &Self) {
        for (sum, amount) in self.0.iter_mut().zip(more.0) {
            *sum = sum.saturating_add(amount);
        }
    }

    /// Returns by how much each amount has risen since `earlier`.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].saturating_sub(earlier.0[index])))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Metric, u64)> + use<> {
        Self::METRICS.into_iter().zip(self.0)
    }
}
