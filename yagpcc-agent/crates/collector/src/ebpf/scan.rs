//! Finds the backends that are worth reading from outside at `sampled`, where no hook tells which are running.

use foldhash::HashMap;
use yagpcc_common::Process;
use yagpcc_model::Timestamp;
use yagpcc_target::{ProcessMemory, StatusEntry};
use yagpcc_tracker::{SINGLE_AFTER_NANOS, WallClock};

use super::{crowd::interval_at_age, probed::ServerSlots, processes::ProbedBackend, sampling::SampleTiming};
use crate::clock::{MILLISECOND, monotonic};

/// A session that has worked is read once no tick and no window has shown its counters for this long.
const SETTLE_AFTER_NANOS: u64 = 600 * MILLISECOND;
/// A round reads this many such sessions for each CPU's worth of budget, which takes a tenth of that.
const SETTLED_PER_BUDGET_CPU: f64 = 400.0;
const MIN_SETTLED_PER_ROUND: usize = 8;

/// One reading of every backend's status entry.
pub struct StatusScan<'a> {
    /// The kernel's table of processes.
    pub entries: &'a HashMap<i32, Process>,
    pub servers: &'a ServerSlots,
    pub clock: WallClock,
}

impl StatusScan<'_> {
    /// The backends that run a slow statement or have just left one, and those whose totals are behind.
    ///
    /// A slow one that was sampled within `resample_after` is left out. `budget` is the overhead budget in CPUs.
    pub fn find_due(
        &self,
        backends: &HashMap<i32, Box<ProbedBackend>>,
        resample_after: u64,
        timing: SampleTiming,
        budget: f64,
    ) -> Vec<i32> {
        let now = monotonic();
        let mut due = Vec::new();
        let mut behind = Vec::new();
        for (slot, server) in self.servers.iter() {
            let layout = &server.target.server.status;
            let own = backends.iter().filter(|(_, backend)| backend.slot == slot);
            let (found, addresses): (Vec<_>, Vec<_>) = own
                .filter_map(|(&pid, backend)| Some(((pid, backend), self.entries.get(&pid)?.status_entry)))
                .unzip();
            let statuses = StatusEntry::read_all(ProcessMemory(server.postmaster.pid), &addresses, layout);
            for ((pid, backend), status) in found.into_iter().zip(statuses) {
                let (tracker, Some(status)) = (&backend.tracker, status) else { continue };
                let start = Timestamp::from_server(status.activity_start)
                    .filter(|_| status.state == layout.running_state);
                if let Some(start) = start.filter(|&start| tracker.is_running_statement(start)) {
                    let interval =
                        interval_at_age(resample_after, now.saturating_sub(self.clock.monotonic(start)));
                    due.extend((now.saturating_sub(backend.sampled_at) >= interval).then_some(pid));
                } else if tracker.is_running()
                    || start.is_some_and(|start| {
                        now.saturating_sub(self.clock.monotonic(start)) >= SINGLE_AFTER_NANOS
                    })
                {
                    due.push(pid);
                } else if start.is_none() && !tracker.is_settled(status.changes) {
                    behind.push((tracker.last_seen(), pid));
                }
            }
        }
        if timing == SampleTiming::WhenDue {
            behind.retain(|&(seen, _)| now.saturating_sub(seen) >= SETTLE_AFTER_NANOS);
            behind.sort_unstable();
            #[expect(
                clippy::cast_possible_truncation,
                clippy::cast_sign_loss,
                reason = "the cast saturates"
            )]
            behind.truncate(((budget * SETTLED_PER_BUDGET_CPU) as usize).max(MIN_SETTLED_PER_ROUND));
        }
        due.extend(behind.into_iter().map(|(_, pid)| pid));
        due
    }
}
