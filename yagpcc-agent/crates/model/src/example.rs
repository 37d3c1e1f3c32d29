//! Ready-made values for the tests and benchmarks of every crate.

use std::sync::Arc;

use crate::{
    Bucket, ExecutorId, Level, Metric, MetricSet, Metrics, NodeReadings, Quality, QueryKey, SegmentKey,
    SliceReport, SliceStats, Statement, StatementStatus, Timestamp,
    sql::{Analyzer, TextEnding},
};

impl Statement {
    /// A statement that succeeded `nanos` after `submitted`.
    pub fn example(key: QueryKey, text: &str, submitted: Timestamp, nanos: u64) -> Self {
        let mut metrics = Metrics::default();
        metrics[Metric::Elapsed] = nanos;
        Self {
            key,
            parent: None,
            depth: 0,
            owner: Arc::default(),
            sql: Analyzer::default().analyze(text, TextEnding::Whole),
            server_query_id: 0,
            calls: 1,
            status: StatementStatus::Done,
            failure: None,
            submitted,
            started: Some(submitted),
            observed: submitted.plus_nanos(nanos),
            activity_start: None,
            quality: Quality::default(),
            metrics,
            distribution: None,
            plan: None,
        }
    }
}

impl Bucket {
    /// An estimate of `calls` statements like `sample`, which have its elapsed time each and `cpu` together.
    pub fn example_estimate(sample: &Statement, calls: u64, cpu: u64) -> Self {
        let mut scaled = Statement { calls, ..sample.clone() };
        scaled.metrics[Metric::Elapsed] *= calls;
        scaled.metrics[Metric::Cpu] = cpu;
        scaled.quality.level = Level::Sampled;
        scaled.quality.sampled = MetricSet::ALL.without(sample.quality.missing);
        let mut estimate = Self::like(&scaled, sample.observed);
        estimate.add(&scaled);
        estimate
    }
}

impl SliceReport {
    /// A report from the one process of the segment `index` that runs that slice. Its RSS equals its CPU time.
    pub fn example(index: i32, slice: i32, ccnt: i32, status: StatementStatus, cpu: u64) -> Self {
        let mut metrics = Metrics::default();
        metrics[Metric::Cpu] = cpu;
        metrics[Metric::Rss] = cpu;
        Self {
            executor: ExecutorId { segment: SegmentKey { index, dbid: index + 2 }, pid: slice },
            ccnt,
            stats: SliceStats { slice, status, began: Timestamp(0), observed: Timestamp(0), metrics },
            quality: Quality::default(),
            waits_for_lock: false,
            nodes: NodeReadings::default(),
        }
    }
}
