//! The calls of a shape that have run in batches.
//!
//! What the batches have used is known from their spans, and so is the rise of the change count. Their calls are
//! that rise, divided by the rise for one call.

use yagpcc_model::{Metric, Metrics};

use super::profile::{Amounts, Mean, SCALED, add_amounts};

/// The rise for one call is known once this many calls have shown it.
const MIN_CALLS_SEEN: f64 = 16.0;
/// The past keeps this share of its weight at each flush that has news of batches.
const KEPT: f64 = 0.5;

/// What some spans have done together.
#[derive(Clone, Debug)]
struct Spans {
    used: Amounts,
    changes: f64,
}

impl Default for Spans {
    fn default() -> Self {
        Self { used: [0.0; Metric::COUNT], changes: 0.0 }
    }
}

impl Spans {
    fn add(&mut self, other: &Self, factor: f64) {
        add_amounts(&mut self.used, &other.used.map(|amount| amount * factor));
        self.changes += other.changes * factor;
    }
}

/// The figures of a shape's batches in one period.
pub struct BatchEstimate {
    pub used: Amounts,
    pub calls: f64,
    pub rows: Option<f64>,
    pub elapsed: f64,
}

#[derive(Debug, Default)]
pub struct BatchEvidence {
    /// The spans since the last flush, and the earlier ones, which fade.
    new: Spans,
    past: Spans,
    /// The rows of a call in the spans since the last flush. Those cover the whole batch, whose rows can differ from one
    /// end to the other.
    new_rows: Mean,
    /// The rise of the change count whose cost has been reported before its calls were known.
    uncounted_changes: f64,
    /// The means for one call.
    changes: Mean,
    rows: Mean,
    elapsed: Mean,
    calls_seen: f64,
}

impl BatchEvidence {
    pub fn add_span(&mut self, used: &Metrics, changes: u64, rows_each: Option<f64>) {
        if let Some(rows_each) = rows_each {
            self.new_rows.add(rows_each * changes as f64, changes as f64);
        }
        for metric in SCALED.iter() {
            self.new.used[metric as usize] += used[metric] as f64;
        }
        self.new.changes += changes as f64;
    }

    pub fn add_calls(&mut self, calls: u64, rows: Option<u64>, changes: u64, elapsed: u64) {
        let calls = calls as f64;
        self.calls_seen += calls;
        self.changes.add(changes as f64, calls);
        self.elapsed.add(elapsed as f64, calls);
        if let Some(rows) = rows {
            self.rows.add(rows as f64, calls);
        }
    }

    /// Adds CPU time that ticks have found outside any span, as at a batch's start. It is taken to be like the spans.
    pub fn add_cpu(&mut self, nanos: f64) {
        let mut like = self.past.clone();
        like.add(&self.new, 1.0);
        self.new.add(&like, nanos / like.used[Metric::Cpu as usize].max(1.0));
    }

    /// The rise of the change count since the last flush.
    pub const fn changes(&self) -> f64 {
        self.new.changes
    }

    /// The mean rows of a call.
    pub fn rows(&self) -> Option<f64> {
        self.rows.get()
    }

    fn changes_per_call(&self) -> Option<f64> {
        self.changes.get().filter(|&each| self.calls_seen >= MIN_CALLS_SEEN && each > 0.0)
    }

    /// Whether a batch has run since the last flush, and it is not known yet how many calls that was.
    pub fn awaits_calls(&self) -> bool {
        self.new.changes > 0.0 && self.changes_per_call().is_none()
    }

    /// Ends the period, and returns its figures.
    pub fn estimate(&mut self) -> BatchEstimate {
        let new = std::mem::take(&mut self.new);
        self.uncounted_changes += new.changes;
        let calls = match self.changes_per_call() {
            Some(each) => std::mem::take(&mut self.uncounted_changes) / each,
            None => 0.0,
        };
        if new.changes > 0.0 {
            let past = std::mem::replace(&mut self.past, new.clone());
            self.past.add(&past, KEPT);
        }
        // Spans take in the pauses between batches, and the calls that were counted tend to be the slower ones.
        let per_change = self.past.used[Metric::ProcessTime as usize] / self.past.changes.max(1.0);
        let by_spans = per_change * self.changes.get().unwrap_or(0.0);
        let rows_each = std::mem::take(&mut self.new_rows).get().or(self.rows.get());
        let estimate = BatchEstimate {
            used: new.used,
            calls,
            rows: self.changes_per_call().and(rows_each).map(|rows| rows * calls),
            elapsed: self.elapsed.get().unwrap_or(0.0).min(by_spans) * calls,
        };
        if new.changes > 0.0 {
            for mean in [&mut self.changes, &mut self.rows, &mut self.elapsed] {
                mean.scale(KEPT);
            }
        }
        estimate
    }
}
