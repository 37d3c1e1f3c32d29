//! What the top-level and the nested statements of a probed session share.

use std::sync::Arc;

use yagpcc_model::{MetricSet, Owner, SessionKey, StatementStatus, sql::SqlText};

use crate::{
    builder::StatementBuilder, capabilities::ServerCapabilities, ccnt::CcntLease,
    coordinator::CoordinatorState, executed::ExecutedTexts, output::Reporter, snapshot::CounterSnapshot,
};

/// The identity of a probed session, and the source of its statements' keys.
#[derive(Debug)]
pub struct ProbedSession {
    pub lease: CcntLease,
    /// The owner of the open statement, or else of the next one.
    pub owner: Arc<Owner>,
    pub executed: ExecutedTexts,
    pub capabilities: ServerCapabilities,
    /// `None` unless Greenplum counts the session's statements.
    pub coordinator: Option<Box<CoordinatorState>>,
}

impl ProbedSession {
    pub const fn key(&self) -> SessionKey {
        self.lease.session
    }

    /// The `ccnt` for a new statement. On Greenplum it is the server's count that `pick` chooses, if it finds
    /// one.
    #[inline]
    pub fn next_ccnt(
        &mut self,
        pick: impl FnOnce(&mut CoordinatorState) -> Option<i32>,
        out: &mut Reporter,
    ) -> i32 {
        match &mut self.coordinator {
            None => out.ccnts.next(&mut self.lease),
            Some(coordinator) => {
                pick(coordinator).unwrap_or_else(|| out.ccnts.next_unnumbered(&mut self.lease))
            }
        }
    }

    /// The text under which a statement is reported that began at the monotonic time `began`. For an `EXECUTE`, that
    /// has the SQL that it runs.
    #[inline]
    pub fn reported_text(&mut self, sql: SqlText, began: u64, out: &mut Reporter) -> SqlText {
        self.executed.resolve(&sql, began, out).unwrap_or(sql)
    }

    /// Notes that some readings of the backend's interconnect may have been missed.
    pub fn mark_network_gap(&mut self) {
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.network.has_gap = true;
        }
    }

    /// Begins the description of a statement that has run from `begin` to `now`, with what the counters say.
    #[inline]
    pub fn measure(
        &self,
        ccnt: i32,
        sql: SqlText,
        begin: &CounterSnapshot,
        now: &CounterSnapshot,
        out: &Reporter,
    ) -> StatementBuilder {
        let metrics = now.since(begin);
        let mut quality = self.capabilities.quality_of(&metrics);
        // When a worker fails, the server drops the counts of those that had finished beside it.
        let has_lost_a_worker = now.failed_workers != begin.failed_workers;
        if has_lost_a_worker || begin.server_counters_stale || now.server_counters_stale {
            quality.partial |= MetricSet::SERVER_COUNTERS.without(quality.missing);
        }
        if now.has_left_program_since(begin) {
            quality.partial |= MetricSet::KERNEL_COUNTERS;
        }
        let key = self.key().query(ccnt);
        let submitted = out.clock.wall(begin.at);
        let elapsed = now.at.saturating_sub(begin.at);
        let mut builder =
            StatementBuilder::new(key, Arc::clone(&self.owner), sql, submitted, metrics, quality);
        if now.counters.workers_lived != begin.counters.workers_lived {
            builder.note_workers();
        }
        builder.set_status(StatementStatus::Started);
        builder.set_started(Some(submitted));
        builder.observe(submitted.plus_nanos(elapsed), elapsed);
        builder
    }
}
