//! Metrics to and from protobuf. The table of metrics says which field each one has.

use yagpcc_model::{Breakdown, Metric, MetricSet, Metrics, Unit, for_each_metric};
use yagpcc_proto::{
    GpMetrics, InterconnectStat, MetricInstrumentation, NetworkStat, ProcessTimes, SpillInfo, SystemStat,
    TimeBreakdown,
};

/// The type of a metric's field. Floating-point fields are all in seconds.
trait WireNumber: Copy {
    fn from_metric(value: u64) -> Self;
    fn to_metric(self) -> u64;
}

impl WireNumber for f64 {
    fn from_metric(nanos: u64) -> Self {
        nanos as f64 / 1e9
    }

    fn to_metric(self) -> u64 {
        std::time::Duration::try_from_secs_f64(self)
            .map_or(0, |time| time.as_nanos().try_into().unwrap_or(u64::MAX))
    }
}

macro_rules! integer_fields {
    ($($kind:ty),*) => {$(
        impl WireNumber for $kind {
            fn from_metric(value: u64) -> Self {
                Self::try_from(value).unwrap_or(Self::MAX)
            }

            fn to_metric(self) -> u64 {
                u64::try_from(self).unwrap_or(0)
            }
        }
    )*};
}
integer_fields!(u64, i64, i32);

/// Converts a metric's sum, mean or rate to its unit on the wire, where a time is in seconds.
pub fn real(metric: Metric, value: f64) -> f64 {
    if metric.unit() == Unit::Nanoseconds { value / 1e9 } else { value }
}

/// The messages of `GPMetrics`, side by side.
#[derive(Default)]
struct MetricMessages {
    system: SystemStat,
    executor: MetricInstrumentation,
    spill: SpillInfo,
    sent: NetworkStat,
    received: NetworkStat,
    interconnect: InterconnectStat,
    times: ProcessTimes,
}

macro_rules! convert {
    ($(
        $id:literal $variant:ident $group:ident $unit:ident $merge:ident
        $column:literal $name:literal $message:ident.$field:ident;
    )*) => {
        impl MetricMessages {
            fn new(metrics: &Metrics) -> Self {
                let mut messages = Self::default();
                $(messages.$message.$field = WireNumber::from_metric(metrics[Metric::$variant]);)*
                messages
            }

            fn metrics(&self) -> Metrics {
                let mut metrics = Metrics::default();
                $(metrics[Metric::$variant] = self.$message.$field.to_metric();)*
                metrics
            }
        }
    };
}
for_each_metric!(convert);

/// Makes a `GPMetrics`. Motion and interconnect are left out where nothing was sent, as on PostgreSQL.
pub fn to_wire(metrics: &Metrics) -> GpMetrics {
    let MetricMessages { system, mut executor, spill, sent, received, interconnect, times } =
        MetricMessages::new(metrics);
    if MetricSet::NETWORK.iter().any(|metric| metrics[metric] != 0) {
        // Upstream has each of these fields twice, once with `_long` in its name.
        let with_long_fields = |stat: NetworkStat| NetworkStat {
            total_bytes_long: stat.total_bytes,
            tuple_bytes_long: stat.tuple_bytes,
            chunks_long: stat.chunks,
            ..stat
        };
        executor.sent = Some(with_long_fields(sent));
        executor.received = Some(with_long_fields(received));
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
    let messages = MetricMessages {
        system: wire.system_stat.unwrap_or_default(),
        spill: wire.spill.unwrap_or_default(),
        sent: executor.sent.unwrap_or_default(),
        received: executor.received.unwrap_or_default(),
        interconnect: executor.interconnect.unwrap_or_default(),
        times: wire.times.unwrap_or_default(),
        executor,
    };
    messages.metrics()
}

/// The time breakdown of the process that ran that slice on that segment, or `None` if its time is not known.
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
