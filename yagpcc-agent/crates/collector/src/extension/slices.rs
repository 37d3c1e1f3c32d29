//! Executors' events as their work.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use procfs::{ProcError, process::Process};
use yagpcc_model::{
    Executor, ExecutorId, MetricSet, Metrics, NodeCounts, Report, SegmentKey, SessionRef, Slice, SliceStats,
    StatementStatus, Timestamp, UNNUMBERED,
};
use yagpcc_tracker::output::Output;

use super::event::{Event, quality};

/// A slice's last message is taken to be lost this long after its figures came, or if they never do.
const AFTER_FIGURES: Duration = Duration::from_mins(1);
const WITHOUT_FIGURES: Duration = Duration::from_hours(7 * 24);

struct Running {
    heard: Timestamp,
    work: Slice,
    has_figures: bool,
    pid: i32,
    /// Its process was gone at the last look, and its last message may still have been on its way.
    was_gone: bool,
}

#[derive(Default)]
pub struct Slices {
    running: HashMap<(ExecutorId, i32), Box<Running>>,
    /// How many of those each has.
    executors: HashMap<ExecutorId, usize>,
}

/// Messages name no process, so a session's slice on a segment stands for one.
const fn executor(event: &Event) -> ExecutorId {
    ExecutorId {
        segment: event.segment,
        pid: UNNUMBERED | (event.session & 0xf_ffff) << 10 | (event.slice & 0x3ff),
    }
}

impl Slices {
    pub fn len(&self) -> usize {
        self.running.len()
    }

    pub fn knows(&self, event: &Event) -> bool {
        self.running.contains_key(&(executor(event), event.ccnt))
    }

    pub fn take(&mut self, event: Event, epoch: Option<i32>, out: &mut Output) {
        let (id, ccnt, is_new) = (executor(&event), event.ccnt, !self.knows(&event));
        let running = self.running.entry((id, ccnt)).or_insert_with(|| {
            let count = self.executors.entry(id).or_default();
            *count += 1;
            if *count == 1 {
                let session =
                    SessionRef { id: event.session, cluster_start: None, epoch, seen: event.received };
                out.send(Report::ExecutorJoined(Arc::new(Executor { id, session, owner: Arc::default() })));
            }
            let began = event.submitted;
            let share = SliceStats {
                slice: event.slice.max(0),
                status: StatementStatus::Started,
                began,
                observed: began,
                metrics: Metrics::default(),
            };
            // Its zeros must not leave the sum marked once its figures have replaced them.
            let work = Slice {
                executor: id,
                ccnt,
                stats: share,
                quality: quality(MetricSet::NONE),
                waits_for_lock: false,
                nodes: NodeCounts::default(),
            };
            Box::new(Running {
                heard: event.received,
                work,
                has_figures: false,
                pid: event.pid,
                was_gone: false,
            })
        });
        running.heard = event.received;
        let (work, last) = (&mut running.work, event.status.filter(|status| status.is_final()));
        if is_new && last.is_none() {
            out.send(Report::Work(Box::new(work.clone())));
        }
        work.stats.observed = event.ended.unwrap_or(work.stats.observed);
        if let Some(figures) = event.figures {
            ((work.stats.metrics, work.quality), running.has_figures) = (figures, true);
        }
        if let Some(status) = last {
            self.finish((id, ccnt), status, out);
        }
    }

    fn finish(&mut self, key: (ExecutorId, i32), status: StatementStatus, out: &mut Output) {
        let Some(running) = self.running.remove(&key) else { return };
        let mut work = Box::new(running.work);
        work.stats.status = status;
        work.stats.metrics.clear(MetricSet::ALL.without(MetricSet::PER_PROCESS));
        if !running.has_figures {
            work.quality = quality(MetricSet::ALL);
        }
        out.send(Report::Work(work));
        let count = self.executors.entry(key.0).or_insert(1);
        *count -= 1;
        if *count == 0 {
            self.executors.remove(&key.0);
            out.send(Report::ExecutorLeft(key.0));
        }
    }

    /// Ends the work whose last message will not come.
    pub fn review(&mut self, is_here: impl Fn(SegmentKey) -> bool, out: &mut Output) {
        let mut lost = Vec::new();
        for (&key, running) in
            self.running.iter_mut().filter(|(key, it)| it.pid > 0 && is_here(key.0.segment))
        {
            let is_gone = matches!(Process::new(running.pid), Err(ProcError::NotFound(_)));
            lost.extend((std::mem::replace(&mut running.was_gone, is_gone) && is_gone).then_some(key));
        }
        let now = Timestamp::now();
        let is_overdue =
            |it: &Running| now.since(it.heard) > if it.has_figures { AFTER_FIGURES } else { WITHOUT_FIGURES };
        lost.extend(self.running.iter().filter(|(_, it)| is_overdue(it)).map(|(key, _)| *key));
        for key in lost {
            let has_figures = self.running.get(&key).is_some_and(|it| it.has_figures);
            self.finish(key, if has_figures { StatementStatus::Done } else { StatementStatus::Failed }, out);
        }
    }

    pub fn close(&mut self, out: &mut Output) {
        for key in self.running.keys().copied().collect::<Vec<_>>() {
            self.finish(key, StatementStatus::Done, out);
        }
    }
}
