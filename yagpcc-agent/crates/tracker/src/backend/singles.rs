//! The statements that are reported by themselves at `sampled`: those that fail, and those found slow.
//!
//! No hook has seen such a statement begin, so its counters count from the first look inside it. For one that
//! uses the CPU, that is a timer tick. Its end is exact if a window or a uprobe of its own sees that, and is
//! otherwise the last look inside it.

use std::{ops::Range, sync::Arc};

use yagpcc_model::{Failure, Metric, MetricSet, Owner, sql::SqlText};

use super::{events::death, phase::Phase, ticks::is_next_message, tracker::BackendTracker};
use crate::{
    builder::StatementOutcome,
    estimate::{Evidence, LONG_TICKS},
    event::{BackendState, Observation, Occasion, ProcessExit, RoundTrip},
    open_statement::{ExecutionStage, OpenStatement},
    output::Reporter,
    protocol::{ExecutionEnd, SocketBuffers, TripContent},
    sample::StatementSample,
    snapshot::CounterSnapshot,
};

/// A statement that is found running at this age is reported by itself.
pub const SINGLE_AFTER_NANOS: u64 = 200_000_000;

impl BackendTracker {
    /// Opens the statement that an observation has found, unless it has been reported already. `owner` is by the labels
    /// at that moment.
    pub(super) fn open_single(
        &mut self,
        found: &Observation,
        sql: SqlText,
        owner: Arc<Owner>,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        let start = found.activity_start;
        let Some(sampling) = &mut self.sampling else { return };
        // A second error can follow the first while the statement is rolled back.
        if start.is_some() && sampling.reported == start {
            return;
        }
        sampling.last_inside = *now;
        let run = sampling.run.take_if(|run| run.is_of(start, &sql, now));
        sampling.batch.end();
        self.end_run(out);
        let found_began = start.map_or(now.at, |start| out.clock.monotonic(start).min(now.at));
        let began = run.as_ref().map_or(found_began, |run| run.began);
        let is_brief =
            now.at - began < SINGLE_AFTER_NANOS && run.as_ref().is_none_or(|run| run.ticks < LONG_TICKS);
        let first = run.as_ref().filter(|run| !is_brief && run.ticks > 0).map_or(*now, |run| run.first);
        self.session.owner = run.as_ref().map_or(owner, |run| Arc::clone(&run.owner));
        let sql = run.map(|run| run.sql).filter(|whole| sql.cut && !whole.cut).unwrap_or(sql);
        self.give_to_estimator(&first, out);

        let mut open = OpenStatement::untraced(sql, &first);
        open.begin.at = began;
        open.query_start = start;
        open.server_query_id = found.server_query_id;
        open.seen_executing = found.state == BackendState::Executing;
        if is_brief {
            open.marks.missing = MetricSet::COUNTERS | MetricSet::TIMES;
            self.add_evidence(&open.sql, found.server_query_id, Evidence::Uncosted, out);
        } else {
            open.marks.sampled = MetricSet::COUNTERS | MetricSet::TIMES;
        }
        self.revision += 1;
        self.phase = Phase::Running(open);
    }

    /// Whether the open statement is the one that an observation is of, or was the last before it went idle.
    fn is_single(&self, found: &Observation, sql: &SqlText, now: &CounterSnapshot, out: &Reporter) -> bool {
        let (Some(open), Some(sampling)) = (self.phase.open(), &self.sampling) else { return false };
        let inside = &sampling.last_inside;
        match (open.query_start, found.activity_start) {
            (Some(own), Some(start)) if own == start => true,
            // It is from before this level, and no sample has shown its start.
            (None, Some(start)) => out.clock.monotonic(start) <= inside.at.max(open.begin.at),
            _ => !open.seen_executing && open.sent_text().matches(sql) && is_next_message(inside, now),
        }
    }

    /// Moves the open statement on by an observation, and says whether that was of the statement. If the backend
    /// is idle, it has been so since the monotonic time `idle_since`.
    pub(super) fn follow_single(
        &mut self,
        found: &Observation,
        sql: &SqlText,
        idle_since: u64,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) -> bool {
        if self.phase.open().is_none() {
            return false;
        }
        if !self.is_single(found, sql, now, out) {
            let next_began = found.activity_start.map_or(now.at, |start| out.clock.monotonic(start));
            self.end_unseen(next_began.min(now.at), out);
            return false;
        }
        let (Some(open), Some(sampling)) = (self.phase.open_mut(), &mut self.sampling) else { return false };
        open.query_start = found.activity_start;
        open.seen_executing |= found.state == BackendState::Executing;
        let seen = std::mem::replace(&mut sampling.last_inside, *now).at.max(sampling.last_sighted);
        match (found.occasion, found.state) {
            // The backend has waited for this request, for a time that is not known.
            (Occasion::Request, BackendState::Idle { .. }) => {
                self.end_between(seen..now.at, now, out);
                return false;
            }
            (_, BackendState::Idle { .. }) => {
                self.end_with_rows(None, &CounterSnapshot { at: idle_since, ..*now }, out);
            }
            (Occasion::NextMessage, _) if open.seen_executing => {
                self.end_with_rows(found.buffers.last_rows(), now, out);
            }
            _ => {}
        }
        true
    }

    /// Ends the open statement, which the backend had left by the monotonic time `left_by`.
    pub(super) fn end_unseen(&mut self, left_by: u64, out: &mut Reporter) {
        if let Some(sampling) = &self.sampling {
            let inside = sampling.last_inside;
            self.end_between(inside.at.max(sampling.last_sighted)..left_by, &inside, out);
        }
    }

    /// Ends the open statement with these counters, in the middle of the span in which it must have ended.
    fn end_between(&mut self, span: Range<u64>, counters: &CounterSnapshot, out: &mut Reporter) {
        let Some(open) = self.phase.open_mut() else { return };
        open.marks.sampled |= MetricSet::COUNTERS | MetricSet::TIMES | Metric::Elapsed;
        let at = span.start.midpoint(span.end.max(span.start));
        self.end_with_rows(None, &CounterSnapshot { at, ..*counters }, out);
    }

    /// Ends the open statement as a success, with its rows if they are known. An error would have been seen.
    fn end_with_rows(&mut self, rows: Option<u64>, end: &CounterSnapshot, out: &mut Reporter) {
        let Some(open) = self.phase.open_mut() else { return };
        match rows {
            Some(rows) => open.rows = rows,
            None => open.marks.missing |= Metric::Rows,
        }
        self.end_single(StatementOutcome::Succeeded, end, out);
    }

    fn end_single(&mut self, outcome: StatementOutcome, end: &CounterSnapshot, out: &mut Reporter) {
        let (Some(open), Some(sampling)) = (self.phase.open_mut(), &mut self.sampling) else { return };
        open.traced = false;
        open.marks.batch |= open.sent_text().several;
        open.cover_rest_of_script(out);
        open.stage = ExecutionStage::Completed(None);
        open.keeps_portal &= self.totals.in_transaction;
        sampling.reported = open.query_start;
        sampling.claim(end);
        if matches!(outcome, StatementOutcome::Succeeded) {
            sampling.note_counted(&open.sql, end.at, None);
        }
        self.revision += 1;
        self.end_statement(outcome, end, out);
    }

    /// Ends the open statement, if there is one, at the end of a round trip. Returns whether that was its own.
    pub(super) fn end_single_with(
        &mut self,
        trip: &RoundTrip,
        content: &TripContent,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) -> bool {
        let found = Observation {
            occasion: Occasion::Poll,
            state: BackendState::Executing,
            text: None,
            buffers: SocketBuffers { reply: trip.bytes.reply, request: &[] },
            activity_start: trip.activity_start,
            server_query_id: trip.server_query_id,
        };
        if !self.follow_single(&found, &content.sql, now.at, now, out) {
            return false;
        }
        let Some(open) = self.phase.open_mut() else { return false };
        let summary = &content.summary;
        if content.is_several || summary.ending == ExecutionEnd::Unknown {
            // It has been the last statement of its pipeline.
            self.end_with_rows(found.buffers.last_rows(), now, out);
        } else {
            open.apply_summary(summary);
            self.end_single(StatementOutcome::Succeeded, now, out);
        }
        true
    }

    /// Ends the statement that has failed. No hook may be there to see the backend go idle.
    pub(super) fn end_failed(
        &mut self,
        failure: &Failure,
        is_fatal: bool,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        let is_idle = self.sampling.as_ref().is_some_and(|sampling| sampling.was_idle);
        if self.phase.open().is_none() && !is_fatal && is_idle {
            // It was refused before it began, as for an invalid byte in its text.
            self.give_to_estimator(now, out);
            let mut refused = OpenStatement::untraced(SqlText::default(), now);
            refused.marks.missing = MetricSet::COUNTERS | MetricSet::TIMES | Metric::Elapsed;
            self.phase = Phase::Running(refused);
        }
        self.end_single(StatementOutcome::Failed(failure), now, out);
    }

    pub(super) fn on_sampled_exit(&mut self, how: ProcessExit, now: &CounterSnapshot, out: &mut Reporter) {
        match death(how) {
            Some(failure) if matches!(how, ProcessExit::Signal(_)) => {
                self.end_single(StatementOutcome::Failed(&failure), now, out);
            }
            // The error that has ended the process was not seen, or it would have ended the statement too.
            Some(_) => {
                self.set_blind_to_errors(true);
                self.end_unseen(now.at, out);
            }
            None => self.end_unseen(now.at, out),
        }
    }

    /// Applies a reading from outside that has found the backend working on a statement.
    pub(super) fn on_polled_running(
        &mut self,
        sample: &StatementSample,
        owner: Arc<Owner>,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        let known = self.phase.open().map(|open| open.sent_text().clone()).unwrap_or_default();
        let sql = sample.text.as_ref().map_or(known, |text| self.analyze(text.as_raw(), out));
        let found = Observation {
            occasion: Occasion::Poll,
            state: if sample.executing { BackendState::Executing } else { BackendState::Preparing },
            text: None,
            buffers: SocketBuffers::default(),
            activity_start: sample.activity_start,
            server_query_id: sample.server_query_id,
        };
        if let Some(sampling) = &mut self.sampling {
            sampling.note_changes(now);
        }
        let age = sample.activity_start.map_or(0, |start| now.at.saturating_sub(out.clock.monotonic(start)));
        if !self.follow_single(&found, &sql, now.at, now, out)
            && age >= SINGLE_AFTER_NANOS
            && sample.text.is_some()
        {
            self.open_single(&found, sql, owner, now, out);
        }
    }
}
