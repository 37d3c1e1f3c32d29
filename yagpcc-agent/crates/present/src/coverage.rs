//! Says in words where an answer from history reaches past what is kept.

use prost_types::Timestamp;
use yagpcc_proto::ext::v1::{ComparePeriodsResponse, HistoryCoverage};

use crate::local_time;

fn shown(time: Timestamp) -> String {
    local_time::cell(Some(time)).readable
}

/// A sentence for each thing that an answer lacks.
pub fn notes(coverage: Option<&HistoryCoverage>) -> Vec<String> {
    let Some(coverage) = coverage else { return Vec::new() };
    let before =
        |time: Option<Timestamp>, what: &str| time.map(|time| format!("Before {}, {what}.", shown(time)));
    // What is said of the slow statements covers the quick ones.
    let detail_since = coverage.detail_since.filter(|&time| Some(time) != coverage.slow_since);
    let edges = [("from", coverage.widened_since), ("up to", coverage.widened_until)];
    let edges: Vec<_> =
        edges.iter().filter_map(|(word, time)| Some(format!("{word} {}", shown((*time)?)))).collect();
    let notes = [
        coverage.is_empty.then(|| "History has nothing yet.".into()),
        before(coverage.kept_since, "history has nothing"),
        before(detail_since, "--history-max-size has left short statements only as totals"),
        before(
            coverage.slow_since,
            "--history-max-size has left only totals and each hour's costliest statements",
        ),
        before(
            coverage.seconds_since,
            "--history-max-size has left the load only as sums of five minutes or an hour",
        ),
        before(coverage.listed_since, "--history-max-size has left only the longer of these, if any"),
        before(
            coverage.complete_since,
            "an earlier version has left only slow statements, so totals for that time are too low",
        ),
        (!edges.is_empty())
            .then(|| format!("The answer counts {}, since history is no finer there.", edges.join(" and "))),
        coverage
            .is_abridged
            .then(|| "In some of the period, the cheapest count as \"Other queries\" or \"(other)\".".into()),
    ];
    notes.into_iter().flatten().collect()
}

/// Says why a comparison has found no regression.
pub const fn without_regressions(comparison: &ComparePeriodsResponse) -> &'static str {
    match comparison {
        ComparePeriodsResponse { groups_before: 0, .. } => {
            "There is nothing to compare with: nothing in the earlier period matches."
        }
        ComparePeriodsResponse { groups_after: 0, .. } => {
            "There is nothing to compare: nothing in the later period matches."
        }
        ComparePeriodsResponse { groups_compared: 0, .. } => {
            "There is nothing to compare with: nothing had that measured in both periods."
        }
        _ => "Nothing that ran in both periods got worse.",
    }
}
