//! A Greenplum server's executors, polled: their titles say whose statement they are running.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use yagpcc_model as model;
use yagpcc_model::{ExecutorId, Metric, MetricSet, ProcessRole, SegmentKey, SessionRef, Timestamp};
use yagpcc_target::{Postmaster, Title, wait_of};
use yagpcc_tracker::{
    Event, Executor, GreenplumTraits, Mark, Progress, Traits,
    output::{Output, monotonic},
    reading::Reading,
};

use super::{
    counters, programs,
    spill::{Owner, SpillFiles, SpillTally},
};

/// An idle executor's receive thread wakes now and then. Less than this is not worth a report.
const IDLE_CPU_NANOS: u64 = 1_000_000;

struct Polled {
    executor: Executor,
    session: i32,
    own_pid: i32,
    files: SpillTally,
    /// The count and the bytes of its gangs' shared files that it has shown.
    shared: [u64; 2],
}

#[derive(Default)]
pub struct Executors {
    polled: HashMap<i32, Box<Polled>>,
    /// Backends of clients. Processes with no session in their titles are read again each time.
    others: HashSet<i32>,
    /// The files of shared scans, which name no process, and how much of them has been shown.
    shared: HashMap<Owner, (SpillTally, [u64; 2])>,
    pub has_polled: bool,
}

impl Polled {
    fn new(
        pid: i32,
        title: Title,
        (postmaster, segment): (&Postmaster, SegmentKey),
        is_new: bool,
        out: &mut Output,
    ) -> Option<Self> {
        let mut counters = counters::read_briefly(pid)?;
        counters.reading.absorb(&programs::started_since(pid, 0).all);
        let missing = MetricSet::BUFFERS
            | MetricSet::NETWORK
            | if counters.has_io { MetricSet::NONE } else { MetricSet::IO };
        let traits = Traits {
            missing,
            sampled: MetricSet::COUNTERS | MetricSet::MEMORY | MetricSet::TIMES,
            ..Traits::default()
        };
        let greenplum = GreenplumTraits { segment, has_wide_motion: false, counts_packets: false };
        let id = ExecutorId { segment, pid };
        let description = model::Executor {
            id,
            session: SessionRef {
                id: title.session,
                cluster_start: None,
                epoch: None,
                seen: Timestamp::now(),
            },
            owner: Arc::default(),
        };
        let boundary = Mark {
            at: monotonic(),
            reading: if is_new { Reading::default() } else { counters.reading },
            ..Mark::default()
        };
        let found_running = if is_new { None } else { title.ccnt };
        let mut executor =
            Executor::new(description, (traits, greenplum), &boundary, found_running.is_some(), out).polled();
        if let Some(ccnt) = found_running {
            executor.resume(ccnt, out);
        }
        Some(Self {
            executor,
            session: title.session,
            own_pid: postmaster.own_pid_of(pid)?,
            files: SpillTally::default(),
            shared: [0; 2],
        })
    }

    /// `shared` is the growth of its gang's files that it is to show. `None` if it is gone.
    fn poll(
        &mut self,
        pid: i32,
        title: Title,
        shared: [u64; 2],
        spill: &SpillFiles,
        out: &mut Output,
    ) -> Option<()> {
        let (running, latest) = (self.executor.running(), *self.executor.latest());
        let is_idle = running.is_none() && title.ccnt.is_none();
        if is_idle && counters::cpu_time(pid)?.saturating_sub(latest.reading.own_cpu()) < IDLE_CPU_NANOS {
            return Some(());
        }
        let mut mark = Mark { at: monotonic(), reading: counters::read(pid)?.reading, ..Mark::default() };
        mark.reading.absorb(&programs::started_since(pid, 0).all);
        // Files that are there now are the present statement's.
        *mark.reading.run(Metric::SpillFiles) =
            [latest.reading[Metric::SpillFiles], latest.reading[Metric::SpillBytes]];
        if is_idle || (running.is_some() && running != title.ccnt) {
            self.executor.apply(&Event::DispatchDone { received: None, slice: 0 }, &mut mark, out);
        }
        let own = self.files.update(spill.of(Owner::Process(self.own_pid)).iter());
        self.shared = [0, 1].map(|place| self.shared[place] + shared[place]);
        *mark.reading.run(Metric::SpillFiles) = [0, 1].map(|place| own[place] + self.shared[place]);
        if let Some(ccnt) = title.ccnt {
            let Title { slice, waits_for_lock, .. } = title;
            let sleepers = wait_of(pid, ProcessRole::Executor, || if waits_for_lock { "Lock" } else { "" })
                .into_iter()
                .collect();
            let (mark, in_flight) = (Mark { ccnt, ..mark }, Reading::default());
            self.executor.observe(
                Progress {
                    mark,
                    in_flight,
                    newest_program: None,
                    received: mark.at,
                    slice,
                    waits_for_lock,
                    network: None,
                    sleepers,
                    nodes: None,
                },
                out,
            );
        }
        Some(())
    }
}

impl Executors {
    pub fn poll(&mut self, postmaster: &Postmaster, out: &mut Output) {
        let Some(segment) = postmaster.segment.filter(|_| !postmaster.is_out_of_reach()) else { return };
        let children = if postmaster.is_alive() { postmaster.children() } else { HashSet::default() };
        self.others.retain(|pid| children.contains(pid));
        // An executor runs on when its postmaster is killed.
        let survivors = self.polled.keys().filter(|pid| !children.contains(pid));
        let unsorted = children.iter().filter(|pid| !self.others.contains(pid)).chain(survivors);
        let mut titles: Vec<_> = unsorted.filter_map(|&pid| Some((pid, Title::of(pid)?))).collect();
        self.others.extend(titles.extract_if(.., |(_, title)| !title.is_executor).map(|(pid, _)| pid));
        titles.sort_unstable_by_key(|(pid, _)| *pid);

        let any_running = titles.iter().any(|(_, title)| title.ccnt.is_some());
        let spill = if any_running { SpillFiles::list(postmaster) } else { SpillFiles::default() };
        let (mut before, mut gangs) = (std::mem::take(&mut self.polled), HashSet::default());
        for (pid, title) in titles {
            let known = before.remove(&pid);
            let known = known.and_then(|it| {
                if it.session == title.session {
                    Some(it)
                } else {
                    it.executor.close(out);
                    None
                }
            });
            if known.is_none() && !children.contains(&pid) {
                continue;
            }
            let new = || Polled::new(pid, title, (postmaster, segment), self.has_polled, out).map(Box::new);
            let Some(mut polled) = known.or_else(new) else { continue };
            let gang = title
                .ccnt
                .map(|ccnt| Owner::Statement(title.session, ccnt))
                .filter(|&owner| gangs.insert(owner));
            let shared = gang.map_or([0; 2], |gang| {
                let (tally, shown) = self.shared.entry(gang).or_default();
                let now = tally.update(spill.of(gang).iter());
                let growth = [0, 1].map(|place| now[place].saturating_sub(shown[place]));
                *shown = [0, 1].map(|place| shown[place] + growth[place]);
                growth
            });
            match polled.poll(pid, title, shared, &spill, out) {
                Some(()) => _ = self.polled.insert(pid, polled),
                None => polled.executor.close(out),
            }
        }
        for gone in before.into_values() {
            gone.executor.close(out);
        }
        self.shared.retain(|gang, _| gangs.contains(gang));
        self.has_polled = true;
    }

    pub fn is_empty(&self) -> bool {
        self.polled.is_empty()
    }

    pub fn close(&mut self, out: &mut Output) {
        self.polled.drain().for_each(|(_, polled)| polled.executor.close(out));
    }
}
