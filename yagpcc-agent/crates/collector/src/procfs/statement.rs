//! A statement that polling has found running.

use std::{sync::Arc, time::Duration};

use yagpcc_model::{CommandRange, Metrics, Owner, Timestamp, sql::SqlText};
use yagpcc_tracker::{Checkpoint, ProcessCounters, WaitTimes, WallClock};

/// A statement is brief if it is shorter than this, or than the time between two polls.
const BRIEF: Duration = Duration::from_secs(1);

/// A statement shorter than [`BRIEF`] may seem to use this much more CPU than time. A longer one may by a tenth.
const CPU_SLACK: Duration = Duration::from_millis(1);

/// Whether a brief statement seems to have used more CPU than time, and so has its neighbours' figures.
/// `interval` is the time between two polls.
pub fn has_neighbours_cpu(cpu: Duration, elapsed: Duration, interval: Duration) -> bool {
    if elapsed < BRIEF {
        return cpu > elapsed + CPU_SLACK;
    }
    elapsed < interval && cpu > elapsed + elapsed / 10
}

/// What is known of a polled session's open statement.
pub struct PolledStatement {
    pub ccnt: i32,
    /// On Greenplum, the counts that it has taken.
    pub commands: CommandRange,
    /// The statement's text as `pg_stat_activity` shows it.
    pub sql_in_row: SqlText,
    /// The statement's text from the backend's memory, which is read only if `sql_in_row` is cut or is an `EXECUTE`.
    pub sql_in_memory: Option<SqlText>,
    pub owner: Arc<Owner>,
    pub query_start: Timestamp,
    pub server_query_id: i64,
    /// The counters at the poll before it began, so other statements of that interval count toward it.
    pub baseline: ProcessCounters,
    pub peaks: ProcessCounters,
    /// It was running before its session was first polled.
    pub found_running: bool,
    /// What it may have done for seconds after its last poll is not counted.
    pub lacks_last_work: bool,
    pub had_workers: bool,
    /// Since when its processes' time counts, which is never earlier than their counters do.
    pub timed_from: Timestamp,
    pub waits: WaitTimes,
    /// What it had used before the baseline, under an earlier source.
    pub used_earlier: Option<Box<ProcessCounters>>,
}

impl PolledStatement {
    /// As much of its text as is known.
    pub fn sql(&self) -> &SqlText {
        self.sql_in_memory.as_ref().unwrap_or(&self.sql_in_row)
    }

    /// What it has used by the time `at`, when the session's counters were `counters`.
    pub fn used(&self, counters: &ProcessCounters, at: Timestamp) -> Metrics {
        let mut counters = *counters;
        self.add_peaks_and_earlier_use(&mut counters);
        counters.used_over(&self.baseline, at.nanos_since(self.timed_from))
    }

    pub fn add_peaks_and_earlier_use(&self, counters: &mut ProcessCounters) {
        counters.keep_peaks(&self.peaks);
        if let Some(earlier) = &self.used_earlier {
            counters.merge(earlier);
        }
    }

    /// Goes on from where an earlier source has left the statement.
    pub fn resume(&mut self, checkpoint: &Checkpoint, clock: WallClock) {
        let resumed = checkpoint.counters.resume(&self.baseline);
        self.ccnt = checkpoint.ccnt;
        if let Some(first) = checkpoint.first_count {
            self.commands = CommandRange { first, last: CommandRange::OPEN };
        }
        if let Some(labels) = &checkpoint.labels {
            self.owner = labels.restore(&self.owner);
        }
        self.baseline = resumed.baseline;
        self.used_earlier = Some(Box::new(resumed.used));
        self.waits = resumed.waits;
        self.timed_from = clock.wall(checkpoint.counted_from);
        self.found_running = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slower_pace_makes_longer_statements_brief() {
        for (cpu, elapsed, interval, expected) in [
            (300, 300, 500, false),
            (400, 300, 500, true),
            (4000, 2000, 500, false),
            (4000, 2000, 6000, true),
            (2100, 2000, 6000, false),
        ] {
            let [cpu, elapsed, interval] = [cpu, elapsed, interval].map(Duration::from_millis);
            assert_eq!(has_neighbours_cpu(cpu, elapsed, interval), expected, "{cpu:?} in {elapsed:?}");
        }
    }
}
