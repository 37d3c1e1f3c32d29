//! A round trip in the middle of which the level changes.
//!
//! | The level goes | The rest of the round trip |
//! |---|---|
//! | From `detail` to `lean` | Is read from its reply, after the last command tag that a uprobe has seen |
//! | From `lean` to `sampled` | Is estimated. The calls that its flushes have shown are reported at once. |
//! | From `sampled` to `lean` | Is read from its reply, and counts from the last tick if it is a batch |
//!
//! The last two can be off by the calls in one send buffer, so their figures are marked sampled.

use yagpcc_common::Window;
use yagpcc_model::{Metric, MetricSet, sql::SqlText};

use super::{phase::Phase, tracker::BackendTracker};
use crate::{
    builder::StatementOutcome,
    estimate::Evidence,
    event::RoundTrip,
    open_statement::{ExecutionStage, OpenStatement},
    output::Reporter,
    protocol::{SocketBuffers, TripContent},
    snapshot::CounterSnapshot,
    texts::TextReader,
};

/// The figures of a batch that depend on the moment at which the estimates took it over or gave it back.
pub fn split_with_estimates() -> MetricSet {
    MetricSet::COUNTERS | MetricSet::TIMES | Metric::Elapsed | Metric::Rows
}

impl BackendTracker {
    /// Ends a round trip that uprobes saw begin. If they have gone since, its bytes tell what has followed.
    pub(super) fn finish_traced(&mut self, trip: &RoundTrip, now: &CounterSnapshot, out: &mut Reporter) {
        let has_bytes = now.is_lean() || !trip.bytes.reply.is_empty();
        let content = has_bytes.then(|| self.read_round_trip(trip, self.pending_error.is_some(), now, out));
        self.transcript.on_gap();
        let Phase::Running(open) = &mut self.phase else { return };
        let Some(content) = content else {
            open.server_query_id = trip.server_query_id;
            return open.suspend_if_executing();
        };
        let is_listing = content.is_batch && content.sql.shape.id != open.sql.shape.id;
        self.add_untraced_rest(content, now, out);
        if let Some(open) = self.phase.running_mut() {
            open.server_query_id = if is_listing { 0 } else { trip.server_query_id };
        }
    }

    /// Adds what the round trip has run since the last record of a uprobe.
    fn add_untraced_rest(&mut self, content: TripContent, now: &CounterSnapshot, out: &mut Reporter) {
        let Phase::Running(open) = &mut self.phase else { return };
        let is_same_text = open.sent_text().matches(&content.sql);
        if let ExecutionStage::Completed(Some(completed)) = &open.stage {
            let has_other_failed = self.pending_error.is_some() && !is_same_text;
            if content.summary.executions == 0 && !has_other_failed {
                return;
            }
            // On Greenplum one statement stands for the whole of its string.
            if !open.sql.several {
                let begin = **completed;
                let sql = if is_same_text && !content.is_batch { &open.sql } else { &content.sql }.clone();
                self.end_statement(StatementOutcome::Succeeded, &begin, out);
                self.phase = Phase::Running(OpenStatement::untraced(sql, &begin));
            }
        }
        for companion in &content.companions {
            self.publish_companion(companion, now.at, now, out);
        }
        let Phase::Running(open) = &mut self.phase else { return };
        if content.is_several || !content.companions.is_empty() {
            // The statement that the uprobes saw last stands for the rest of the pipeline.
            open.marks.batch = content.is_batch;
            open.sql = content.sql;
            open.calls = content.calls;
        } else {
            open.marks.batch |= content.summary.executions > 1;
            open.cover_rest_of_script(out);
        }
        open.apply_summary(&content.summary);
    }

    /// Reports the calls of a long round trip that the socket hooks have counted, as the level falls to `sampled`.
    /// `buffers` are those of the first look at that level, and `now` has the process's own counters.
    pub(super) fn report_counted_calls(
        &mut self,
        buffers: SocketBuffers,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        let Some(progress) = self.transcript.counted_progress() else { return };
        let mut now = *now;
        self.totals.advance(&mut now);
        let start = self.running_since(self.transcript.began());
        let shown = self.last_sql.clone();
        let mut texts =
            TextReader { analyzer: &mut out.analyzer, encoding: self.encoding, last: &mut self.last_sql };
        let content = self.transcript.cut_short(buffers, shown, &mut texts);
        if content.calls > 1 && progress.calls > 0 {
            // The estimate of the rest need not wait for a window to learn what one call does.
            let evidence = Evidence::BatchCalls {
                calls: progress.calls,
                rows: Some(progress.rows),
                changes: progress.changes.into(),
                elapsed: progress.nanos,
            };
            self.add_evidence(&content.sql, 0, evidence, out);
        }
        if self.phase.running().is_some_and(|open| open.traced) {
            self.add_untraced_rest(content, &now, out);
        } else {
            self.add_untraced(content, start, &now, out);
        }
        if let Some(open) = self.phase.open_mut() {
            open.marks.sampled |= split_with_estimates();
        }
        self.revision += 1;
        self.end_statement(StatementOutcome::Succeeded, &now, out);
        self.last_idle = now;
    }

    /// Lets the socket hooks go on with a batch of `sql` from where its estimate has stopped.
    pub(super) fn take_batch_from_estimates(&mut self, sql: SqlText, window: Window) {
        self.enter_window(window);
        self.transcript.on_known_batch(sql);
        self.last_idle = CounterSnapshot { window, ..self.totals.latest };
        self.follows_estimates = true;
    }
}
