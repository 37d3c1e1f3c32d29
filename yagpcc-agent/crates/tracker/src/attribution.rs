//! The agent's side of the audit: how much CPU its own reports have put into statements, by process.

use foldhash::{HashMap, HashSet};
use yagpcc_model::{
    Metric, Metrics, Quality, Report, SegmentKey, SessionKey, SliceReport, Statement, StatementStatus,
};

/// What a process may use between two statements, in receiving, replying and being woken.
const BETWEEN_STATEMENTS_NANOS: u64 = 100_000;

/// A process, as its reports name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AuditedProcess {
    /// A client's backend, by the pid that its server knows.
    Backend { postmaster: i32, pid: i32 },
    /// An executor, by the host's pid.
    Executor(i32),
}

/// A server, as the reports of its processes name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AuditedServer {
    Postmaster(i32),
    Segment(SegmentKey),
}

/// The CPU nanoseconds that one process's reports have had.
#[derive(Debug, Default)]
struct CpuAccount {
    /// The sum over its finished statements.
    finished: u64,
    /// The latest figure of its running statement.
    running: u64,
    /// The part of both that earlier rounds have been given.
    audited: u64,
}

impl CpuAccount {
    #[inline]
    fn on_report(&mut self, status: StatementStatus, metrics: &Metrics) {
        if status.is_final() {
            self.finished += metrics[Metric::Cpu] + BETWEEN_STATEMENTS_NANOS;
            self.running = 0;
        } else {
            self.running = metrics[Metric::Cpu];
        }
    }

    fn take_increase(&mut self) -> u64 {
        let increase = (self.finished + self.running).saturating_sub(self.audited);
        self.audited += increase;
        increase
    }
}

#[derive(Debug)]
struct SessionAccount {
    postmaster: i32,
    pid: i32,
    account: CpuAccount,
}

impl SessionAccount {
    const fn process(&self) -> AuditedProcess {
        AuditedProcess::Backend { postmaster: self.postmaster, pid: self.pid }
    }
}

/// What the reports have said since the last round.
#[derive(Debug, Default)]
pub struct AttributedRound {
    /// The CPU nanoseconds that were attributed to statements.
    pub cpu: HashMap<AuditedProcess, u64>,
    /// The servers in which a statement wrote temporary blocks, and was reported with no spill.
    pub wrote_without_spill: HashSet<AuditedServer>,
    /// The segments on which a slice of a plan ran to its end.
    pub ran_slices: HashSet<SegmentKey>,
}

/// Adds up the reports that pass, round by round.
#[derive(Debug, Default)]
pub struct CpuAttribution {
    sessions: HashMap<SessionKey, SessionAccount>,
    executors: HashMap<i32, CpuAccount>,
    round: AttributedRound,
}

/// Whether temporary blocks were written while no file was counted, and no mark owns up to that.
fn lacks_spill(metrics: &Metrics, quality: &Quality) -> bool {
    metrics[Metric::TempWritten] != 0
        && metrics[Metric::SpillFiles] == 0
        && !(quality.missing | quality.partial).contains(Metric::SpillBytes)
}

impl CpuAttribution {
    #[inline]
    pub(crate) fn on_report(&mut self, report: &Report) {
        match report {
            Report::Statement(statement) if statement.depth == 0 => self.on_statement(statement),
            Report::Slice(report) => self.on_slice(report),
            Report::SessionOpened(key, login) => {
                let session = SessionAccount {
                    postmaster: login.postmaster,
                    pid: login.pid,
                    account: CpuAccount::default(),
                };
                self.sessions.insert(*key, session);
            }
            Report::SessionRenamed(key, id) => {
                if let Some(session) = self.sessions.remove(key) {
                    self.sessions.insert(SessionKey { id: *id, ..*key }, session);
                }
            }
            Report::SessionClosed(key) => {
                if let Some(mut session) = self.sessions.remove(key) {
                    *self.round.cpu.entry(session.process()).or_default() += session.account.take_increase();
                }
            }
            Report::ExecutorLeft(id) => {
                if let Some(mut account) = self.executors.remove(&id.pid) {
                    *self.round.cpu.entry(AuditedProcess::Executor(id.pid)).or_default() +=
                        account.take_increase();
                }
            }
            _ => {}
        }
    }

    #[inline]
    fn on_statement(&mut self, statement: &Statement) {
        let Some(session) = self.sessions.get_mut(&statement.key.session) else { return };
        session.account.on_report(statement.status, &statement.metrics);
        if statement.status.is_final() && lacks_spill(&statement.metrics, &statement.quality) {
            self.round.wrote_without_spill.insert(AuditedServer::Postmaster(session.postmaster));
        }
    }

    /// Notes CPU time of a session that the estimates will stand for.
    pub(crate) fn on_estimated(&mut self, key: SessionKey, cpu: u64) {
        if let Some(session) = self.sessions.get_mut(&key) {
            session.account.finished += cpu;
        }
    }

    fn on_slice(&mut self, report: &SliceReport) {
        let stats = &report.stats;
        self.executors.entry(report.executor.pid).or_default().on_report(stats.status, &stats.metrics);
        if stats.status != StatementStatus::Done {
            return;
        }
        if lacks_spill(&stats.metrics, &report.quality) {
            self.round.wrote_without_spill.insert(AuditedServer::Segment(report.executor.segment));
        }
        if stats.slice > 0 && !report.quality.partial.contains(Metric::Cpu) {
            self.round.ran_slices.insert(report.executor.segment);
        }
    }

    /// Ends a round, and returns what was reported in it.
    pub fn end_round(&mut self) -> AttributedRound {
        let sessions = self.sessions.values_mut().map(|session| (session.process(), &mut session.account));
        let executors =
            self.executors.iter_mut().map(|(pid, account)| (AuditedProcess::Executor(*pid), account));
        for (process, account) in sessions.chain(executors) {
            let increase = account.take_increase();
            if increase != 0 {
                *self.round.cpu.entry(process).or_default() += increase;
            }
        }
        std::mem::take(&mut self.round)
    }
}
