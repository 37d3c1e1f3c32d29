//! The store's half of the audit: that segments' work finds its session.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use yagpcc_model::{
    CpuBalance, CpuSpent, Metric, PackedSlices, Problem, ProblemKind, SegmentKey, ServerName, SliceSource,
    SliceUpdate, Timestamp,
};

use crate::{
    coverage::{ClusterCoverage, HostName},
    servers::WatchedServers,
};

/// How many segments a finding names.
const MAX_NAMED_SEGMENTS: usize = 8;

/// The CPU time of segments' work, and how much of it has reached no session.
#[derive(Debug, Default)]
pub struct WorkAudit {
    balance: CpuBalance,
    /// The CPU time of finished work that found its session, since the last round.
    placed: u64,
    /// The CPU time of all finished work that found no session.
    unplaced: u64,
    /// The CPU time of the work without a session that each source is running now.
    unplaced_running: BTreeMap<SliceSource, u64>,
    /// How much of the unplaced time, finished or running, earlier rounds have counted.
    audited: u64,
    last_round: Option<Timestamp>,
    /// The hosts that unplaced work has come from since the balance last agreed.
    hosts: BTreeSet<HostName>,
    segments: BTreeSet<SegmentKey>,
}

impl WorkAudit {
    pub fn forget_running(&mut self, source: &SliceSource) {
        self.unplaced_running.remove(source);
    }

    pub fn count_placed(&mut self, update: &SliceUpdate) {
        if let SliceUpdate::Finished(slices) = update {
            self.placed += slices.total[Metric::Cpu];
        }
    }

    /// Counts the `slices` of an update that has found no session, and returns their host.
    pub fn count_unplaced(
        &mut self,
        source: &SliceSource,
        update: &SliceUpdate,
        slices: &PackedSlices,
    ) -> HostName {
        let sum = match update {
            SliceUpdate::Finished(_) => &mut self.unplaced,
            SliceUpdate::Running(..) => self.unplaced_running.entry(source.clone()).or_default(),
        };
        *sum += slices.total[Metric::Cpu];
        self.segments.extend(slices.iter_up_to(Metric::Cpu).map(|(executor, _)| executor.segment));
        let host = match source {
            SliceSource::Executor(_) => None,
            SliceSource::Host(name) => Some(Arc::clone(name)),
        };
        self.hosts.insert(host.clone());
        host
    }

    /// Balances what has been counted since the last round. While too much is unplaced, its hosts count as missing.
    pub fn end_round(&mut self, servers: &WatchedServers, coverage: &mut ClusterCoverage, now: Timestamp) {
        let so_far = self.unplaced + self.unplaced_running.values().sum::<u64>();
        // Work that is running can find its session later, as an orphan's does.
        let unattributed = so_far.saturating_sub(self.audited);
        self.audited = so_far;
        let round = CpuSpent { used: std::mem::take(&mut self.placed) + unattributed, unattributed };
        let was_confirmed = self.balance.confirmed().is_some();
        let began = self.last_round.replace(now).unwrap_or(now);
        self.balance.record(round, began, now);

        if let Some(disagreement) = self.balance.confirmed() {
            for host in &self.hosts {
                coverage.add_outage(host, disagreement.since..now);
            }
        } else if self.balance.agrees() {
            self.hosts.clear();
            self.segments.clear();
        }
        match self.finding(servers) {
            Some(problem) if !was_confirmed => tracing::warn!("audit: {}", problem.message),
            None if was_confirmed => tracing::info!("audit: segments' work reaches its statements again"),
            _ => {}
        }
    }

    /// The finding that segments' work reaches no statement, while it stands.
    pub fn finding(&self, servers: &WatchedServers) -> Option<Problem> {
        let disagreement = self.balance.confirmed()?;
        let mut named: Vec<_> =
            self.segments.iter().take(MAX_NAMED_SEGMENTS).map(|key| key.index.to_string()).collect();
        if self.segments.len() > MAX_NAMED_SEGMENTS {
            named.push("and others".into());
        }
        let coordinator = servers.coordinators().next();
        let server = coordinator.map_or_else(ServerName::unknown_coordinator, |server| server.info.name());
        let what = format!(
            "has no session for {} that segments have reported ({}), so statements lack their part",
            disagreement.describe(),
            named.join(", ")
        );
        Some(Problem::new(ProblemKind::UnplacedWork, server, &what, Some(disagreement.since)))
    }
}
