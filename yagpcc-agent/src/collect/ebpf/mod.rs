//! The `detail` and `lean` levels: statements from the eBPF programs' records.

mod adopt;
mod control;
mod decode;
mod governor;
mod hooks;
mod kernel;
mod load;
mod probes;
mod sample;
mod table;
mod tracked;

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use aya::maps::{Array, MapData, RingBuf};
use aya_log::EbpfLogger;
use control::Control;
use foldhash::HashMap;
pub use hooks::{HOOKS, probed_functions};
pub use kernel::Kernel;
pub use load::EbpfError;
use load::take_map;
use probes::Probes;
use sample::{Finding, Round};
use table::ProcessTable;
use tracked::{Client, Tracked};
use yagpcc_common::{Mode, Probe, Process, Server, Tier, limit, role};

use super::{
    output::{Output, monotonic},
    tracker::Traits,
};
use crate::{
    model::{CollectorStatus, MetricSet, SessionKey},
    target::{Postmaster, Target},
};

/// With more running statements than this, each is read only often enough to stay a second fresh.
const MANY_RUNNING: usize = 32;
const SLOW_RESAMPLE_NANOS: u64 = 600_000_000;

/// The table is read at least this often, whatever the counts say.
const TABLE_EVERY_NANOS: u64 = 10_000_000_000;
/// Between two samples the agent's own polls make fewer records than this.
const QUIET_RECORDS: u64 = 16;

/// A server that the programs follow.
pub struct Probed {
    postmaster: Postmaster,
    target: Target,
    traits: Traits,
    /// It has stopped, and only its last backends are awaited.
    stopped: bool,
}

pub struct Source {
    pub kernel: Kernel,
    probes: Probes,
    control: Control,
    ring: RingBuf<MapData>,
    log: EbpfLogger<&'static dyn log::Log>,
    table: ProcessTable,
    server_map: Array<MapData, Server>,
    /// By their index in `server_map`.
    servers: Vec<Option<Probed>>,
    tracked: Tracked,
    /// What could have changed the kernel's table without a record, as of its last reading, and
    /// when that was. `None` if that reading left something open.
    settled: Option<(Unrecorded, u64)>,
    records_at_last_sample: u64,
    quiet: bool,
}

/// The mode, the count of drops, and the count of receives.
type Unrecorded = (Mode, u64, u64);

impl Source {
    /// With no `tier`, the governor chooses.
    pub fn start(tier: Option<Tier>, budget: f64, portable: bool) -> Result<Self, EbpfError> {
        let (mut ebpf, kernel) = load::load(portable)?;
        Ok(Self {
            kernel,
            log: EbpfLogger::init(&mut ebpf).map_err(|error| EbpfError::refused("the log map", &error))?,
            ring: take_map(&mut ebpf, "RECORDS")?,
            table: ProcessTable::new(take_map(&mut ebpf, "PROCESSES")?),
            server_map: take_map(&mut ebpf, "SERVERS")?,
            probes: Probes::new(ebpf, kernel, tier.unwrap_or(Tier::Nested))?,
            control: Control::new(tier.is_none(), budget, monotonic()),
            servers: Vec::new(),
            tracked: Tracked::default(),
            settled: None,
            records_at_last_sample: 0,
            quiet: false,
        })
    }

    /// Readable when the programs ask for attention.
    pub fn ring(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }

    pub fn watch(
        &mut self,
        postmaster: &Postmaster,
        target: Target,
        out: &mut Output,
    ) -> Result<(), EbpfError> {
        let refused = |what: &str, cause: &str| EbpfError::Refused { what: what.into(), cause: cause.into() };
        let index = self.servers.iter().position(Option::is_none).unwrap_or(self.servers.len());
        let slot = u8::try_from(index).map_err(|_| refused("another server", "256 are watched already"))?;
        self.server_map
            .set(slot.into(), target.server, 0)
            .map_err(|error| EbpfError::refused("a server's entry", &error))?;
        let traits = Traits {
            missing: if target.buffers.is_some() { MetricSet::NONE } else { MetricSet::BUFFERS },
            sampled: if self.kernel.has_exact_cpu_time() { MetricSet::NONE } else { MetricSet::CPU },
            blind_to_errors: target.server.error_depth == 0,
            delegates_reads: target.delegates_reads,
            sums_fetches: target.server.estate_rows != target.estate_live_rows,
        };
        self.servers.resize_with(self.servers.len().max(index + 1), || None);
        self.servers[index] = Some(Probed { postmaster: postmaster.clone(), target, traits, stopped: false });

        let entry = Process { born: monotonic(), server: slot, role: role::POSTMASTER, ..Process::default() };
        let watched = self.sync_binaries().and_then(|()| {
            self.table
                .add(postmaster.pid, entry)
                .then_some(())
                .ok_or_else(|| refused("the postmaster", "the table is full"))
        });
        if watched.is_ok() {
            self.adopt(out);
        } else {
            self.servers[index] = None;
            self.sync_binaries()?;
        }
        watched
    }

    pub fn server_stopped(&mut self, pid: i32) {
        self.settled = None;
        self.table.remove(pid);
        self.servers
            .iter_mut()
            .flatten()
            .filter(|probed| probed.postmaster.pid == pid)
            .for_each(|probed| probed.stopped = true);
    }

    fn sync_binaries(&mut self) -> Result<(), EbpfError> {
        let by_id: HashMap<_, _> = self
            .servers
            .iter()
            .flatten()
            .map(|probed| (probed.target.binary.id, &probed.target.binary))
            .collect();
        self.probes.set_binaries(by_id.into_values().map(Arc::clone).collect())
    }

    pub fn adopt(&mut self, out: &mut Output) {
        self.settled = None;
        self.drain(out);
        for (slot, probed) in (0..=u8::MAX).zip(&self.servers) {
            if let Some(probed) = probed.as_ref().filter(|probed| !probed.stopped) {
                adopt::adopt_children(
                    slot,
                    probed,
                    self.probes.mode(),
                    &mut self.table,
                    &mut self.tracked,
                    out,
                );
            }
        }
    }

    pub fn follows(&self, session: SessionKey) -> bool {
        self.tracked.pid_of(session).is_some()
    }

    /// The pids that may be about to become postmasters.
    pub fn take_starting(&mut self) -> Vec<i32> {
        std::mem::take(&mut self.tracked.starting)
    }

    /// Takes the records that are in the ring. It stops after a ringful, so that nothing else
    /// starves when they come faster than they can be read, and then returns false.
    pub fn drain(&mut self, out: &mut Output) -> bool {
        let mut taken = 0;
        while let Some(record) = self.ring.next() {
            self.tracked.take(&record, &self.servers, out);
            taken += record.len();
            if taken > limit::RING as usize {
                return false;
            }
        }
        true
    }

    /// Lets the governor act; true if it changed the level.
    pub fn govern(&mut self, now: u64) -> bool {
        self.control.step(&mut self.probes, now)
    }

    /// Reports running statements and session totals, and repairs what lost records left wrong.
    pub fn sample(&mut self, every_one: bool, out: &mut Output) {
        let (now, stats) = (monotonic(), *self.control.stats());
        let receives = stats.hits[Probe::SocketReceive as usize] + stats.hits[Probe::SyscallExit as usize];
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
            mode: self.probes.mode(),
            clock: out.clock,
        };
        self.tracked
            .workers
            .iter()
            .for_each(|(&pid, worker)| round.workers.entry(worker.leader).or_default().push(pid));
        let crowded = !every_one
            && self.tracked.clients.values().filter(|client| client.backend.is_running()).count()
                > MANY_RUNNING;
        let mut samples = Vec::new();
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
                Finding::Sample(sample) => samples.push((pid, generation, sample)),
            }
        }

        // A sample counts only if no record shows that its statement ended while it was taken.
        self.drain(out);
        for (pid, generation, sample) in samples {
            if let Some(client) =
                self.tracked.clients.get_mut(&pid).filter(|client| client.backend.generation == generation)
            {
                client.sampled_at = listed_at;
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
        self.tracked.forget_workers(|pid, worker| worker.seen < listed_at && !entries.contains_key(&pid));

        for (&pid, entry) in entries.iter().filter(|(_, entry)| entry.role == role::CLIENT) {
            if let Some(client) = self.tracked.clients.get_mut(&pid) {
                if client.born == entry.born {
                    client.backend.note_losses(entry.lost, out);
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

    pub fn suspend(&mut self, out: &mut Output) {
        self.probes.suspend();
        self.drain(out);
    }

    pub fn resume(&mut self, out: &mut Output) {
        self.drain(out);
        let now = monotonic();
        self.tracked.clients.values_mut().for_each(|client| client.backend.note_gap(now, out));
        if let Err(error) = self.probes.resume() {
            tracing::error!("statements go unseen from now on: {error}");
        }
    }

    /// The chores of once a second.
    pub fn maintain(&mut self, now: u64) {
        self.control.close_span(&self.probes, now);
        self.log.flush();
        self.probes.detach_unwanted();
        if let Err(error) = self.probes.calibrate_clock() {
            tracing::warn!("CPU times may drift: {error}");
        }
    }

    pub fn status(&self) -> CollectorStatus {
        self.control.status(&self.probes)
    }

    pub fn close(&mut self, out: &mut Output) {
        self.drain(out);
        self.tracked.clients.drain().for_each(|(_, client)| client.backend.close(out));
    }
}
