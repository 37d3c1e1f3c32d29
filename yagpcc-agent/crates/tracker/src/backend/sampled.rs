//! A backend at the level `sampled`, where most of its statements pass with no hook.
//!
//! All that it uses ends up in one of two places. A statement that fails or is found slow is reported by
//! itself (`singles`). The rest goes to the [`Estimator`](crate::Estimator) as an exact total, along with the
//! evidence by which that is divided among shapes: the round trips that end in a window, and the timer's ticks.

use std::sync::Arc;

use smallvec::SmallVec;
use yagpcc_common::{Window, limit};
use yagpcc_model::{Metric, MetricSet, QueryKey, Report, Statement, Timestamp, sql::SqlText};

use super::{phase::Phase, tracker::BackendTracker};
use crate::{
    builder::StatementOutcome,
    counters::ProcessCounters,
    estimate::{Evidence, LONG_TICKS, SampleRole, Subject, Unclaimed},
    event::{BackendEvent, BackendState, Observation, Occasion, RoundTrip},
    output::Reporter,
    protocol::{Companion, ExecutionEnd, TripContent},
    sample::IdleSample,
    snapshot::CounterSnapshot,
};

/// The change count rises by no more than this from a statement's Parse to its Execute.
const MAX_CHANGES_WHILE_PREPARING: u32 = 12;
/// A session's latest statement is shown anew this often.
const SHOW_EVERY_NANOS: u64 = 1_000_000_000;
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
    workers_cpu: u64,
}

/// Whether a statement that was being prepared at `before` can be the same one at `now`, in a later message.
pub fn is_next_message(before: &CounterSnapshot, now: &CounterSnapshot) -> bool {
    let changes = now.changes.zip(before.changes).map(|(now, before)| now.wrapping_sub(before));
    changes.is_some_and(|changes| changes <= MAX_CHANGES_WHILE_PREPARING)
}

impl TickRun {
    /// Whether the statement that began at `start` with this text is the run's.
    pub fn is_of(&self, start: Option<Timestamp>, sql: &SqlText, now: &CounterSnapshot) -> bool {
        self.start == start
            || (!self.has_executed && self.sql.text == sql.text && is_next_message(&self.last, now))
    }
}

/// What only a sampled backend needs.
#[derive(Debug, Default)]
pub struct SamplingState {
    pub run: Option<TickRun>,
    /// The counters up to which all has gone to the estimator or to a single statement.
    claimed: ProcessCounters,
    /// The change count at that point.
    claimed_changes: Option<u32>,
    /// The newest change count that is known, and the CPU time at which it was read.
    newest_changes: Option<(u32, u64)>,
    /// The text of the last observation that had one.
    observed_sql: SqlText,
    /// The last observation has found the backend idle.
    pub was_idle: bool,
    /// The `query_start` of the last statement that was reported by itself.
    pub reported: Option<Timestamp>,
    /// The latest snapshot that is known to be from inside the open statement.
    pub last_inside: CounterSnapshot,
    /// The shape of each recent long run, and when it was last seen.
    long_runs: SmallVec<[(u64, u64); 2]>,
    /// The `query_start` of the session's latest statement as it is shown, and when that was sent.
    shown: (Option<Timestamp>, u64),
}

impl SamplingState {
    pub fn on_worker_exit(&mut self, worker: &ProcessCounters) {
        if let Some(run) = &mut self.run {
            run.workers_cpu += worker[Metric::Cpu];
        }
    }

    /// Whether a tick has found a new statement after that monotonic time.
    pub fn has_run_since(&self, at: u64) -> bool {
        self.run.as_ref().is_some_and(|run| run.first.at > at)
    }

    pub(super) fn note_changes(&mut self, now: &CounterSnapshot) {
        if let Some(changes) = now.changes {
            self.newest_changes = Some((changes, now.counters[Metric::Cpu]));
        }
    }

    /// Moves the claim on to `until`, and returns what lay between.
    pub fn claim(&mut self, until: &CounterSnapshot) -> Unclaimed {
        let used = until.counters.used_since(&self.claimed);
        // A reading from outside can lag behind a probe's, and must not take the claim back.
        self.claimed.merge(&ProcessCounters::between(&self.claimed, &until.counters));
        let cpu = until.counters[Metric::Cpu];
        let newest = until.changes.map(|changes| (changes, cpu)).or(self.newest_changes);
        let (changes, uncounted_cpu) = match (self.claimed_changes, newest) {
            (Some(before), Some((now, at))) => {
                (now.wrapping_sub(before).cast_signed(), cpu.saturating_sub(at))
            }
            _ => (0, used[Metric::Cpu]),
        };
        if changes >= 0 {
            self.claimed_changes = newest.map(|(changes, _)| changes);
        }
        let uncounted_cpu = uncounted_cpu.min(used[Metric::Cpu]);
        Unclaimed { used, changes: changes.try_into().unwrap_or(0), uncounted_cpu }
    }
}

impl BackendTracker {
    /// Whether a look at the idle backend would tell nothing new, given the change count that it has.
    pub fn is_settled(&self, changes: u32) -> bool {
        let is_in_run = self.sampling.as_ref().is_some_and(|sampling| sampling.run.is_some());
        let was_polled = self.polled_changes == Some(changes);
        was_polled && !is_in_run && !self.is_running()
    }

    /// The monotonic time of the newest counters.
    pub const fn last_seen(&self) -> u64 {
        self.totals.latest.at
    }

    /// Enters or leaves `sampled`, by the probes that `now` was taken under. `start` is the `query_start` of the
    /// statement that the backend is in.
    #[inline]
    pub(super) fn follow_level(
        &mut self,
        start: Option<Timestamp>,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        if now.is_sampled() {
            if self.sampling.is_none() {
                self.start_sampling(out);
            }
            if std::mem::take(&mut self.has_lost_track) {
                self.last_idle.window = Window::CLOSED;
            }
            return;
        }
        if self.sampling.is_some() {
            if self.phase.open().is_some_and(|open| open.query_start != start) {
                self.end_unseen(now.at, out);
            }
            self.stop_sampling(out);
        }
        self.has_lost_track |= !now.window.continues(self.last_idle.window) && !self.is_running();
    }

    #[cold]
    fn start_sampling(&mut self, out: &mut Reporter) {
        let latest = self.totals.latest;
        if self.phase.running().is_none() {
            self.end_statement(StatementOutcome::Succeeded, &latest, out);
        }
        self.totals.was_sampled = true;
        self.pending_error = None;
        self.sampling = Some(Box::new(SamplingState {
            claimed: latest.counters,
            claimed_changes: latest.changes,
            last_inside: latest,
            ..SamplingState::default()
        }));
    }

    /// Gives the estimator all that is left, unless an open statement will have it.
    pub fn flush_sampling(&mut self, out: &mut Reporter) {
        self.end_run(out);
        self.report_unclaimed(out);
    }

    #[cold]
    pub(super) fn stop_sampling(&mut self, out: &mut Reporter) {
        if self.sampling.is_some() {
            self.flush_sampling(out);
            self.sampling = None;
            self.last_idle.window = Window::CLOSED;
        }
    }

    /// Gives the estimator what the backend's short statements have used since the last call.
    pub fn report_unclaimed(&mut self, out: &mut Reporter) {
        let Some(sampling) = &self.sampling else { return };
        if !self.is_running() {
            // A statement that ticks have found may yet turn out to be slow.
            let until = sampling.run.as_ref().map_or(self.totals.latest, |run| run.first);
            self.give_to_estimator(&until, out);
        }
    }

    pub(super) fn give_to_estimator(&mut self, until: &CounterSnapshot, out: &mut Reporter) {
        let Some(sampling) = &mut self.sampling else { return };
        let unclaimed = sampling.claim(until);
        if unclaimed.used[Metric::Cpu] == 0 && unclaimed.changes == 0 {
            return;
        }
        if let Some(attribution) = &mut out.attribution {
            attribution.on_estimated(self.session.key(), unclaimed.used[Metric::Cpu]);
        }
        if !self.is_own {
            let key = self.next_key(out);
            let missing = self.session.capabilities.missing;
            out.estimator.on_usage(&self.session.owner, key, &unclaimed, missing);
        }
    }

    fn next_key(&mut self, out: &mut Reporter) -> QueryKey {
        let ccnt = self.session.next_ccnt(|_| None, out);
        self.key().query(ccnt)
    }

    pub(super) fn add_evidence(
        &mut self,
        sql: &SqlText,
        query_id: i64,
        evidence: Evidence,
        out: &mut Reporter,
    ) {
        if !self.is_own {
            let key = self.next_key(out);
            let subject = Subject {
                owner: &self.session.owner,
                sql,
                server_query_id: query_id,
                key,
                window: self.window,
            };
            out.estimator.add(subject, evidence);
        }
    }

    /// Applies an event at `sampled`. Returns false for one that is handled as at the other levels.
    pub(super) fn apply_while_sampled(
        &mut self,
        event: &BackendEvent,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) -> bool {
        if let Some(sampling) = &mut self.sampling {
            sampling.note_changes(now);
        }
        match *event {
            BackendEvent::Observed(ref observation) => self.on_observation(observation, now, out),
            BackendEvent::Idle { ref trip, in_transaction } => {
                self.totals.in_transaction = in_transaction;
                match trip {
                    Some(trip) => self.on_sampled_round_trip(trip, now, out),
                    None => self.on_round_trip_without_cost(now),
                }
            }
            BackendEvent::Error { sqlstate, message, is_fatal } => {
                let failure = self.failure(sqlstate, message);
                self.end_failed(&failure, is_fatal, now, out);
            }
            BackendEvent::Exit { how, .. } => self.on_sampled_exit(how, now, out),
            BackendEvent::Begin { .. }
            | BackendEvent::Execute { .. }
            | BackendEvent::Complete { .. }
            | BackendEvent::Interrupted { .. } => {}
            _ => return false,
        }
        true
    }

    /// Lets the next statement count from a request that has found the backend idle, once hooks follow it again.
    pub(super) fn on_first_request(
        &mut self,
        observation: &Observation,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        if observation.occasion == Occasion::Request && matches!(observation.state, BackendState::Idle { .. })
        {
            self.regain_track(now, out);
        }
    }

    fn on_observation(&mut self, observation: &Observation, now: &CounterSnapshot, out: &mut Reporter) {
        let sql = observation.text.map(|text| self.analyze(text, out));
        let Some(sampling) = &mut self.sampling else { return };
        if let Some(sql) = sql {
            sampling.observed_sql = sql;
        }
        sampling.was_idle = matches!(observation.state, BackendState::Idle { .. });
        let sql = sampling.observed_sql.clone();
        if let BackendState::Idle { in_transaction } = observation.state {
            self.totals.in_transaction = in_transaction;
        }
        if self.follow_single(observation, &sql, now.at, now, out) {
            return;
        }
        match (observation.occasion, observation.state) {
            (Occasion::Tick, _) => self.on_tick(observation, sql, now, out),
            (Occasion::Request, BackendState::Idle { .. }) => {
                self.end_run(out);
                self.last_idle = *now;
            }
            (Occasion::Failure, BackendState::Preparing | BackendState::Executing) => {
                self.open_single(observation, sql, now, out);
            }
            _ => {}
        }
    }

    fn on_tick(&mut self, tick: &Observation, sql: SqlText, now: &CounterSnapshot, out: &mut Reporter) {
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

    /// A round trip that has executed nothing leaves its cost to the next one, as a Parse does to its execution.
    fn on_round_trip_without_cost(&mut self, now: &CounterSnapshot) {
        self.transcript.on_idle();
        if !now.window.continues(self.last_idle.window) {
            self.last_idle = *now;
        }
    }

    fn on_sampled_round_trip(&mut self, trip: &RoundTrip, now: &CounterSnapshot, out: &mut Reporter) {
        let reported = self.sampling.as_ref().and_then(|sampling| sampling.reported);
        let has_failed = reported.is_some() && reported == trip.activity_start && !self.is_running();
        let content = self.read_round_trip(trip, has_failed, now, out);
        let was_single = self.end_single_with(trip, &content, now, out);
        let is_bare_parse = content.summary.ending == ExecutionEnd::NotExecuted && !has_failed;
        if is_bare_parse && !was_single {
            return self.on_round_trip_without_cost(now);
        }
        if now.window.is_open() && !was_single {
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
        let changes = changes.map(|(now, before)| f64::from(now.wrapping_sub(before)));
        let statement = self.describe_sample(trip, content, is_followed, now, out);
        let began = if is_followed { self.last_idle.at } else { now.at.saturating_sub(SHOW_EVERY_NANOS) };
        let own_run = self.sampling.as_ref().and_then(|sampling| sampling.run.as_ref());
        let own_run =
            own_run.filter(|run| run.start == trip.activity_start || (is_followed && run.first.at > began));
        let ticks = own_run.map_or(0, |run| run.ticks);
        self.end_run(out);

        for Companion { sql, calls, rows } in &content.companions {
            let evidence = Evidence::Calls { calls: *calls, rows: Some(*rows), changes: Some(0.0) };
            self.add_evidence(sql, 0, evidence, out);
        }
        // Ticks tell the statements of a pipeline apart, so here it is split, and only its calls are of use.
        let executions: u64 = content.members.iter().map(|(_, calls)| calls).sum();
        for (sql, calls) in &content.members {
            let calls = calls.saturating_sub(self.long_runs_of(sql, began));
            let changes = changes.map(|changes| changes * calls as f64 / executions as f64);
            if calls > 0 && !has_failed {
                self.add_evidence(sql, 0, Evidence::Calls { calls, rows: None, changes }, out);
            }
        }
        if content.members.is_empty() {
            let is_long = match content.calls {
                1 => ticks >= LONG_TICKS,
                calls => 2 * self.long_runs_of(&content.sql, began) > calls,
            };
            let role = match (is_long, has_failed) {
                (true, _) => SampleRole::Long { ticks },
                (false, true) => SampleRole::Failed,
                (false, false) => SampleRole::Brief { ticks, is_fetch: content.is_fetch },
            };
            let evidence = Evidence::Sample { statement: &statement, changes, role };
            self.add_evidence(&content.sql, trip.server_query_id, evidence, out);
        }
        if !has_failed {
            self.show_as_latest(trip.activity_start, SHOW_EVERY_NANOS, now, out, |_, _| statement);
        }
    }

    /// How many long runs of that shape have ended since the monotonic time `since`.
    fn long_runs_of(&self, sql: &SqlText, since: u64) -> u64 {
        let runs = self.sampling.iter().flat_map(|sampling| &sampling.long_runs);
        runs.filter(|&&(shape, at)| shape == sql.shape.id && at >= since).count() as u64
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
        let mut builder = self.session.measure(0, &content.sql, &begin, now, out);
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
        builder.build()
    }

    /// Makes a statement that the estimates cover the session's latest, unless one was within `every` nanoseconds.
    fn show_as_latest(
        &mut self,
        start: Option<Timestamp>,
        every: u64,
        now: &CounterSnapshot,
        out: &mut Reporter,
        describe: impl FnOnce(&Self, &Reporter) -> Statement,
    ) {
        let Some(sampling) = &mut self.sampling else { return };
        let (shown, at) = sampling.shown;
        if start == shown || start == sampling.reported || now.at.saturating_sub(at) < every {
            return;
        }
        sampling.shown = (start, now.at);
        let statement = Statement { key: self.next_key(out), ..describe(self, out) };
        out.send(Report::Sample(Arc::new(statement)));
    }

    /// Applies a reading from outside that has found the backend idle.
    pub(super) fn on_polled_idle(&mut self, idle: &IdleSample, now: &CounterSnapshot, out: &mut Reporter) {
        let sql = self.analyze(idle.text.as_raw(), out);
        let since = idle.since.map_or(now.at, |since| out.clock.monotonic(since).min(now.at));
        let observation = Observation {
            occasion: Occasion::Poll,
            state: BackendState::Idle { in_transaction: idle.in_transaction },
            text: None,
            activity_start: idle.activity_start,
            server_query_id: 0,
        };
        if let Some(sampling) = &mut self.sampling {
            sampling.note_changes(now);
        }
        self.polled_changes = now.changes;
        self.totals.in_transaction = idle.in_transaction;
        self.follow_single(&observation, &sql, since, now, out);
        self.end_run(out);
        let Some(start) = idle.activity_start.filter(|_| matches!(self.phase, Phase::Idle)) else { return };
        // One that ended before the level was reached has been reported with its figures.
        if since <= self.last_idle.at
            && self.sampling.as_ref().is_some_and(|sampling| sampling.shown.0.is_none())
        {
            return;
        }
        self.show_as_latest(Some(start), 0, now, out, |tracker, out| {
            let end = CounterSnapshot { at: since, ..*now };
            let begin = CounterSnapshot { at: out.clock.monotonic(start).min(since), ..end };
            let mut builder = tracker.session.measure(0, &sql, &begin, &end, out);
            builder.set_level(now.untraced_level());
            builder.mark_missing(MetricSet::ALL.without(Metric::Elapsed.into()));
            builder.finish(StatementOutcome::Ended);
            builder.build()
        });
    }
}
