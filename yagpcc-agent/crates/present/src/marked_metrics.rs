//! Metrics with the marks that say how far each can be trusted.

use yagpcc_model::{Metric, MetricSet, Metrics, Unit};
use yagpcc_proto::{DataQuality, GpMetrics};
use yagpcc_wire::from_wire;

use crate::{cell::Cell, mark::Mark, units::duration};

/// Begins the names in a session's quality that apply only to its totals.
const SESSION_SCOPE: &str = "total_metrics.";

fn is_listed(metric: Metric, scope: &str, names: &[String]) -> bool {
    names.iter().any(|name| name.strip_prefix(scope).unwrap_or(name) == metric.name())
}

/// The metrics of a statement or a session, with what is known of their quality.
pub struct MarkedMetrics<'a> {
    pub metrics: Metrics,
    pub quality: Option<&'a DataQuality>,
    /// The prefix of the names in `quality` that apply to these metrics alone.
    scope: &'static str,
    /// The size of a memory page on the agent's host; 0 will do if no metric in pages is shown.
    pub page_size: u64,
}

impl<'a> MarkedMetrics<'a> {
    pub fn new(metrics: Option<&GpMetrics>, quality: Option<&'a DataQuality>, page_size: u64) -> Self {
        Self { metrics: from_wire(metrics), quality, scope: "", page_size }
    }

    /// The totals of a session over its whole life.
    pub fn session_totals(session: &'a yagpcc_proto::SessionState) -> Self {
        Self {
            scope: SESSION_SCOPE,
            ..Self::new(session.total_metrics.as_ref(), session.data_quality.as_ref(), 0)
        }
    }

    /// The metrics of a session's running or last statement.
    pub fn session_query(session: &'a yagpcc_proto::SessionState) -> Self {
        Self::new(session.query_metrics.as_ref(), session.data_quality.as_ref(), 0)
    }

    /// Whether `quality` lists a metric as missing: of its statement, or if `is_of_session`, of a session's totals.
    pub fn is_missing(metric: Metric, quality: Option<&DataQuality>, is_of_session: bool) -> bool {
        let scope = if is_of_session { SESSION_SCOPE } else { "" };
        quality.is_some_and(|quality| is_listed(metric, scope, &quality.missing))
    }

    fn is_listed(&self, metric: Metric, names: &[String]) -> bool {
        is_listed(metric, self.scope, names)
    }

    /// Formats a metric. For people, `?` is missing, `~` sampled and `+` partial.
    pub fn cell(&self, metric: Metric) -> Cell {
        let value = self.metrics[metric];
        let is_missing =
            value == 0 && self.quality.is_some_and(|quality| self.is_listed(metric, &quality.missing));
        let cell = match metric.unit() {
            _ if is_missing => Cell::missing(),
            Unit::Nanoseconds => Cell::figure(duration(value), value as f64 / 1e9),
            Unit::Bytes => Cell::bytes(value),
            Unit::Kibibytes => Cell::bytes(value.saturating_mul(1024)),
            Unit::Pages => Cell::bytes(value.saturating_mul(self.page_size)),
            Unit::Count => Cell::count(value),
        };
        self.marked(metric, cell)
    }

    /// Gives a figure the marks of the metric that it is derived from.
    pub fn marked(&self, metric: Metric, cell: Cell) -> Cell {
        let Some(quality) = self.quality else { return cell };
        let lacks_hosts = !quality.missing_hosts.is_empty() && MetricSet::PER_PROCESS.contains(metric);
        cell.marked_if(self.is_listed(metric, &quality.sampled), Mark::Sampled)
            .marked_if(lacks_hosts || self.is_listed(metric, &quality.partial), Mark::Partial)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_carries_the_marks_of_its_quality() {
        let cpu = || vec![Metric::Cpu.name().to_owned()];
        let hosts = || vec!["sdw1".to_owned()];
        let exact = DataQuality::default;
        for (quality, shown) in [
            (exact(), "0"),
            (DataQuality { missing: cpu(), ..exact() }, "?"),
            (DataQuality { sampled: cpu(), ..exact() }, "~0"),
            (DataQuality { partial: cpu(), ..exact() }, "0+"),
            (DataQuality { missing_hosts: hosts(), ..exact() }, "0+"),
            (DataQuality { missing_hosts: hosts(), missing: cpu(), ..exact() }, "?"),
        ] {
            assert_eq!(MarkedMetrics::new(None, Some(&quality), 0).cell(Metric::Cpu).readable, shown);
        }
    }
}
