//! A segment's host that runs nothing. Its link to the master, and the code that made its report,
//! are the agent's own.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use yagpcc_cluster::{Local, Outbox, Overrides, Shutdown};
use yagpcc_model::{
    Executor, ExecutorId, Level, Metrics, Quality, QueryKey, Report, SegmentKey, ServerInfo, SessionRef,
    Slice, SliceStats, StatementStatus, Timestamp,
};
use yagpcc_proto::{cluster::v1 as proto, ext::v1::HostHealth};

pub const SEGMENTS: i32 = 8;
pub const SLICES: i32 = 3;
/// Clear of the real cluster's.
const FIRST_INDEX: i32 = 10;
/// As old as a real collector's figures get.
const SAMPLE_AGE_NANOS: i64 = 200_000_000;

pub struct Simulated {
    present: proto::Present,
    sequence: AtomicU64,
    acknowledged_rosters: AtomicU64,
    shutdown: Shutdown,
}

impl Simulated {
    /// Each of its processes has used `metrics`.
    pub fn new(number: i32, queries: &[QueryKey], metrics: &Metrics) -> Self {
        let (mut outbox, now) = (Outbox::new(0), Timestamp::now());
        let indexes = (0..SEGMENTS).map(|place| FIRST_INDEX + number * SEGMENTS + place);
        let segments: Vec<_> = indexes.map(|index| SegmentKey { index, dbid: index + 2 }).collect();
        outbox.take(Report::Servers(
            segments.iter().map(|&it| ServerInfo { segment: Some(it), ..ServerInfo::default() }).collect(),
        ));
        let cells = queries.iter().flat_map(|query| {
            segments.iter().flat_map(move |&segment| (1..=SLICES).map(move |slice| (query, segment, slice)))
        });
        for (pid, (query, segment, slice)) in (100_000..).zip(cells) {
            let session = SessionRef { id: query.session.id, cluster_start: None, epoch: None, seen: now };
            let (id, quality) =
                (ExecutorId { segment, pid }, Quality { level: Level::Detail, ..Quality::default() });
            let share = SliceStats {
                slice,
                status: StatementStatus::Started,
                began: now,
                observed: now.plus_nanos(60_000_000_000),
                metrics: metrics.clone(),
            };
            outbox.take(Report::ExecutorJoined(Arc::new(Executor { id, session, owner: Arc::default() })));
            outbox.take(Report::Work(Box::new(Slice {
                executor: id,
                ccnt: query.ccnt,
                stats: share,
                quality,
                waits_for_lock: false,
                nodes: yagpcc_model::NodeCounts::default(),
            })));
        }
        let (present, shutdown) =
            (outbox.report().present.unwrap_or_default(), Shutdown::new(Duration::ZERO, Duration::ZERO));
        Self { present, sequence: 0.into(), acknowledged_rosters: 0.into(), shutdown }
    }
}

impl Local for Simulated {
    fn start_over(&self) {
        self.acknowledged_rosters.store(0, Ordering::Relaxed);
    }

    fn report(&self) -> proto::Report {
        let proto::Present { segments, running, rosters, .. } = &self.present;
        let present = proto::Present {
            through: Timestamp::now().0 - SAMPLE_AGE_NANOS,
            segments: segments.clone(),
            running: running.clone(),
            rosters: rosters
                .as_ref()
                .filter(|it| it.version != self.acknowledged_rosters.load(Ordering::Relaxed))
                .cloned(),
        };
        proto::Report {
            sequence: 1 + self.sequence.fetch_add(1, Ordering::Relaxed),
            present: Some(present),
            ..proto::Report::default()
        }
    }

    fn acknowledge(&self, receipt: &proto::Receipt) {
        self.acknowledged_rosters.store(receipt.rosters, Ordering::Relaxed);
    }

    fn health(&self) -> HostHealth {
        HostHealth::default()
    }

    fn shutdown(&self) -> &Shutdown {
        &self.shutdown
    }

    fn settings(&self) -> Overrides {
        Overrides::default()
    }

    fn adopt(&self, _: Overrides) -> bool {
        true
    }
}
