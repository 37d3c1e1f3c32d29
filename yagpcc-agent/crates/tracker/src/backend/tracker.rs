//! The tracker of one backend: its fields, its beginning and end, and the ending of a statement.

use std::sync::Arc;

use yagpcc_common::{Lost, Window};
use yagpcc_model::{
    Failure, Login, MetricSet, Report, RoleDirectory, SessionKey, UNNUMBERED,
    sql::{Encoding, SqlText},
};

use super::{phase::Phase, sampled::SamplingState};
use crate::{
    builder::{StatementBuilder, StatementOutcome},
    capabilities::ServerCapabilities,
    coordinator::{CoordinatorState, KeyOccasion},
    counters::ProcessCounters,
    event::{EncodedText, ProcessExit},
    executed::ExecutedTexts,
    output::Reporter,
    owners::SessionOwner,
    protocol::{PreparedTextReader, Transcript},
    session::ProbedSession,
    snapshot::CounterSnapshot,
    spill::SpillContext,
    texts::TextReader,
    totals::SessionTotals,
};

/// A Parse that is not executed is no statement, unless it took this long, as when it was blocked.
const SLOW_PARSE_NANOS: u64 = 100_000_000;

/// The SQLSTATE of an `EXECUTE` whose name stands for nothing.
const NO_SUCH_STATEMENT: &str = "26000";

/// When in its life a backend was first seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FirstSeen {
    AtLogin,
    /// It was there already, so its earlier statements are unknown.
    Later,
}

/// A backend that is about to be tracked.
pub struct NewBackend {
    pub key: SessionKey,
    pub login: Login,
    pub encoding: Encoding,
    pub capabilities: ServerCapabilities,
    pub first_seen: FirstSeen,
    pub prepared_texts: Option<Arc<dyn PreparedTextReader>>,
    pub roles: Arc<RoleDirectory>,
}

/// Turns the events and samples of one client's backend into statements. `phase.rs` has the transition table.
#[derive(Debug)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct BackendTracker {
    pub(super) session: ProbedSession,
    /// The owner by the session's latest labels.
    pub(super) labelled: SessionOwner,
    pub(super) encoding: Encoding,
    pub(super) phase: Phase,
    /// The error of the present round trip, which its `Idle` or `Exit` will report.
    pub(super) pending_error: Option<Failure>,
    /// The moment at which the backend last went idle. At `lean` the next statement's figures count from
    /// here.
    pub(super) last_idle: CounterSnapshot,
    /// Records were lost since `last_idle`, so more than one statement may have run.
    pub(super) has_lost_track: bool,
    /// `last_idle` is the last look inside a batch at `sampled`, which has gone on since.
    pub(super) follows_estimates: bool,
    /// The probes were away until this monotonic time, so an earlier receive may be of any round trip.
    pub(super) gap_until: u64,
    /// A statement of the present transaction has left temporary files.
    pub(super) has_leftover_spill: bool,
    /// The text analysed last.
    pub(super) last_sql: SqlText,
    pub(super) transcript: Transcript,
    /// The window of the last record that a hook on statements has made.
    pub(super) window: Window,
    /// `None` unless the backend was last seen at `sampled`.
    pub(super) sampling: Option<Box<SamplingState>>,
    /// The change count at which the backend was last found idle from outside.
    pub(super) polled_changes: Option<u32>,
    /// It is one of the agent's own connections, whose work is in no estimate.
    pub(super) is_own: bool,
    /// The kernel's count of this backend's lost records, as last seen.
    pub(super) lost: Lost,
    pub(super) revision: u64,
    pub(super) network_revision: u64,
    pub(super) totals: SessionTotals,
}

impl BackendTracker {
    /// Begins to track a backend whose counters are `now`, and reports its session.
    pub fn new(backend: NewBackend, now: &CounterSnapshot, out: &mut Reporter) -> Self {
        let NewBackend { key, login, encoding, capabilities, first_seen, prepared_texts, roles } = backend;
        let mut totals = SessionTotals::new(now);
        let mut coordinator = None;
        if first_seen == FirstSeen::Later {
            totals.mark_gap();
        }
        // A connection straight to a segment has no session id, and the server counts none of its statements.
        if let Some(greenplum) = capabilities.greenplum
            && key.id < UNNUMBERED
        {
            let last_count = match first_seen {
                FirstSeen::AtLogin => Some(now.ccnt),
                FirstSeen::Later => {
                    // Its executors count only from now, and earlier ones are gone.
                    totals.partial |= MetricSet::COUNTERS;
                    None
                }
            };
            coordinator = Some(Box::new(CoordinatorState::new(greenplum, last_count)));
        }
        let labelled = SessionOwner::new(&login.owner, encoding, roles, coordinator.is_some());
        let session = ProbedSession {
            lease: out.ccnts.lease(key),
            owner: Arc::clone(labelled.current()),
            executed: ExecutedTexts::new(prepared_texts.clone(), encoding),
            capabilities,
            coordinator,
        };
        out.send(Report::SessionOpened(key, Box::new(login)));
        Self {
            session,
            labelled,
            encoding,
            phase: Phase::Idle,
            pending_error: None,
            last_idle: *now,
            has_lost_track: false,
            follows_estimates: false,
            gap_until: 0,
            has_leftover_spill: false,
            last_sql: SqlText::default(),
            transcript: Transcript::new(prepared_texts),
            window: now.window,
            sampling: None,
            polled_changes: None,
            is_own: false,
            lost: Lost::default(),
            revision: 0,
            network_revision: 0,
            totals,
        }
    }

    pub const fn key(&self) -> SessionKey {
        self.session.key()
    }

    pub const fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// Whether the backend is known to be working on a statement.
    pub const fn is_running(&self) -> bool {
        self.phase.is_busy()
    }

    /// A number that changes whenever the top-level statement may have. A sample is worthless if it changed
    /// while that was taken.
    pub const fn revision(&self) -> u64 {
        self.revision
    }

    /// Like [`Self::revision`], for the part of a sample that is about interconnects.
    pub const fn network_revision(&self) -> u64 {
        self.network_revision
    }

    pub(super) fn analyze(&mut self, raw: EncodedText, out: &mut Reporter) -> SqlText {
        TextReader { analyzer: &mut out.analyzer, encoding: self.encoding, last: &mut self.last_sql }
            .read(raw)
    }

    /// Notes that it is one of the agent's own connections.
    pub const fn mark_own(&mut self) {
        self.is_own = true;
    }

    /// Ends the open statement, if there is one, and goes to `Idle`. A paused statement has succeeded, and
    /// ended when it paused, whatever `outcome` and `now` say.
    pub(super) fn end_statement(
        &mut self,
        outcome: StatementOutcome,
        now: &CounterSnapshot,
        out: &mut Reporter,
    ) {
        let Some((open, paused_since)) = self.phase.open_and_pause() else { return };
        if open.query_start.is_some() {
            out.checkpoints.remove(self.session.key().into());
        }
        let end = paused_since.unwrap_or(now);
        let last_count = end.ccnt;
        let outcome = if paused_since.is_some() { StatementOutcome::Succeeded } else { outcome };
        open.suspend_if_executing();
        let is_bare_parse = open.is_preparing()
            && matches!(outcome, StatementOutcome::Succeeded)
            && open.ccnt.is_none()
            && end.at.saturating_sub(open.begin.at) < SLOW_PARSE_NANOS;
        if !is_bare_parse {
            if matches!(outcome, StatementOutcome::Failed(failure) if failure.is_syntax_error())
                && open.started.is_none()
            {
                // The whole string is parsed before any of it runs.
                open.cover_rest_of_script(out);
            }
            // If the probes have changed, the nested statements may have ended unseen.
            let inner = if open.nested.is_probed(end) { outcome } else { StatementOutcome::Lost };
            open.nested.close_all(inner, end, &self.session, out);
            if matches!(outcome, StatementOutcome::Failed(failure) if failure.sqlstate == NO_SUCH_STATEMENT) {
                self.session.executed.forget();
            }
            let mut builder = open.describe(KeyOccasion::End, end, &mut self.session, out);
            self.session.executed.on_statement(&open.sql, matches!(outcome, StatementOutcome::Succeeded));
            builder.finish(outcome);
            let keeps_portal = open.keeps_portal && !matches!(outcome, StatementOutcome::Failed(_));
            self.settle_spill(&mut builder, keeps_portal);
            builder.quality_mut().outcome_missing |= self.session.capabilities.blind_to_errors;
            self.totals.add_finished(&builder.publish(out));
        }
        if let Some(coordinator) = &mut self.session.coordinator {
            coordinator.end_statement(Some(last_count));
        }
        self.phase = Phase::Idle;
        self.follow_owner();
    }

    pub(super) const fn spill_context(&self, keeps_portal: bool) -> SpillContext {
        let is_greenplum = self.session.capabilities.greenplum.is_some();
        SpillContext { is_greenplum, has_leftovers: self.has_leftover_spill, keeps_portal }
    }

    /// Leaves a finished statement only its own spill, and notes if its files may be deleted in a later one.
    #[inline]
    pub(super) fn settle_spill(&mut self, builder: &mut StatementBuilder, keeps_portal: bool) {
        let Some(undeleted) = builder.keep_own_spill(self.spill_context(keeps_portal)) else { return };
        self.has_leftover_spill = true;
        if let Some(sampling) = &mut self.sampling {
            sampling.claim_spill(undeleted);
        }
    }

    /// Counts the whole life of a parallel worker toward the statement that this backend, its leader, is
    /// running. The worker was forked at the monotonic time `born`.
    pub fn on_worker_exit(&mut self, worker: ProcessCounters, born: u64, how: ProcessExit) {
        self.totals.add_worker(worker, how);
        if let Some(sampling) = &mut self.sampling {
            sampling.on_worker_exit(&worker, born);
        }
        if let Some(open) = self.phase.running_mut() {
            open.keep_peaks(&worker);
        }
    }

    /// Notes whether the session is in a transaction block, and reports a change.
    #[inline]
    pub(super) fn follow_transaction(&mut self, in_transaction: bool, out: &mut Reporter) {
        if self.totals.in_transaction != in_transaction {
            self.totals.in_transaction = in_transaction;
            out.send(Report::InTransaction(self.key(), in_transaction));
        }
    }

    /// Sends the session's totals if they have changed.
    pub fn report_usage(&mut self, out: &mut Reporter) {
        if let Some(usage) = self.totals.take_usage(&self.session, out) {
            out.send(Report::Usage(Box::new(usage)));
        }
    }

    /// Reports the session's end, and that of a statement whose own end was never seen.
    pub fn close(mut self, out: &mut Reporter) {
        if out.handover().is_some() {
            self.hand_over(out);
        }
        let latest = self.totals.latest;
        self.stop_sampling(out);
        self.end_statement(StatementOutcome::Lost, &latest, out);
        self.report_usage(out);
        out.ccnts.give_back(&self.session.lease);
        out.send(Report::SessionClosed(self.key()));
    }
}
