//! What a file's summary tables hold. Triggers keep them up to date, and a warehouse has none.
//!
//! `hours` has the sums of each hour, and the counts of their marks. `peaks` has, for each second, figures that
//! no statement which ended in it exceeds.

use yagpcc_model::Metric;

/// The metrics that `hours` and `peaks` have columns for.
pub const SUMMARY_METRICS: [Metric; 6] =
    [Metric::Elapsed, Metric::Cpu, Metric::Rchar, Metric::Wchar, Metric::SpillBytes, Metric::Rows];

/// The columns of `statements` by which `hours` groups an hour's rows.
pub const HOURS_KEY: [&str; 5] = ["query_id", "user_name", "database_name", "status", "depth"];

/// The time that a row of `hours` covers.
pub const HOUR_MICROS: i64 = 3_600_000_000;
/// The time that a row of `peaks` covers.
pub const SECOND_MICROS: i64 = 1_000_000;

/// A metric's column in `peaks`.
pub fn peak_column(metric: Metric) -> String {
    format!("most_{}", metric.column())
}
