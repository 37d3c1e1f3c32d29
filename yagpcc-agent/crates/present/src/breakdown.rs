//! A time breakdown as people read it.

use yagpcc_model::{Metric, PARTS};
use yagpcc_proto::TimeBreakdown;

use crate::{Cell, units, units::Figures};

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

pub struct Part {
    pub name: &'static str,
    /// Of the elapsed time, from 0 to 100.
    pub percent: f64,
    pub time: Cell,
}

/// In the order of [`NAMES`], and marked as the figures of `whole` are.
pub fn parts(it: &TimeBreakdown, whole: &Figures) -> [Part; NAMES.len()] {
    let seconds =
        [it.user_cpu, it.kernel_cpu, it.cpu_wait, it.disk, it.locks, it.interconnect, it.client, it.rest];
    std::array::from_fn(|place| {
        // The rest is as sure as the waits that are taken out of it.
        let metric = PARTS.get(place).copied().unwrap_or(Metric::ClientWait);
        let time = match whole.cell(metric) {
            missing if missing.exact.is_empty() => missing,
            _ => whole.marked(metric, units::real(metric, seconds[place], 0)),
        };
        Part { name: NAMES[place], percent: 100.0 * seconds[place] / it.elapsed.max(f64::MIN_POSITIVE), time }
    })
}

/// Whose time it is, where a statement has several processes.
pub fn process(it: &TimeBreakdown) -> String {
    match (it.slice_id, it.segindex) {
        (..0, _) => "the client's backend".into(),
        (slice, ..0) => format!("slice {slice} on the coordinator"),
        (slice, segment) => format!("slice {slice} on segment {segment}"),
    }
}
