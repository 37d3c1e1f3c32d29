//! What a live session has used, by itself and with its executors.

use std::time::Duration;

use yagpcc_model::{Metric, Metrics, Quality, SessionUsage, Timestamp, Usage};

use super::{session::LiveSession, window::increase};
use crate::subscribers::Subscribers;

/// A session first heard of later than this after its start was there before we watched.
const FRESH_SESSION: Duration = Duration::from_secs(10);
const HOUR_NANOS: u64 = 3_600_000_000_000;

/// The two parts of the totals of a session that has executors.
#[derive(Debug, Default)]
pub struct TotalParts {
    own: Metrics,
    segments: Metrics,
    quality: Quality,
}

impl TotalParts {
    fn sum(&self) -> Metrics {
        let mut sum = self.own.clone();
        sum.merge(&self.segments);
        sum
    }
}

impl LiveSession {
    pub(crate) fn apply_usage(&mut self, usage: &SessionUsage) {
        let mut happened = usage.observed;
        if self.observed == Timestamp(0)
            && let Some(started) =
                self.login.started.filter(|&started| usage.observed.since(started) > FRESH_SESSION)
        {
            // Nobody knows when this work was done, so it leaves the last hour as early as it may.
            happened = started;
            self.skip_usage(&Usage::of(&usage.metrics));
            self.counted_cpu = usage.metrics[Metric::Cpu];
            self.last_hour_partial_until = usage.observed.plus_nanos(HOUR_NANOS);
        }
        self.quality = usage.quality;
        self.trail.set_level(usage.quality.level);
        if usage.lost_records != self.lost_records {
            self.trail.mark_gap();
        }
        self.lost_records = usage.lost_records;
        let amount = if let Some(parts) = &mut self.parts {
            parts.own.clone_from(&usage.metrics);
            self.quality.add_segments(&parts.quality);
            increase(&mut self.total, &parts.sum())
        } else {
            increase(&mut self.total, &usage.metrics)
        };
        self.last_hour.add(happened.minute(), &amount);
        self.last_hour.advance(usage.observed.minute());
        self.observed = usage.observed;
        self.set_in_transaction(usage.in_transaction);
    }

    /// Returns the CPU time in `usage` that no earlier call has returned. It must follow [`Self::apply_usage`].
    pub(crate) fn take_backend_cpu(&mut self, usage: &SessionUsage) -> u64 {
        let more = usage.metrics[Metric::Cpu].saturating_sub(self.counted_cpu);
        self.counted_cpu += more;
        if self.is_own() { 0 } else { more }
    }

    /// Adds more work of its executors to its totals.
    pub(crate) fn add_segments(&mut self, amount: &Metrics, quality: Quality, now: Timestamp) {
        let parts = self
            .parts
            .get_or_insert_with(|| Box::new(TotalParts { own: self.total.clone(), ..TotalParts::default() }));
        parts.segments.merge(amount);
        parts.quality = quality;
        self.quality.add_segments(&quality);
        self.last_hour.add(now.minute(), &increase(&mut self.total, &parts.sum()));
    }

    /// Leaves work from before the agent began out of what is published.
    pub(crate) fn skip_usage(&mut self, usage: &Usage) {
        self.published.add(usage);
    }

    /// Publishes what the session has used since the last call.
    pub(crate) fn publish_usage(&mut self, subscribers: &mut Subscribers) {
        if self.total[Metric::Cpu] <= self.published.cpu() || self.is_own() {
            return;
        }
        let total = Usage::of(&self.total);
        let more = total.since(&self.published);
        subscribers.notify(|subscriber| subscriber.on_usage(&self.login.owner, &more));
        self.published = total;
    }

    pub(crate) fn advance(&mut self, now: Timestamp) {
        self.last_hour.advance(now.minute());
    }

    pub const fn last_hour(&self) -> &Metrics {
        self.last_hour.sum()
    }
}
