//! Decides how a finished statement is kept, and changes it afterwards.

use std::{sync::Arc, time::Duration};

use yagpcc_model::{
    Bucket, FinishedQuery, PackedSlices, QueryKey, Retention, Statement, StatementStatus, Timestamp,
};

use super::{
    buckets::MinuteBuckets,
    repeats::{ErrorRepeats, Occurrence},
    retained::{ListSize, RetainedStatements},
};
use crate::{coverage::ClusterCoverage, sessions::LiveSession, subscribers::Subscribers};

const MAX_SLOW: ListSize = ListSize { count: 10_000, text_bytes: 12 << 20, slice_bytes: 96 << 20 };
const MAX_ERRORS: ListSize = ListSize { count: 5_000, text_bytes: 4 << 20, slice_bytes: 32 << 20 };

/// Which buckets a statement was folded into, with its number among all that were folded into those.
#[derive(Clone, Copy, Debug)]
pub enum BucketSlot {
    Success(u64),
    Error(u64),
}

pub struct RecentStatements {
    /// A statement that succeeds faster than this is folded into a bucket.
    min_precise: Duration,
    slow: RetainedStatements,
    /// Errors are kept apart from the slow statements, so that a storm of them cannot push those out.
    failed: RetainedStatements,
    /// The newest of the errors that were folded into `error_buckets`.
    folded_errors: RetainedStatements,
    repeats: ErrorRepeats,
    buckets: MinuteBuckets,
    error_buckets: MinuteBuckets,
}

impl RecentStatements {
    pub fn new(min_precise: Duration) -> Self {
        Self {
            min_precise,
            slow: RetainedStatements::new(MAX_SLOW),
            failed: RetainedStatements::new(MAX_ERRORS),
            folded_errors: RetainedStatements::new(MAX_ERRORS),
            repeats: ErrorRepeats::default(),
            buckets: MinuteBuckets::default(),
            error_buckets: MinuteBuckets::default(),
        }
    }

    pub const fn set_min_precise(&mut self, min_precise: Duration) {
        self.min_precise = min_precise;
    }

    /// Keeps a finished statement, and returns its place in a bucket if it was folded into one.
    ///
    /// A statement from before `watched_since` is never folded, since history may have it already.
    #[inline]
    pub fn add(
        &mut self,
        statement: &Arc<Statement>,
        watched_since: Timestamp,
        subscribers: &Subscribers,
        coverage: &mut ClusterCoverage,
    ) -> Option<BucketSlot> {
        // A bucket could not take back the figures that the executors' next reports replace.
        let distribution = statement.distribution.as_ref();
        let lingers = distribution.is_some_and(|segments| segments.lingers || segments.work.is_running());
        let elapsed = Duration::from_nanos(statement.nanos_per_call().unwrap_or(0));
        let is_slow = elapsed >= self.min_precise.min(subscribers.precise_from());
        let can_fold = !is_slow && !lingers && statement.submitted >= watched_since;

        let list = if statement.status == StatementStatus::Done {
            if can_fold {
                return Some(BucketSlot::Success(self.buckets.fold(statement)));
            }
            &mut self.slow
        } else {
            match self.repeats.classify(statement) {
                Occurrence::Repeat if can_fold => {
                    self.folded_errors.push(Arc::clone(statement), coverage);
                    return Some(BucketSlot::Error(self.error_buckets.fold(statement)));
                }
                Occurrence::Example if !can_fold => &mut self.slow,
                Occurrence::Example | Occurrence::Repeat => &mut self.failed,
            }
        };
        list.push(Arc::clone(statement), coverage);
        None
    }

    pub fn add_estimate(&mut self, estimate: &Bucket) {
        self.buckets.add_estimate(estimate);
    }

    /// Changes a finished statement, and publishes the result. Every later change to one goes through here.
    ///
    /// `session` is the statement's, and may have it as its latest even if no list does.
    pub fn revise(
        &mut self,
        key: QueryKey,
        retention: Retention,
        session: Option<&mut LiveSession>,
        subscribers: &mut Subscribers,
        coverage: &mut ClusterCoverage,
        change: impl FnOnce(&mut Statement),
    ) {
        let mut latest = session.and_then(|session| session.latest_slot(key));
        let list = self.lists_mut().into_iter().find(|list| list.get(key).is_some());
        if latest.is_none() && list.is_none() {
            return;
        }
        // With every other copy let go, the statement is changed in place.
        subscribers.notify(|subscriber| subscriber.before_revision(key, retention));
        let mut revised = latest.as_mut().and_then(|latest| latest.take());
        if let Some(list) = list {
            drop(revised);
            revised = list.revise(key, change, coverage);
        } else if let Some(statement) = &mut revised {
            change(Arc::make_mut(statement));
        }
        if let Some(statement) = &revised {
            subscribers.notify(|subscriber| subscriber.on_revised(FinishedQuery { statement, retention }));
        }
        if let Some(latest) = latest {
            *latest = revised;
        }
    }

    /// Adds finished slices to the bucket of their statement. Returns false if that is forgotten.
    pub fn add_late_work(&mut self, slot: BucketSlot, work: &PackedSlices) -> bool {
        match slot {
            BucketSlot::Success(number) => self.buckets.add_work(number, work),
            BucketSlot::Error(number) => self.error_buckets.add_work(number, work),
        }
    }

    /// Drops what was kept past the limits only for the sake of hosts that have now reported.
    pub fn evict(&mut self, coverage: &mut ClusterCoverage) {
        for list in self.lists_mut() {
            list.evict(coverage);
        }
    }

    /// Publishes the buckets that have changed since they last were.
    pub fn publish_buckets(&mut self, subscribers: &mut Subscribers) {
        for buckets in [&mut self.buckets, &mut self.error_buckets] {
            buckets.visit_changed(|bucket| subscribers.notify(|subscriber| subscriber.on_bucket(bucket)));
        }
    }

    const fn lists_mut(&mut self) -> [&mut RetainedStatements; 3] {
        [&mut self.slow, &mut self.failed, &mut self.folded_errors]
    }

    pub fn get(&self, key: QueryKey) -> Option<&Arc<Statement>> {
        self.slow.get(key).or_else(|| self.failed.get(key)).or_else(|| self.folded_errors.get(key))
    }

    pub fn retention_of(&self, key: QueryKey) -> Retention {
        let is_precise = self.slow.get(key).is_some() || self.failed.get(key).is_some();
        if is_precise { Retention::Precise } else { Retention::Folded }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Statement>> {
        self.slow.iter().chain(self.failed.iter()).chain(self.folded_errors.iter())
    }

    pub fn bucket_of(&self, key: QueryKey) -> Option<Bucket> {
        self.buckets.find(key).or_else(|| self.error_buckets.find(key))
    }

    /// The buckets of errors are left out, since their recent statements are listed one by one.
    pub fn costliest_buckets(&self, limit: usize, max_depth: u32) -> Vec<Bucket> {
        self.buckets.costliest(limit, max_depth)
    }
}
