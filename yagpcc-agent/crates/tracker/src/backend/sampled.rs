//! A backend at the level `sampled`, where most of its statements pass with no hook.
//!
//! All that it uses ends up in one of two places. A statement that fails or is found slow is reported by
//! itself (`singles`). The rest goes to the [`Estimator`](crate::Estimator) as an exact total, along with the
//! evidence by which that is divided among shapes: the round trips that end in a window (`windowed`), the
//! timer's ticks (`ticks`), the scans of the status entries (`scanned`), and the progress of batches (`batched`).

use std::sync::Arc;

use smallvec::SmallVec;
use yagpcc_common::{Labels, Window};
use yagpcc_model::{Metric, MetricSet, Owner, QueryKey, Report, Statement, Timestamp, sql::SqlText};

use super::{
    batched::BatchFinder,
    phase::Phase,
    ticks::{ExitedWorkers, TickRun},
    tracker::BackendTracker,
    usual_pipeline::UsualPipeline,
};
use crate::{
    builder::StatementOutcome,
    counters::ProcessCounters,
    estimate::{Evidence, SeenSpan, Subject, Unclaimed},
    event::{BackendEvent, BackendState, Observation, Occasion},
    output::Reporter,
    protocol::SocketBuffers,
    sample::IdleSample,
    snapshot::CounterSnapshot,
};

/// How many long runs are remembered for the round trip that they belong to.
const MAX_LONG_RUNS: usize = 16;

/// A recent statement that was long or reported by itself.
#[derive(Clone, Copy, Debug)]
pub struct CountedRun {
    pub shape: u64,
    pub last_seen: u64,
    /// The change count at that time, if it was read.
    pub changes: Option<u32>,
}

/// What only a sampled backend needs.
#[derive(Debug, Default)]
pub struct SamplingState {
    pub run: Option<TickRun>,
    pub batch: BatchFinder,
    pub usual_pipeline: UsualPipeline,
    /// The parallel workers whose statement no look has found since they were forked.
    pub exited_workers: Option<Box<ExitedWorkers>>,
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
    /// When a scan has last found the open statement.
    pub last_sighted: u64,
    pub long_runs: SmallVec<[CountedRun; 2]>,
    /// The `query_start` of the session's latest statement as it is shown, and when that was sent.
    shown: (Option<Timestamp>, u64),
    /// The owner that the last look has shown, and what all looks since the claim last moved have had in common.
    latest_owner: Arc<Owner>,
    common_owner: Arc<Owner>,
}

impl SamplingState {
    pub fn on_worker_exit(&mut self, worker: &ProcessCounters, born: u64) {
        // Workers that had exited before this one was forked may be those of another statement.
        let exited = match &mut self.exited_workers {
            Some(exited) if born <= exited.died => exited,
            none => none.insert(Box::new(ExitedWorkers { born, ..ExitedWorkers::default() })),
        };
        exited.born = exited.born.min(born);
        exited.died = born + worker.workers_lived;
        exited.used.merge(worker);
        if let Some(run) = &mut self.run {
            run.adopt(&mut self.exited_workers);
        }
    }

    /// Notes a call that has been counted by itself, so that the sample of its pipeline leaves it out.
    pub fn note_counted(&mut self, sql: &SqlText, last_seen: u64, changes: Option<u32>) {
        if self.long_runs.len() == MAX_LONG_RUNS {
            self.long_runs.remove(0);
        }
        self.long_runs.push(CountedRun { shape: sql.shape.id, last_seen, changes });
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

    fn note_owner(&mut self, owner: &Arc<Owner>) {
        if !Arc::ptr_eq(&self.latest_owner, owner) {
            self.common_owner = self.common_owner.either(owner);
            self.latest_owner = Arc::clone(owner);
        }
    }

    /// Keeps from the estimator the bytes of files that a single statement has been charged with before their deletion.
    pub(super) fn claim_spill(&mut self, bytes: u64) {
        self.claimed[Metric::SpillBytes] = self.claimed[Metric::SpillBytes].saturating_add(bytes);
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
        let owner = std::mem::replace(&mut self.common_owner, Arc::clone(&self.latest_owner));
        Unclaimed { owner, at: until.at, used, changes: changes.try_into().unwrap_or(0), uncounted_cpu }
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
    /// statement that the backend is in, and `buffers` are what a probe has copied at that moment.
    #[inline]
    pub(super) fn follow_level(
        &mut self,
        start: Option<Timestamp>,
        buffers: SocketBuffers,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        if now.is_sampled() {
            if self.sampling.is_none() {
                self.report_counted_calls(buffers, now, out);
                self.start_sampling(out);
            }
            if std::mem::take(&mut self.has_lost_track) {
                self.last_idle.window = Window::CLOSED;
            }
            return;
        }
        if let Some(sampling) = &self.sampling {
            let batch = sampling.batch.statement().cloned();
            if self.phase.open().is_some_and(|open| open.query_start != start) {
                self.end_unseen(now.at, out);
            }
            self.stop_sampling(out);
            if let Some(sql) = batch.filter(|_| !self.is_running()) {
                self.take_batch_from_estimates(sql, now.window);
            }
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
        self.follows_estimates = false;
        self.session.executed.set_sees_all(false);
        self.sampling = Some(Box::new(SamplingState {
            claimed: latest.counters,
            claimed_changes: latest.changes,
            last_inside: latest,
            latest_owner: Arc::clone(self.labelled.current()),
            common_owner: Arc::clone(self.labelled.current()),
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
            self.session.executed.set_sees_all(true);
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
            out.estimator.on_usage(key, &unclaimed, missing);
        }
    }

    fn next_key(&mut self, out: &mut Reporter) -> QueryKey {
        let ccnt = self.session.next_ccnt(|_| None, out);
        self.key().query(ccnt)
    }

    /// The owner by the labels that a look from outside has read, if it has.
    pub(super) fn owner_by_reading(&mut self, labels: Option<&Labels>) -> Arc<Owner> {
        let (Some(labels), Some(sampling)) = (labels, &mut self.sampling) else {
            return Arc::clone(self.labelled.current());
        };
        let owner = self.labelled.by_reading(labels);
        sampling.note_owner(&owner);
        owner
    }

    /// What the latest looks have all shown of the session's owner.
    pub(super) fn recent_owner(&self) -> Arc<Owner> {
        Arc::clone(self.sampling.as_ref().map_or(self.labelled.current(), |sampling| &sampling.common_owner))
    }

    /// Gives the estimator what the latest record has shown.
    pub(super) fn add_evidence(
        &mut self,
        sql: &SqlText,
        query_id: i64,
        evidence: Evidence,
        out: &mut Reporter,
    ) {
        let ended = self.totals.latest.at;
        let lasted = match evidence {
            Evidence::Sample { statement, .. } => statement.metrics[Metric::Elapsed],
            _ => 0,
        };
        let seen = SeenSpan { began: ended.saturating_sub(lasted), ended };
        self.add_evidence_of(&Arc::clone(&self.session.owner), seen, sql, query_id, evidence, out);
    }

    pub(super) fn add_evidence_of(
        &mut self,
        owner: &Arc<Owner>,
        seen: SeenSpan,
        sql: &SqlText,
        server_query_id: i64,
        evidence: Evidence,
        out: &mut Reporter,
    ) {
        if self.is_own {
            return;
        }
        let key = self.next_key(out);
        let executing = self.session.executed.resolve(sql, seen.began, out);
        let sql = executing.as_ref().unwrap_or(sql);
        out.estimator.add(Subject { owner, sql, server_query_id, key, window: self.window, seen }, evidence);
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
            if matches!(event, BackendEvent::Observed(_) | BackendEvent::Idle { .. }) {
                sampling.note_owner(self.labelled.current());
            }
        }
        match *event {
            BackendEvent::Observed(ref observation) => self.on_observation(observation, now, out),
            BackendEvent::Idle { ref trip, in_transaction } => {
                self.follow_transaction(in_transaction, out);
                if let Some(sampling) = &mut self.sampling {
                    sampling.batch.on_round_trip_end();
                }
                match trip {
                    Some(trip) => self.on_sampled_round_trip(trip, now, out),
                    None => self.on_round_trip_without_cost(now),
                }
                self.has_leftover_spill &= in_transaction;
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
            (Occasion::Request, _) => self.count_batch_calls(observation, now, out),
            (Occasion::Flush, _) if self.is_in_batch(&sql) => self.count_batch_calls(observation, now, out),
            (Occasion::Failure, BackendState::Preparing | BackendState::Executing) => {
                self.open_single(observation, sql, Arc::clone(self.labelled.current()), now, out);
            }
            _ => {}
        }
    }

    /// Makes a statement that the estimates cover the session's latest, unless one was within `every` nanoseconds.
    pub(super) fn show_as_latest(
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
        let mut statement = Statement { key: self.next_key(out), ..describe(self, out) };
        statement.sql =
            self.session.reported_text(statement.sql, out.clock.monotonic(statement.observed), out);
        out.send(Report::Sample(Arc::new(statement)));
    }

    /// Applies a reading from outside that has found the backend idle.
    pub(super) fn on_polled_idle(
        &mut self,
        idle: &IdleSample,
        owner: Arc<Owner>,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        let sql = self.analyze(idle.text.as_raw(), out);
        let since = idle.since.map_or(now.at, |since| out.clock.monotonic(since).min(now.at));
        let observation = Observation {
            occasion: Occasion::Poll,
            state: BackendState::Idle { in_transaction: idle.in_transaction },
            text: None,
            buffers: SocketBuffers::default(),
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
        self.has_leftover_spill &= idle.in_transaction;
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
            let mut builder = tracker.session.measure(0, sql, &begin, &end, out);
            builder.set_owner(owner);
            builder.set_level(now.untraced_level());
            builder.mark_missing(MetricSet::ALL.without(Metric::Elapsed.into()));
            builder.finish(StatementOutcome::Ended);
            builder.build()
        });
    }
}
