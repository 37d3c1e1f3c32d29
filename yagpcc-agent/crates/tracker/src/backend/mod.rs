//! One client backend: which statement it is in, and what it has used so far.

mod detail;
mod greenplum;
mod lean;
mod resume;
mod sampled;

use std::sync::Arc;

use yagpcc_common::Lost;
use yagpcc_model::{
    Failure, Login, Metric, MetricSet, Report, SessionKey, UNNUMBERED,
    sql::{Encoding, SqlText},
};

use crate::{
    Event, Mark, RawText, RoundTrip, Traits,
    dispatch::Dispatch,
    open::{Occasion, Open, Stage},
    output::Output,
    publish::{Outcome, Session, publish},
    reading::Reading,
    totals::Totals,
};

/// A Parse that is not executed is no statement, unless it took this long, as when it was blocked.
const SLOW_PARSE_NANOS: u64 = 100_000_000;

const WORKERS_SHARE: MetricSet = MetricSet::COUNTERS.without(MetricSet::BUFFERS);

#[derive(Debug)]
pub struct Backend {
    session: Session,
    encoding: Encoding,
    /// When it last went idle. At `lean` the next statement's figures count from here.
    boundary: Mark,
    /// Records were lost since then, so more than one statement may have run.
    boundary_stale: bool,
    /// The probes were away until then, so an earlier receive may be of any round trip.
    gap_until: u64,
    open: Option<Open>,
    /// A message began for a suspended statement's text: a further fetch if execution comes next,
    /// and otherwise the Bind of a new run.
    continuation: Option<Box<Mark>>,
    failure: Option<Failure>,
    /// Most backends repeat their last text, which saves analysing it.
    last_sql: SqlText,
    lost: Lost,
    /// Changes whenever the top-level statement may have, which makes a sample worthless.
    pub generation: u64,
    /// The same for the part of a sample that is about interconnects.
    pub interconnect_generation: u64,
    pub totals: Totals,
}

impl Backend {
    /// `at_login` is false for a backend that was already there, whose earlier statements are unknown.
    pub fn new(
        key: SessionKey,
        login: Login,
        encoding: Encoding,
        traits: Traits,
        now: &Mark,
        at_login: bool,
        out: &mut Output,
    ) -> Self {
        let counted = at_login.then_some(now.ccnt);
        let dispatch =
            traits.greenplum.filter(|_| key.id < UNNUMBERED).map(|it| Box::new(Dispatch::new(it, counted)));
        let mut totals = Totals::new(now, at_login);
        if dispatch.is_some() && !at_login {
            // Its executors count only from now, and earlier ones are gone.
            totals.partial |= MetricSet::COUNTERS;
        }
        let session =
            Session { numbers: out.ledger.begin(key), owner: Arc::clone(&login.owner), traits, dispatch };
        out.send(Report::SessionOpened(key, Box::new(login)));
        Self {
            session,
            encoding,
            boundary: *now,
            boundary_stale: false,
            gap_until: 0,
            open: None,
            continuation: None,
            failure: None,
            last_sql: SqlText::default(),
            lost: Lost::default(),
            generation: 0,
            interconnect_generation: 0,
            totals,
        }
    }

    pub const fn key(&self) -> SessionKey {
        self.session.numbers.session
    }

    fn running(&mut self) -> Option<&mut Open> {
        self.open.as_mut().filter(|open| open.paused.is_none())
    }

    pub fn is_running(&self) -> bool {
        self.continuation.is_some() || self.open.as_ref().is_some_and(|open| open.paused.is_none())
    }

    fn analyze(&mut self, raw: RawText, out: &mut Output) -> SqlText {
        if raw.bytes != self.last_sql.text.as_bytes() || raw.cut != self.last_sql.cut || self.last_sql.masked
        {
            self.last_sql = out.analyzer.analyze(&self.encoding.decode(raw.bytes, raw.cut), raw.cut);
        }
        self.last_sql.clone()
    }

    fn failure(&self, sqlstate: u64, message: RawText) -> Failure {
        Failure::from_packed(sqlstate, self.encoding.decode(message.bytes, message.cut).into())
    }

    /// `now` holds the process's own counters.
    pub fn apply(&mut self, event: &Event, now: &mut Mark, out: &mut Output) {
        let renamed = self.follow_reset(now, out);
        self.totals.advance(now);
        if !matches!(event, Event::Execute { .. }) {
            self.start_new_run(out);
        }
        if !matches!(
            event,
            Event::NestedStart(_)
                | Event::NestedEnd { .. }
                | Event::UtilityReturn { .. }
                | Event::NestedCatch { .. }
        ) {
            self.generation += 1;
        }
        match *event {
            Event::Begin { text, received } => self.begin(text, self.trusted(received), now, out),
            Event::Execute { row_limit } => self.execute(row_limit, now, out),
            Event::Complete { rows } => self.complete(rows, now, out),
            Event::Idle { ref trip, in_transaction } => self.idle(trip.as_ref(), in_transaction, now, out),
            Event::Error { sqlstate, message } => {
                let failure = self.failure(sqlstate, message);
                if let Some(open) = &mut self.open {
                    open.nested.close_all(Outcome::Failed(&failure), now, &self.session, out);
                    open.nested.own_plan = None;
                }
                self.failure = Some(failure);
            }
            Event::Interrupted { text, received } => {
                let sql = self.analyze(text, out);
                self.enter(sql, self.start_of(received, None, now, out), true, out);
            }
            Event::NestedStart(ref plan) => self.nested_start(plan, now, out),
            Event::NestedEnd { query_desc, rows } => {
                if let Some(open) = &mut self.open {
                    open.nested.end(query_desc, rows, now, &self.session, out);
                }
            }
            Event::UtilityReturn { stack_pointer } => {
                if let Some(open) = &mut self.open {
                    open.nested.utility_returned(stack_pointer, now, &self.session, out);
                }
            }
            Event::NestedCatch { sqlstate, message, stack_pointer } => {
                let failure = self.failure(sqlstate, message);
                if let Some(open) = &mut self.open {
                    open.nested.catch(&failure, stack_pointer, now, &self.session, out);
                }
            }
            Event::Exit { wait_status, received, .. } => self.exit(wait_status, received, now, out),
            Event::DispatchDone { .. } => {}
        }
        if let Some(id) = renamed.filter(|_| matches!(event, Event::Idle { .. })) {
            self.rename(id, out);
        }
    }

    fn idle(&mut self, trip: Option<&RoundTrip>, in_transaction: bool, now: &Mark, out: &mut Output) {
        if let Some(trip) = trip {
            self.describe(trip, now, out);
        } else if self.failure.is_some() && !self.is_running() {
            // Refused before it began, as for an invalid byte in its text.
            self.enter(SqlText::default(), now.at, false, out).flaws.missing |= Metric::Elapsed;
        }
        let failure = self.failure.take();
        if let Some(open) = self.running() {
            let may_go_on = match open.stage {
                Stage::Preparing => open.script.is_none(),
                Stage::Suspended => in_transaction,
                _ => false,
            };
            if may_go_on && failure.is_none() {
                open.paused = Some(Box::new(*now));
            } else {
                self.conclude(failure.as_ref().map_or(Outcome::Succeeded, Outcome::Failed), now, out);
            }
        }
        (self.boundary, self.boundary_stale) = (*now, false);
        self.totals.in_transaction = in_transaction;
        if let Some(dispatch) = &mut self.session.dispatch {
            dispatch.idle(now.ccnt, self.open.is_none());
        }
    }

    /// Ends the open statement, if there is one: at `now`, or when it paused.
    fn conclude(&mut self, mut outcome: Outcome, now: &Mark, out: &mut Output) {
        let Some(open) = &mut self.open else { return };
        if open.query_start.is_some() {
            out.checkpoints.remove(self.session.numbers.session.into());
        }
        let paused = open.paused.take();
        let end = paused.as_deref().unwrap_or(now);
        if paused.is_some() {
            outcome = Outcome::Succeeded;
        }
        open.suspend();
        let never_ran = matches!((&open.stage, outcome), (Stage::Preparing, Outcome::Succeeded));
        if !never_ran || open.ccnt.is_some() || end.at.saturating_sub(open.begin.at) >= SLOW_PARSE_NANOS {
            if matches!(outcome, Outcome::Failed(failure) if failure.is_syntax_error())
                && open.started.is_none()
            {
                // The whole string is parsed before any of it runs.
                open.absorb_script(out);
            }
            let inner = if end.mode == open.begin.mode { outcome } else { Outcome::Unknown };
            open.nested.close_all(inner, end, &self.session, out);
            let mut statement = open.statement(Occasion::End, end, &mut self.session, out);
            outcome.settle(&mut statement);
            statement.quality.outcome_missing |= self.session.traits.blind_to_errors;
            self.totals.add(&publish(statement, out));
        }
        if let Some(dispatch) = &mut self.session.dispatch {
            dispatch.conclude(Some(end.ccnt));
        }
        self.open = None;
    }

    fn exit(&mut self, wait_status: i32, received: Option<u64>, now: &Mark, out: &mut Output) {
        let killed = libc::WIFSIGNALED(wait_status);
        if killed
            && !self.is_running()
            && let Some(received) = received
        {
            // Before Linux 6.16 its memory, and the text in it, is gone by now.
            self.enter(SqlText::default(), received, false, out);
        }
        let death = match (killed, libc::WEXITSTATUS(wait_status)) {
            (true, _) => Some(format!("the backend was killed by signal {}", libc::WTERMSIG(wait_status))),
            (false, 0) => None,
            (false, code) => Some(format!("the backend exited with code {code}")),
        };
        let failure =
            self.failure.take().or(death.map(|message| Failure { sqlstate: String::new(), message }));
        let seen_through = self.open.as_ref().is_some_and(|open| open.traced);
        let otherwise = if seen_through { Outcome::Succeeded } else { Outcome::Unknown };
        self.conclude(failure.as_ref().map_or(otherwise, Outcome::Failed), now, out);
    }

    /// Reports the session's end, and that of any statement whose own was never seen.
    pub fn close(mut self, out: &mut Output) {
        if out.handover.is_some() {
            self.hand_over(out);
        }
        let last = self.totals.latest;
        self.conclude(Outcome::Unknown, &last, out);
        self.report_usage(out);
        out.ledger.end(&self.session.numbers);
        out.send(Report::SessionClosed(self.key()));
    }

    /// Takes in the kernel's count of lost records.
    #[inline]
    pub fn note_losses(&mut self, lost: Lost, out: &mut Output) {
        let Lost { top_level, nested } = self.lost.catch_up(lost);
        if top_level == 0 && nested == 0 {
            return;
        }
        if let Some(dispatch) = &mut self.session.dispatch {
            dispatch.traffic.has_gap = true;
        }
        self.totals.note_losses(u64::from(top_level) + u64::from(nested));
        if top_level != 0 {
            self.lose_track(out);
        } else if let Some(open) = &mut self.open {
            open.nested.close_all(Outcome::Unknown, &self.totals.latest, &self.session, out);
        }
    }

    /// For a backend that was found idle after these losses, which so take nothing from its next statement.
    pub fn note_idle_after(&mut self, lost: Lost) {
        if let Some(dispatch) = &mut self.session.dispatch {
            dispatch.conclude(Some(self.boundary.ccnt));
        }
        self.lost = lost;
        self.totals.note_losses(u64::from(lost.top_level) + u64::from(lost.nested));
    }

    /// Takes in that no probe saw its statements until `until`.
    pub fn note_gap(&mut self, until: u64, out: &mut Output) {
        self.gap_until = until;
        self.totals.note_losses(0);
        self.lose_track(out);
    }

    fn lose_track(&mut self, out: &mut Output) {
        let last = self.totals.latest;
        (self.continuation, self.failure, self.boundary_stale) = (None, None, true);
        self.conclude(Outcome::Unknown, &last, out);
        if let Some(dispatch) = &mut self.session.dispatch {
            dispatch.conclude(None);
        }
    }

    fn trusted(&self, received: Option<u64>) -> Option<u64> {
        received.filter(|&at| at >= self.gap_until)
    }

    /// A parallel worker's whole life counts toward the statement that its leader is running.
    pub fn add_worker(&mut self, worker: &Reading) {
        self.totals.add_worker(worker);
        if let Some(open) = self.running() {
            open.note_memory(worker);
        }
    }

    /// A parallel worker's records were lost, and with them its share.
    pub fn lose_worker(&mut self) {
        if let Some(open) = self.running() {
            open.flaws.partial |= WORKERS_SHARE;
        }
        self.totals.partial |= WORKERS_SHARE;
    }

    /// Sends the session's totals if they have changed.
    pub fn report_usage(&mut self, out: &mut Output) {
        if let Some(usage) = self.totals.usage(&self.session, out) {
            out.send(Report::Usage(Box::new(usage)));
        }
    }
}
