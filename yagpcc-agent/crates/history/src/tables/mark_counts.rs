//! The columns of `hours` that count marks. Unlike the marks themselves, counts can be taken out again when a
//! row is deleted.

use yagpcc_model::{MarkPlace, Metric, MetricSet};

use super::summaries::SUMMARY_METRICS;

/// One of the marks that a metric can have in a row of `statements`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredMark {
    Missing,
    Sampled,
    Partial,
}

impl StoredMark {
    pub const ALL: [Self; 3] = [Self::Missing, Self::Sampled, Self::Partial];

    /// The column of `statements` that has this mark's bits.
    const fn word(self) -> &'static str {
        match self {
            Self::Missing => "missing",
            Self::Sampled => "sampled",
            Self::Partial => "partial",
        }
    }

    /// The name of the column that counts the rows in which a metric has this mark.
    pub fn column(self, metric: Metric) -> String {
        format!("{}_{}", metric.column(), self.word())
    }

    /// The condition that a metric has this mark in a row of `statements`. `row` is `new.`, `old.` or empty.
    pub fn condition(self, metric: Metric, row: &str) -> String {
        let is_set = match MarkPlace::of(metric) {
            MarkPlace::Bit(bit) => format!("(({row}{} >> {bit}) & 1) = 1", self.word()),
            MarkPlace::Digit(place) => {
                let digit = format!("coalesce(substr({row}later_marks, {}, 1), '')", place + 1);
                match self {
                    Self::Missing => format!("{digit} not in ('0', '2', '4', '6')"),
                    Self::Sampled => format!("{digit} in ('2', '3', '6', '7')"),
                    Self::Partial => format!("{digit} in ('4', '5', '6', '7')"),
                }
            }
        };
        match self {
            // Rows from before version 2 have neither the processes' times nor marks for them.
            Self::Missing if MetricSet::TIMES.contains(metric) => {
                format!("{is_set} or {row}{} = 0", Metric::ProcessTime.column())
            }
            Self::Partial if MetricSet::PER_PROCESS.contains(metric) => {
                format!("{is_set} or {row}missing_hosts <> ''")
            }
            _ => is_set,
        }
    }
}

/// The name of the column that adds up the calls of the rows in which a metric is missing.
pub fn missing_calls_column(metric: Metric) -> String {
    format!("{}_missing_calls", metric.column())
}

/// A column that counts marks, and what one row of `statements` adds to it.
pub struct MarkCount {
    pub column: String,
    pub amount: String,
}

impl MarkCount {
    fn when(column: String, condition: &str, amount: &str) -> Self {
        Self { column, amount: format!("case when {condition} then {amount} else 0 end") }
    }

    /// The counts of all rows, of those that hold a batch, and of those with each mark of each metric.
    pub fn of_rows(metrics: &[Metric], row: &str) -> Vec<Self> {
        let mut counts = vec![
            Self { column: "records".into(), amount: "1".into() },
            Self::when("batch_records".into(), &format!("{row}is_batch <> 0"), "1"),
        ];
        for &metric in metrics {
            counts.extend(
                StoredMark::ALL
                    .map(|mark| Self::when(mark.column(metric), &mark.condition(metric, row), "1")),
            );
        }
        counts
    }

    /// The count of the calls in which a metric is missing.
    pub fn of_missing_calls(metric: Metric, row: &str) -> Self {
        Self::when(
            missing_calls_column(metric),
            &StoredMark::Missing.condition(metric, row),
            &format!("{row}calls"),
        )
    }

    /// All the counts that `hours` has.
    pub fn in_hours(row: &str) -> Vec<Self> {
        let mut counts = Self::of_rows(&SUMMARY_METRICS, row);
        counts.extend(SUMMARY_METRICS.map(|metric| Self::of_missing_calls(metric, row)));
        counts
    }
}
