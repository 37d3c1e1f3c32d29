//! Says when an answer from history reaches back to where only slow statements are left.

use yagpcc_proto::ext::v1::HistoryStatus;

use crate::local_time;

/// The warning for an answer that starts at this Unix time, if it needs one.
pub fn warning(status: &HistoryStatus, since_second: i64) -> Option<String> {
    let complete_since = status.complete_since.filter(|time| since_second < time.seconds)?;
    Some(format!(
        "before {}, --history-max-size has left only slow statements, so totals for that time are too low",
        local_time::cell(Some(complete_since)).readable
    ))
}
