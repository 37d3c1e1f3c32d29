//! The marks that say how far figures can be trusted.

use super::{MetricSet, Metrics};

/// The collector level that measured some figures, least exact first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Level {
    #[default]
    Procfs,
    Extension,
    Sampled,
    Lean,
    Detail,
}

impl Level {
    /// Every level. Agents tell each other a level by its place here, so a new one goes at the end.
    pub const ALL: [Self; 5] = [Self::Procfs, Self::Lean, Self::Detail, Self::Extension, Self::Sampled];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Procfs => "procfs",
            Self::Extension => "extension",
            Self::Sampled => "sampled",
            Self::Lean => "lean",
            Self::Detail => "detail",
        }
    }
}

/// How far a set of figures can be trusted. A metric in none of the sets is exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Quality {
    pub level: Level,
    /// The metrics that were not measured.
    pub missing: MetricSet,
    /// The metrics that come from periodic samples.
    pub sampled: MetricSet,
    /// The metrics that cover only a part of the work.
    pub partial: MetricSet,
    /// One record stands for several statements.
    pub batch: bool,
    /// The statement is over, but how it ended was not seen.
    pub outcome_missing: bool,
}

impl Quality {
    /// Makes this the quality of a sum with `other`. A metric that only some of its terms lack is partial.
    pub fn merge(&mut self, other: &Self) {
        let in_either = self.missing | other.missing;
        self.missing = self.missing.within(other.missing);
        self.partial = (self.partial | other.partial | in_either).without(self.missing);
        self.sampled |= other.sampled;
        self.level = self.level.min(other.level);
        self.batch |= other.batch;
        self.outcome_missing |= other.outcome_missing;
    }

    /// Leaves each metric one mark at most, and sets those that are missing to zero.
    #[inline]
    pub fn settle(&mut self, metrics: &mut Metrics) {
        self.partial = self.partial.without(self.missing);
        self.sampled = self.sampled.without(self.missing);
        metrics.clear(self.missing.without(MetricSet::PLAN_NODE));
    }

    /// Merges the quality of the segments' work, which bears only on [`MetricSet::PER_PROCESS`].
    pub fn add_segments(&mut self, work: &Self) {
        let missing =
            work.missing.within(MetricSet::PER_PROCESS) | self.missing.without(MetricSet::PER_PROCESS);
        self.merge(&Self { missing, ..*work });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Metric;

    #[test]
    fn a_metric_missing_from_one_term_makes_the_sum_partial() {
        let mut sum = Quality { level: Level::Detail, missing: MetricSet::PLAN_NODE, ..Quality::default() };
        sum.merge(&Quality { level: Level::Lean, missing: MetricSet::PLAN_NODE | Metric::Rows, ..sum });
        assert_eq!(
            (sum.level, sum.missing, sum.partial),
            (Level::Lean, MetricSet::PLAN_NODE, Metric::Rows.into())
        );
    }
}
