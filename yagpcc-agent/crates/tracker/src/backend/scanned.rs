//! Statements at `sampled` that are found running by a scan of the status entries, or by a tick in a parallel worker.
//!
//! One that mostly waits, if only for its workers, has few ticks or none, and if it is rare, few windows meet its
//! end. Once it has been found it is long, as if it had had two ticks, and counts as one call.

use std::sync::Arc;

use yagpcc_common::Labels;
use yagpcc_model::{Owner, Timestamp, sql::SqlText};

use super::{ticks::TickRun, tracker::BackendTracker};
use crate::{
    event::{BackendState, Observation},
    output::Reporter,
    sample::OwnedText,
};

/// A tick in a Parse or a Bind is taken to be the statement's own if its Execute has begun within this time.
const MAX_PREPARING_NANOS: u64 = 10_000_000;

/// A status entry that shows a running statement.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    /// The statement's `query_start`.
    pub start: Timestamp,
    pub server_query_id: i64,
    /// The monotonic time at which it was read, and at which it will be read next.
    pub at: u64,
    pub next_at: u64,
}

impl BackendTracker {
    /// Notes that a scan has found a statement running. `read` gives its text and its session's labels, and is called
    /// only if it is a new one.
    pub fn on_sighting(
        &mut self,
        sighting: Sighting,
        read: impl FnOnce() -> Option<(OwnedText, Labels)>,
        out: &mut Reporter,
    ) {
        if self.follow_sighting(sighting)
            && let Some((text, labels)) = read()
        {
            let sql = self.analyze(text.as_raw(), out);
            let owner = self.owner_by_reading(Some(&labels));
            self.open_sighted(sighting, sql, owner, out);
        }
    }

    /// Applies a tick that has fallen in one of the backend's parallel workers at the monotonic time `at`.
    pub fn on_worker_tick(&mut self, tick: &Observation, at: u64, out: &mut Reporter) {
        let (Some(start), Some(text)) = (tick.activity_start, tick.text) else { return };
        let sighting = Sighting { start, server_query_id: tick.server_query_id, at, next_at: at };
        if matches!(tick.state, BackendState::Idle { .. }) || !self.follow_sighting(sighting) {
            return;
        }
        let sql = self.analyze(text, out);
        // A worker has the text of its own plan, which may be that of a nested statement.
        if !sql.is_missing() && out.estimator.knows(&self.session.owner, &sql) {
            // No look at the leader has told its labels, so they are known only if it is not given to changing them.
            let owner = self.recent_owner();
            self.open_sighted(sighting, sql, owner, out);
        }
    }

    /// Applies a sighting to the statement that it is of, and says whether that is a new one instead.
    fn follow_sighting(&mut self, sighting: Sighting) -> bool {
        let start = Some(sighting.start);
        let is_single = self.is_running_statement(sighting.start);
        let Some(sampling) = &mut self.sampling else { return false };
        if is_single {
            sampling.last_sighted = sighting.at;
            return false;
        }
        if let Some(run) = sampling.run.as_mut().filter(|run| run.start == start) {
            run.on_sighting(sighting);
            return false;
        }
        let has_been_left = sampling.reported == start || self.totals.latest.at > sighting.at;
        // The open statement may be in its next message, or have a start that no sample has shown yet.
        let may_be_open =
            self.phase.open().is_some_and(|open| open.query_start.is_none() || !open.seen_executing);
        !has_been_left && !may_be_open && !self.is_own
    }

    fn open_sighted(&mut self, sighting: Sighting, sql: SqlText, owner: Arc<Owner>, out: &mut Reporter) {
        let began = out.clock.monotonic(sighting.start).min(sighting.at);
        self.end_unseen(began, out);
        let Some(sampling) = &mut self.sampling else { return };
        let prepared = sampling.run.take_if(|run| {
            !run.has_executed
                && run.sql.text == sql.text
                && began.saturating_sub(run.last.at) <= MAX_PREPARING_NANOS
        });
        let is_in_batch = sampling.batch.counts(&sql);
        self.end_run(out);
        let mut run =
            prepared.unwrap_or_else(|| TickRun::new(sql, owner, began, &self.totals.latest, is_in_batch));
        run.start = Some(sighting.start);
        run.server_query_id = sighting.server_query_id;
        run.on_sighting(sighting);
        if let Some(sampling) = &mut self.sampling {
            sampling.run = Some(run);
        }
    }
}
