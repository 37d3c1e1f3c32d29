//! The model's values to and from their wire form. The table of metrics lays theirs out.

mod fields;

pub use fields::{Scope, field_metric, query_field};
use yagpcc_model::{
    Breakdown, Generator, Metric, MetricSet, Metrics, QueryKey, StatementStatus, Timestamp, Unit,
    for_each_metric,
};
use yagpcc_proto::{
    self as proto, GpMetrics, InterconnectStat, MetricInstrumentation, NetworkStat, ProcessTimes, SpillInfo,
    SystemStat, TimeBreakdown,
};

/// A wire field's type. Floating-point ones are all seconds.
trait Figure: Copy {
    fn from_metric(value: u64) -> Self;
    fn to_metric(self) -> u64;
}

impl Figure for f64 {
    fn from_metric(nanos: u64) -> Self {
        nanos as f64 / 1e9
    }

    fn to_metric(self) -> u64 {
        std::time::Duration::try_from_secs_f64(self)
            .map_or(0, |time| time.as_nanos().try_into().unwrap_or(u64::MAX))
    }
}

macro_rules! integer_figures {
    ($($kind:ty),*) => {$(
        impl Figure for $kind {
            fn from_metric(value: u64) -> Self {
                Self::try_from(value).unwrap_or(Self::MAX)
            }

            fn to_metric(self) -> u64 {
                u64::try_from(self).unwrap_or(0)
            }
        }
    )*};
}
integer_figures!(u64, i64, i32);

/// A sum, a mean or a rate, with a time in seconds.
pub fn real(metric: Metric, value: f64) -> f64 {
    if metric.unit() == Unit::Nanoseconds { value / 1e9 } else { value }
}

/// The messages of `GPMetrics`, side by side.
#[derive(Default)]
struct Groups {
    system: SystemStat,
    executor: MetricInstrumentation,
    spill: SpillInfo,
    sent: NetworkStat,
    received: NetworkStat,
    interconnect: InterconnectStat,
    times: ProcessTimes,
}

macro_rules! convert {
    ($($variant:ident $name:literal $unit:ident $merge:ident $group:ident.$field:ident;)*) => {
        impl Groups {
            fn new(metrics: &Metrics) -> Self {
                let mut groups = Self::default();
                $(groups.$group.$field = Figure::from_metric(metrics[Metric::$variant]);)*
                groups
            }

            fn metrics(&self) -> Metrics {
                let mut metrics = Metrics::default();
                $(metrics[Metric::$variant] = self.$group.$field.to_metric();)*
                metrics
            }
        }
    };
}
for_each_metric!(convert);

/// Motion and interconnect are left out where nothing was sent, as on PostgreSQL.
pub fn to_wire(metrics: &Metrics) -> GpMetrics {
    let Groups { system, mut executor, spill, sent, received, interconnect, times } = Groups::new(metrics);
    if MetricSet::NETWORK.iter().any(|metric| metrics[metric] != 0) {
        let twinned = |stat: NetworkStat| NetworkStat {
            total_bytes_long: stat.total_bytes,
            tuple_bytes_long: stat.tuple_bytes,
            chunks_long: stat.chunks,
            ..stat
        };
        (executor.sent, executor.received) = (Some(twinned(sent)), Some(twinned(received)));
        executor.interconnect = Some(interconnect);
    }
    GpMetrics {
        system_stat: Some(system),
        instrumentation: Some(executor),
        spill: Some(spill),
        times: Some(times),
    }
}

pub fn from_wire(wire: Option<&GpMetrics>) -> Metrics {
    let wire = wire.copied().unwrap_or_default();
    let executor = wire.instrumentation.unwrap_or_default();
    let groups = Groups {
        system: wire.system_stat.unwrap_or_default(),
        spill: wire.spill.unwrap_or_default(),
        sent: executor.sent.unwrap_or_default(),
        received: executor.received.unwrap_or_default(),
        interconnect: executor.interconnect.unwrap_or_default(),
        times: wire.times.unwrap_or_default(),
        executor,
    };
    groups.metrics()
}

/// Of the process that ran that slice on that segment. `None` if its time is not known.
pub fn breakdown(metrics: &Metrics, elapsed: u64, (segindex, slice): (i32, i32)) -> Option<TimeBreakdown> {
    let Breakdown { parts, rest } = Breakdown::new(metrics, elapsed);
    let [user_cpu, kernel_cpu, cpu_wait, disk, locks, interconnect, client] = parts.map(f64::from_metric);
    let [elapsed, rest] = [elapsed, rest].map(f64::from_metric);
    (metrics[Metric::ProcessTime] != 0).then_some(TimeBreakdown {
        elapsed,
        user_cpu,
        kernel_cpu,
        cpu_wait,
        disk,
        locks,
        interconnect,
        client,
        rest,
        segindex,
        slice_id: slice.into(),
    })
}

pub fn time(time: Timestamp) -> prost_types::Timestamp {
    std::time::SystemTime::from(time).into()
}

pub const fn key(key: QueryKey) -> proto::QueryKey {
    proto::QueryKey { tmid: key.session.epoch, ssid: key.session.id, ccnt: key.ccnt }
}

pub const fn status(status: StatementStatus) -> proto::QueryStatus {
    match status {
        StatementStatus::Submitted => proto::QueryStatus::Submit,
        StatementStatus::Started => proto::QueryStatus::Start,
        StatementStatus::Cancelling => proto::QueryStatus::Cancelling,
        StatementStatus::Done => proto::QueryStatus::Done,
        StatementStatus::Failed => proto::QueryStatus::Error,
        StatementStatus::Canceled => proto::QueryStatus::Canceled,
    }
}

pub const fn generator(generator: Option<Generator>) -> proto::PlanGenerator {
    match generator {
        None => proto::PlanGenerator::Unspecified,
        Some(Generator::Planner) => proto::PlanGenerator::Planner,
        Some(Generator::Optimizer) => proto::PlanGenerator::Optimizer,
    }
}
