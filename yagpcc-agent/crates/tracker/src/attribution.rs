//! The agent's side of the audit: how much CPU its own reports have put into statements, by process.

use foldhash::{HashMap, HashSet};
use yagpcc_model::{
    Metric, Metrics, Quality, Report, SegmentKey, SessionKey, Slice, Statement, StatementStatus,
};

/// What a process may use between two statements, in receiving, replying and being woken.
const BETWEEN_STATEMENTS_NANOS: u64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProcessId {
    /// A client's backend, by the pid that its server knows.
    Backend { postmaster: i32, pid: i32 },
    /// An executor, by the host's pid.
    Executor(i32),
}

/// A server, as the reports of its processes name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    Postmaster(i32),
    Segment(SegmentKey),
}

#[derive(Debug, Default)]
struct Account {
    finished: u64,
    running: u64,
    /// The part of those two that earlier rounds have had.
    audited: u64,
}

impl Account {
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
struct Session {
    postmaster: i32,
    pid: i32,
    account: Account,
}

impl Session {
    const fn process(&self) -> ProcessId {
        ProcessId::Backend { postmaster: self.postmaster, pid: self.pid }
    }
}

/// What the reports have said since the last round.
#[derive(Debug, Default)]
pub struct Reported {
    pub cpu: HashMap<ProcessId, u64>,
    /// The servers in which a statement wrote temporary blocks, and was reported with no spill.
    pub wrote_without_spill: HashSet<Origin>,
    /// The segments on which a slice of a plan ran to its end.
    pub ran_slices: HashSet<SegmentKey>,
}

#[derive(Debug, Default)]
pub struct Attribution {
    sessions: HashMap<SessionKey, Session>,
    executors: HashMap<i32, Account>,
    reported: Reported,
}

fn lacks_spill(metrics: &Metrics, quality: &Quality) -> bool {
    metrics[Metric::TempWritten] != 0
        && metrics[Metric::SpillFiles] == 0
        && !(quality.missing | quality.partial).contains(Metric::SpillFiles)
}

impl Attribution {
    #[inline]
    pub fn observe(&mut self, report: &Report) {
        match report {
            Report::Statement(statement) if statement.depth == 0 => self.on_statement(statement),
            Report::Work(work) => self.on_work(work),
            Report::SessionOpened(key, login) => {
                let session =
                    Session { postmaster: login.postmaster, pid: login.pid, account: Account::default() };
                self.sessions.insert(*key, session);
            }
            Report::SessionRenamed(key, id) => {
                if let Some(session) = self.sessions.remove(key) {
                    self.sessions.insert(SessionKey { id: *id, ..*key }, session);
                }
            }
            Report::SessionClosed(key) => {
                if let Some(mut session) = self.sessions.remove(key) {
                    *self.reported.cpu.entry(session.process()).or_default() +=
                        session.account.take_increase();
                }
            }
            Report::ExecutorLeft(id) => {
                if let Some(mut account) = self.executors.remove(&id.pid) {
                    *self.reported.cpu.entry(ProcessId::Executor(id.pid)).or_default() +=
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
            self.reported.wrote_without_spill.insert(Origin::Postmaster(session.postmaster));
        }
    }

    fn on_work(&mut self, work: &Slice) {
        let share = &work.stats;
        self.executors.entry(work.executor.pid).or_default().on_report(share.status, &share.metrics);
        if share.status != StatementStatus::Done {
            return;
        }
        if lacks_spill(&share.metrics, &work.quality) {
            self.reported.wrote_without_spill.insert(Origin::Segment(work.executor.segment));
        }
        if share.slice > 0 && !work.quality.partial.contains(Metric::Cpu) {
            self.reported.ran_slices.insert(work.executor.segment);
        }
    }

    /// Ends a round, and returns what was reported in it.
    pub fn end_round(&mut self) -> Reported {
        let sessions = self.sessions.values_mut().map(|session| (session.process(), &mut session.account));
        let executors = self.executors.iter_mut().map(|(pid, account)| (ProcessId::Executor(*pid), account));
        for (process, account) in sessions.chain(executors) {
            let increase = account.take_increase();
            if increase != 0 {
                *self.reported.cpu.entry(process).or_default() += increase;
            }
        }
        std::mem::take(&mut self.reported)
    }
}
