//! A statement's text and cost in little memory, for the lists that hold many statements.

use std::sync::Arc;

use crate::{Metric, MetricSet, Metrics, Quality, Statement, sql::SqlText};

/// A statement's text as it is served, without its middle if it is long.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BriefSql {
    pub text: Arc<str>,
    pub query_id: u64,
    /// Whether some of the statement is not in the text.
    pub is_cut: bool,
}

impl BriefSql {
    const MAX_BYTES: usize = 2048;

    #[inline]
    pub fn of(sql: &SqlText) -> Self {
        let whole = Self { text: Arc::clone(&sql.text), query_id: sql.shape.id, is_cut: sql.cut };
        if sql.text.len() > Self::MAX_BYTES { whole.shortened(Self::MAX_BYTES) } else { whole }
    }

    /// Cuts it to about this length. The end is kept, since a long `SELECT` has its tables and its `FOR UPDATE` there.
    #[must_use]
    pub fn shortened(&self, max_bytes: usize) -> Self {
        let text = &*self.text;
        if text.len() <= max_bytes {
            return self.clone();
        }
        let head = &text[..text.floor_char_boundary(max_bytes / 2)];
        let tail = &text[text.ceil_char_boundary(text.len() - max_bytes / 2)..];
        Self { text: [head, " /* ... */ ", tail].concat().into(), query_id: self.query_id, is_cut: true }
    }
}

/// The figures of the metrics that have short names, with their marks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// In the order of [`Self::METRICS`].
    pub figures: [u64; Self::METRICS.len()],
    /// The marks of other metrics mean nothing here.
    pub quality: Quality,
}

impl Cost {
    pub const METRICS: [Metric; 6] =
        [Metric::Elapsed, Metric::Cpu, Metric::Rchar, Metric::Wchar, Metric::SpillBytes, Metric::Rows];
    pub const ALL: MetricSet = MetricSet::of(&Self::METRICS);

    #[inline]
    pub fn new(metrics: &Metrics, quality: Quality) -> Self {
        Self { figures: Self::METRICS.map(|metric| metrics[metric]), quality }
    }

    /// The cost of a statement with all the work of its segments.
    pub fn of(statement: &Statement) -> Self {
        Self::new(&statement.total(), statement.quality)
    }

    /// Like [`Self::of`], but without the slices that still run, which are reported again when they end.
    #[inline]
    pub fn of_finished_work(statement: &Statement) -> Self {
        let Some(work) = statement.segment_work() else {
            return Self::new(&statement.metrics, statement.quality);
        };
        let mut cost = Self::of(statement);
        for (_, running) in work.running() {
            cost.change_segments(&running.total, u64::saturating_sub);
        }
        cost
    }

    pub const fn elapsed_nanos(&self) -> u64 {
        self.figures[0]
    }

    #[inline]
    pub fn add(&mut self, other: &Self) {
        for (sum, figure) in self.figures.iter_mut().zip(other.figures) {
            *sum = sum.saturating_add(figure);
        }
        self.quality.merge(&other.quality);
    }

    /// Raises each figure that is marked partial to the sum of some of its parts, if that is more.
    pub fn raise_partial_to<'a>(&mut self, parts: impl Iterator<Item = &'a Self>) {
        let mut sum = Self::default();
        parts.for_each(|part| sum.add(part));
        for ((figure, least), metric) in self.figures.iter_mut().zip(sum.figures).zip(Self::METRICS) {
            if self.quality.partial.contains(metric) {
                *figure = least.max(*figure);
            }
        }
    }

    /// Adds work of segments that has been reported after its statement.
    pub fn add_segments(&mut self, work: &Metrics, quality: Option<&Quality>) {
        self.change_segments(work, u64::saturating_add);
        if let Some(quality) = quality {
            self.quality.add_segments(quality);
        }
    }

    fn change_segments(&mut self, work: &Metrics, change: fn(u64, u64) -> u64) {
        for (figure, metric) in self.figures.iter_mut().zip(Self::METRICS) {
            if MetricSet::PER_PROCESS.contains(metric) {
                *figure = change(*figure, work[metric]);
            }
        }
    }

    /// Marks those of the metrics as partial that were measured at all.
    pub fn mark_partial(&mut self, metrics: MetricSet) {
        self.quality.partial |= metrics.without(self.quality.missing);
    }

    /// The figures, among zeros for the other metrics.
    pub fn metrics(&self) -> Metrics {
        let mut metrics = Metrics::default();
        for (metric, figure) in Self::METRICS.into_iter().zip(self.figures) {
            metrics[metric] = figure;
        }
        metrics
    }

    /// Its quality with the marks of its own metrics alone.
    pub const fn marks(&self) -> Quality {
        Quality {
            missing: self.quality.missing.within(Self::ALL),
            sampled: self.quality.sampled.within(Self::ALL),
            partial: self.quality.partial.within(Self::ALL),
            ..self.quality
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::{Analyzer, TextEnding};

    #[test]
    fn a_long_text_keeps_its_start_and_its_end() {
        let text = format!("select {} from orders for update", "я, ".repeat(5000));
        let brief = BriefSql::of(&Analyzer::default().analyze(&text, TextEnding::Whole));
        assert!(brief.is_cut && brief.text.len() < 2100);
        assert!(brief.text.starts_with("select я, ") && brief.text.ends_with(" from orders for update"));
    }
}
