//! Which values of `SessionField` stand for which metrics.

use yagpcc_model::Metric;
use yagpcc_proto::SessionField;

/// The span of time over which a session's metric is summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The whole session.
    Total,
    LastHour,
    /// The session's running or last statement.
    Query,
}

/// Returns the metric that a field stands for. A metric's three fields are its name behind a prefix.
pub fn field_metric(field: SessionField) -> Option<(Scope, Metric)> {
    let scopes = [("TOTAL_", Scope::Total), ("LAST_", Scope::LastHour), ("QUERY_", Scope::Query)];
    let (name, scope) = scopes
        .into_iter()
        .find_map(|(prefix, scope)| Some((field.as_str_name().strip_prefix(prefix)?, scope)))?;
    let name = name
        .replace("NET_SENT_", "sent.")
        .replace("NET_RECV_", "received.")
        .replace("INTERCONNECT_", "interconnect.")
        .replace("SPILL_", "spill.");
    let metric = Metric::ALL.iter().find(|metric| metric.name().eq_ignore_ascii_case(&name))?;
    Some((scope, *metric))
}

/// Returns the field for a metric of a session's running or last statement. Metrics that upstream lacks have none.
pub fn query_field(metric: Metric) -> Option<SessionField> {
    (0..i32::from(u8::MAX))
        .filter_map(|number| SessionField::try_from(number).ok())
        .find(|&field| field_metric(field) == Some((Scope::Query, metric)))
}
