//! Round trips that the uprobes did not see, or saw only the start of.

use yagpcc_common::ProbeSet;
use yagpcc_model::{MetricSet, Timestamp, sql::SqlText};

use super::{Backend, Open, Outcome, Stage};
use crate::{Mark, RoundTrip, output::Output};

impl Backend {
    /// When the present round trip began.
    pub(super) fn start_of(
        &self,
        received: Option<u64>,
        stamp: Option<Timestamp>,
        now: &Mark,
        out: &Output,
    ) -> u64 {
        // With no receive since the last round trip, this one's request came along with that
        // one's, and it began when that one ended. That holds only if the socket hooks saw it all.
        let saw_it_all =
            self.boundary.mode == now.mode && now.mode.probe_set() == ProbeSet::Lean && !self.boundary_stale;
        let stamped = || stamp.filter(|_| !saw_it_all).map(|stamp| out.clock.monotonic(stamp));
        self.trusted(received).or_else(stamped).unwrap_or(self.boundary.at).min(now.at)
    }

    /// Makes `sql` the running statement, in a round trip whose beginning no uprobe saw.
    pub(super) fn enter(
        &mut self,
        sql: SqlText,
        start: u64,
        may_be_fetch: bool,
        out: &mut Output,
    ) -> &mut Open {
        let goes_on = self.open.as_ref().is_some_and(|open| {
            open.paused.is_none()
                || (open.source().matches(&sql) && (may_be_fetch || matches!(open.stage, Stage::Preparing)))
        });
        if !goes_on {
            let boundary = self.boundary;
            self.conclude(Outcome::Succeeded, &boundary, out);
        }
        if let Some(open) = &mut self.open {
            if open.paused.is_some() {
                open.resume(start);
                open.traced = false;
            }
            if !open.source().matches(&sql) && !sql.is_missing() {
                // A pipeline keeps the text under which it was first seen to be slow.
                open.flaws.batch = true;
            } else if open.sql.cut && sql.text.len() > open.sql.text.len() {
                open.sql = sql;
            }
            return self.open.as_mut().expect("it was just seen");
        }
        let open = self.open.insert(Open::new(sql, &self.boundary));
        open.begin.at = start;
        if self.boundary_stale {
            open.flaws.missing = MetricSet::COUNTERS;
        } else if start < self.boundary.at {
            // It was running before we began to watch.
            open.flaws.partial = MetricSet::COUNTERS;
        }
        open
    }

    /// Fills in from a round trip's record whatever the uprobes did not see.
    pub(super) fn describe(&mut self, trip: &RoundTrip, now: &Mark, out: &mut Output) {
        let open = if let Some(open) = self.open.as_mut().filter(|open| open.traced && open.paused.is_none())
        {
            let probes_may_be_gone = now.mode.probe_set() == ProbeSet::Lean;
            match open.stage {
                Stage::Completed(_) => open.flaws.batch |= probes_may_be_gone && trip.exchange.executions > 1,
                _ if probes_may_be_gone => {
                    open.absorb_script(out);
                    open.learn(&trip.exchange);
                }
                _ => open.suspend(),
            }
            open
        } else {
            let sql = self.analyze(trip.text, out);
            let start = self.start_of(trip.received, trip.activity_start, now, out);
            let open = self.enter(sql, start, !trip.exchange.binds, out);
            // A sample cannot see a Bind, and may have taken a new run for a further fetch.
            open.flaws.batch |= trip.exchange.binds && matches!(open.stage, Stage::Suspended);
            open.learn(&trip.exchange);
            open
        };
        open.server_query_id = trip.server_query_id;
    }
}
