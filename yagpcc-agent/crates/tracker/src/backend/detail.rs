//! The messages and executors that the uprobes see begin and end, at the `detail` level.

use yagpcc_model::sql::SqlText;

use super::{phase::Phase, tracker::BackendTracker};
use crate::{
    builder::StatementOutcome,
    coordinator::KeyOccasion,
    event::{EncodedText, NestedCall},
    open_statement::{ExecutionStage, OpenStatement},
    output::Reporter,
    snapshot::CounterSnapshot,
};

impl BackendTracker {
    /// Rows 1 to 4 of the transition table.
    pub(super) fn on_begin(
        &mut self,
        text: EncodedText,
        received: Option<u64>,
        unsent: usize,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        let sql = self.analyze(text, out);
        self.enter_window(now.window);
        self.transcript.on_traced_message(&sql, unsent);
        // Only a round trip's first message begins when the request is received.
        let start = if self.is_running() { now.at } else { self.trusted_receive(received).unwrap_or(now.at) };
        if let Some(open) = self.phase.open_mut()
            && open.sent_text().matches(&sql)
        {
            open.suspend_if_executing();
            if open.is_preparing() {
                open.keeps_portal = true;
                open.traced = true;
                self.phase.go_on(start);
                return;
            }
            if open.is_suspended() {
                self.phase.begin_continuation(now);
                return;
            }
        }
        // While the level changes, a round trip's first messages can pass before the uprobes are there.
        let mut begin = *now;
        if start != now.at && !self.has_lost_track {
            begin.at = start;
            begin.counters = self.last_idle.counters;
        }
        self.end_statement(StatementOutcome::Succeeded, now, out);
        self.phase = Phase::Running(OpenStatement::traced(sql, &begin, &self.session, out));
    }

    /// Row 12 of the transition table: no execution has followed the message, so it was the Bind of a new
    /// run.
    #[inline]
    pub(super) fn start_new_run_if_continuing(&mut self, out: &mut Reporter) {
        if let Phase::Continuing { message, .. } = &self.phase {
            let begin = **message;
            self.end_and_open_next(self.last_sql.clone(), &begin, out);
        }
    }

    fn end_and_open_next(&mut self, sql: SqlText, at: &CounterSnapshot, out: &mut Reporter) {
        self.end_statement(StatementOutcome::Succeeded, at, out);
        self.phase = Phase::Running(OpenStatement::traced(sql, at, &self.session, out));
    }

    /// Rows 5, 6 and 11 of the transition table.
    pub(super) fn on_execute(&mut self, row_limit: u64, now: &CounterSnapshot, out: &mut Reporter) {
        if let Phase::Continuing { open, message, .. } = &mut self.phase {
            open.traced = true;
            let fetch_began = message.at;
            self.phase.go_on(fetch_began);
        }
        let splits_strings = self.session.coordinator.is_none();
        if splits_strings
            && let Phase::Running(open) = &self.phase
            && let ExecutionStage::Completed(Some(completed)) = &open.stage
        {
            // The string holds more statements than the part of it that the probe could read.
            let begin = **completed;
            self.end_and_open_next(SqlText { cut: true, ..SqlText::default() }, &begin, out);
        }
        // `EXECUTE name` runs a second portal inside the first, which is no new execution.
        if let Phase::Running(open) = &mut self.phase
            && !matches!(open.stage, ExecutionStage::Executing { .. })
        {
            open.begin_execution(now.at, row_limit);
        }
    }

    /// Rows 7 and 8 of the transition table.
    pub(super) fn on_complete(&mut self, rows: u64, now: &CounterSnapshot, out: &mut Reporter) {
        let Phase::Running(open) = &mut self.phase else { return };
        open.rows = open.rows.saturating_add(rows);
        open.stage = ExecutionStage::Completed(Some(Box::new(*now)));
        if let Some(next) = open.next_in_script(now, out) {
            self.end_statement(StatementOutcome::Succeeded, now, out);
            self.phase = Phase::Running(next);
        }
    }

    pub(super) fn on_nested_start(&mut self, call: &NestedCall, now: &CounterSnapshot, out: &mut Reporter) {
        let sql = call.text.map(|text| self.analyze(text, out));
        let Phase::Running(open) = &mut self.phase else { return };
        open.nested.on_probes(now, &self.session, out);
        // Bind runs the top-level plan under a copy of its text, which is no nested statement.
        if let Some(sql) = sql
            && (open.nested.is_inside_one() || !sql.matches(open.sent_text()))
        {
            let sql = sql.inside(open.sent_text());
            let top_level = open.ensure_ccnt(KeyOccasion::NestedStart, now, &mut self.session, out);
            open.nested.on_start(call, sql, top_level, now, &mut self.session, out);
            return;
        }
        open.nested.top_level_plan = call.query_desc;
        if let Some(coordinator) = &mut self.session.coordinator
            && call.query_desc.is_some()
        {
            coordinator.on_top_level_plan(now.ccnt, call.generator);
        }
    }
}
