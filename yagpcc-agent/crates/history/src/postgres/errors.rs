//! What a warehouse's failures mean for history.

use tokio_postgres::{Error, error::SqlState};
use yagpcc_pgconn::describe;

use crate::error::HistoryError;

pub type PgResult<T> = Result<T, Error>;

/// The SQLSTATE classes of data exceptions, constraints, limits on size, and errors that a trigger raises.
const BAD_ROW_CLASSES: [&str; 4] = ["22", "23", "54", "P0"];
/// Greenplum's SQLSTATE for a row that no partition takes.
const NO_PARTITION: &str = "22M01";

/// Whether the server refuses the values in a row. A full disk, a lock, a shutdown and a missing right,
/// table or partition are no fault of any row.
pub fn is_bad_row(error: &Error) -> bool {
    let Some(error) = error.as_db_error() else { return false };
    let code = error.code().code();
    let lacks_partition = code == NO_PARTITION || error.routine() == Some("ExecFindPartition");
    BAD_ROW_CLASSES.iter().any(|class| code.starts_with(class)) && !lacks_partition
}

pub fn classify(error: &Error) -> HistoryError {
    match error.code() {
        Some(&SqlState::QUERY_CANCELED) => HistoryError::TooSlow,
        _ if is_bad_row(error) => HistoryError::BadRow(describe(error)),
        _ => HistoryError::Unavailable(format!("the history database fails: {}", describe(error))),
    }
}
