//! Times, keys and enums as protobuf.

use yagpcc_model::{Generator, QueryKey, SegmentKey, SessionKey, Skew, StatementStatus, Timestamp, Timing};
use yagpcc_proto as proto;

/// Converts a count, which protobuf has as a signed number.
pub fn count(count: impl TryInto<i64>) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

pub fn session_key(key: SessionKey) -> proto::SessionKey {
    proto::SessionKey { sess_id: key.id.into(), tm_id: key.epoch.into() }
}

pub const fn segment_key(segment: SegmentKey) -> proto::SegmentKey {
    proto::SegmentKey { dbid: segment.dbid, segindex: segment.index }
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
        Some(Generator::Planner | Generator::Fallback) => proto::PlanGenerator::Planner,
        Some(Generator::Optimizer) => proto::PlanGenerator::Optimizer,
    }
}

pub fn aggregated_metrics(timing: &Timing) -> proto::AggregatedMetrics {
    proto::AggregatedMetrics {
        calls: count(timing.calls),
        min_time: timing.min as f64,
        max_time: timing.max as f64,
        mean_time: timing.mean(),
        stddev_time: timing.standard_deviation(),
        total_time: timing.total as f64,
    }
}

pub fn skew(skew: Skew) -> proto::Skew {
    proto::Skew { skew: skew.ratio, segindex: skew.busiest, slice_id: skew.slice.into() }
}
