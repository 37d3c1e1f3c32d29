//! Simulates a segment host that has no database. Its link to the master, and the code that made its report,
//! are the agent's own.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use yagpcc_cluster::{LinkedHost, Outbox, Overrides, Shutdown};
use yagpcc_model::{
    Executor, ExecutorId, Level, Metrics, Quality, QueryKey, Report, SegmentKey, ServerInfo, SessionRef,
    SliceReport, SliceStats, StatementStatus, Timestamp,
};
use yagpcc_proto::{cluster::v1 as proto, ext::v1::HostHealth};

pub const SEGMENTS: i32 = 8;
pub const SLICES: i32 = 3;
/// The first simulated segment's index, which is above those of the real cluster.
const FIRST_INDEX: i32 = 10;
const FIRST_PID: i32 = 100_000;
/// The age of the figures in a report, which is as old as a real collector's get.
const SAMPLE_AGE_NANOS: i64 = 200_000_000;

/// A host that sends the same running work in every report.
pub struct SimulatedHost {
    present: proto::Present,
    sequence: AtomicU64,
    acknowledged_rosters: AtomicU64,
    shutdown: Shutdown,
}

impl SimulatedHost {
    /// Makes host number `number`, on whose every segment each query runs in every slice. Each of those
    /// processes has used `metrics`.
    pub fn new(number: i32, queries: &[QueryKey], metrics: &Metrics) -> Self {
        let first_index = FIRST_INDEX + number * SEGMENTS;
        let segments: Vec<_> = (first_index..first_index + SEGMENTS)
            .map(|index| SegmentKey { index, dbid: index + 2 })
            .collect();
        let servers =
            segments.iter().map(|&segment| ServerInfo { segment: Some(segment), ..ServerInfo::default() });
        let mut outbox = Outbox::new(0);
        outbox.apply(Report::Servers(servers.collect()));
        let now = Timestamp::now();
        let mut pid = FIRST_PID;
        for query in queries {
            let session = SessionRef { id: query.session.id, cluster_start: None, epoch: None, seen: now };
            for &segment in &segments {
                for slice in 1..=SLICES {
                    let id = ExecutorId { segment, pid };
                    pid += 1;
                    let stats = SliceStats {
                        slice,
                        status: StatementStatus::Started,
                        began: now,
                        observed: now.plus_nanos(60_000_000_000),
                        metrics: metrics.clone(),
                    };
                    outbox.apply(Report::ExecutorJoined(Arc::new(Executor {
                        id,
                        session,
                        owner: Arc::default(),
                    })));
                    outbox.apply(Report::Slice(Box::new(SliceReport {
                        executor: id,
                        ccnt: query.ccnt,
                        stats,
                        quality: Quality { level: Level::Detail, ..Quality::default() },
                        waits_for_lock: false,
                        nodes: yagpcc_model::NodeReadings::default(),
                    })));
                }
            }
        }
        Self {
            present: outbox.report().present.unwrap_or_default(),
            sequence: AtomicU64::new(0),
            acknowledged_rosters: AtomicU64::new(0),
            shutdown: Shutdown::new(Duration::ZERO, Duration::ZERO),
        }
    }
}

impl LinkedHost for SimulatedHost {
    fn on_registration(&self) {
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
                .filter(|rosters| rosters.version != self.acknowledged_rosters.load(Ordering::Relaxed))
                .cloned(),
        };
        proto::Report {
            sequence: 1 + self.sequence.fetch_add(1, Ordering::Relaxed),
            present: Some(present),
            ..proto::Report::default()
        }
    }

    fn on_receipt(&self, receipt: &proto::Receipt) {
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

    fn adopt_settings(&self, _: Overrides) -> bool {
        true
    }
}
