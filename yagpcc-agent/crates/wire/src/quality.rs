//! What is missing from some figures, or only estimated, as a `DataQuality`.

use yagpcc_model::{HostCoverage, MetricSet, Quality, StaleSources, Timestamp, sql::SqlText};
use yagpcc_proto::DataQuality;

use crate::values::count;

/// How old the figures of something that is still going on are.
#[derive(Clone, Copy)]
pub struct Freshness {
    pub observed: Timestamp,
    pub stale: StaleSources,
}

pub fn metric_names(metrics: MetricSet, prefix: &str) -> impl Iterator<Item = String> {
    metrics.iter().map(move |metric| [prefix, metric.name()].concat())
}

/// The marks alone, which are all that a sum over many records has of its quality.
pub fn marks(quality: &Quality) -> DataQuality {
    DataQuality {
        missing: metric_names(quality.missing, "").collect(),
        sampled: metric_names(quality.sampled, "").collect(),
        partial: metric_names(quality.partial, "").collect(),
        is_partial: !quality.partial.is_empty(),
        batch: quality.batch,
        ..DataQuality::default()
    }
}

/// `freshness` is `None` for figures that are final.
pub fn data_quality(
    quality: &Quality,
    sql: Option<&SqlText>,
    coverage: &HostCoverage,
    freshness: Option<Freshness>,
    now: Timestamp,
) -> DataQuality {
    let oldest =
        freshness.map(|freshness| freshness.observed).into_iter().chain(coverage.reported_through).min();
    let mut message = DataQuality {
        segments_expected: count(coverage.expected),
        segments_received: count(coverage.expected.saturating_sub(coverage.missing.len())),
        freshness_ms: oldest.map_or(0, |oldest| count(now.since(oldest).as_millis())),
        collector_level: quality.level.name().into(),
        missing_hosts: coverage.missing.clone(),
        ..marks(quality)
    };
    if quality.outcome_missing {
        message.missing.push("status".into());
    }
    if sql.is_some_and(SqlText::is_missing) {
        message.missing.push("query_text".into());
    }
    if !coverage.missing.is_empty() {
        message.partial.push("segments".into());
    }
    message.is_partial = !message.partial.is_empty();

    let stale = freshness.map(|freshness| freshness.stale).unwrap_or_default();
    if stale.activity {
        message.stale.push("activity".into());
    }
    if stale.locks {
        message.stale.push("locks".into());
    }
    message
}
