//! Parsers of what the kernel, an extension and other hosts send. What they make goes on into a store.

use std::{
    fmt::Write,
    sync::{Arc, Mutex},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use prost::Message;
use yagpcc_collector::{PushSource, RequestedLevel, Source, SourceContext, transient_reporter};
use yagpcc_model::{
    Breakdown, CollectorStatus, ExecutorId, Level, Metric, Metrics, PackedSlices, Report, SegmentKey,
    SegmentWork, Sink, SliceStats, SliceUpdate, StatementStatus, Timestamp, sql::Analyzer,
};
use yagpcc_proto::QueryKey;
use yagpcc_replay::replay;
use yagpcc_store::Store;
use yagpcc_tests::extension::{Process, frame};
use yagpcc_upstream::extension::{ExtensionSource, Inbox};
use yagpcc_wire as wire;

const TRACES: [&str; 2] = [
    include_str!("../../tests/traces/greenplum-6-detail.trace"),
    include_str!("../../tests/traces/greenplum-6-lean.trace"),
];
const RECORDS_PER_SEED: usize = 40;

fn store_and_read(report: impl FnOnce(Sink)) {
    let store = Arc::new(Mutex::new(Store::new(Duration::from_millis(1))));
    let filled = Arc::clone(&store);
    report(Box::new(move |reports, _| {
        let mut store = filled.lock().expect("nothing has panicked");
        reports.drain(..).for_each(|report| store.apply(report));
    }));
    for statement in store.lock().expect("nothing has panicked").precise() {
        let total = statement.total();
        wire::to_wire(&total);
        let Breakdown { parts, rest } = Breakdown::new(&total, total[Metric::Elapsed]);
        assert_eq!(parts.iter().sum::<u64>() + rest, total[Metric::Elapsed]);
        let mut cpu = 0_u64;
        statement.processes().for_each_segment(|_, slices| {
            cpu = slices.iter().fold(cpu, |sum, stats| sum.wrapping_add(stats.metrics[Metric::Cpu]));
        });
        assert_eq!(cpu, total[Metric::Cpu]);
    }
}

pub fn frames() -> Vec<Vec<u8>> {
    let backend = Process::backend(QueryKey { tmid: 1_700_000_000, ssid: 7, ccnt: 2 }, "select 1");
    let nested = Process { level: 1, key: QueryKey { ccnt: 3, ..backend.key }, ..backend.clone() };
    let [own, inner, segment] = [backend.events(), nested.events(), backend.executor(0, 1, 3).events()];
    let events = own[..2].iter().chain(&inner).chain(&segment).chain(&own[2..]);
    vec![
        events.flat_map(|event| frame(None, &event.encode_to_vec())).collect(),
        frame(Some(2), b"\x1a\x04Scan"),
    ]
}

/// Sends the sink the reports that a connection's frames make, up to the first that is malformed.
fn replay_frames(bytes: &[u8], sink: Sink) {
    let inbox = Arc::new(Inbox::default());
    // The frames before a malformed one count, as on a live connection.
    let _ = inbox.offer_frames(bytes, bytes.len(), 1);
    let mut out = transient_reporter(Analyzer::default(), sink);
    out.send(Report::Collector(Box::new(CollectorStatus {
        level: Level::Extension,
        ..CollectorStatus::default()
    })));
    let mut context = SourceContext { now: 0, level: RequestedLevel::Extension, servers: &[], out: &mut out };
    let mut source = ExtensionSource::new(inbox);
    source.receive();
    source.tick(&mut context);
    source.housekeeping(&mut context);
    source.close(&mut out);
    out.flush();
}

pub fn check_frames(bytes: &[u8]) {
    store_and_read(|sink| replay_frames(bytes, sink));
}

/// Logins and a run of other records from a real cluster, each after its length in two bytes.
pub fn records() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for trace in TRACES {
        let records = trace.lines().filter(|line| line.starts_with("record "));
        let (logins, rest): (Vec<_>, Vec<_>) = records.partition(|line| line.starts_with("record 3 "));
        let packed = |line: &&str| {
            let bytes =
                BASE64_STANDARD.decode(line.rsplit(' ').next().unwrap_or_default()).expect("we wrote it");
            [&u16::try_from(bytes.len()).expect("it is short").to_le_bytes()[..], &bytes].concat()
        };
        seeds.extend(
            rest.chunks(RECORDS_PER_SEED).map(|run| logins.iter().chain(run).flat_map(packed).collect()),
        );
    }
    seeds
}

/// Once from a Greenplum cluster, and once from a PostgreSQL.
pub fn check_records(mut bytes: &[u8]) {
    let mut records = String::new();
    while let Some((length, rest)) = bytes.split_first_chunk() {
        let (record, after) = rest.split_at(rest.len().min(u16::from_le_bytes(*length).into()));
        bytes = after;
        writeln!(records, "record {}", BASE64_STANDARD.encode(record)).expect("it is a string");
    }
    let cluster: Vec<_> = TRACES[0].lines().filter(|line| line.starts_with("server ")).collect();
    for servers in [&cluster.join("\n"), "server 0 1 -1 0 1700000000 1700000000000000000 0"] {
        store_and_read(|sink| replay(&format!("{servers}\n{records}"), "9.4", sink).expect("it is a trace"));
    }
}

pub fn slices() -> Vec<Vec<u8>> {
    let mut packed = PackedSlices::default();
    let mut metrics = Metrics::default();
    for (index, &metric) in (0..).zip(Metric::ALL.iter().step_by(11)) {
        metrics[metric] = 1_000_000 << index;
        let began = Timestamp::at_minute(1);
        let executor = ExecutorId { segment: SegmentKey { index, dbid: 2 }, pid: 9 };
        packed.push(
            executor,
            &SliceStats {
                slice: 1,
                status: StatementStatus::Done,
                began,
                observed: began,
                metrics: metrics.clone(),
            },
        );
    }
    vec![packed.packed]
}

pub fn check_slices(bytes: &[u8]) {
    let packed = PackedSlices { packed: bytes.into(), ..PackedSlices::default() };
    let mut copy = PackedSlices::default();
    packed.iter().for_each(|(executor, stats)| copy.push(executor, &stats));
    let figures = |(executor, stats): (_, SliceStats)| (executor, stats.slice, stats.metrics);
    assert!(packed.iter().map(figures).eq(copy.iter().map(figures)));
    let mut work = SegmentWork::default();
    work.apply(1, &SliceUpdate::Finished(Arc::new(packed)));
    assert!(work.skew().is_none_or(|skew| (-1e-9..1.0).contains(&skew.ratio)));
    assert!(work.sorted().is_sorted_by_key(|stats| stats.executor));
}
