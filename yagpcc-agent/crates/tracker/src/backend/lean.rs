//! Round trips that the uprobes did not see, or saw only the start of.

use yagpcc_model::{MetricSet, Timestamp, sql::SqlText};

use super::{phase::Phase, tracker::BackendTracker};
use crate::{
    builder::StatementOutcome,
    event::RoundTrip,
    open_statement::{ExecutionStage, OpenStatement},
    output::Reporter,
    snapshot::CounterSnapshot,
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
        } else if start < self.last_idle.at {
            // It was running before the agent began to watch.
            open.marks.partial = MetricSet::COUNTERS;
        }
        open
    }

    /// Fills in from a round trip's record whatever the uprobes did not see.
    pub(super) fn apply_round_trip(&mut self, trip: &RoundTrip, now: &CounterSnapshot, out: &mut Reporter) {
        let summary = &trip.summary;
        if let Phase::Running(open) = &mut self.phase
            && open.traced
        {
            // At `lean` the uprobes that saw the statement begin may have gone since.
            match open.stage {
                ExecutionStage::Completed(_) => open.marks.batch |= now.is_lean() && summary.executions > 1,
                _ if now.is_lean() => {
                    open.cover_rest_of_script(out);
                    open.apply_summary(summary);
                }
                _ => open.suspend_if_executing(),
            }
            open.server_query_id = trip.server_query_id;
            return;
        }
        let sql = self.analyze(trip.text, out);
        let start = self.round_trip_start(trip.received, trip.activity_start, now, out);
        let message = if summary.binds { UntracedMessage::NewPortal } else { UntracedMessage::MayBeFetch };
        let open = self.enter_untraced(sql, start, message, out);
        // A sample cannot see a Bind, and may have taken a new run for a further fetch.
        open.marks.batch |= summary.binds && open.is_suspended();
        open.apply_summary(summary);
        open.server_query_id = trip.server_query_id;
    }
}
