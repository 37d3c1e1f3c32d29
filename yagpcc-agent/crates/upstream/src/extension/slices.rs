//! Executors' messages as reports of their slices.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use procfs::{ProcError, process::Process};
use yagpcc_model::{
    Executor, ExecutorId, MetricSet, Metrics, NodeReadings, Report, ServerInfo, SessionRef, SliceReport,
    SliceStats, StatementStatus, Timestamp, UNNUMBERED,
};
use yagpcc_tracker::Reporter;

use super::message::{ExtensionMessage, quality_without};

/// A slice's last message is taken to be lost this long after its figures came.
const MAX_WAIT_AFTER_FIGURES: Duration = Duration::from_mins(1);
/// A slice whose figures never come is given up after this long.
const MAX_WAIT_WITHOUT_FIGURES: Duration = Duration::from_hours(7 * 24);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct OpenSliceKey {
    executor: ExecutorId,
    ccnt: i32,
}

impl OpenSliceKey {
    /// Messages name no process, so a session's slice on a segment stands for one.
    const fn of(message: &ExtensionMessage) -> Self {
        let pid = UNNUMBERED | (message.session & 0xf_ffff) << 10 | (message.slice & 0x3ff);
        Self { executor: ExecutorId { segment: message.segment, pid }, ccnt: message.ccnt }
    }
}

/// A slice whose last message has not come.
struct OpenSlice {
    report: SliceReport,
    /// When its latest message came.
    heard: Timestamp,
    has_figures: bool,
    /// The pid of the process that sent its first message, or 0.
    sender: i32,
    /// That process was gone at the last look, and its last message may still have been on its way.
    was_gone: bool,
}

impl OpenSlice {
    fn new(key: OpenSliceKey, message: &ExtensionMessage) -> Self {
        let stats = SliceStats {
            slice: message.slice.max(0),
            status: StatementStatus::Started,
            began: message.submitted,
            observed: message.submitted,
            metrics: Metrics::default(),
        };
        let report = SliceReport {
            executor: key.executor,
            ccnt: key.ccnt,
            stats,
            // Its zeros must not leave the sum marked once its figures have replaced them.
            quality: quality_without(MetricSet::NONE),
            waits_for_lock: false,
            nodes: NodeReadings::default(),
        };
        Self { report, heard: message.received, has_figures: false, sender: message.pid, was_gone: false }
    }

    /// Looks for its process, and says whether that has been gone twice in a row.
    fn has_lost_its_sender(&mut self) -> bool {
        let was_gone = self.was_gone;
        self.was_gone = matches!(Process::new(self.sender), Err(ProcError::NotFound(_)));
        was_gone && self.was_gone
    }

    fn is_overdue(&self, now: Timestamp) -> bool {
        now.since(self.heard)
            > if self.has_figures { MAX_WAIT_AFTER_FIGURES } else { MAX_WAIT_WITHOUT_FIGURES }
    }
}

/// The slices that the extension has reported as running.
#[derive(Default)]
pub struct ExtensionSlices {
    open: HashMap<OpenSliceKey, Box<OpenSlice>>,
    /// How many open slices each executor has. It leaves with its last one.
    open_per_executor: HashMap<ExecutorId, usize>,
}

impl ExtensionSlices {
    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn is_open(&self, message: &ExtensionMessage) -> bool {
        self.open.contains_key(&OpenSliceKey::of(message))
    }

    /// Applies an executor's message. `epoch` is that of its coordinator, if it is known.
    pub fn on_message(&mut self, message: ExtensionMessage, epoch: Option<i32>, out: &mut Reporter) {
        let key = OpenSliceKey::of(&message);
        let open = self.open.entry(key).or_insert_with(|| {
            let count = self.open_per_executor.entry(key.executor).or_default();
            *count += 1;
            if *count == 1 {
                let session =
                    SessionRef { id: message.session, cluster_start: None, epoch, seen: message.received };
                out.send(Report::ExecutorJoined(Arc::new(Executor {
                    id: key.executor,
                    session,
                    owner: Arc::default(),
                })));
            }
            let open = OpenSlice::new(key, &message);
            if !message.is_last() {
                out.send(Report::Slice(Box::new(open.report.clone())));
            }
            Box::new(open)
        });
        open.heard = message.received;
        if let Some(ended) = message.ended {
            open.report.stats.observed = ended;
        }
        if let Some(figures) = message.figures {
            open.report.stats.metrics = figures.metrics;
            open.report.quality = figures.quality;
            open.has_figures = true;
        }
        if let Some(status) = message.status
            && status.is_final()
        {
            self.finish(key, status, out);
        }
    }

    fn finish(&mut self, key: OpenSliceKey, status: StatementStatus, out: &mut Reporter) {
        let Some(open) = self.open.remove(&key) else { return };
        let mut report = Box::new(open.report);
        report.stats.status = status;
        report.stats.metrics.clear(MetricSet::ALL.without(MetricSet::PER_PROCESS));
        if !open.has_figures {
            report.quality = quality_without(MetricSet::ALL);
        }
        out.send(Report::Slice(report));
        let count = self.open_per_executor.entry(key.executor).or_insert(1);
        *count -= 1;
        if *count == 0 {
            self.open_per_executor.remove(&key.executor);
            out.send(Report::ExecutorLeft(key.executor));
        }
    }

    /// Ends the slices whose last messages will not come.
    pub fn end_lost(&mut self, servers: &[ServerInfo], out: &mut Reporter) {
        let now = Timestamp::now();
        let mut lost = Vec::new();
        for (&key, open) in &mut self.open {
            // A pid means something only if its server is on this host.
            let is_here =
                open.sender > 0 && servers.iter().any(|server| server.segment == Some(key.executor.segment));
            if (is_here && open.has_lost_its_sender()) || open.is_overdue(now) {
                lost.push((
                    key,
                    if open.has_figures { StatementStatus::Done } else { StatementStatus::Failed },
                ));
            }
        }
        for (key, status) in lost {
            self.finish(key, status, out);
        }
    }

    pub fn close(&mut self, out: &mut Reporter) {
        for key in self.open.keys().copied().collect::<Vec<_>>() {
            self.finish(key, StatementStatus::Done, out);
        }
    }
}
