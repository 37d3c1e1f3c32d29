//! The agent's check on itself. Each server's figures are held against sources that do not depend on the
//! probes, so that a fault which loses work is reported whatever its cause.
//!
//! This half covers the way from a process to a report. The store checks the rest of it.

mod cpu;
mod probes;

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use cpu::CpuCheck;
use foldhash::HashMap;
use probes::{Evidence, ProbeCheck};
use yagpcc_common::Probe;
use yagpcc_model::{
    ActivitySnapshot, AuditMarks, CpuBalance, CpuSpent, MetricSet, Problem, ProblemKind, ServerInfo,
    Timestamp,
};
use yagpcc_tracker::attribution::{Attribution, Reported};

use crate::{
    ebpf::{Source, describe_probe},
    watched::Watched,
};

/// What the audit has against the servers.
#[derive(Debug, Default)]
pub struct Findings {
    pub problems: Vec<Problem>,
    /// The marks for servers that take clients.
    pub doubts: Vec<AuditMarks>,
    /// When some segment's figures are in doubt. Their statements are elsewhere, and go by the host's coverage.
    pub segments_in_doubt: Option<Range<Timestamp>>,
    /// The postmasters that should be inspected again.
    pub suspects: Vec<i32>,
    /// Some server's statements go unseen at `detail`.
    pub is_statement_probe_silent: bool,
}

#[derive(Debug, Default)]
struct ServerAudit {
    cpu: CpuCheck,
    balance: CpuBalance,
    probes: ProbeCheck,
    activity: Option<Arc<ActivitySnapshot>>,
    has_new_activity: bool,
    /// What the log has last been told of: unattributed CPU as `None`, and each silent probe.
    logged: Vec<Option<Probe>>,
}

#[derive(Debug, Default)]
pub struct Audit {
    servers: HashMap<i32, ServerAudit>,
    /// When the last round ended, and the one before it.
    rounds: [Timestamp; 2],
    pub findings: Findings,
}

impl Audit {
    pub fn on_activity(&mut self, snapshot: &Arc<ActivitySnapshot>) {
        if let Some(server) = self.servers.get_mut(&snapshot.postmaster) {
            server.activity = Some(Arc::clone(snapshot));
            server.has_new_activity = true;
        }
    }

    /// Leaves what has been used until now unchecked, as after the probes were detached on purpose.
    pub fn skip_to_now(&mut self) {
        self.servers.values_mut().for_each(|server| server.cpu = CpuCheck::default());
    }

    pub fn audited(&self, postmaster: i32) -> CpuSpent {
        self.servers.get(&postmaster).map_or_else(CpuSpent::default, |server| server.balance.total)
    }

    /// Runs one round over the servers.
    pub fn run(&mut self, servers: &[Watched], source: &Source, attribution: &mut Attribution) {
        let now = Timestamp::now();
        let reported = attribution.end_round();
        self.servers.retain(|pid, _| servers.iter().any(|watched| watched.info.pid == *pid));
        self.findings = Findings::default();
        for watched in servers.iter().filter(|watched| watched.is_settled()) {
            let rounds = self.rounds.map(|time| time.max(watched.info.watched_since).min(now));
            let server = self.servers.entry(watched.info.pid).or_default();
            if watched.postmaster.is_out_of_reach() {
                server.cpu = CpuCheck::default();
            } else {
                server.run(watched, source, &reported, rounds, now);
            }
            server.report(&watched.info, now, &mut self.findings);
        }
        self.rounds = [now, self.rounds[0]];
    }
}

impl ServerAudit {
    fn run(
        &mut self,
        watched: &Watched,
        source: &Source,
        reported: &Reported,
        [last, before_last]: [Timestamp; 2],
        now: Timestamp,
    ) {
        let Watched { postmaster, info, .. } = watched;
        let spent = self.cpu.run(postmaster, reported, self.activity.as_deref(), before_last);
        self.balance.record(spent, before_last, now);
        if self.balance.agrees() {
            self.cpu.sessions_in_doubt = BTreeSet::new();
        }
        let activity =
            if std::mem::take(&mut self.has_new_activity) { self.activity.as_deref() } else { None };
        let evidence = Evidence { postmaster, info, reported, activity };
        self.probes.run(&source.firings(info.pid), &evidence, last, now);
    }

    fn report(&mut self, info: &ServerInfo, now: Timestamp, findings: &mut Findings) {
        let mut found = Vec::new();
        if let Some(disagreement) = self.balance.confirmed() {
            let what = format!(
                "has used {} that is in no statement, so its figures are incomplete",
                disagreement.describe()
            );
            let problem =
                Problem::new(ProblemKind::UnattributedCpu, info.name(), &what, Some(disagreement.since));
            let sessions = Some(self.cpu.sessions_in_doubt.iter().copied().collect());
            found.push((
                None,
                problem,
                Some(AuditMarks { sessions, partial: MetricSet::COUNTERS, ..AuditMarks::default() }),
            ));
        }
        for (probe, since) in self.probes.silent() {
            let (point, yields) = describe_probe(probe);
            let what = format!("has passed the probe on {point}, which has not fired, so it lacks {yields}");
            let problem = Problem::new(ProblemKind::SilentProbe, info.name(), &what, Some(since));
            found.push((Some(probe), problem, probes::doubt(probe)));
            findings.is_statement_probe_silent |= probe == Probe::Activity;
        }

        let logged =
            std::mem::replace(&mut self.logged, found.iter().map(|(subject, ..)| *subject).collect());
        if found.is_empty() {
            if !logged.is_empty() {
                tracing::info!("audit: {} has no more findings", info.name());
            }
            return;
        }
        findings.suspects.push(info.pid);
        for (subject, problem, doubt) in found {
            if !logged.contains(&subject) {
                tracing::warn!("audit: {}", problem.message);
            }
            let since = problem.since.unwrap_or(now);
            // A coordinator has executors too, and those that lose CPU are in no session's row.
            let is_of_executors = subject.is_none() && self.cpu.sessions_in_doubt.is_empty();
            if !info.takes_clients() || (info.is_coordinator() && is_of_executors) {
                let earliest =
                    findings.segments_in_doubt.take().map_or(since, |known| known.start.min(since));
                findings.segments_in_doubt = Some(earliest..now);
            } else if let (Some(doubt), Some(epoch)) = (doubt, info.epoch) {
                findings.doubts.push(AuditMarks { epoch, since, ..doubt });
            }
            findings.problems.push(problem);
        }
    }
}
