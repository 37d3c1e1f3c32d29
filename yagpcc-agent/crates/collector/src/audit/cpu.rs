//! The kernel's side of the audit: the CPU of one server's client and executor processes, read with no
//! help from the probes, and held against what the reports have attributed to each.

use std::{cell::LazyCell, collections::BTreeSet, sync::LazyLock};

use foldhash::HashMap;
use regex::bytes::Regex;
use yagpcc_model::{Activity, ActivitySnapshot, CpuSpent, Timestamp};
use yagpcc_target::Postmaster;
use yagpcc_tracker::{AttributedRound, AuditedProcess};

use crate::procfs::counters::cpu_time;

/// What a new process may use in logging in, which belongs to no statement.
const LOGIN_NANOS: u64 = 50_000_000;
/// An idle process wakes now and then. Less than this in a round is left out.
const IDLE_NANOS: u64 = 4_000_000;

/// A process with a connection has its peer in its title, even when `update_process_title` is off.
static HAS_PEER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s-u)^postgres: .* (\[local\]|[^ ]+\([0-9]+\))( |$)").expect("it is tested")
});
/// These processes have a peer too, and run no statements.
static SERVES_NO_CLIENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)[:,] (walsender|(wal sender|fts handler|fault handler) process) ")
        .expect("it is tested")
});

/// Whether a process runs statements. `None` if it has yet to set its title.
fn runs_statements(title: &[u8]) -> Option<bool> {
    if !title.starts_with(b"postgres: ") {
        return None;
    }
    Some(HAS_PEER.is_match(title) && !SERVES_NO_CLIENT.is_match(title))
}

/// The audit of one process. Reports lag behind the kernel's count, so what it used in one round is checked
/// in the next.
#[derive(Debug)]
struct ProcessAudit {
    /// The pid that its server knows.
    own_pid: i32,
    /// Its CPU time at the last round.
    cpu: u64,
    /// What it used in the last round.
    unchecked: u64,
    /// The part of that which was attributed at once.
    advance: u64,
}

impl ProcessAudit {
    /// Checks the last round, given what has been attributed since. `cpu` is its CPU time now.
    fn check(&mut self, attributed: u64, cpu: u64) -> CpuSpent {
        let credit = self.advance + attributed;
        let spent = CpuSpent { used: self.unchecked, unattributed: self.unchecked.saturating_sub(credit) };
        let used_since = cpu.saturating_sub(self.cpu);
        // A leader is attributed its parallel workers' time too, which must not excuse later losses.
        self.advance = credit.saturating_sub(self.unchecked).min(used_since);
        self.unchecked = used_since;
        self.cpu = cpu;
        spent
    }
}

/// Whether the server says that a backend has run no statement since then. It can still have worked:
/// on notifications, invalidations of its caches, or calls by the fast path.
fn has_been_idle(row: &Activity, since: Timestamp) -> bool {
    let is_between_statements = row.state.starts_with("idle") || row.state.starts_with("fastpath");
    is_between_statements && row.query_start.is_none_or(|start| start < since)
}

/// The audit of one server's CPU time.
#[derive(Debug, Default)]
pub struct CpuCheck {
    /// The server's children by the host's pid, with `None` for those that run no statements.
    children: HashMap<i32, Option<ProcessAudit>>,
    has_run: bool,
    /// The sessions whose backends have used CPU that is in no statement.
    pub sessions_in_doubt: BTreeSet<i32>,
}

impl CpuCheck {
    /// Checks the round that began at `since`. `activity` is the server's latest word on its sessions.
    pub fn run(
        &mut self,
        postmaster: &Postmaster,
        reported: &AttributedRound,
        activity: Option<&ActivitySnapshot>,
        since: Timestamp,
    ) -> CpuSpent {
        let children = postmaster.children();
        self.add_new(postmaster, children.iter().copied());
        let rows = LazyCell::new(|| {
            let rows = activity.into_iter().flat_map(|snapshot| &snapshot.rows);
            rows.map(|row| (row.login.pid, row)).collect::<HashMap<_, _>>()
        });
        let mut total = CpuSpent::default();
        self.children.retain(|&pid, process| {
            let Some(process) = process else { return children.contains(&pid) };
            let cpu = cpu_time(pid).filter(|&cpu| children.contains(&pid) && cpu >= process.cpu);
            let ids = [
                AuditedProcess::Backend { postmaster: postmaster.pid, pid: process.own_pid },
                AuditedProcess::Executor(pid),
            ];
            let attributed = ids.iter().filter_map(|id| reported.cpu.get(id)).sum();
            let mut spent = process.check(attributed, cpu.unwrap_or(process.cpu));
            if spent.unattributed < IDLE_NANOS {
                spent.unattributed = 0;
            } else if let Some(row) = rows.get(&process.own_pid) {
                if has_been_idle(row, since) {
                    spent = CpuSpent::default();
                } else {
                    self.sessions_in_doubt.insert(row.session);
                }
            }
            total.add(spent);
            cpu.is_some()
        });
        self.has_run = true;
        total
    }

    fn add_new(&mut self, postmaster: &Postmaster, children: impl Iterator<Item = i32>) {
        for pid in children {
            if self.children.contains_key(&pid) {
                continue;
            }
            let Some(is_audited) = Postmaster::title_of(pid).and_then(|title| runs_statements(&title)) else {
                continue;
            };
            if !is_audited {
                self.children.insert(pid, None);
            } else if let (Some(own_pid), Some(cpu)) = (postmaster.own_pid_of(pid), cpu_time(pid)) {
                // What was used before the first round is nobody's to account for.
                let cpu = if self.has_run { cpu.min(LOGIN_NANOS) } else { cpu };
                self.children.insert(pid, Some(ProcessAudit { own_pid, cpu, unchecked: 0, advance: 0 }));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_clients_and_executors_are_audited() {
        for (title, expected) in [
            ("postgres: 15/main: alice sales 10.0.0.1(4242) SELECT", Some(true)),
            ("postgres: alice sales [local]", Some(true)),
            ("postgres:  6000, alice sales ::1(42) con7 seg0 cmd2 slice1 MPPEXEC SELECT", Some(true)),
            ("postgres: 15/main: walsender replica 10.0.0.2(4242) streaming 0/3000148", Some(false)),
            ("postgres:  6000, wal sender process gpadmin ::1(42) streaming 0/C0", Some(false)),
            ("postgres: autovacuum worker sales", Some(false)),
            ("postgres: parallel worker for PID 42", Some(false)),
            ("/usr/lib/postgresql/15/bin/postgres", None),
        ] {
            assert_eq!(runs_statements(title.as_bytes()), expected, "{title}");
        }
    }

    /// Each round is the process's CPU time and what was attributed to it; returns what each left
    /// unattributed.
    fn unattributed<const N: usize>(rounds: [(u64, u64); N]) -> [u64; N] {
        let mut process = ProcessAudit { own_pid: 1, cpu: 0, unchecked: 0, advance: 0 };
        rounds.map(|(cpu, attributed)| process.check(attributed, cpu).unattributed)
    }

    #[test]
    fn a_report_may_be_a_round_late_and_no_later() {
        assert_eq!(unattributed([(100, 100), (200, 60), (200, 40), (200, 0)]), [0; 4]);
        assert_eq!(unattributed([(100, 0), (200, 0), (200, 0), (200, 0)]), [0, 100, 100, 0]);
    }

    #[test]
    fn workers_time_excuses_no_later_loss() {
        assert_eq!(unattributed([(100, 900), (200, 0), (300, 0)]), [0, 0, 100]);
    }
}
