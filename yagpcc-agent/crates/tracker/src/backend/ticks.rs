//! The timer's ticks at `sampled`, gathered by the statement that they fall in.

use yagpcc_common::limit;
use yagpcc_model::{Metric, Timestamp, sql::SqlText};

use super::tracker::BackendTracker;
use crate::{
    estimate::{Evidence, LONG_TICKS},
    event::{BackendState, Observation},
    output::Reporter,
    snapshot::CounterSnapshot,
};

/// The change count rises by no more than this from a statement's Parse to its Execute.
const MAX_CHANGES_WHILE_PREPARING: u32 = 12;
/// How many long runs are remembered for the round trip that they belong to.
const MAX_LONG_RUNS: usize = 16;

/// The ticks that have fallen in one statement.
#[derive(Debug)]
pub struct TickRun {
    /// The `query_start` of its latest message.
    pub start: Option<Timestamp>,
    /// When its first message that a tick has found began.
    pub began: u64,
    pub sql: SqlText,
    server_query_id: i64,
    pub ticks: u32,
    has_executed: bool,
    pub first: CounterSnapshot,
    last: CounterSnapshot,
    /// The CPU time of its parallel workers, which no tick counts.
    pub workers_cpu: u64,
}

/// Whether a statement that was being prepared at `before` can be the same one at `now`, in a later message.
pub fn is_next_message(before: &CounterSnapshot, now: &CounterSnapshot) -> bool {
    let changes = now.changes.zip(before.changes).map(|(now, before)| now.wrapping_sub(before));
    changes.is_some_and(|changes| changes <= MAX_CHANGES_WHILE_PREPARING)
}

impl TickRun {
    /// Whether the backend has used the CPU for much of the time since the last tick, and so has not gone idle.
    fn has_worked_on(&self, now: &CounterSnapshot) -> bool {
        let cpu = now.counters[Metric::Cpu].saturating_sub(self.last.counters[Metric::Cpu]);
        let queued = now.counters.queued.saturating_sub(self.last.counters.queued);
        2 * (cpu + queued) >= now.at.saturating_sub(self.last.at)
    }

    /// Whether the statement that began at `start` with this text is the run's.
    pub fn is_of(&self, start: Option<Timestamp>, sql: &SqlText, now: &CounterSnapshot) -> bool {
        self.start == start
            || (!self.has_executed
                && self.sql.text == sql.text
                && is_next_message(&self.last, now)
                && self.has_worked_on(now))
    }
}

impl BackendTracker {
    pub(super) fn on_tick(
        &mut self,
        tick: &Observation,
        sql: SqlText,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        let Some(sampling) = &mut self.sampling else { return };
        let start = tick.activity_start;
        let is_idle = matches!(tick.state, BackendState::Idle { .. });
        if let Some(run) = sampling.run.as_mut().filter(|run| run.is_of(start, &sql, now)) {
            // A window has counted the statement by the ticks that it had when it ended.
            if is_idle && run.ticks < LONG_TICKS {
                let (sql, query_id) = (run.sql.clone(), run.server_query_id);
                return self.add_evidence(&sql, query_id, Evidence::Tick, out);
            }
            run.start = start;
            run.ticks += 1;
            run.has_executed |= tick.state != BackendState::Preparing;
            run.server_query_id = tick.server_query_id;
            run.last = *now;
            return;
        }
        let is_reported = sampling.reported == start;
        self.end_run(out);
        // The status entry's copy of a long text would pass for another shape.
        let is_status_copy = sql.cut && sql.text.len() < limit::TEXT / 2;
        if is_reported || is_status_copy || sql.is_missing() {
            return;
        }
        if is_idle {
            return self.add_evidence(&sql, tick.server_query_id, Evidence::Tick, out);
        }
        let Some(sampling) = &mut self.sampling else { return };
        sampling.run = Some(TickRun {
            start,
            began: start.map_or(now.at, |start| out.clock.monotonic(start).min(now.at)),
            sql,
            server_query_id: tick.server_query_id,
            ticks: 1,
            has_executed: tick.state == BackendState::Executing,
            first: *now,
            last: *now,
            workers_cpu: 0,
        });
    }

    /// Gives the estimator the ticks of a statement that is over.
    pub(super) fn end_run(&mut self, out: &mut Reporter) {
        let Some(sampling) = &mut self.sampling else { return };
        let Some(run) = sampling.run.take() else { return };
        if run.ticks < LONG_TICKS {
            return self.add_evidence(&run.sql, run.server_query_id, Evidence::Tick, out);
        }
        if sampling.long_runs.len() == MAX_LONG_RUNS {
            sampling.long_runs.remove(0);
        }
        sampling.long_runs.push((run.sql.shape.id, run.last.at));
        let between = run.last.since(&run.first);
        let evidence = Evidence::LongRun {
            ticks: run.ticks,
            workers_cpu: run.workers_cpu,
            between: &between,
            until_last_tick: run.last.at.saturating_sub(run.began),
        };
        self.add_evidence(&run.sql, run.server_query_id, evidence, out);
    }
}
