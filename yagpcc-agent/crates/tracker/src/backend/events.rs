//! Routes a backend's events, and handles those that come at every level: errors, going idle, and the exit.

use yagpcc_model::{
    Failure, Metric, Timestamp,
    sql::{SqlText, TextEnding},
};

use super::{lean::UntracedMessage, tracker::BackendTracker};
use crate::{
    builder::StatementOutcome,
    event::{BackendEvent, EncodedText, ProcessExit, RoundTrip},
    open_statement::ExecutionStage,
    output::Reporter,
    protocol::SocketBuffers,
    snapshot::CounterSnapshot,
};

impl BackendTracker {
    /// Applies one event. `now` comes in with the process's own counters, and has its finished workers'
    /// added.
    pub fn apply(&mut self, event: &BackendEvent, now: &mut CounterSnapshot, out: &mut Reporter) {
        let postponed_id = self.follow_session_reset(now, out);
        let buffers =
            if let BackendEvent::Observed(look) = event { look.buffers } else { SocketBuffers::default() };
        self.follow_level(self.statement_of(event), buffers, now, out);
        self.totals.advance(now);
        if !matches!(event, BackendEvent::Execute { .. }) {
            self.start_new_run_if_continuing(out);
        }
        if !event.keeps_statement() {
            self.revision += 1;
        }
        if self.sampling.is_some() && self.apply_while_sampled(event, now, out) {
            return;
        }
        match *event {
            BackendEvent::Observed(ref observation) => self.on_first_request(observation, now, out),
            BackendEvent::Begin { text, received, unsent } => self.on_begin(text, received, unsent, now, out),
            BackendEvent::Execute { row_limit } => self.on_execute(row_limit, now, out),
            BackendEvent::Complete { rows, unsent } => {
                self.transcript.on_traced_tag(unsent);
                self.on_complete(rows, now, out);
            }
            BackendEvent::Idle { ref trip, in_transaction } => {
                self.follow_transaction(in_transaction, out);
                self.on_idle(trip.as_ref(), now, out);
                self.has_leftover_spill &= in_transaction;
                if let Some(id) = postponed_id {
                    self.change_session_id(id, out);
                }
            }
            BackendEvent::Error { sqlstate, message, .. } => {
                self.on_error(self.failure(sqlstate, message), now, out);
            }
            BackendEvent::Interrupted { text, received } => {
                let sql = self.analyze(text, out);
                let start = self.round_trip_start(received, None, now, out);
                self.enter_untraced(sql, start, UntracedMessage::MayBeFetch, out);
            }
            BackendEvent::NestedStart(ref call) => self.on_nested_start(call, now, out),
            BackendEvent::NestedEnd { query_desc, rows } => {
                if let Some(open) = self.phase.open_mut() {
                    open.nested.on_executor_end(query_desc, rows, now, &self.session, out);
                }
            }
            BackendEvent::UtilityReturn { stack_pointer } => {
                if let Some(open) = self.phase.open_mut() {
                    open.nested.on_utility_return(stack_pointer, now, &self.session, out);
                }
            }
            BackendEvent::NestedCatch { sqlstate, message, stack_pointer } => {
                let failure = self.failure(sqlstate, message);
                if let Some(open) = self.phase.open_mut() {
                    open.nested.on_catch(&failure, stack_pointer, now, &self.session, out);
                }
            }
            BackendEvent::Exit { how, received, .. } => self.on_exit(how, received, now, out),
            BackendEvent::DispatchDone { .. } => {}
        }
    }

    /// The `query_start` of the statement that an event is about, as far as that is known.
    #[inline]
    fn statement_of(&self, event: &BackendEvent) -> Option<Timestamp> {
        match event {
            BackendEvent::Idle { trip, .. } => trip.as_ref()?.activity_start,
            BackendEvent::Observed(observation) => observation.activity_start,
            BackendEvent::Begin { .. } => None,
            _ => self.phase.open()?.query_start,
        }
    }

    pub(super) fn failure(&self, sqlstate: u64, message: EncodedText) -> Failure {
        Failure::from_packed(
            sqlstate,
            self.encoding.decode(message.bytes, TextEnding::from_cut(message.cut)).into(),
        )
    }

    /// The nested statements end here. The top-level one goes on until the backend has rolled back.
    fn on_error(&mut self, failure: Failure, now: &CounterSnapshot, out: &mut Reporter) {
        if let Some(open) = self.phase.open_mut() {
            open.nested.close_all(StatementOutcome::Failed(&failure), now, &self.session, out);
            open.nested.top_level_plan = None;
        }
        self.pending_error = Some(failure);
    }

    /// Opens a statement for an error that came before any began, as for an invalid byte in its text.
    pub(super) fn open_if_refused(&mut self, now: &CounterSnapshot, out: &mut Reporter) {
        if self.pending_error.is_some() && !self.is_running() {
            let refused = self.enter_untraced(SqlText::default(), now.at, UntracedMessage::NewPortal, out);
            refused.marks.missing |= Metric::Elapsed;
        }
    }

    /// Rows 9 and 10 of the transition table.
    fn on_idle(&mut self, trip: Option<&RoundTrip>, now: &CounterSnapshot, out: &mut Reporter) {
        if let Some(trip) = trip {
            self.apply_round_trip(trip, now, out);
        } else {
            self.transcript.on_idle();
            self.open_if_refused(now, out);
        }
        let failure = self.pending_error.take();
        if let Some(open) = self.phase.running_mut() {
            open.keeps_portal &= self.totals.in_transaction;
            let may_go_on = match open.stage {
                ExecutionStage::Preparing => open.script.is_none(),
                // A portal ends with its transaction.
                ExecutionStage::Suspended => self.totals.in_transaction,
                ExecutionStage::Executing { .. } | ExecutionStage::Completed(_) => false,
            };
            match &failure {
                Some(failure) => self.end_statement(StatementOutcome::Failed(failure), now, out),
                None if may_go_on => self.phase.pause(now),
                None => self.end_statement(StatementOutcome::Succeeded, now, out),
            }
        }
        self.last_idle = *now;
        self.has_lost_track = false;
        self.follows_estimates = false;
        if let Some(coordinator) = &mut self.session.coordinator {
            if self.phase.open().is_none() {
                coordinator.set_last_count(now.ccnt);
            }
            coordinator.end_round_trip();
        }
    }

    /// Row 17 of the transition table.
    pub(super) fn on_exit(
        &mut self,
        how: ProcessExit,
        received: Option<u64>,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        if matches!(how, ProcessExit::Signal(_))
            && !self.is_running()
            && let Some(received) = received
        {
            // Before Linux 6.16 its memory, and the text in it, is gone by now.
            self.enter_untraced(SqlText::default(), received, UntracedMessage::NewPortal, out);
        }
        let failure = self.pending_error.take().or_else(|| death(how));
        let outcome = match &failure {
            Some(failure) => StatementOutcome::Failed(failure),
            None if self.phase.open().is_some_and(|open| open.traced) => StatementOutcome::Succeeded,
            None => StatementOutcome::Lost,
        };
        self.end_statement(outcome, now, out);
    }
}

/// The failure of a statement whose backend ended in this way without raising an error.
pub(super) fn death(how: ProcessExit) -> Option<Failure> {
    let message = match how {
        ProcessExit::Clean => return None,
        ProcessExit::Code(code) => format!("the backend exited with code {code}"),
        ProcessExit::Signal(signal) => format!("the backend was killed by signal {signal}"),
    };
    Some(Failure { sqlstate: String::new(), message })
}
