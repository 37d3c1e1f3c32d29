//! The messages and executors that the uprobes see begin and end.

use yagpcc_model::sql::SqlText;

use super::{Backend, Occasion, Open, Outcome, Stage};
use crate::{Mark, Plan, RawText, output::Output};

impl Backend {
    pub(super) fn begin(&mut self, text: RawText, received: Option<u64>, now: &Mark, out: &mut Output) {
        let sql = self.analyze(text, out);
        let start = self.is_running().then_some(now.at).or(received).unwrap_or(now.at);
        if let Some(open) = self.open.as_mut().filter(|open| open.source().matches(&sql)) {
            open.suspend();
            match open.stage {
                Stage::Preparing => {
                    open.resume(start);
                    open.traced = true;
                    return;
                }
                Stage::Suspended => return self.continuation = Some(Box::new(*now)),
                _ => {}
            }
        }
        // While the level changes, a round trip's first messages can pass before the uprobes are there.
        let mut begin = *now;
        if start != now.at && !self.boundary_stale {
            (begin.at, begin.reading) = (start, self.boundary.reading);
        }
        self.conclude(Outcome::Succeeded, now, out);
        self.open = Some(Open::traced(sql, &begin, &self.session, out));
    }

    /// Settles a pending continuation as a new run of the same text.
    pub(super) fn start_new_run(&mut self, out: &mut Output) {
        if let Some(begin) = self.continuation.take() {
            self.conclude(Outcome::Succeeded, &begin, out);
            self.open = Some(Open::traced(self.last_sql.clone(), &begin, &self.session, out));
        }
    }

    pub(super) fn execute(&mut self, row_limit: u64, now: &Mark, out: &mut Output) {
        if let (Some(open), Some(begin)) = (&mut self.open, self.continuation.take()) {
            open.resume(begin.at);
            open.traced = true;
        }
        let splits_strings = self.session.dispatch.is_none();
        if let Some(Open { stage: Stage::Completed(Some(completed)), .. }) =
            self.running().filter(|_| splits_strings)
        {
            // The string holds more statements than the part of it that we could read.
            let begin = **completed;
            self.conclude(Outcome::Succeeded, &begin, out);
            self.open =
                Some(Open::traced(SqlText { cut: true, ..SqlText::default() }, &begin, &self.session, out));
        }
        // `EXECUTE name` runs a second portal inside the first.
        if let Some(open) = self.running().filter(|open| !matches!(open.stage, Stage::Executing { .. })) {
            open.execute(now.at, row_limit);
        }
    }

    pub(super) fn complete(&mut self, rows: u64, now: &Mark, out: &mut Output) {
        let Some(open) = self.running() else { return };
        open.rows = open.rows.saturating_add(rows);
        open.stage = Stage::Completed(Some(Box::new(*now)));
        if let Some(next) = open.successor(now, out) {
            self.conclude(Outcome::Succeeded, now, out);
            self.open = Some(next);
        }
    }

    pub(super) fn nested_start(&mut self, plan: &Plan, now: &Mark, out: &mut Output) {
        let sql = plan.text.map(|text| self.analyze(text, out));
        let Some(open) = self.open.as_mut().filter(|open| open.paused.is_none()) else { return };
        // Bind runs the top-level plan under a copy of its text.
        if let Some(sql) = sql.filter(|sql| open.nested.is_inside_one() || !sql.matches(open.source())) {
            let sql = sql.inside(open.source());
            let top = open.ccnt(Occasion::NestedStart, now, &mut self.session, out);
            return open.nested.start(plan, sql, top, now, &mut self.session, out);
        }
        open.nested.own_plan = plan.query_desc;
        if let Some(dispatch) = self.session.dispatch.as_mut().filter(|_| plan.query_desc.is_some()) {
            dispatch.note_own_plan(now.ccnt, plan.generator);
        }
    }
}
