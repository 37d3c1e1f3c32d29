//! The past hour of a session's totals, in steps of a minute.

use std::collections::VecDeque;

use yagpcc_model::{Merge, Metric, Metrics, PackedMetrics};

const MINUTES: i64 = 60;

/// What a session has used in one minute.
#[derive(Debug, Default)]
struct MinuteUsage {
    minute: i64,
    amount: PackedMetrics,
}

#[derive(Debug, Default)]
pub struct LastHour {
    /// The past minutes in which anything was used, oldest first.
    closed: VecDeque<MinuteUsage>,
    open: MinuteUsage,
    sum: Metrics,
}

impl LastHour {
    pub const fn sum(&self) -> &Metrics {
        &self.sum
    }

    pub fn add(&mut self, minute: i64, amount: &Metrics) {
        self.open_minute(minute);
        let mut open = self.open.amount.unpack();
        open.merge(amount);
        self.open.amount = open.pack();
        self.sum.merge(amount);
    }

    /// Closes the open minute if `minute` is a later one.
    fn open_minute(&mut self, minute: i64) {
        if minute <= self.open.minute {
            return;
        }
        let closed = std::mem::replace(&mut self.open, MinuteUsage { minute, ..MinuteUsage::default() });
        if !closed.amount.is_empty() {
            self.closed.push_back(closed);
        }
    }

    /// Drops the minutes that ended over an hour before `minute` began.
    pub fn advance(&mut self, minute: i64) {
        self.open_minute(minute);
        let count_before = self.closed.len();
        self.closed.retain(|closed| closed.minute >= minute - MINUTES);
        if self.closed.len() < count_before {
            // A maximum cannot be subtracted, so the sum is made afresh.
            self.sum = Metrics::default();
            for usage in self.closed.iter().chain([&self.open]) {
                self.sum.merge(&usage.amount.unpack());
            }
        }
    }
}

/// Returns what a cumulative report adds to the highest one before it, and raises that. An estimate made
/// while a statement ran can be corrected downwards, which must not count as work when it rises again.
pub fn increase(highest: &mut Metrics, now: &Metrics) -> Metrics {
    let mut amount = now.clone();
    for &metric in Metric::ALL {
        if metric.merge() == Merge::Sum {
            amount[metric] = now[metric].saturating_sub(highest[metric]);
        }
        highest[metric] = highest[metric].max(now[metric]);
    }
    // The split between user and kernel time is redone with each report, and moves both ways.
    amount[Metric::KernelCpu] = amount[Metric::KernelCpu].min(amount[Metric::Cpu]);
    amount[Metric::UserCpu] = amount[Metric::Cpu] - amount[Metric::KernelCpu];
    highest[Metric::UserCpu] = highest[Metric::Cpu].saturating_sub(now[Metric::KernelCpu]);
    highest[Metric::KernelCpu] = now[Metric::KernelCpu];
    amount
}
