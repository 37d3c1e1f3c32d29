//! Which processes are read from outside, and when.

use foldhash::HashMap;
use yagpcc_common::{Probe, ProbeSet, Process, Stats, role};
use yagpcc_tracker::{ExecutorSample, Reporter};

use super::{
    adopt::Adoption,
    crowd::interval_at_age,
    processes::TrackedProcesses,
    round::{BackendFinding, SampleRound},
    scan::StatusScan,
    source::{EbpfSource, IdleReading, SilentChanges},
};
use crate::clock::{SECOND, monotonic, thread_cpu};

/// The kernel's table is read at least this often, whatever the counts say.
const TABLE_EVERY_NANOS: u64 = 10 * SECOND;
/// Between two rounds the agent's own polls make fewer records than this.
const QUIET_RECORDS: u64 = 16;

/// How fresh the figures of running statements must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SampleTiming {
    /// Each statement is read when its turn comes.
    WhenDue,
    /// Somebody waits for every one of them.
    Now,
}

/// The samples of one round, each with the revisions that its tracker had when it was taken.
struct RoundResult {
    executors: Vec<TakenExecutorSample>,
    backends: Vec<TakenBackendSample>,
    all_idle: bool,
}

struct TakenExecutorSample {
    pid: i32,
    revision: u64,
    sample: ExecutorSample,
}

struct TakenBackendSample {
    pid: i32,
    revision: u64,
    network_revision: u64,
    finding: BackendFinding,
}

/// The kernel's table as one round has read it.
struct TableListing {
    entries: HashMap<i32, Process>,
    /// The time just before it was read.
    at: u64,
    /// A running process that was sampled less than this long before is left out of the round.
    resample_after: u64,
}

fn count_running(processes: &TrackedProcesses) -> usize {
    processes.backends.values().filter(|backend| backend.tracker.is_running()).count()
        + processes.executors.values().filter(|executor| executor.tracker.running_ccnt().is_some()).count()
}

impl EbpfSource {
    /// Reports running statements and session totals, and repairs what lost records have left wrong.
    pub fn sample(&mut self, timing: SampleTiming, out: &mut Reporter) {
        let now = monotonic();
        let stats = *self.control.stats();
        let changes = self.silent_changes(&stats);
        // Reading the table is most of what an idle agent would do. At `detail` every statement
        // begins with a record, and at `lean` with a receive.
        let is_unchanged = self
            .sampling
            .all_idle
            .is_some_and(|idle| idle.changes == changes && now - idle.at < TABLE_EVERY_NANOS);
        let mut trackers = self.processes.backends.values().map(|backend| &backend.tracker);
        if timing == SampleTiming::Now
            || self.probes.probe_set() == ProbeSet::Sampled
            || !is_unchanged
            || trackers.any(|tracker| tracker.is_running() || tracker.has_lost_track())
        {
            let all_idle = self.run_round(timing, out);
            self.sampling.all_idle = if all_idle { Some(IdleReading { at: now, changes }) } else { None };
        }
        for backend in self.processes.backends.values_mut() {
            backend.tracker.expire_pause(now, out);
            backend.tracker.report_usage(out);
        }
        self.review_focus(now, out);
        let new_records = stats.records.saturating_sub(self.sampling.records);
        self.sampling.records = stats.records;
        self.sampling.is_quiet = self.sampling.all_idle.is_some() && new_records < QUIET_RECORDS;
    }

    /// Whether the last round found nothing going on.
    pub const fn is_quiet(&self) -> bool {
        self.sampling.is_quiet
    }

    fn silent_changes(&self, stats: &Stats) -> SilentChanges {
        let mut receives = stats.receives;
        if !self.processes.executors.is_empty() {
            // An executor makes no record when it begins.
            receives += stats.hits[Probe::Activity as usize];
        }
        SilentChanges { generation: self.probes.generation(), dropped: stats.dropped, receives }
    }

    /// Samples the running processes, and says whether it has found every process idle.
    fn run_round(&mut self, timing: SampleTiming, out: &mut Reporter) -> bool {
        let at = monotonic();
        let entries = match self.table.all() {
            Ok(entries) => entries,
            Err(error) => {
                tracing::warn!("cannot read the table of processes: {error}");
                return false;
            }
        };
        if entries.values().any(Process::has_reported_parts) {
            self.probes.keep_sockets(at);
        }
        let mut listing = TableListing { entries, at, resample_after: 0 };
        // Whatever happened before the table was read is in the ring by now.
        self.drain(out);
        self.close_gone(&listing, out);
        self.catch_up_with_losses(&listing, out);
        self.free_stopped_servers(&listing);
        if let Some(sampled) = &mut self.sampled {
            sampled.scan.follow(&listing.entries);
        }
        if timing == SampleTiming::WhenDue {
            listing.resample_after =
                self.sampling.crowd.interval(count_running(&self.processes), self.control.budget_cpus());
        }

        let cpu_before = thread_cpu();
        self.plans.begin_round(self.control.budget_cpus());
        let plans = std::mem::take(&mut self.plans);
        let mut round =
            SampleRound::new(&listing.entries, &self.processes, self.probes.state(), out.clock, plans);
        round.is_crowded = listing.resample_after != 0;
        let mut result = RoundResult { executors: Vec::new(), backends: Vec::new(), all_idle: true };
        self.sample_executors(&listing, &mut round, &mut result);
        if self.probes.probe_set() == ProbeSet::Sampled {
            let scan = StatusScan { entries: &listing.entries, servers: &self.servers, clock: out.clock };
            let due = scan.find_due(
                &self.processes.backends,
                listing.resample_after,
                timing,
                self.control.budget_cpus(),
            );
            self.sample_due_backends(&due, &mut round, &mut result);
        } else {
            self.sample_backends(&listing, &mut round, &mut result);
        }
        self.plans = round.plans;
        let cost = thread_cpu().saturating_sub(cpu_before).saturating_sub(self.plans.spent_in_round());
        self.sampling.crowd.on_round(cost, result.executors.len() + result.backends.len());

        // A sample counts only if no record shows that its statement ended while it was taken.
        self.drain(out);
        // Executors come first, so that their statements are reported with what they have done.
        self.apply_executor_samples(result.executors, out);
        self.apply_backend_samples(result.backends, listing.at, out);
        self.plans.end_round(&self.processes);
        result.all_idle
    }

    fn sample_executors(
        &mut self,
        listing: &TableListing,
        round: &mut SampleRound,
        result: &mut RoundResult,
    ) {
        // A gang's processes are read in the same rounds, so that only one of them shows shared files.
        let are_due = listing.at.saturating_sub(self.sampling.executors_sampled_at) >= listing.resample_after;
        if are_due {
            self.sampling.executors_sampled_at = listing.at;
        }
        for (&pid, executor) in &self.processes.executors {
            if listing.entries.get(&pid).is_none_or(|entry| entry.received_at == 0) {
                continue;
            }
            result.all_idle = false;
            if are_due
                && executor.tracker.latest().at < listing.at
                && let Some(server) = self.servers.get(executor.slot)
                && let Some(sample) = round.sample_executor(pid, executor, server)
            {
                result.executors.push(TakenExecutorSample {
                    pid,
                    revision: executor.tracker.revision(),
                    sample,
                });
            }
        }
    }

    fn sample_due_backends(&self, due: &[i32], round: &mut SampleRound, result: &mut RoundResult) {
        result.all_idle = false;
        for &pid in due {
            if let Some(backend) = self.processes.backends.get(&pid)
                && let Some(server) = self.servers.get(backend.slot)
                && let Some(finding) = round.sample_backend(pid, backend, server)
            {
                let (revision, network_revision) =
                    (backend.tracker.revision(), backend.tracker.network_revision());
                result.backends.push(TakenBackendSample { pid, revision, network_revision, finding });
            }
        }
    }

    fn sample_backends(&mut self, listing: &TableListing, round: &mut SampleRound, result: &mut RoundResult) {
        let probes = self.probes.state();
        for (&pid, backend) in &mut self.processes.backends {
            let (Some(entry), Some(server)) = (listing.entries.get(&pid), self.servers.get(backend.slot))
            else {
                continue;
            };
            let tracker = &backend.tracker;
            let revision = tracker.revision();
            let is_still_idle = backend.idle_at_revision == Some(revision)
                && probes.received(entry).is_none()
                && !tracker.has_lost_track();
            if is_still_idle {
                continue;
            }
            let age = listing.at.saturating_sub(tracker.running_since(probes.received(entry)));
            let is_fresh_enough = tracker.is_running()
                && listing.at.saturating_sub(backend.sampled_at)
                    < interval_at_age(listing.resample_after, age);
            // If it has gone idle since, the receive in the listing is that of a round trip now over.
            if is_fresh_enough || tracker.went_idle_after(listing.at) {
                result.all_idle = false;
                continue;
            }
            match round.sample_backend(pid, backend, server) {
                Some(BackendFinding::Idle) => {
                    backend.idle_at_revision = Some(revision);
                    backend.dormant = None;
                }
                // A request that came after the table was read makes no record, and would be dated wrongly.
                Some(finding)
                    if self.table.get(pid).is_some_and(|now| now.received_at == entry.received_at) =>
                {
                    let network_revision = tracker.network_revision();
                    result.backends.push(TakenBackendSample { pid, revision, network_revision, finding });
                    result.all_idle = false;
                }
                _ => result.all_idle = false,
            }
        }
    }

    fn apply_executor_samples(&mut self, samples: Vec<TakenExecutorSample>, out: &mut Reporter) {
        for taken in samples {
            if let Some(executor) = self.processes.executors.get_mut(&taken.pid)
                && executor.tracker.revision() == taken.revision
            {
                executor.tracker.on_sample(taken.sample, out);
            }
        }
    }

    fn apply_backend_samples(
        &mut self,
        samples: Vec<TakenBackendSample>,
        listed_at: u64,
        out: &mut Reporter,
    ) {
        for taken in samples {
            let Some(backend) = self.processes.backends.get_mut(&taken.pid) else { continue };
            if backend.tracker.revision() != taken.revision {
                continue;
            }
            let mut sample = match taken.finding {
                BackendFinding::Idle => continue,
                BackendFinding::Repeat(sample) => sample,
                BackendFinding::Sample(sample, dormant) => {
                    backend.dormant = dormant;
                    sample
                }
            };
            if let Some(running) = &mut sample.running
                && backend.tracker.network_revision() != taken.network_revision
            {
                running.network = None;
            }
            backend.sampled_at = listed_at;
            backend.tracker.on_sample(*sample, out);
        }
    }

    /// Ends the tracking of processes whose exit was lost.
    fn close_gone(&mut self, listing: &TableListing, out: &mut Reporter) {
        let is_gone = |pid: i32, born: u64| {
            born < listing.at
                && match listing.entries.get(&pid) {
                    Some(entry) => entry.born != born,
                    // A fork stamps its entry just before it inserts it, so absence is checked once more.
                    None => !self.table.contains(pid),
                }
        };
        for (_, backend) in self.processes.backends.extract_if(|&pid, backend| is_gone(pid, backend.born)) {
            backend.tracker.close(out);
        }
        for (_, executor) in self.processes.executors.extract_if(|&pid, executor| is_gone(pid, executor.born))
        {
            executor.tracker.close(out);
        }
        self.processes
            .give_up_workers(|pid, worker| worker.seen < listing.at && !listing.entries.contains_key(&pid));
    }

    /// Tells the trackers of losses that no later record has shown, and adopts the processes whose login was
    /// lost.
    fn catch_up_with_losses(&mut self, listing: &TableListing, out: &mut Reporter) {
        let probes = self.probes.state();
        for (&pid, entry) in listing.entries.iter().filter(|(_, entry)| role::takes_requests(entry.role)) {
            if let Some(backend) = self.processes.backends.get_mut(&pid) {
                if backend.born == entry.born {
                    backend.tracker.on_lost_count(entry.lost, out);
                }
            } else if let Some(executor) = self.processes.executors.get_mut(&pid) {
                if executor.born == entry.born {
                    executor.tracker.on_lost_count(entry.lost, out);
                }
            } else if entry.lost.top_level != 0
                && let Some(server) = self.servers.get(entry.server)
            {
                Adoption { server, probes, processes: &mut self.processes, out }.track(pid, entry);
            }
        }
    }

    fn free_stopped_servers(&mut self, listing: &TableListing) {
        let is_in_use = |slot: u8| listing.entries.values().any(|entry| entry.server == slot);
        for server in self.servers.free_stopped(is_in_use) {
            self.await_restart(server.target.binary);
        }
    }
}
