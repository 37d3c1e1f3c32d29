//! Checks that work gets from an outbox to the store, once or marked as missing, over a bad network.

use std::{sync::Arc, time::Duration};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use prost::Message;
use yagpcc_model::{
    CollectorProgress, CommandRange, Distribution, Executor, Metric, QueryRecord, Report, SegmentConfig,
    SegmentKey, ServerInfo, SessionKey, SessionRef, SliceReport, Statement, StatementStatus, Timestamp,
};
use yagpcc_proto::cluster::v1 as proto;
use yagpcc_store::SharedStore;

use crate::{master::ReportReceiver, segment::Outbox};

const SESSION: SessionKey = SessionKey { id: 7, epoch: 1000 };
const SECOND: i64 = 1_000_000_000;
const SEGMENTS: [i32; 2] = [0, 1];

/// A segment host, a master, and the messages on their way between them.
///
/// Statement `n` runs from second `n` for half of one, by the master's clock.
struct World {
    outbox: Outbox,
    receiver: ReportReceiver,
    store: SharedStore,
    /// How far the segments' clock is behind.
    offset: i64,
    incarnation: u64,
    on_segments: i32,
    on_coordinator: i32,
    reports: Vec<proto::Report>,
    receipts: Vec<proto::Receipt>,
}

fn time(ccnt: i32, tenths: i64) -> Timestamp {
    Timestamp((1_000_000 + 10 * i64::from(ccnt) + tenths) * SECOND / 10)
}

fn cost(ccnt: i32, index: i32) -> u64 {
    (1000 * ccnt + index).try_into().unwrap()
}

fn topology() -> Report {
    let segment = |index| SegmentConfig {
        data_directory: "".into(),
        is_stopped_here: false,
        key: SliceReport::example(index, 1, 0, StatementStatus::Done, 0).executor.segment,
        is_primary: true,
        is_up: true,
        host: "a".into(),
        port: 0,
    };
    Report::Topology(0, SEGMENTS.map(segment).into())
}

impl World {
    fn new(limit: usize, offset: i64) -> Self {
        let store = SharedStore::new(Duration::ZERO);
        let coordinator = ServerInfo {
            epoch: Some(SESSION.epoch),
            segment: Some(SegmentKey::COORDINATOR),
            ..ServerInfo::default()
        };
        store.apply(Report::Servers(vec![coordinator]));
        store.apply(topology());
        let mut world = Self {
            outbox: Outbox::new(limit),
            receiver: ReportReceiver::default(),
            store,
            offset,
            incarnation: 0,
            on_segments: 0,
            on_coordinator: 0,
            reports: Vec::new(),
            receipts: Vec::new(),
        };
        world.restart_segments(limit);
        world.settle();
        world
    }

    fn segment_time(&self, ccnt: i32, tenths: i64) -> Timestamp {
        Timestamp(time(ccnt, tenths).0 - self.offset)
    }

    /// What is on its way was sent under the old registration, and so goes nowhere.
    fn restart_segments(&mut self, limit: usize) {
        self.outbox = Outbox::new(limit);
        self.reports.clear();
        self.receipts.clear();
        self.incarnation += 1;
        self.receiver.on_registration(self.incarnation);
        let ids = SEGMENTS.map(|index| SliceReport::example(index, 1, 0, StatementStatus::Done, 0).executor);
        let since = self.segment_time(self.on_segments, 8);
        self.outbox.apply(Report::Servers(
            ids.map(|id| ServerInfo {
                segment: Some(id.segment),
                watched_since: since,
                ..ServerInfo::default()
            })
            .into(),
        ));
        for id in ids {
            let session = SessionRef { id: SESSION.id, cluster_start: None, epoch: None, seen: since };
            self.outbox.apply(Report::ExecutorJoined(Arc::new(Executor {
                id,
                session,
                owner: Arc::default(),
            })));
        }
        self.outbox.apply(Report::Progress(CollectorProgress { through: since, missed: None }));
    }

    fn work(&mut self, ccnt: i32, index: i32, status: StatementStatus) {
        let mut work = SliceReport::example(
            index,
            1,
            ccnt,
            status,
            cost(ccnt, index) / if status.is_final() { 1 } else { 2 },
        );
        work.stats.began = self.segment_time(ccnt, 1);
        work.stats.observed = self.segment_time(ccnt, 4);
        self.outbox.apply(Report::Slice(Box::new(work)));
    }

    fn run_on_segments(&mut self, is_seen_running: bool) {
        self.on_segments += 1;
        let ccnt = self.on_segments;
        for index in SEGMENTS {
            if is_seen_running {
                self.work(ccnt, index, StatementStatus::Started);
                self.send();
            }
            self.work(
                ccnt,
                index,
                if ccnt % 3 == 0 { StatementStatus::Failed } else { StatementStatus::Done },
            );
        }
        self.outbox
            .apply(Report::Progress(CollectorProgress { through: self.segment_time(ccnt, 7), missed: None }));
    }

    fn end_on_coordinator(&mut self) {
        self.on_coordinator += 1;
        let ccnt = self.on_coordinator;
        let mut statement = Statement::example(SESSION.query(ccnt), "select 1", time(ccnt, 5), 1);
        statement.submitted = time(ccnt, 0);
        statement.observed = time(ccnt, 5);
        statement.distribution =
            Some(Distribution::new(SegmentKey::COORDINATOR, CommandRange { first: ccnt, last: ccnt }));
        self.store.apply(Report::Statement(Arc::new(statement)));
    }

    fn send(&mut self) {
        self.reports.push(proto::Report { clock_offset: self.offset, ..self.outbox.report() });
    }

    fn deliver(&mut self, report: proto::Report) {
        self.receipts.push(self.receiver.apply(&"a".into(), report, &self.store));
    }

    fn settle(&mut self) {
        while !self.outbox.is_acknowledged() {
            self.send();
            let newest = self.reports.pop().unwrap();
            self.deliver(newest);
            self.outbox.on_receipt(&self.receipts.pop().unwrap());
        }
    }

    /// For each statement that has ended, whether it says that it is complete. If so it must be right,
    /// and otherwise it must not have too much.
    fn check(&self) -> Vec<bool> {
        let store = self.store.read();
        let check = |ccnt| {
            let Some(QueryRecord::Precise(statement)) = store.query(SESSION.query(ccnt)) else {
                panic!("{ccnt} is gone")
            };
            let is_complete =
                store.coverage_of(statement.work_span(), "master", Timestamp::now()).missing.is_empty();
            let ours = statement.total()[Metric::Cpu];
            let right = SEGMENTS.map(|index| cost(ccnt, index)).iter().sum();
            assert!(
                ours == right || (!is_complete && ours < right),
                "statement {ccnt} has {ours} of {right}"
            );
            let slices = statement.processes().slices_by(|segment, _| segment.index);
            let status = if ccnt % 3 == 0 { StatementStatus::Failed } else { StatementStatus::Done };
            let is_right =
                |index: &i32| (slices[index].status, slices[index].began) == (status, time(ccnt, 1));
            assert!(!is_complete || SEGMENTS.iter().all(is_right), "{slices:?}");
            is_complete
        };
        (1..=self.on_coordinator).map(check).collect()
    }

    fn step(&mut self, step: u8, pick: usize) {
        let report = pick.checked_rem(self.reports.len());
        let receipt = pick.checked_rem(self.receipts.len());
        match (step, report, receipt) {
            (0 | 1, ..) => self.run_on_segments(step == 1),
            (2 | 3, ..) => self.end_on_coordinator(),
            (4, ..) => self.send(),
            (5, Some(place), _) => self.deliver(self.reports[place].clone()),
            (6, Some(place), _) => _ = self.reports.remove(place),
            (7, _, Some(place)) => self.outbox.on_receipt(&self.receipts[place]),
            (8, ..) => {
                self.outbox.on_registration();
                self.receiver.on_registration(self.incarnation);
            }
            _ => {}
        }
        self.check();
    }

    fn finish(&mut self) -> Vec<bool> {
        for _ in self.on_segments..self.on_coordinator {
            self.run_on_segments(false);
        }
        for _ in self.on_coordinator..self.on_segments {
            self.end_on_coordinator();
        }
        self.settle();
        self.check()
    }
}

fn steps() -> impl Strategy<Value = Vec<(u8, usize)>> {
    vec((0..9_u8, 0..1000_usize), 0..80)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn duplicated_dropped_and_reordered_reports_count_once(steps in steps(), minutes in -10..10_i64) {
        let mut world = World::new(usize::MAX, minutes * 60 * SECOND);
        for (step, pick) in steps { world.step(step, pick); }
        prop_assert!(world.finish().into_iter().all(|is_complete| is_complete));
        prop_assert_eq!((world.outbox.buffered_bytes, world.store.read().executors(|_| true).len()), (0, SEGMENTS.len()));
    }

    #[test]
    fn what_a_full_buffer_or_a_restart_loses_is_marked(steps in steps(), limit in 0..400_usize, restart in 0..120_usize) {
        let mut world = World::new(limit, 0);
        for (place, &(step, pick)) in steps.iter().enumerate() {
            if place == restart {
                world.restart_segments(limit);
            }
            world.step(step, pick);
        }
        let is_whole = world.finish().into_iter().all(|is_complete| is_complete);
        prop_assert!(is_whole || world.outbox.overflowed > 0 || restart < steps.len());
        world.run_on_segments(false);
        prop_assert_eq!(world.finish().pop(), Some(true));
    }

    #[test]
    fn a_damaged_report_harms_nothing(damage in vec((any::<usize>(), prop_oneof![Just(255), any::<u8>()]), 1..6), offset: i64) {
        let mut world = World::new(usize::MAX, 0);
        world.outbox.on_registration();
        world.end_on_coordinator();
        world.run_on_segments(true);
        let mut bytes = world.reports.pop().unwrap().encode_to_vec();
        let len = bytes.len();
        for (place, byte) in damage { bytes[place % len] = byte; }
        if let Ok(report) = proto::Report::decode(&bytes[..]) {
            world.deliver(proto::Report { clock_offset: offset, ..report });
        }
        world.store.apply(Report::Collector(Box::default()));
        let store = world.store.read();
        let Some(QueryRecord::Precise(statement)) = store.query(SESSION.query(1)) else { panic!() };
        prop_assert!(statement.processes().slices_by(|segment, _| segment).contains_key(&SegmentKey::COORDINATOR));
    }
}

#[test]
fn a_backlog_goes_in_pieces_and_a_short_statement_takes_few_bytes() {
    let mut world = World::new(usize::MAX, 0);
    for _ in 0..40_000 {
        world.run_on_segments(false);
    }
    let first = world.outbox.report();
    assert!(first.present.is_none() && first.encoded_len() < (1 << 20) + (64 << 10));
    assert!(world.outbox.buffered_bytes / 40_000 < 64, "{}", world.outbox.buffered_bytes);
}

#[test]
fn work_waits_on_its_host_while_the_master_has_no_coordinator() {
    let mut world = World::new(usize::MAX, 0);
    let servers = world.store.read().servers().iter().map(|server| server.info.clone()).collect();
    world.store.apply(Report::Servers(Vec::new()));
    world.run_on_segments(false);
    world.send();
    world.deliver(world.reports[0].clone());
    world.outbox.on_receipt(&world.receipts[0]);
    world.store.apply(Report::Servers(servers));
    world.store.apply(topology());
    assert_eq!(world.finish(), [true]);
}
