//! What `/metrics` says of the spans that the agent exports.

use yagpcc_model::SpanCounts;

use crate::exposition::Exposition;

/// Adds the counts, if the agent exports spans.
pub fn add_spans(out: &mut Exposition, counts: Option<&SpanCounts>) {
    let Some(counts) = counts else { return };
    let outcomes = [("exported", counts.exported() as f64), ("dropped", counts.dropped() as f64)];
    out.by_label("otlp_spans_total", "Spans of statements, by what became of them", "outcome", outcomes);
}
