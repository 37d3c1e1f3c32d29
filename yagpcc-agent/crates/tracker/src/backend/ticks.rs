//! The timer's ticks at `sampled`, gathered by the statement that they fall in.

use std::sync::Arc;

use yagpcc_common::limit;
use yagpcc_model::{Metric, MetricSet, Metrics, Owner, Timestamp, sql::SqlText};

use super::{scanned::Sighting, tracker::BackendTracker};
use crate::{
    counters::ProcessCounters,
    estimate::{Evidence, LONG_TICKS, LongRun, SeenSpan},
    event::{BackendState, Observation},
    output::Reporter,
    snapshot::CounterSnapshot,
    spill::SpillContext,
};

/// The change count rises by no more than this from a statement's Parse to its Execute.
const MAX_CHANGES_WHILE_PREPARING: u32 = 12;

const BETWEEN_STATEMENTS: Evidence = Evidence::Tick { is_in_execution: false };

/// The parallel workers of one statement that have exited.
#[derive(Debug, Default)]
pub struct ExitedWorkers {
    /// When the first of them was forked, and when the last has exited.
    pub born: u64,
    pub died: u64,
    pub used: ProcessCounters,
}

/// The ticks that have fallen in one statement. There are none if it has only been sighted.
#[derive(Debug)]
pub struct TickRun {
    /// The `query_start` of its latest message.
    pub start: Option<Timestamp>,
    /// When its first message that a tick has found began.
    pub began: u64,
    pub sql: SqlText,
    /// Its owner by the labels at the first look inside it.
    pub owner: Arc<Owner>,
    pub server_query_id: i64,
    pub ticks: u32,
    pub has_executed: bool,
    /// The counters at its first tick and at its last. Until it has had one, they are from before it.
    pub first: CounterSnapshot,
    pub last: CounterSnapshot,
    /// The last scan, or tick in a worker, that has found it.
    sighting: Option<Sighting>,
    /// What its parallel workers have used, which no tick counts.
    workers: Option<Box<Workers>>,
    /// It is a call of a batch, which counts it.
    is_in_batch: bool,
}

/// The summed counters of a statement's parallel workers that have exited.
#[derive(Debug, Default)]
struct Workers {
    all: ProcessCounters,
    /// When the last worker exited. The statement has run at least until then.
    died: u64,
    /// The sum over the workers that had exited by the first tick in their leader.
    at_first_tick: ProcessCounters,
    /// The sum over the workers that had exited by the last tick in their leader.
    at_last_tick: ProcessCounters,
}

/// Whether a statement that was being prepared at `before` can be the same one at `now`, in a later message.
pub fn is_next_message(before: &CounterSnapshot, now: &CounterSnapshot) -> bool {
    let changes = now.changes.zip(before.changes).map(|(now, before)| now.wrapping_sub(before));
    changes.is_some_and(|changes| changes <= MAX_CHANGES_WHILE_PREPARING)
}

impl TickRun {
    pub const fn new(
        sql: SqlText,
        owner: Arc<Owner>,
        began: u64,
        now: &CounterSnapshot,
        is_in_batch: bool,
    ) -> Self {
        Self {
            start: None,
            began,
            sql,
            owner,
            server_query_id: 0,
            ticks: 0,
            has_executed: false,
            first: *now,
            last: *now,
            sighting: None,
            workers: None,
            is_in_batch,
        }
    }

    /// Whether it is counted by itself, and not by the windows' samples of its like.
    pub const fn is_long(&self) -> bool {
        self.ticks >= LONG_TICKS || self.sighting.is_some() || self.workers.is_some()
    }

    /// When it was last known to be running.
    pub fn last_seen(&self) -> u64 {
        self.sighting.map_or(0, |sighting| sighting.at).max(self.last.at)
    }

    pub const fn on_sighting(&mut self, sighting: Sighting) {
        self.sighting = Some(sighting);
        self.has_executed = true;
    }

    fn workers_died(&self) -> u64 {
        self.workers.as_ref().map_or(0, |workers| workers.died)
    }

    /// Takes over the workers, if it was running when they were forked.
    pub fn adopt(&mut self, exited: &mut Option<Box<ExitedWorkers>>) {
        let running_until = self.last_seen().max(self.workers_died());
        if let Some(own) = exited.take_if(|workers| (self.began..=running_until).contains(&workers.born)) {
            let workers = self.workers.get_or_insert_default();
            workers.all.merge(&own.used);
            workers.died = own.died;
        }
    }

    fn add_tick(
        &mut self,
        tick: &Observation,
        now: &CounterSnapshot,
        exited: &mut Option<Box<ExitedWorkers>>,
    ) {
        self.start = tick.activity_start;
        self.ticks += 1;
        self.has_executed |= tick.state != BackendState::Preparing;
        self.server_query_id = tick.server_query_id;
        self.last = *now;
        if self.ticks == 1 {
            self.first = *now;
        }
        self.adopt(exited);
        if let Some(workers) = &mut self.workers {
            workers.at_last_tick = workers.all;
            if self.ticks == 1 {
                workers.at_first_tick = workers.all;
            }
        }
    }

    fn describe(&self) -> LongRun {
        let mut between = self.last.since(&self.first);
        let mut of_workers = Metrics::default();
        if let Some(workers) = &self.workers {
            let within = ProcessCounters::between(&workers.at_first_tick, &workers.at_last_tick);
            for metric in MetricSet::COUNTERS.iter() {
                between[metric] = between[metric].saturating_sub(within[metric]);
                of_workers[metric] = workers.all[metric];
            }
        }
        if self.workers.is_none() {
            SpillContext::default().keep_own_spill(&mut between);
        }
        // A later tick tells the end better than the scan does.
        let sighting = self.sighting.filter(|sighting| sighting.at >= self.last.at);
        let likely_end = sighting.map_or(0, |sighting| sighting.at.midpoint(sighting.next_at));
        LongRun {
            ticks: self.ticks,
            between,
            workers: of_workers,
            until_last_tick: self.last.at.saturating_sub(self.began),
            without_ticks: likely_end.max(self.workers_died()).saturating_sub(self.began),
        }
    }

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
        mut sql: SqlText,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        let Some(sampling) = &mut self.sampling else { return };
        let start = tick.activity_start;
        let is_idle = matches!(tick.state, BackendState::Idle { .. });
        if let Some(run) = sampling.run.as_mut().filter(|run| run.is_of(start, &sql, now)) {
            // A window has counted the statement by the ticks that it had when it ended.
            if is_idle && !run.is_long() && !run.is_in_batch {
                let (sql, query_id) = (run.sql.clone(), run.server_query_id);
                return self.add_evidence(&sql, query_id, BETWEEN_STATEMENTS, out);
            }
            return run.add_tick(tick, now, &mut sampling.exited_workers);
        }
        let is_reported = sampling.reported == start;
        // Between two messages of a batch, only the status entry has the text.
        if let Some(whole) = sampling.batch.statement().filter(|whole| sql.cut && sql.matches(whole)) {
            sql = whole.clone();
        }
        self.end_run(out);
        if is_reported || sql.is_missing() {
            return;
        }
        // The status entry's copy of a long text would pass for another shape.
        if sql.cut && sql.text.len() < limit::TEXT / 2 {
            return self.add_evidence(&sql, 0, Evidence::CutTick, out);
        }
        let is_in_batch = self.on_tick_in_batch(tick, &sql, now, out);
        if is_idle {
            if !is_in_batch {
                self.add_evidence(&sql, tick.server_query_id, BETWEEN_STATEMENTS, out);
            }
            return;
        }
        let Some(sampling) = &mut self.sampling else { return };
        let began = start.map_or(now.at, |start| out.clock.monotonic(start).min(now.at));
        let owner = Arc::clone(&self.session.owner);
        let run = sampling.run.insert(TickRun::new(sql, owner, began, now, is_in_batch));
        run.add_tick(tick, now, &mut sampling.exited_workers);
    }

    /// Gives the estimator the ticks of a statement that is over.
    pub(super) fn end_run(&mut self, out: &mut Reporter) {
        let Some(sampling) = &mut self.sampling else { return };
        let Some(mut run) = sampling.run.take().filter(|run| !run.is_in_batch) else { return };
        run.adopt(&mut sampling.exited_workers);
        let seen = SeenSpan { began: run.began, ended: run.last_seen() };
        if !run.is_long() {
            let tick = Evidence::Tick { is_in_execution: run.has_executed };
            return self.add_evidence_of(&run.owner, seen, &run.sql, run.server_query_id, tick, out);
        }
        let changes = run.last.changes.filter(|_| run.ticks > 0);
        sampling.note_counted(&run.sql, run.last_seen(), changes);
        let long = Evidence::LongRun(&run.describe());
        self.add_evidence_of(&run.owner, seen, &run.sql, run.server_query_id, long, out);
    }
}
