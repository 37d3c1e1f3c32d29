//! Statements at `sampled` that a scan of the status entries finds running.
//!
//! One that mostly waits has few ticks or none, and if it is rare, few windows meet its end. A scan finds it all the
//! same. It is then long, as if it had had two ticks, and counts as one call.

use yagpcc_model::{Timestamp, sql::SqlText};

use super::{
    ticks::{TickRun, is_next_message},
    tracker::BackendTracker,
};
use crate::{output::Reporter, sample::OwnedText, snapshot::CounterSnapshot};

/// A tick in a Parse or a Bind is taken to be the statement's own if its Execute has begun within this time.
const MAX_PREPARING_NANOS: u64 = 10_000_000;

/// A status entry that shows a running statement.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    /// The statement's `query_start`.
    pub start: Timestamp,
    pub server_query_id: i64,
    pub changes: u32,
    /// The monotonic time of the scan, and that of the next one.
    pub at: u64,
    pub next_at: u64,
}

impl BackendTracker {
    /// Notes that a statement is still running. `read_text` is called only if it is a new one.
    pub fn on_sighting(
        &mut self,
        sighting: Sighting,
        read_text: impl FnOnce() -> Option<OwnedText>,
        out: &mut Reporter,
    ) {
        let start = Some(sighting.start);
        let is_single = self.is_running_statement(sighting.start);
        let Some(sampling) = &mut self.sampling else { return };
        if is_single {
            sampling.last_sighted = sighting.at;
            return;
        }
        if let Some(run) = sampling.run.as_mut().filter(|run| run.start == start) {
            return run.on_sighting(sighting);
        }
        // A later record shows that the backend has left the statement since the scan.
        if sampling.reported == start || self.totals.latest.at > sighting.at || self.is_own {
            return;
        }
        // This may be the open statement, in its next message or with a start that no sample has shown yet.
        if self.phase.open().is_some_and(|open| open.query_start.is_none() || !open.seen_executing) {
            return;
        }
        let Some(text) = read_text() else { return };
        let sql = self.analyze(text.as_raw(), out);
        let began = out.clock.monotonic(sighting.start).min(sighting.at);
        self.end_unseen(began, out);
        self.open_sighted(sighting, began, sql, out);
    }

    fn open_sighted(&mut self, sighting: Sighting, began: u64, sql: SqlText, out: &mut Reporter) {
        let Some(sampling) = &mut self.sampling else { return };
        let now = CounterSnapshot { changes: Some(sighting.changes), ..self.totals.latest };
        let was_preparing = |run: &TickRun| {
            !run.has_executed
                && run.sql.text == sql.text
                && is_next_message(&run.last, &now)
                && began.saturating_sub(run.last.at) <= MAX_PREPARING_NANOS
        };
        let prepared = sampling.run.take_if(|run| was_preparing(run));
        let is_in_batch = sampling.batch.counts(&sql);
        self.end_run(out);
        let mut run = prepared.unwrap_or_else(|| TickRun::new(sql, began, &now, is_in_batch));
        run.start = Some(sighting.start);
        run.server_query_id = sighting.server_query_id;
        run.on_sighting(sighting);
        if let Some(sampling) = &mut self.sampling {
            sampling.run = Some(run);
        }
    }
}
