//! Runs the rounds of the audit, and turns what they find into problems and marks.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use foldhash::HashMap;
use yagpcc_common::Probe;
use yagpcc_model::{
    ActivitySnapshot, AuditMarks, CpuBalance, CpuSpent, MetricSet, Problem, ProblemKind, ServerInfo,
    Timestamp,
};
use yagpcc_tracker::{AttributedRound, CpuAttribution};

use super::{
    cpu::CpuCheck,
    probes::{ProbeCheck, RoundEvidence, marks_for_silence},
};
use crate::{
    ebpf::{EbpfSource, hook_of},
    watched::WatchedServer,
};

/// What the audit has against the servers.
#[derive(Debug, Default)]
pub struct AuditFindings {
    pub problems: Vec<Problem>,
    /// The marks for servers that take clients.
    pub marks: Vec<AuditMarks>,
    /// When some segment's figures are in doubt. Their statements are elsewhere, and go by the host's
    /// coverage.
    pub segments_in_doubt: Option<Range<Timestamp>>,
    /// The postmasters that should be inspected again.
    pub suspects: Vec<i32>,
    /// Some server's statements go unseen at `detail`.
    pub is_statement_probe_silent: bool,
}

/// What a finding is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FaultKind {
    UnattributedCpu,
    SilentProbe(Probe),
}

/// One thing that is wrong with a server.
struct ServerFault {
    kind: FaultKind,
    problem: Problem,
    /// What it means for the server's statements, if anything.
    marks: Option<AuditMarks>,
}

/// When the last two rounds ended.
#[derive(Clone, Copy, Debug, Default)]
struct RoundEnds {
    last: Timestamp,
    before_last: Timestamp,
}

#[derive(Debug, Default)]
struct ServerAudit {
    cpu: CpuCheck,
    balance: CpuBalance,
    probes: ProbeCheck,
    activity: Option<Arc<ActivitySnapshot>>,
    has_new_activity: bool,
    /// What the log has last been told of.
    logged: Vec<FaultKind>,
}

/// The audit of every server on the host.
#[derive(Debug, Default)]
pub struct Audit {
    servers: HashMap<i32, ServerAudit>,
    rounds: RoundEnds,
    pub findings: AuditFindings,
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
        for server in self.servers.values_mut() {
            server.cpu = CpuCheck::default();
        }
    }

    /// How much of a server's CPU time has been checked, and how much of that is in no statement.
    pub fn audited(&self, postmaster: i32) -> CpuSpent {
        self.servers.get(&postmaster).map_or_else(CpuSpent::default, |server| server.balance.total)
    }

    /// Runs one round over the servers.
    pub fn run(&mut self, servers: &[WatchedServer], source: &EbpfSource, attribution: &mut CpuAttribution) {
        let now = Timestamp::now();
        let reported = attribution.end_round();
        self.servers.retain(|pid, _| servers.iter().any(|watched| watched.info.pid == *pid));
        self.findings = AuditFindings::default();
        for watched in servers.iter().filter(|watched| watched.is_settled()) {
            let while_watched = |time: Timestamp| time.max(watched.info.watched_since).min(now);
            let rounds = RoundEnds {
                last: while_watched(self.rounds.last),
                before_last: while_watched(self.rounds.before_last),
            };
            let server = self.servers.entry(watched.info.pid).or_default();
            if watched.postmaster.is_out_of_reach() {
                server.cpu = CpuCheck::default();
            } else {
                server.run(watched, source, &reported, rounds, now);
            }
            server.report(&watched.info, now, &mut self.findings);
        }
        self.rounds = RoundEnds { last: now, before_last: self.rounds.last };
    }
}

impl ServerAudit {
    fn run(
        &mut self,
        watched: &WatchedServer,
        source: &EbpfSource,
        reported: &AttributedRound,
        RoundEnds { last, before_last }: RoundEnds,
        now: Timestamp,
    ) {
        let WatchedServer { postmaster, info, .. } = watched;
        let spent = self.cpu.run(postmaster, reported, self.activity.as_deref(), before_last);
        self.balance.record(spent, before_last, now);
        if self.balance.agrees() {
            self.cpu.sessions_in_doubt = BTreeSet::new();
        }
        let activity =
            if std::mem::take(&mut self.has_new_activity) { self.activity.as_deref() } else { None };
        let is_poll_probed = activity.is_some_and(|activity| source.follows_own_backends(activity));
        let evidence = RoundEvidence { postmaster, info, reported, activity, is_poll_probed };
        self.probes.run(&source.firings_of(info.pid), &evidence, last, now);
    }

    /// The faults that have lasted long enough to be reported.
    fn faults(&self, info: &ServerInfo) -> Vec<ServerFault> {
        let mut faults = Vec::new();
        if let Some(disagreement) = self.balance.confirmed() {
            let what = format!(
                "has used {} that is in no statement, so its figures are incomplete",
                disagreement.describe()
            );
            let sessions = Some(self.cpu.sessions_in_doubt.iter().copied().collect());
            faults.push(ServerFault {
                kind: FaultKind::UnattributedCpu,
                problem: Problem::new(
                    ProblemKind::UnattributedCpu,
                    info.name(),
                    &what,
                    Some(disagreement.since),
                ),
                marks: Some(AuditMarks { sessions, partial: MetricSet::COUNTERS, ..AuditMarks::default() }),
            });
        }
        for (probe, since) in self.probes.silent() {
            let hook = hook_of(probe);
            let what = format!(
                "has passed the probe on {}, which has not fired, so it lacks {}",
                hook.point, hook.yields
            );
            faults.push(ServerFault {
                kind: FaultKind::SilentProbe(probe),
                problem: Problem::new(ProblemKind::SilentProbe, info.name(), &what, Some(since)),
                marks: marks_for_silence(probe),
            });
        }
        faults
    }

    /// Adds the server's faults to the findings, and logs those that are new.
    fn report(&mut self, info: &ServerInfo, now: Timestamp, findings: &mut AuditFindings) {
        let faults = self.faults(info);
        let logged = std::mem::replace(&mut self.logged, faults.iter().map(|fault| fault.kind).collect());
        if faults.is_empty() {
            if !logged.is_empty() {
                tracing::info!("audit: {} has no more findings", info.name());
            }
            return;
        }
        findings.suspects.push(info.pid);
        for ServerFault { kind, problem, marks } in faults {
            if !logged.contains(&kind) {
                tracing::warn!("audit: {}", problem.message);
            }
            findings.is_statement_probe_silent |= kind == FaultKind::SilentProbe(Probe::Activity);
            let since = problem.since.unwrap_or(now);
            // A coordinator has executors too, and those that lose CPU are in no session's row.
            let is_of_executors = kind == FaultKind::UnattributedCpu && self.cpu.sessions_in_doubt.is_empty();
            if !info.takes_clients() || (info.is_coordinator() && is_of_executors) {
                let earliest =
                    findings.segments_in_doubt.take().map_or(since, |known| known.start.min(since));
                findings.segments_in_doubt = Some(earliest..now);
            } else if let (Some(marks), Some(epoch)) = (marks, info.epoch) {
                findings.marks.push(AuditMarks { epoch, since, ..marks });
            }
            findings.problems.push(problem);
        }
    }
}
