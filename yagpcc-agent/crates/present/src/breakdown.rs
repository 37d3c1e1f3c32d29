//! A time breakdown as people read it.

use yagpcc_model::{Metric, PARTS};
use yagpcc_proto::TimeBreakdown;

use crate::{Cell, MarkedMetrics, units};

/// The names of the parts of the elapsed time.
pub const NAMES: [&str; 8] = [
    "user CPU",
    "kernel CPU",
    "waiting for a CPU",
    "disk, external",
    "locks, queues",
    "interconnect",
    "client",
    "the rest",
];

/// One part of the elapsed time.
pub struct TimePart {
    pub name: &'static str,
    /// Its share of the elapsed time, from 0 to 100.
    pub percent: f64,
    pub time: Cell,
}

/// Splits the elapsed time into the parts in [`NAMES`], each marked as its metric is in `whole`.
pub fn parts(breakdown: &TimeBreakdown, whole: &MarkedMetrics) -> [TimePart; NAMES.len()] {
    let seconds = [
        breakdown.user_cpu,
        breakdown.kernel_cpu,
        breakdown.cpu_wait,
        breakdown.disk,
        breakdown.locks,
        breakdown.interconnect,
        breakdown.client,
        breakdown.rest,
    ];
    std::array::from_fn(|index| {
        // The rest is as sure as the waits that are taken out of it.
        let metric = PARTS.get(index).copied().unwrap_or(Metric::ClientWait);
        let time = match whole.cell(metric) {
            missing if missing.is_missing() => missing,
            _ => whole.marked(metric, units::amount(metric, seconds[index], 0)),
        };
        TimePart {
            name: NAMES[index],
            percent: 100.0 * seconds[index] / breakdown.elapsed.max(f64::MIN_POSITIVE),
            time,
        }
    })
}

/// Names the process that a breakdown describes, for a statement that has several.
pub fn process(breakdown: &TimeBreakdown) -> String {
    match (breakdown.slice_id, breakdown.segindex) {
        (..0, _) => "the client's backend".into(),
        (slice, ..0) => format!("slice {slice} on the coordinator"),
        (slice, segment) => format!("slice {slice} on segment {segment}"),
    }
}
