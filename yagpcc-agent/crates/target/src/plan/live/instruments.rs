//! The counts that a server keeps of a node under EXPLAIN ANALYZE, `auto_explain` or `gp_enable_query_metrics`.

use std::time::Duration;

use yagpcc_model::plan::whole;

use crate::plan::snapshot::MemorySnapshot;

/// A node's `Instrumentation`, with times in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Instruments {
    /// How many loops have finished.
    pub loops: u64,
    /// The rows that the finished loops returned.
    pub rows: u64,
    /// The time until the first row, summed over the finished loops.
    pub first_rows: u64,
    /// Whether a loop is under way, which it counts as once it has returned something.
    pub is_looping: bool,
    /// The rows that the current loop has returned.
    pub present_rows: u64,
    /// The current loop's time until its first row.
    pub present_first_row: u64,
}

impl Instruments {
    /// Reads those of the node whose `PlanState` this is, if it has any.
    pub(super) fn read(snapshot: &MemorySnapshot, state: u64) -> Option<Self> {
        let at = snapshot.follow(state, "PlanState.instrument")?;
        let nanos =
            |field| Duration::try_from_secs_f64(snapshot.get(at, field)?).ok()?.as_nanos().try_into().ok();
        let count = |field| match snapshot.layout.get("Instrumentation.has_real_counts")? {
            0 => snapshot.get(at, field),
            _ => snapshot.get(at, field).map(whole),
        };
        Some(Self {
            loops: count("Instrumentation.nloops")?,
            rows: count("Instrumentation.ntuples")?,
            first_rows: nanos("Instrumentation.startup")?,
            is_looping: snapshot.flag(at, "Instrumentation.running"),
            present_rows: count("Instrumentation.tuplecount")?,
            present_first_row: nanos("Instrumentation.firsttuple")?,
        })
    }

    /// The rows so far, with those of the current loop.
    pub const fn all_rows(self) -> u64 {
        self.rows.saturating_add(self.present_rows)
    }

    pub(super) fn all_loops(self) -> u64 {
        self.loops.saturating_add(self.is_looping.into())
    }
}
