//! A Greenplum server's executors, polled. Their titles say whose statement they are running.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use yagpcc_model::{Executor, ExecutorId, MetricSet, ProcessRole, SegmentKey, SessionRef, Timestamp, Wait};
use yagpcc_target::{Postmaster, ProcessMemory, Title, WaitEvents, wait_of};
use yagpcc_tracker::{
    BackendEvent, CounterSnapshot, ExecutorSample, ExecutorStart, ExecutorTracker, GreenplumCapabilities,
    ProcessCounters, Reporter, ServerCapabilities, SpillTotals,
};

use super::{
    counters,
    programs::PolledPrograms,
    spill::{SpillFiles, SpillHistory, SpillOwner},
};
use crate::clock::monotonic;

/// An idle executor's receive thread wakes now and then. Less than this is not worth a report.
const IDLE_CPU_NANOS: u64 = 1_000_000;

struct PolledExecutor {
    tracker: ExecutorTracker,
    session: i32,
    /// The pid that its server knows.
    own_pid: i32,
    programs: PolledPrograms,
    files: SpillHistory,
    /// The part of its gangs' shared files that it has shown.
    shared_files: SpillTotals,
}

/// The files of one statement's shared scans, which name no process.
#[derive(Default)]
struct GangFiles {
    history: SpillHistory,
    /// How much of them some executor has shown.
    shown: SpillTotals,
}

impl GangFiles {
    /// How much the files have grown since the last call.
    fn growth(&mut self, gang: SpillOwner, spill: &SpillFiles) -> SpillTotals {
        let now = self.history.update(spill.of(gang).iter());
        let growth = SpillTotals {
            files: now.files.saturating_sub(self.shown.files),
            bytes: now.bytes.saturating_sub(self.shown.bytes),
        };
        self.shown += growth;
        growth
    }
}

impl PolledExecutor {
    /// Measures and reports the executor, which is to show `shared_growth` of its gang's files. `None` if it
    /// is gone.
    fn poll(
        &mut self,
        pid: i32,
        title: Title,
        shared_growth: SpillTotals,
        spill: &SpillFiles,
        wait_events: Option<WaitEvents>,
        out: &mut Reporter,
    ) -> Option<()> {
        let running = self.tracker.running_ccnt();
        let latest = self.tracker.latest().counters;
        let is_idle = running.is_none() && title.ccnt.is_none();
        if is_idle && counters::cpu_time(pid)?.saturating_sub(latest.own_cpu()) < IDLE_CPU_NANOS {
            return Some(());
        }
        let mut now = CounterSnapshot {
            at: monotonic(),
            counters: counters::read(pid)?.counters,
            ..CounterSnapshot::default()
        };
        now.counters.merge(&self.programs.read(pid).all);
        // Files that are there now are the present statement's, and not those of the one that ends here.
        now.counters.set_spill(latest.spill());
        if is_idle || (running.is_some() && running != title.ccnt) {
            self.tracker.apply(&BackendEvent::DispatchDone { received: None, slice: 0 }, &mut now, out);
        }
        let own_files = self.files.update(spill.of(SpillOwner::Process(self.own_pid)).iter());
        self.shared_files += shared_growth;
        now.counters.set_spill(own_files + self.shared_files);
        if let Some(ccnt) = title.ccnt {
            let wait = wait_of(pid, ProcessRole::Executor, || {
                if title.waits_for_lock { Some(Wait::Lock) } else { wait_events?.read(ProcessMemory(pid)) }
            });
            let sample = ExecutorSample {
                snapshot: CounterSnapshot { ccnt, ..now },
                in_flight: ProcessCounters::default(),
                newest_program: None,
                received: now.at,
                slice: title.slice,
                waits_for_lock: title.waits_for_lock,
                network: None,
                sleepers: wait.into_iter().collect(),
                nodes: None,
            };
            self.tracker.on_sample(sample, out);
        }
        Some(())
    }
}

/// The polled executors of one server.
#[derive(Default)]
pub struct PolledExecutors {
    by_pid: HashMap<i32, Box<PolledExecutor>>,
    /// The children that are known to be clients' backends. Those with no session in their titles are read
    /// again each time.
    backends: HashSet<i32>,
    gang_files: HashMap<SpillOwner, GangFiles>,
    has_polled: bool,
}

impl PolledExecutors {
    pub const fn has_polled(&self) -> bool {
        self.has_polled
    }

    pub fn is_empty(&self) -> bool {
        self.by_pid.is_empty()
    }

    pub fn poll(&mut self, postmaster: &Postmaster, wait_events: Option<WaitEvents>, out: &mut Reporter) {
        let Some(segment) = postmaster.segment else { return };
        if postmaster.is_out_of_reach() {
            return;
        }
        let children = if postmaster.is_alive() { postmaster.children() } else { HashSet::default() };
        let titles = self.read_titles(&children);
        let is_any_running = titles.iter().any(|(_, title)| title.ccnt.is_some());
        let spill = if is_any_running { SpillFiles::list(postmaster) } else { SpillFiles::default() };
        let mut unseen = std::mem::take(&mut self.by_pid);
        let mut gangs = HashSet::default();
        for (pid, title) in titles {
            let mut known = unseen.remove(&pid);
            if let Some(replaced) = known.take_if(|known| known.session != title.session) {
                replaced.tracker.close(out);
            }
            if known.is_none() && children.contains(&pid) {
                known = self.begin_polling(pid, title, postmaster, segment, out);
            }
            let Some(mut executor) = known else { continue };
            // The first executor of each gang shows the files that they share.
            let mut shared_growth = SpillTotals::default();
            if let Some(gang) = title.ccnt.map(|ccnt| SpillOwner::Statement { session: title.session, ccnt })
                && gangs.insert(gang)
            {
                shared_growth = self.gang_files.entry(gang).or_default().growth(gang, &spill);
            }
            if executor.poll(pid, title, shared_growth, &spill, wait_events, out).is_some() {
                self.by_pid.insert(pid, executor);
            } else {
                executor.tracker.close(out);
            }
        }
        for gone in unseen.into_values() {
            gone.tracker.close(out);
        }
        self.gang_files.retain(|gang, _| gangs.contains(gang));
        self.has_polled = true;
    }

    /// The executors' titles, in the order of their pids.
    fn read_titles(&mut self, children: &HashSet<i32>) -> Vec<(i32, Title)> {
        self.backends.retain(|pid| children.contains(pid));
        // An executor runs on when its postmaster is killed.
        let orphans = self.by_pid.keys().filter(|pid| !children.contains(pid));
        let pids = children.iter().filter(|pid| !self.backends.contains(pid)).chain(orphans);
        let mut titles: Vec<_> = pids.filter_map(|&pid| Some((pid, Title::of(pid)?))).collect();
        self.backends.extend(titles.extract_if(.., |(_, title)| !title.is_executor).map(|(pid, _)| pid));
        titles.sort_unstable_by_key(|(pid, _)| *pid);
        titles
    }

    /// Reads an executor for the first time, and reports that it has joined. `None` if it is gone.
    fn begin_polling(
        &self,
        pid: i32,
        title: Title,
        postmaster: &Postmaster,
        segment: SegmentKey,
        out: &mut Reporter,
    ) -> Option<Box<PolledExecutor>> {
        let mut reading = counters::read_briefly(pid)?;
        let own_pid = postmaster.own_pid_of(pid)?;
        let mut programs = PolledPrograms::default();
        reading.counters.merge(&programs.read(pid).all);
        let mut capabilities = ServerCapabilities {
            missing: MetricSet::SERVER_COUNTERS | MetricSet::NETWORK,
            sampled: MetricSet::COUNTERS | MetricSet::MEMORY | MetricSet::TIMES,
            ..ServerCapabilities::default()
        };
        if !reading.has_io {
            capabilities.missing |= MetricSet::IO;
        }
        let greenplum = GreenplumCapabilities { segment, has_wide_motion: false, counts_packets: false };
        let executor = Executor {
            id: ExecutorId { segment, pid },
            session: SessionRef {
                id: title.session,
                cluster_start: None,
                epoch: None,
                seen: Timestamp::now(),
            },
            owner: Arc::default(),
        };
        // An executor that has been forked since the last poll counts from zero.
        let mut baseline = CounterSnapshot { at: monotonic(), ..CounterSnapshot::default() };
        let mut start = ExecutorStart::BetweenMessages;
        if !self.has_polled {
            baseline.counters = reading.counters;
            start = title.ccnt.map_or(start, ExecutorStart::InMessage);
        }
        Some(Box::new(PolledExecutor {
            tracker: ExecutorTracker::new(executor, capabilities, greenplum, &baseline, start, out).polled(),
            session: title.session,
            own_pid,
            programs,
            files: SpillHistory::default(),
            shared_files: SpillTotals::default(),
        }))
    }

    pub fn close(&mut self, out: &mut Reporter) {
        for (_, executor) in self.by_pid.drain() {
            executor.tracker.close(out);
        }
    }
}
