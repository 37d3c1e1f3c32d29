//! Figures as people read them.

use bytesize::ByteSize;
use yagpcc_model::{Metric, MetricSet, Metrics, SessionKey, Unit};
use yagpcc_proto::{DataQuality, GpMetrics, QueryKey, QueryStatus};
use yagpcc_wire::from_wire;

use crate::Cell;

pub fn duration(nanos: u64) -> String {
    let seconds = nanos / 1_000_000_000;
    match nanos {
        0 => "0".into(),
        1..1_000_000 => format!("{} µs", nanos.div_ceil(1000)),
        1_000_000..1_000_000_000 => format!("{:.1} ms", nanos as f64 / 1e6),
        _ if seconds < 60 => format!("{:.2} s", nanos as f64 / 1e9),
        _ if seconds < 3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        _ => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

pub fn key(key: Option<QueryKey>) -> String {
    let known = key.filter(|key| key.ccnt != 0);
    known
        .map(|key| SessionKey { id: key.ssid, epoch: key.tmid }.query(key.ccnt).to_string())
        .unwrap_or_default()
}

pub fn status(status: QueryStatus, quality: Option<&DataQuality>) -> &'static str {
    let unknown = quality.is_some_and(|quality| quality.missing.iter().any(|name| name == "status"));
    match status {
        QueryStatus::Unspecified => "",
        QueryStatus::Submit => "planning",
        QueryStatus::Start => "running",
        QueryStatus::Cancelling => "cancelling",
        QueryStatus::Canceled => "canceled",
        QueryStatus::Error => "error",
        _ if unknown => "ended",
        _ => "done",
    }
}

/// A sum or a mean as the API gives it, with times in seconds.
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "it is only shown, and the cast saturates"
)]
pub fn real(metric: Metric, value: f64, page_size: u64) -> Cell {
    let bytes = |size: u64| Cell {
        exact: (value * size as f64).to_string(),
        ..Cell::bytes((value * size as f64) as u64)
    };
    match metric.unit() {
        Unit::Nanoseconds => Cell::figure(duration((value * 1e9) as u64), value),
        Unit::Bytes => bytes(1),
        Unit::Kibibytes => bytes(1024),
        Unit::Pages => bytes(page_size),
        Unit::Count => Cell::figure(((value * 10.0).round() / 10.0).to_string(), value),
    }
}

/// A set of figures, with what is known of their quality.
pub struct Figures<'a> {
    pub metrics: Metrics,
    pub quality: Option<&'a DataQuality>,
    /// How `data_quality` begins the names that hold only for this set.
    pub scope: &'a str,
    pub page_size: u64,
}

impl<'a> Figures<'a> {
    pub fn new(metrics: Option<&GpMetrics>, quality: Option<&'a DataQuality>, page_size: u64) -> Self {
        Self { metrics: from_wire(metrics), quality, scope: "", page_size }
    }

    fn is_among(&self, metric: Metric, list: impl FnOnce(&DataQuality) -> &Vec<String>) -> bool {
        self.quality.is_some_and(|quality| {
            list(quality).iter().any(|name| name.strip_prefix(self.scope).unwrap_or(name) == metric.name())
        })
    }

    /// For people, `?` is missing, `~` sampled and `+` partial.
    pub fn cell(&self, metric: Metric) -> Cell {
        let value = self.metrics[metric];
        let bytes = |bytes: u64| {
            (if bytes == 0 { "0".into() } else { ByteSize(bytes).to_string() }, bytes.to_string())
        };
        let (readable, exact) = match metric.unit() {
            _ if value == 0 && self.is_among(metric, |quality| &quality.missing) => {
                ("?".into(), String::new())
            }
            Unit::Nanoseconds => (duration(value), (value as f64 / 1e9).to_string()),
            Unit::Bytes => bytes(value),
            Unit::Kibibytes => bytes(value.saturating_mul(1024)),
            Unit::Pages => bytes(value.saturating_mul(self.page_size)),
            Unit::Count => (value.to_string(), value.to_string()),
        };
        self.marked(metric, Cell::figure(readable, exact))
    }

    /// For a figure that comes from this metric.
    pub fn marked(&self, metric: Metric, cell: Cell) -> Cell {
        let lacks_hosts = self.quality.is_some_and(|it| !it.missing_hosts.is_empty())
            && MetricSet::PER_PROCESS.contains(metric)
            && !cell.exact.is_empty();
        let sampled = if self.is_among(metric, |quality| &quality.sampled) { "~" } else { "" };
        let partial = if lacks_hosts || self.is_among(metric, |quality| &quality.partial) { "+" } else { "" };
        Cell { readable: format!("{sampled}{}{partial}", cell.readable), ..cell }
    }
}
