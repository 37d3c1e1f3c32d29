//! The store's half of the audit: that segments' work finds its session, and the marks on what is in doubt.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use yagpcc_model::{
    AuditMarks, CpuBalance, CpuSpent, Level, Metric, PackedSlices, Problem, ProblemKind, SegmentKey,
    ServerName, SessionKey, SessionRef, SliceSource, Statement, Timestamp,
};

use crate::{Store, coverage::Host};

/// How many segments a finding names.
const MAX_NAMED_SEGMENTS: usize = 8;

/// The CPU of segments' work, and how much of it has reached no session.
#[derive(Debug, Default)]
pub struct WorkAudit {
    balance: CpuBalance,
    /// The CPU of finished work that found its session, since the last round.
    placed: u64,
    /// The CPU of all finished work that found none.
    unplaced: u64,
    /// The same for what each source is running now.
    unplaced_running: BTreeMap<SliceSource, u64>,
    /// The part of those two that earlier rounds have had.
    audited: u64,
    last_round: Option<Timestamp>,
    /// Where unplaced work has come from since the two last agreed.
    hosts: BTreeSet<Host>,
    segments: BTreeSet<SegmentKey>,
}

impl WorkAudit {
    pub(super) fn forget_running(&mut self, source: &SliceSource) {
        self.unplaced_running.remove(source);
    }
}

/// Some work of one source, and where it was put.
pub(super) struct Placement<'a> {
    pub source: &'a SliceSource,
    pub block: &'a PackedSlices,
    pub session: &'a SessionRef,
    /// `None` if no watched coordinator could be its own.
    pub key: Option<SessionKey>,
}

impl Store {
    /// Whether work that has no session should have had one.
    fn is_unplaced(&self, work: &Placement) -> bool {
        let has_session = |key: SessionKey| {
            self.sessions.contains_key(&key)
                || self.gangs.get(&key).is_some_and(|gang| gang.departed.is_some() || gang.heir.is_some())
        };
        if work.key.is_some_and(has_session) || self.collector.level == Level::Extension {
            return false;
        }
        let mut coordinators =
            self.servers.iter().map(|server| &server.info).filter(|info| info.is_coordinator());
        // Polling misses short sessions.
        let is_excused = coordinators.any(|info| {
            let is_from_earlier_life =
                work.session.cluster_start.is_some() && work.session.cluster_start < info.started;
            is_from_earlier_life || (work.key.is_some() && !info.probed)
        });
        // A session may have ended before its coordinator was watched.
        let began_unwatched =
            work.block.iter_up_to(Metric::Cpu).any(|(_, share)| share.began < self.newest_server_at);
        !is_excused && !began_unwatched
    }

    pub(super) fn audit_finished_work(&mut self, work: &Placement) {
        let cpu = work.block.total[Metric::Cpu];
        if self.is_unplaced(work) {
            self.work_audit.unplaced += cpu;
            self.note_unplaced(work);
        } else {
            self.work_audit.placed += cpu;
        }
    }

    pub(super) fn audit_running_work(&mut self, work: &Placement) {
        if self.is_unplaced(work) {
            *self.work_audit.unplaced_running.entry(work.source.clone()).or_default() +=
                work.block.total[Metric::Cpu];
            self.note_unplaced(work);
        }
    }

    fn note_unplaced(&mut self, work: &Placement) {
        let host = match work.source {
            SliceSource::Executor(_) => None,
            SliceSource::Host(name) => Some(Arc::clone(name)),
        };
        for (executor, share) in work.block.iter_up_to(Metric::Cpu) {
            self.work_audit.segments.insert(executor.segment);
            // It could be any statement's, so all that ran meanwhile are marked at once.
            if work.key.is_none() {
                self.coverage.add_gap(&host, share.began..share.observed);
            }
        }
        self.work_audit.hosts.insert(host);
    }

    /// Ends a round of the check on segments' work.
    pub(super) fn review_work(&mut self, now: Timestamp) {
        let audit = &mut self.work_audit;
        let so_far = audit.unplaced + audit.unplaced_running.values().sum::<u64>();
        // Work that is running can find its session later, as an orphan's does.
        let unattributed = so_far.saturating_sub(std::mem::replace(&mut audit.audited, so_far));
        let round = CpuSpent { used: std::mem::take(&mut audit.placed) + unattributed, unattributed };
        let was_confirmed = audit.balance.confirmed().is_some();
        audit.balance.record(round, audit.last_round.replace(now).unwrap_or(now), now);

        if let Some(disagreement) = audit.balance.confirmed() {
            audit.hosts.iter().for_each(|host| self.coverage.add_gap(host, disagreement.since..now));
        } else if audit.balance.agrees() {
            audit.hosts.clear();
            audit.segments.clear();
        }
        match self.unplaced_work() {
            Some(problem) if !was_confirmed => tracing::warn!("audit: {}", problem.message),
            None if was_confirmed => tracing::info!("audit: segments' work reaches its statements again"),
            _ => {}
        }
    }

    /// The finding that segments' work reaches no statement, while it stands.
    pub fn unplaced_work(&self) -> Option<Problem> {
        let disagreement = self.work_audit.balance.confirmed()?;
        let segments = &self.work_audit.segments;
        let mut named: Vec<_> =
            segments.iter().take(MAX_NAMED_SEGMENTS).map(|key| key.index.to_string()).collect();
        if segments.len() > MAX_NAMED_SEGMENTS {
            named.push("and others".into());
        }
        let coordinator = self.servers.iter().find(|server| server.info.is_coordinator());
        let server = coordinator.map_or_else(ServerName::unknown_coordinator, |server| server.info.name());
        let what = format!(
            "has no session for {} that segments have reported ({}), so statements lack their part",
            disagreement.describe(),
            named.join(", ")
        );
        Some(Problem::new(ProblemKind::UnplacedWork, server, &what, Some(disagreement.since)))
    }

    /// Marks the finished statements that new doubts reach back to. History stores them again.
    pub(super) fn mark_earlier_statements(&mut self, doubts: &[AuditMarks]) {
        for doubt in
            doubts.iter().filter(|doubt| !self.collector.audit_marks.contains(doubt)).collect::<Vec<_>>()
        {
            let is_unmarked = |statement: &Statement| {
                let mut marked = statement.quality;
                doubt.mark(&mut marked);
                marked != statement.quality || (doubt.outcome_missing && !marked.outcome_missing)
            };
            let in_doubt = self.precise().filter(|statement| {
                statement.status.is_final()
                    && statement.observed >= doubt.since
                    && doubt.covers(statement.key.session)
            });
            let keys: Vec<_> =
                in_doubt.filter(|statement| is_unmarked(statement)).map(|statement| statement.key).collect();
            for key in keys {
                self.revise(key, true, |statement| mark(doubt, statement));
            }
        }
    }

    #[inline]
    pub(super) fn mark_if_in_doubt(&self, statement: &mut Arc<Statement>) {
        let session = statement.key.session;
        for doubt in self.collector.audit_marks.iter().filter(|doubt| doubt.covers(session)) {
            mark(doubt, Arc::make_mut(statement));
        }
    }
}

fn mark(doubt: &AuditMarks, statement: &mut Statement) {
    doubt.mark(&mut statement.quality);
    statement.quality.outcome_missing |= doubt.outcome_missing && statement.status.is_final();
    statement.quality.settle(&mut statement.metrics);
}
