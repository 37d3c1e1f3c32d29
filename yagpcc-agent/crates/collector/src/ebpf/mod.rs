//! The `detail` and `lean` levels: statements from the eBPF programs' records.

mod adopt;
mod control;
mod decode;
mod dialect;
mod firings;
mod governor;
mod hooks;
mod kernel;
mod load;
mod locate;
#[cfg(test)]
mod portability;
mod probes;
mod sample;
mod sampling;
mod surveys;
mod table;
pub mod trace;
mod tracked;

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use aya::maps::{Array, MapData, RingBuf};
use aya_log::EbpfLogger;
use control::Control;
pub use control::level;
use decode::Parsed;
use dialect::Dialect;
use firings::RecordCounts;
pub use firings::{Firings, describe_probe};
use foldhash::HashMap;
pub use hooks::probed_functions;
pub use kernel::Kernel;
pub use load::EbpfError;
use load::take_map;
use probes::Probes;
use sampling::Unrecorded;
use table::ProcessTable;
use tracked::Tracked;
use yagpcc_common::{ProbeSet, Process, Server, limit, role};
use yagpcc_model::{ActivitySnapshot, CollectorStatus};
use yagpcc_target::{Postmaster, Target};
use yagpcc_tracker::output::{Output, monotonic};

/// A server that the programs follow.
pub struct Probed {
    postmaster: Postmaster,
    target: Target,
    dialect: Dialect,
    records: RecordCounts,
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
    executors_sampled_at: u64,
    quiet: bool,
    pub recorder: Option<trace::Recorder>,
    /// In nanoseconds; `None` reads no plans.
    pub plans_after: Option<u64>,
}

impl Source {
    /// With no `tier`, the governor chooses.
    pub fn start(tier: Option<ProbeSet>, budget: f64, portable: bool) -> Result<Self, EbpfError> {
        Self::with_room_for(Process::CAPACITY, tier, budget, portable)
    }

    pub fn with_room_for(
        processes: u32,
        tier: Option<ProbeSet>,
        budget: f64,
        portable: bool,
    ) -> Result<Self, EbpfError> {
        let (mut ebpf, kernel) = load::load(portable, processes)?;
        Ok(Self {
            kernel,
            log: EbpfLogger::init(&mut ebpf).map_err(|error| EbpfError::refused("the log map", &error))?,
            ring: take_map(&mut ebpf, "RECORDS")?,
            table: ProcessTable::new(take_map(&mut ebpf, "PROCESSES")?),
            server_map: take_map(&mut ebpf, "SERVERS")?,
            probes: Probes::new(ebpf, kernel, tier.unwrap_or(ProbeSet::Nested))?,
            control: Control::new(tier.is_none(), budget, monotonic()),
            servers: Vec::new(),
            tracked: Tracked::default(),
            settled: None,
            records_at_last_sample: 0,
            executors_sampled_at: 0,
            quiet: false,
            recorder: None,
            plans_after: None,
        })
    }

    /// Readable when the programs ask for attention.
    pub fn ring(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }

    /// Has the programs follow a server, or renews what they know of one that they follow. The
    /// processes that it has already need [`Self::adopt`].
    pub fn watch(&mut self, postmaster: &Postmaster, target: Target) -> Result<(), EbpfError> {
        let refused = |what: &str, cause: &str| EbpfError::Refused { what: what.into(), cause: cause.into() };
        let known = self.probed(postmaster.pid).map(|(slot, _)| usize::from(slot));
        let index =
            known.or_else(|| self.servers.iter().position(Option::is_none)).unwrap_or(self.servers.len());
        let slot = u8::try_from(index).map_err(|_| refused("another server", "256 are watched already"))?;
        self.server_map
            .set(slot.into(), target.server, 0)
            .map_err(|error| EbpfError::refused("a server's entry", &error))?;
        let dialect = Dialect::new(postmaster, &target, &self.kernel);
        if let Some(recorder) = &mut self.recorder {
            recorder.server(slot, postmaster, &target);
        }
        self.servers.resize_with(self.servers.len().max(index + 1), || None);
        let records = self.servers[index].take().map(|before| before.records).unwrap_or_default();
        self.servers[index] =
            Some(Probed { postmaster: postmaster.clone(), target, dialect, records, stopped: false });

        let entry = Process { born: monotonic(), server: slot, role: role::POSTMASTER, ..Process::default() };
        let mut watched = self.sync_binaries();
        if watched.is_ok() && !self.table.add(postmaster.pid, entry) && known.is_none() {
            watched = Err(refused("the postmaster", "the table is full"));
        }
        if known.is_none() && watched.is_ok() {
            self.control.doubt(&self.probes);
        } else if known.is_none() {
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
        let counts_packets =
            self.servers.iter().flatten().any(|it| it.target.server.greenplum.counted_header != 0);
        self.probes.set_binaries(by_id.into_values().map(Arc::clone).collect(), counts_packets)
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

    fn probed(&self, postmaster: i32) -> Option<(u8, &Probed)> {
        let mut servers =
            (0..=u8::MAX).zip(&self.servers).filter_map(|(slot, it)| Some((slot, it.as_ref()?)));
        servers.find(|(_, probed)| probed.postmaster.pid == postmaster && !probed.stopped)
    }

    /// `own_pid` is as that postmaster sees it.
    pub fn follows(&self, postmaster: i32, own_pid: i32) -> bool {
        self.probed(postmaster).is_some_and(|(slot, _)| self.tracked.host_pid(slot, own_pid).is_some())
    }

    pub fn epoch(&self, postmaster: i32) -> Option<i32> {
        self.probed(postmaster).map(|(_, probed)| probed.target.epoch(&probed.postmaster))
    }

    /// Catches up with the Greenplum sessions whose ids changed while they were idle.
    pub fn note_ids(&mut self, snapshot: &ActivitySnapshot, out: &mut Output) {
        let Some((slot, _)) =
            self.probed(snapshot.postmaster).filter(|(_, it)| it.postmaster.segment.is_some())
        else {
            return;
        };
        for row in &snapshot.rows {
            let pid = self.tracked.host_pid(slot, row.login.pid);
            if let Some(client) = pid.and_then(|pid| self.tracked.clients.get_mut(&pid)) {
                client.backend.note_id(row.session, out);
            }
        }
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
            if let Some(recorder) = &mut self.recorder {
                recorder.record(&record);
            }
            if let Some(Parsed { record, .. }) = Parsed::new(&record)
                && let Some(Some(probed)) = self.servers.get_mut(usize::from(record.server))
            {
                probed.records.add(record);
            }
            let dialect = |slot: u8| Some(&self.servers.get(usize::from(slot))?.as_ref()?.dialect);
            self.tracked.take(&record, dialect, out);
            taken += record.len();
            if taken > limit::RING as usize {
                return false;
            }
        }
        true
    }

    pub fn configure(&mut self, tier: Option<ProbeSet>, budget: f64) {
        self.control.configure(tier, budget, &mut self.probes);
    }

    /// Records that did not fit in the ring, as of the governor's last step.
    pub const fn dropped(&self) -> u64 {
        self.control.stats().dropped
    }

    /// Lets the governor act; true if the status may have changed.
    pub fn govern(&mut self, now: u64) -> bool {
        self.control.step(&mut self.probes, now)
    }

    pub fn suspend(&mut self, out: &mut Output) {
        self.probes.suspend();
        self.drain(out);
    }

    pub fn resume(&mut self, out: &mut Output) {
        self.drain(out);
        let now = monotonic();
        if let Err(error) = self.probes.resume() {
            tracing::error!("statements go unseen until the probes can be attached again: {error}");
            self.control.retry_tier(self.probes.mode().probe_set(), now);
        }
        self.tracked.executors.values_mut().for_each(|it| it.executor.lose_track(out));
        for (&pid, client) in &mut self.tracked.clients {
            let probed = self.servers.get(usize::from(client.server)).and_then(Option::as_ref);
            let running = self
                .table
                .get(pid)
                .zip(probed)
                .and_then(|(entry, probed)| sample::running_since(pid, &entry, probed));
            if running.is_some_and(|query_start| client.backend.is_running_since(query_start)) {
                client.backend.note_gap_in_statement(out);
            } else {
                client.backend.note_gap(now, out);
            }
        }
    }

    /// Takes in that some server's statements do not fire the probe on their starts.
    pub fn on_silent_statement_probe(&mut self) {
        self.control.do_without_statement_probe(&mut self.probes);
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

    /// Lets a test hold the programs' idea of stolen time against the kernel's.
    pub fn stolen_time(&self) -> u64 {
        self.probes.stolen_time()
    }

    pub fn status(&self) -> CollectorStatus {
        self.control.status(&self.probes)
    }

    pub fn close(&mut self, out: &mut Output) {
        self.drain(out);
        self.tracked.executors.drain().for_each(|(_, it)| it.executor.close(out));
        self.tracked.clients.drain().for_each(|(_, client)| client.backend.close(out));
    }
}
