//! The round trips that end in a window at `sampled`, which are the samples of the estimates.

use yagpcc_model::{Metric, MetricSet, Statement, sql::SqlText};

use super::{sampled::CountedRun, ticks::TickRun, tracker::BackendTracker};
use crate::{
    builder::StatementOutcome,
    estimate::{CountsAs, Evidence, SampleRole},
    event::RoundTrip,
    output::Reporter,
    protocol::{Companion, ExecutionEnd, Member, TripContent},
    snapshot::CounterSnapshot,
};

/// A session's latest statement is shown anew this often.
const SHOW_EVERY_NANOS: u64 = 1_000_000_000;
/// A round trip whose start no window has seen is taken to have begun no earlier than this.
const MAX_UNSEEN_NANOS: u64 = 1_000_000_000;
/// From inside a round trip's first execution to its end, the change count rises by at most this much for each execution.
const MAX_CHANGES_PER_EXECUTION: u64 = 14;

/// The earliest that a round trip can have begun.
#[derive(Clone, Copy)]
struct TripStart {
    at: u64,
    /// The change count at the round trip's end, and the most that it can have risen since the first execution. It is
    /// `None` if a window has seen the start, since `at` is exact then.
    changes: Option<(u32, u64)>,
}

impl TripStart {
    fn precedes(self, run: &CountedRun) -> bool {
        let is_near =
            |((end, max_rise), inside): ((u32, u64), u32)| u64::from(end.wrapping_sub(inside)) <= max_rise;
        run.last_seen >= self.at && self.changes.zip(run.changes).is_none_or(is_near)
    }
}

const fn counts_as(content: &TripContent) -> CountsAs {
    match (content.has_error, content.is_fetch) {
        (true, _) => CountsAs::Failure,
        (false, true) => CountsAs::Fetch,
        (false, false) => CountsAs::Success,
    }
}

impl BackendTracker {
    /// A round trip that has executed nothing leaves its cost to the next one, as a Parse does to its execution.
    pub(super) fn on_round_trip_without_cost(&mut self, now: &CounterSnapshot) {
        self.transcript.on_idle();
        if !now.window.continues(self.last_idle.window) {
            self.last_idle = *now;
        }
    }

    pub(super) fn on_sampled_round_trip(
        &mut self,
        trip: &RoundTrip,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        let reported = self.sampling.as_ref().and_then(|sampling| sampling.reported);
        let has_failed = reported.is_some() && reported == trip.activity_start && !self.is_running();
        let mut content = self.read_round_trip(trip, has_failed, now, out);
        let was_single = self.end_single_with(trip, &content, now, out);
        let is_bare_parse =
            content.summary.ending == ExecutionEnd::NotExecuted && !has_failed && !content.has_error;
        if is_bare_parse && !was_single {
            return self.on_round_trip_without_cost(now);
        }
        if now.window.is_open() && !was_single {
            if let Some(sampling) = &mut self.sampling {
                sampling.usual_pipeline.complete(&mut content);
            }
            self.sample_round_trip(trip, &content, has_failed, now, out);
        }
        self.last_idle = *now;
    }

    /// Gives the estimator a round trip that has ended in a window.
    fn sample_round_trip(
        &mut self,
        trip: &RoundTrip,
        content: &TripContent,
        has_failed: bool,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        let is_followed = now.window.continues(self.last_idle.window);
        let changes = now.changes.zip(self.last_idle.changes).filter(|_| is_followed);
        let changes = changes.map(|(now, before)| now.wrapping_sub(before));
        let statement = self.describe_sample(trip, content, is_followed, now, out);
        let began = if is_followed { self.last_idle.at } else { now.at.saturating_sub(MAX_UNSEEN_NANOS) };
        let own_run = self.sampling.as_ref().and_then(|sampling| sampling.run.as_ref());
        let own_run =
            own_run.filter(|run| run.start == trip.activity_start || (is_followed && run.first.at > began));
        let ticks = own_run.map_or(0, |run| run.ticks);
        let is_long_run = own_run.is_some_and(TickRun::is_long);
        self.end_run(out);

        for Companion { sql, calls, rows } in &content.companions {
            let evidence = Evidence::Calls { calls: *calls, rows: Some(*rows), changes: Some(0.0) };
            self.add_evidence(sql, 0, evidence, out);
        }
        // Ticks tell the statements of a pipeline apart, so here it is split, and its cost is of no use.
        let executions: u64 = content.members.iter().map(|member| member.calls).sum();
        let max_rise = executions.max(content.calls) * MAX_CHANGES_PER_EXECUTION;
        let start =
            TripStart { at: began, changes: now.changes.filter(|_| !is_followed).map(|end| (end, max_rise)) };
        for &Member { ref sql, calls: all_calls, rows } in &content.members {
            let calls = all_calls.saturating_sub(self.long_runs_of(sql, start));
            if calls < all_calls && !has_failed {
                self.add_evidence(sql, 0, Evidence::CountedCalls { calls: all_calls - calls }, out);
            }
            if let Some(rows) = rows.filter(|_| calls == 0) {
                self.add_evidence(sql, 0, Evidence::RowsOfLong { calls: all_calls, rows }, out);
            }
            let rows = rows.map(|rows| rows / all_calls * calls + rows % all_calls * calls / all_calls);
            let changes = changes.map(|changes| f64::from(changes) * calls as f64 / executions as f64);
            if calls > 0 && !has_failed {
                self.add_evidence(sql, 0, Evidence::Calls { calls, rows, changes }, out);
            }
        }
        if self.is_in_batch(&content.sql) {
            // The batch counts these calls. A round trip that has been followed shows what one of them does.
            if let Some(changes) = changes.filter(|_| content.calls > 1 && !has_failed) {
                let (calls, rows) = (content.calls, content.summary.rows);
                let elapsed = statement.metrics[Metric::Elapsed];
                let evidence = Evidence::BatchCalls { calls, rows, changes: changes.into(), elapsed };
                self.add_evidence(&content.sql, trip.server_query_id, evidence, out);
            }
        } else if content.members.is_empty() {
            let is_long = match content.calls {
                1 => is_long_run,
                calls => 2 * self.long_runs_of(&content.sql, start) > calls,
            };
            let role = match (is_long, has_failed) {
                (true, _) => SampleRole::Long { ticks },
                (false, true) => SampleRole::Failed,
                (false, false) => SampleRole::Brief { ticks, counts_as: counts_as(content) },
            };
            let evidence = Evidence::Sample { statement: &statement, changes: changes.map(f64::from), role };
            self.add_evidence(&content.sql, trip.server_query_id, evidence, out);
        }
        if !has_failed && !content.has_error {
            self.show_as_latest(trip.activity_start, SHOW_EVERY_NANOS, now, out, |_, _| statement);
        }
    }

    /// How many long runs of that shape have ended in the round trip.
    fn long_runs_of(&self, sql: &SqlText, start: TripStart) -> u64 {
        let runs = self.sampling.iter().flat_map(|sampling| &sampling.long_runs);
        runs.filter(|run| run.shape == sql.shape.id && start.precedes(run)).count() as u64
    }

    fn describe_sample(
        &self,
        trip: &RoundTrip,
        content: &TripContent,
        is_followed: bool,
        now: &CounterSnapshot,
        out: &Reporter,
    ) -> Statement {
        let mut begin = if is_followed { self.last_idle } else { *now };
        let server_start =
            trip.activity_start.filter(|_| !is_followed).map(|start| out.clock.monotonic(start));
        begin.at = trip.received.or(server_start).unwrap_or(begin.at).min(now.at);
        let mut builder = self.session.measure(0, content.sql.clone(), &begin, now, out);
        builder.set_level(now.untraced_level());
        builder.set_calls(content.calls);
        builder.mark_missing(MetricSet::INHERITED | Metric::StartupTime);
        match content.summary.rows {
            Some(rows) => builder.metrics_mut()[Metric::Rows] = rows,
            None => builder.mark_missing(Metric::Rows),
        }
        if !is_followed {
            builder.mark_missing(MetricSet::COUNTERS | MetricSet::TIMES);
        }
        if !is_followed && content.is_several {
            builder.mark_missing(Metric::Elapsed);
        }
        if content.is_batch || content.sql.several {
            builder.mark_batch();
        }
        builder.finish(StatementOutcome::Succeeded);
        builder.keep_own_spill(self.spill_context(content.summary.is_extended && self.totals.in_transaction));
        builder.build()
    }
}
