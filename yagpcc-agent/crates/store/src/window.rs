//! The past hour of a session's totals, in steps of a minute.

use std::collections::VecDeque;

use yagpcc_model::{Merge, Metric, Metrics, PackedMetrics};

const MINUTES: i64 = 60;

#[derive(Debug, Default)]
pub struct Window {
    /// What was added in each minute that had anything, oldest first.
    closed: VecDeque<(i64, PackedMetrics)>,
    open: (i64, PackedMetrics),
    pub sum: Metrics,
}

impl Window {
    pub fn add(&mut self, minute: i64, amount: &Metrics) {
        if minute > self.open.0 {
            self.close_minute(minute);
        }
        let mut open = self.open.1.unpack();
        open.merge(amount);
        self.open.1 = open.pack();
        self.sum.merge(amount);
    }

    fn close_minute(&mut self, next: i64) {
        let open = std::mem::replace(&mut self.open, (next, PackedMetrics::default()));
        if !open.1.is_empty() {
            self.closed.push_back(open);
        }
    }

    /// Drops the minutes that ended over an hour before `minute` began.
    pub fn advance(&mut self, minute: i64) {
        if minute > self.open.0 {
            self.close_minute(minute);
        }
        let before = self.closed.len();
        self.closed.retain(|(closed, _)| *closed >= minute - MINUTES);
        if self.closed.len() < before {
            self.sum = Metrics::default();
            self.closed.iter().chain([&self.open]).for_each(|(_, amount)| self.sum.merge(&amount.unpack()));
        }
    }
}

/// What a cumulative report adds to the highest one before it. An estimate made while a statement
/// ran can be corrected downwards, which must not count as work when it rises again.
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
    (highest[Metric::UserCpu], highest[Metric::KernelCpu]) =
        (highest[Metric::Cpu].saturating_sub(now[Metric::KernelCpu]), now[Metric::KernelCpu]);
    amount
}
