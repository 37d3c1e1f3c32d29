//! Keeps spill with the statement that has written it.
//!
//! The server tells a temporary file's size as it deletes the file. A driver's portal, and with it those files, lasts
//! until the next Bind or the end of the transaction, which is often during another statement. The server's count of
//! the temporary blocks written shows whose they are.

use yagpcc_model::{Metric, MetricSet, Metrics};

/// PostgreSQL's default `BLCKSZ`.
const BLOCK_BYTES: u64 = 8192;
/// No build has blocks of more than this many times that size.
const MAX_BLOCK_FACTOR: u64 = 4;

/// Corrects the spill in `used`, the figures of one statement on PostgreSQL. Deleted files that are too large to be
/// the statement's own are left out, and its own undeleted files are estimated. Returns whether it made an estimate.
#[inline]
pub fn keep_own_spill(used: &mut Metrics) -> bool {
    let written = used[Metric::TempWritten].saturating_mul(BLOCK_BYTES);
    if used[Metric::SpillBytes] > written.saturating_mul(MAX_BLOCK_FACTOR) {
        used.clear(MetricSet::SPILL);
    }
    let have_outlasted = written != 0 && used[Metric::SpillFiles] == 0;
    if have_outlasted {
        used[Metric::SpillBytes] = written;
    }
    have_outlasted
}
