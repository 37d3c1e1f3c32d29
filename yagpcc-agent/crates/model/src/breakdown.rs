//! Divides a statement's elapsed time among CPU and the kinds of wait.

use crate::{Metric, Metrics};

/// What a sleeping process waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// For a file, or for a program or a server that supplies or takes an external table's rows.
    Disk,
    /// For a lock, or for a place in a resource queue or group.
    Lock,
    /// On Greenplum, for the statement's other processes.
    Interconnect,
    Client,
    Other,
}

impl Wait {
    pub const ALL: [Self; 5] = [Self::Disk, Self::Lock, Self::Interconnect, Self::Client, Self::Other];
}

/// What a process does for its statement, which decides what some of its system calls wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessRole {
    /// A PostgreSQL backend or parallel worker.
    Standalone,
    /// The client's backend on Greenplum.
    Coordinator,
    /// A process that runs what a Greenplum coordinator's backend sends it.
    Executor,
}

/// The metrics among which a breakdown divides the time.
pub const PARTS: [Metric; 7] = [
    Metric::UserCpu,
    Metric::KernelCpu,
    Metric::CpuWait,
    Metric::DiskWait,
    Metric::LockWait,
    Metric::InterconnectWait,
    Metric::ClientWait,
];

/// An elapsed time divided into parts, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Breakdown {
    /// The time for each of [`PARTS`].
    pub parts: [u64; PARTS.len()],
    /// The time that no part explains.
    pub rest: u64,
}

impl Breakdown {
    /// Divides `elapsed`. Processes that worked side by side have had more time than that, and are scaled to it.
    pub fn new(metrics: &Metrics, elapsed: u64) -> Self {
        let parts = PARTS.map(|metric| u128::from(metrics[metric]));
        let process_time = metrics[Metric::ProcessTime].max(elapsed).max(1);
        let whole = parts.iter().sum::<u128>().max(process_time.into());
        let scaled = |part| {
            if part == 0 || whole == elapsed.into() { part } else { part * u128::from(elapsed) / whole }
        };
        let parts = parts.map(|part| u64::try_from(scaled(part)).unwrap_or(0));
        Self { parts, rest: elapsed - parts.iter().sum::<u64>() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of([cpu, lock, all]: [u64; 3], elapsed: u64) -> [u64; 3] {
        let mut metrics = Metrics::default();
        metrics[Metric::UserCpu] = cpu;
        metrics[Metric::LockWait] = lock;
        metrics[Metric::ProcessTime] = all;
        let breakdown = Breakdown::new(&metrics, elapsed);
        [breakdown.parts[0], breakdown.parts[4], breakdown.rest]
    }

    #[test]
    fn the_parts_add_up_to_the_elapsed_time() {
        assert_eq!(of([20, 70, 100], 100), [20, 70, 10]);
        assert_eq!(of([240, 30, 300], 100), [80, 10, 10], "a leader and two workers");
        assert_eq!(of([20, 0, 20], 100), [20, 0, 80], "a process that had a short part");
        assert_eq!(of([u64::MAX, u64::MAX, 0], 100), [50, 50, 0]);
        assert_eq!(of([0, 0, 0], 0), [0, 0, 0]);
    }
}
