//! Scans the status entries at `sampled` for the statements that run too long for a window, and too briefly to be
//! recorded by themselves. If they mostly wait, nothing else would count them.

use foldhash::HashMap;
use nix::time::ClockId;
use yagpcc_common::{Labels, Process};
use yagpcc_model::Timestamp;
use yagpcc_target::{ProcessMemory, StatusEntry};
use yagpcc_tracker::{OwnedText, Reporter, Sighting};

use super::{
    outside::{has_moved_on, message_address, read_labels, read_text},
    probed::ProbedServer,
    source::EbpfSource,
};
use crate::clock::{MILLISECOND, SECOND, monotonic, nanos};

/// A scan reports the statements of this age. Younger ones are left to the windows.
const MIN_AGE_NANOS: u64 = 50 * MILLISECOND;
/// Scans come this often while they find new statements, and otherwise only when the agent is awake anyway.
const BUSY_EVERY_NANOS: u64 = 50 * MILLISECOND;
const CALM_EVERY_NANOS: u64 = 150 * MILLISECOND;
const CALM_AFTER_NANOS: u64 = 10 * SECOND;
/// They take no more than this share of the budget, and come further apart to keep within it.
const BUDGET_SHARE: f64 = 0.1;
/// A scan reads the texts of this many new statements. Where there are more, windows see enough of them.
const MAX_TEXTS: usize = 16;

/// When the scans come, and what they read. Its times are monotonic nanoseconds.
#[derive(Debug, Default)]
pub struct WaitScan {
    /// The address of each backend's status entry, as of the last round of samples.
    addresses: HashMap<i32, u64>,
    due: u64,
    /// The time between the last two scans, as it was planned.
    interval: u64,
    busy_until: u64,
}

impl WaitScan {
    pub fn follow(&mut self, entries: &HashMap<i32, Process>) {
        self.addresses.clear();
        self.addresses.extend(entries.iter().map(|(&pid, entry)| (pid, entry.status_entry)));
    }

    /// When the next scan is due, if it is worth waking for.
    pub fn wakes_at(&self) -> Option<u64> {
        (self.due < self.busy_until).then_some(self.due)
    }

    /// Plans the next scan, after one that has taken `cost` nanoseconds of CPU time. `budget` is in CPUs.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
    fn plan(&mut self, now: u64, has_found_new: bool, cost: u64, budget: f64) {
        if has_found_new {
            self.busy_until = now + CALM_AFTER_NANOS;
        }
        let wanted = if now < self.busy_until { BUSY_EVERY_NANOS } else { CALM_EVERY_NANOS };
        let affordable = (cost as f64 / (BUDGET_SHARE * budget)) as u64;
        self.interval = affordable.clamp(wanted, SECOND);
        self.due = now + self.interval;
    }
}

/// The whole text of the statement that `status` shows, and its session's labels, unless the backend has left that.
fn read_running(
    pid: i32,
    address: u64,
    status: &StatusEntry,
    server: &ProbedServer,
) -> Option<(OwnedText, Labels)> {
    let text = read_text(pid, message_address(pid, server)?)?;
    let labels = read_labels(pid, address, server);
    (!has_moved_on(pid, address, status, server)).then_some((text, labels))
}

impl EbpfSource {
    /// Scans the status entries, if that is due.
    pub(super) fn scan_for_waits(&mut self, out: &mut Reporter) {
        let at = monotonic();
        let Some(scan) = self.sampled.as_ref().map(|sampled| &sampled.scan).filter(|scan| at >= scan.due)
        else {
            return;
        };
        let next_at = at + scan.interval;
        let mut began = nanos(ClockId::CLOCK_THREAD_CPUTIME_ID);
        let running = self.find_running(&scan.addresses, at, out);
        let mut cost = nanos(ClockId::CLOCK_THREAD_CPUTIME_ID) - began;
        let mut texts = 0;
        if !running.is_empty() {
            // The trackers must know all that came before.
            self.drain(out);
            began = nanos(ClockId::CLOCK_THREAD_CPUTIME_ID);
            for (pid, address, status, start) in running {
                let Some(backend) = self.processes.backends.get_mut(&pid) else { continue };
                let Some(server) = self.servers.get(backend.slot) else { continue };
                let sighting = Sighting { start, server_query_id: status.query_id, at, next_at };
                let read = || {
                    texts += 1;
                    if texts > MAX_TEXTS { None } else { read_running(pid, address, &status, server) }
                };
                backend.tracker.on_sighting(sighting, read, out);
            }
            cost += nanos(ClockId::CLOCK_THREAD_CPUTIME_ID) - began;
        }
        if let Some(sampled) = &mut self.sampled {
            sampled.scan.plan(at, texts > 0, cost, self.control.budget_cpus());
        }
    }

    /// The backends whose statements are old enough, each with its status entry and that entry's address.
    fn find_running(
        &self,
        addresses: &HashMap<i32, u64>,
        now: u64,
        out: &Reporter,
    ) -> Vec<(i32, u64, StatusEntry, Timestamp)> {
        let mut running = Vec::new();
        for (slot, server) in self.servers.iter() {
            let layout = &server.target.server.status;
            let own = self.processes.backends.iter().filter(|(_, backend)| backend.slot == slot);
            let (pids, addresses): (Vec<i32>, Vec<u64>) =
                own.filter_map(|(&pid, _)| Some((pid, *addresses.get(&pid).filter(|&&at| at != 0)?))).unzip();
            let statuses = StatusEntry::read_all(ProcessMemory(server.postmaster.pid), &addresses, layout);
            for ((pid, address), status) in pids.into_iter().zip(addresses).zip(statuses) {
                if let Some(status) = status.filter(|status| status.state == layout.running_state)
                    && let Some(start) = Timestamp::from_server(status.activity_start)
                    && now.saturating_sub(out.clock.monotonic(start)) >= MIN_AGE_NANOS
                {
                    running.push((pid, address, status, start));
                }
            }
        }
        running
    }
}
