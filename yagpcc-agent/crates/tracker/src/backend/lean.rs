//! Round trips that the uprobes did not see.

use yagpcc_common::Window;
use yagpcc_model::{Metric, MetricSet, Timestamp, sql::SqlText};

use super::{handover::split_with_estimates, phase::Phase, tracker::BackendTracker};
use crate::{
    builder::StatementOutcome,
    event::RoundTrip,
    open_statement::OpenStatement,
    output::Reporter,
    protocol::{Companion, RequestPart, TripContent, TripFacts},
    snapshot::CounterSnapshot,
    texts::TextReader,
};

/// What is known of a message whose beginning no uprobe saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UntracedMessage {
    /// It may be a further fetch from a suspended statement.
    MayBeFetch,
    /// It continues no earlier execution.
    NewPortal,
}

impl BackendTracker {
    /// `received`, unless it is from before a gap, in which further round trips may have passed.
    pub(super) fn trusted_receive(&self, received: Option<u64>) -> Option<u64> {
        received.filter(|&at| at >= self.gap_until)
    }

    /// The monotonic time at which the present round trip began, from the best evidence that there is.
    pub(super) fn round_trip_start(
        &self,
        received: Option<u64>,
        activity_start: Option<Timestamp>,
        now: &CounterSnapshot,
        out: &Reporter,
    ) -> u64 {
        // With no receive since the last round trip, this one's request came along with that
        // one's, and it began when that one ended. That holds only if the socket hooks saw it all.
        let hooks_saw_all =
            self.last_idle.generation == now.generation && now.is_lean() && !self.has_lost_track;
        let start = match (self.trusted_receive(received), activity_start) {
            (Some(received), _) => received,
            (None, Some(activity_start)) if !hooks_saw_all => out.clock.monotonic(activity_start),
            (None, _) => self.last_idle.at,
        };
        start.min(now.at)
    }

    /// Makes `sql` the running statement, in a round trip that began at `start`. Rows 14 to 16 of the
    /// transition table.
    pub(super) fn enter_untraced(
        &mut self,
        sql: SqlText,
        start: u64,
        message: UntracedMessage,
        out: &mut Reporter,
    ) -> &mut OpenStatement {
        if let Phase::Paused { open, .. } = &mut self.phase {
            let may_continue = message == UntracedMessage::MayBeFetch || open.is_preparing();
            if may_continue && open.sent_text().matches(&sql) {
                open.traced = false;
                self.phase.go_on(start);
            } else {
                let last_idle = self.last_idle;
                self.end_statement(StatementOutcome::Succeeded, &last_idle, out);
            }
        }
        match self.phase.open_mut() {
            // A pipeline keeps the text under which it was first seen to be slow.
            Some(open) if !open.sent_text().matches(&sql) && !sql.is_missing() => open.marks.batch = true,
            Some(open) if open.sql.cut && sql.text.len() > open.sql.text.len() => open.sql = sql,
            Some(_) => {}
            None => self.phase = Phase::Running(self.open_untraced(sql, start)),
        }
        self.phase.open_mut().expect("a statement was open, or has just been opened")
    }

    fn open_untraced(&self, sql: SqlText, start: u64) -> OpenStatement {
        let mut open = OpenStatement::untraced(sql, &self.last_idle);
        open.begin.at = start;
        if self.has_lost_track {
            // The counters since `last_idle` have other statements in them.
            open.marks.missing = MetricSet::COUNTERS;
        } else if self.follows_estimates {
            open.marks.sampled = MetricSet::COUNTERS | MetricSet::TIMES;
        } else if start < self.last_idle.at {
            // It was running before the agent began to watch.
            open.marks.partial = MetricSet::COUNTERS;
        }
        open
    }

    /// Notes the window of a record that a hook on statements has made.
    #[inline]
    pub(super) fn enter_window(&mut self, window: Window) {
        if !window.continues(self.window) {
            self.transcript.on_gap();
        }
        self.window = window;
    }

    /// Notes the window and the time of a record from the middle of a round trip.
    fn enter_part(&mut self, now: &CounterSnapshot) {
        // A hook can make its record just after the window has closed.
        if now.window.is_open() {
            self.enter_window(now.window);
        }
        self.transcript.date_part(now.at);
    }

    /// Applies one receive of a request that takes several.
    pub fn on_request_part(&mut self, part: RequestPart, now: &CounterSnapshot, out: &mut Reporter) {
        self.enter_part(now);
        let mut texts =
            TextReader { analyzer: &mut out.analyzer, encoding: self.encoding, last: &mut self.last_sql };
        self.transcript.on_request_part(part, &mut texts);
    }

    /// Applies a flush that has come before the end of its round trip.
    pub fn on_reply_part(&mut self, bytes: &[u8], now: &CounterSnapshot) {
        self.enter_part(now);
        self.transcript.on_reply_part(bytes, now.at, now.changes.unwrap_or(0));
    }

    /// Notes that some of the reply has left while no socket hook followed it.
    pub fn on_unseen_flush(&mut self, now: &CounterSnapshot) {
        self.enter_part(now);
        self.transcript.on_unseen_flush();
    }

    /// What a round trip has run, by its bytes.
    #[inline]
    pub(super) fn read_round_trip(
        &mut self,
        trip: &RoundTrip,
        has_failed: bool,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) -> TripContent {
        self.enter_window(now.window);
        let facts = TripFacts { has_failed, was_received: trip.received.is_some() };
        let mut texts =
            TextReader { analyzer: &mut out.analyzer, encoding: self.encoding, last: &mut self.last_sql };
        self.transcript.finish(&trip.bytes, trip.text, facts, &mut texts)
    }

    /// Fills in from a round trip's record whatever the uprobes did not see.
    pub(super) fn apply_round_trip(&mut self, trip: &RoundTrip, now: &CounterSnapshot, out: &mut Reporter) {
        if matches!(&self.phase, Phase::Running(open) if open.traced) {
            return self.finish_traced(trip, now, out);
        }
        let content = self.read_round_trip(trip, self.pending_error.is_some(), now, out);
        let start = self.round_trip_start(trip.received, trip.activity_start, now, out);
        if let Some(rows) = content.rows_of_lone_statement()
            && self.has_seen_nothing_since(start)
        {
            return self.publish_lone(content, rows, trip.server_query_id, start, now, out);
        }
        let server_query_id = if content.is_batch { 0 } else { trip.server_query_id };
        self.add_untraced(content, start, now, out).server_query_id = server_query_id;
    }

    /// Makes the running statement stand for what a round trip has run that began at `start`.
    pub(super) fn add_untraced(
        &mut self,
        content: TripContent,
        start: u64,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) -> &mut OpenStatement {
        let TripContent { sql, calls, is_several, is_batch, lacks_start, mut summary, companions, .. } =
            content;
        let follows_estimates = self.follows_estimates;
        let is_pipeline = is_several || !companions.is_empty();
        for companion in companions {
            self.publish_companion(&companion, start, now, out);
        }
        let message = if summary.binds { UntracedMessage::NewPortal } else { UntracedMessage::MayBeFetch };
        let whole = is_pipeline.then(|| sql.clone());
        let open = self.enter_untraced(sql, start, message, out);
        if let Some(whole) = whole {
            // Samples have seen its statements one at a time, if at all.
            let has_seen_other = open.sql.shape.id != whole.shape.id;
            open.marks.batch = is_batch || (is_several && has_seen_other);
            open.sql = whole;
        }
        // A sample cannot see a Bind, and may have taken a new run for a further fetch.
        open.marks.batch |= summary.binds && open.is_suspended();
        open.calls = calls;
        if is_several && follows_estimates {
            open.marks.sampled |= split_with_estimates();
            summary.rows_partial = false;
        } else if is_several && lacks_start {
            open.marks.partial |= MetricSet::COUNTERS | MetricSet::TIMES | Metric::Elapsed;
        }
        open.apply_summary(&summary);
        open
    }

    /// Whether a round trip that began at `start` follows straight on the last one, with nothing to add to its record.
    const fn has_seen_nothing_since(&self, start: u64) -> bool {
        matches!(self.phase, Phase::Idle)
            && self.pending_error.is_none()
            && self.session.coordinator.is_none()
            && !self.has_lost_track
            && !self.follows_estimates
            && start >= self.last_idle.at
    }

    /// Reports a statement that has begun and succeeded in one round trip. It is rows 14 and 10 of the transition
    /// table in one step, since nearly all the statements of a busy server are such.
    #[inline]
    fn publish_lone(
        &mut self,
        content: TripContent,
        rows: u64,
        server_query_id: i64,
        start: u64,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        // The caller is about to replace this snapshot with `now`.
        self.last_idle.at = start;
        let ccnt = self.session.next_ccnt(|_| None, out);
        self.session.executed.on_statement(&content.sql, true);
        let sql = self.session.reported_text(content.sql, start, out);
        let mut builder = self.session.measure(ccnt, sql, &self.last_idle, now, out);
        builder.set_level(now.untraced_level());
        builder.set_server_query_id(server_query_id);
        builder.metrics_mut()[Metric::Rows] = rows;
        builder.mark_missing(MetricSet::INHERITED | Metric::StartupTime);
        builder.finish(StatementOutcome::Succeeded);
        self.settle_spill(&mut builder, content.summary.is_extended && self.totals.in_transaction);
        builder.quality_mut().outcome_missing = self.session.capabilities.blind_to_errors;
        self.totals.add_finished(&builder.publish(out));
    }

    /// Reports statements of a round trip that began at `start`, whose cost is in another record.
    pub(super) fn publish_companion(
        &mut self,
        companion: &Companion,
        start: u64,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        let ccnt = self.session.next_ccnt(|_| None, out);
        let begin = CounterSnapshot { at: start, ..*now };
        let sql = self.session.reported_text(companion.sql.clone(), start, out);
        let mut builder = self.session.measure(ccnt, sql, &begin, &begin, out);
        builder.set_level(now.untraced_level());
        builder.set_calls(companion.calls);
        builder.metrics_mut()[Metric::Rows] = companion.rows;
        builder.mark_missing(MetricSet::ALL.without(Metric::Rows.into()));
        builder.finish(StatementOutcome::Succeeded);
        // Its cost is in the session's totals all the same, so it brings no marks to those.
        self.totals.add_rows(companion.rows);
        builder.publish(out);
    }
}
