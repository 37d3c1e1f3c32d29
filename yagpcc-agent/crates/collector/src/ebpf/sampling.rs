//! Which processes are read from outside, and when.

use foldhash::{HashMap, HashSet};
use yagpcc_common::{Probe, ProbeGeneration, Process, role};
use yagpcc_tracker::output::{Output, monotonic};

use super::{
    Source, adopt,
    sample::{Finding, Round},
    surveys::Surveyor,
    tracked::Client,
};

/// With more running statements than this, each is read only often enough to stay a second fresh.
const MANY_RUNNING: usize = 32;
const SLOW_RESAMPLE_NANOS: u64 = 600_000_000;

/// The table is read at least this often, whatever the counts say.
const TABLE_EVERY_NANOS: u64 = 10_000_000_000;
/// Between two samples the agent's own polls make fewer records than this.
const QUIET_RECORDS: u64 = 16;

/// The mode, the count of drops, and the count of receives.
pub type Unrecorded = (ProbeGeneration, u64, u64);

impl Source {
    /// Reports running statements and session totals, and repairs what lost records left wrong.
    pub fn sample(&mut self, every_one: bool, out: &mut Output) {
        let (now, stats) = (monotonic(), *self.control.stats());
        let mut receives =
            stats.hits[Probe::SocketReceive as usize] + stats.hits[Probe::SyscallExit as usize];
        if !self.tracked.executors.is_empty() {
            // An executor makes no record when it begins.
            receives += stats.hits[Probe::Activity as usize];
        }
        let unrecorded = (self.probes.mode(), stats.dropped, receives);
        // Reading the table is most of what an idle agent would do. At `detail` every statement
        // begins with a record, and at `lean` with a receive.
        let unchanged =
            self.settled.is_some_and(|(known, at)| known == unrecorded && now - at < TABLE_EVERY_NANOS);
        let is_busy = |client: &Client| client.backend.is_running() || client.backend.has_lost_track();
        if every_one || !unchanged || self.tracked.clients.values().any(|client| is_busy(client)) {
            self.settled = self.sample_table(every_one, out).then_some((unrecorded, now));
        }
        for client in self.tracked.clients.values_mut() {
            client.backend.expire_pause(now, out);
            client.backend.report_usage(out);
        }
        let records =
            stats.records.saturating_sub(std::mem::replace(&mut self.records_at_last_sample, stats.records));
        self.quiet = self.settled.is_some() && records < QUIET_RECORDS;
    }

    /// Whether the last sample found nothing going on.
    pub const fn is_quiet(&self) -> bool {
        self.quiet
    }

    /// True if it found every backend idle.
    fn sample_table(&mut self, every_one: bool, out: &mut Output) -> bool {
        let (listed_at, mut all_idle) = (monotonic(), true);
        let entries = match self.table.all() {
            Ok(entries) => entries,
            Err(error) => {
                tracing::warn!("cannot read the table of processes: {error}");
                return false;
            }
        };
        // Whatever happened before the table was read is in the ring by now.
        self.drain(out);
        self.reconcile(&entries, listed_at, out);

        let mut round = Round {
            entries: &entries,
            workers: HashMap::default(),
            spill: HashMap::default(),
            shown_shared: HashSet::default(),
            mode: self.probes.mode(),
            clock: out.clock,
            surveyor: Surveyor::new(self.plans_after),
        };
        self.tracked
            .workers
            .iter()
            .for_each(|(&pid, worker)| round.workers.entry(worker.leader).or_default().push(pid));
        let running = self.tracked.clients.values().filter(|client| client.backend.is_running()).count()
            + self.tracked.executors.values().filter(|it| it.executor.running().is_some()).count();
        let crowded = !every_one && running > MANY_RUNNING;
        let (mut samples, mut progress) = (Vec::new(), Vec::new());
        // A gang's processes are read in the same rounds, so that only one of them shows shared files.
        let executors_due =
            !crowded || listed_at.saturating_sub(self.executors_sampled_at) >= SLOW_RESAMPLE_NANOS;
        for (&pid, it) in &self.tracked.executors {
            let is_running = entries.get(&pid).is_some_and(|entry| entry.received_at != 0);
            all_idle &= !is_running;
            if let Some(Some(probed)) = self.servers.get(usize::from(it.server))
                && is_running
                && executors_due
                && it.executor.latest().at < listed_at
            {
                progress.extend(
                    round.sample_executor(pid, it, probed).map(|found| (pid, it.executor.generation, found)),
                );
            }
        }
        if executors_due {
            self.executors_sampled_at = listed_at;
        }
        for (&pid, client) in &mut self.tracked.clients {
            let (Some(entry), Some(Some(probed))) =
                (entries.get(&pid), self.servers.get(usize::from(client.server)))
            else {
                continue;
            };
            let generation = client.backend.generation;
            let known_idle = client.idle_at == Some(generation)
                && entry.received_at == 0
                && !client.backend.has_lost_track();
            let fresh_enough = crowded
                && client.backend.is_running()
                && listed_at.saturating_sub(client.sampled_at) < SLOW_RESAMPLE_NANOS;
            let was_idle = std::mem::replace(&mut all_idle, false);
            // A receive from before the backend's last record is that of a round trip now over.
            if known_idle || fresh_enough || client.backend.went_idle_after(listed_at) {
                all_idle = was_idle && known_idle;
                continue;
            }
            match round.sample(pid, client, probed) {
                Finding::Idle => (client.idle_at, all_idle) = (Some(generation), was_idle),
                Finding::Inconclusive => {}
                // A request that came after the table was read makes no record, and would be dated wrongly.
                Finding::Sample(_)
                    if self.table.get(pid).is_none_or(|now| now.received_at != entry.received_at) => {}
                Finding::Sample(sample) => {
                    samples.push((pid, (generation, client.backend.interconnect_generation), sample));
                }
            }
        }

        // A sample counts only if no record shows that its statement ended while it was taken.
        self.drain(out);
        // Executors come first, so that their statements are reported with what they have done.
        for (pid, generation, found) in progress {
            if let Some(it) =
                self.tracked.executors.get_mut(&pid).filter(|it| it.executor.generation == generation)
            {
                it.executor.observe(found, out);
            }
        }
        for (pid, (generation, of_interconnects), mut sample) in samples {
            if let Some(client) =
                self.tracked.clients.get_mut(&pid).filter(|client| client.backend.generation == generation)
            {
                client.sampled_at = listed_at;
                if let Some(running) = &mut sample.running {
                    running.network.take_if(|_| client.backend.interconnect_generation != of_interconnects);
                }
                client.backend.observe(*sample, out);
            }
        }
        all_idle
    }

    /// Makes the tracked processes agree with the kernel's table as it was at `listed_at`.
    fn reconcile(&mut self, entries: &HashMap<i32, Process>, listed_at: u64, out: &mut Output) {
        let is_gone = |pid: i32, born: u64| {
            born < listed_at && entries.get(&pid).is_none_or(|entry| entry.born != born)
        };
        // A fork stamps its entry just before it inserts it, so absence is checked once more.
        let gone = self.tracked.clients.extract_if(|&pid, client| {
            is_gone(pid, client.born) && (entries.contains_key(&pid) || !self.table.contains(pid))
        });
        gone.for_each(|(_, client)| client.backend.close(out));
        let gone = self.tracked.executors.extract_if(|&pid, it| {
            is_gone(pid, it.born) && (entries.contains_key(&pid) || !self.table.contains(pid))
        });
        gone.for_each(|(_, it)| it.executor.close(out));
        self.tracked.forget_workers(|pid, worker| worker.seen < listed_at && !entries.contains_key(&pid));

        for (&pid, entry) in entries.iter().filter(|(_, entry)| role::takes_requests(entry.role)) {
            if let Some(client) = self.tracked.clients.get_mut(&pid) {
                if client.born == entry.born {
                    client.backend.note_losses(entry.lost, out);
                }
            } else if let Some(it) = self.tracked.executors.get_mut(&pid) {
                if it.born == entry.born {
                    it.executor.note_losses(entry.lost, out);
                }
            } else if let Some(Some(probed)) = self.servers.get(usize::from(entry.server))
                && entry.lost.top_level != 0
            {
                adopt::admit_running(pid, entry, probed, self.probes.mode(), &mut self.tracked, out);
            }
        }

        let in_use = |slot: u8| entries.values().any(|entry| entry.server == slot);
        let mut freed = false;
        for (slot, server) in (0..=u8::MAX).zip(&mut self.servers) {
            freed |= server.take_if(|probed| probed.stopped && !in_use(slot)).is_some();
        }
        if freed && let Err(error) = self.sync_binaries() {
            tracing::warn!("{error}");
        }
    }
}
