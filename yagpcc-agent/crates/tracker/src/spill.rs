//! Keeps spill with the statement that has written it.
//!
//! The server tells a temporary file's size as it deletes the file. A driver's portal, and with it those files, lasts
//! until the next Bind or the end of the transaction, which is often during another statement. The server's count of
//! the temporary blocks written shows whose they are. It is only an estimate, since a block can be written twice.

use yagpcc_model::{Metric, MetricSet, Metrics};

/// The default `BLCKSZ` of PostgreSQL and of Greenplum.
const POSTGRES_BLOCK_BYTES: u64 = 8 << 10;
const GREENPLUM_BLOCK_BYTES: u64 = 32 << 10;
/// No build of PostgreSQL has blocks of more than this many times the default size.
const MAX_BLOCK_FACTOR: u64 = 4;

/// What decides whether the files that a statement has deleted are just those that it has written.
#[derive(Clone, Copy, Debug, Default)]
pub struct SpillContext {
    /// Greenplum counts no blocks of compressed files, and one process can delete another's shared file.
    pub is_greenplum: bool,
    /// An earlier statement of the transaction has left files.
    pub has_leftovers: bool,
    /// The statement's portal outlasts it.
    pub keeps_portal: bool,
}

impl SpillContext {
    /// Corrects the spill in `used`, the figures of one statement. Deleted files that may be another statement's are
    /// left out. If the spill is then an estimate, it returns how many bytes that has added.
    #[inline]
    pub fn keep_own_spill(self, used: &mut Metrics) -> Option<u64> {
        let block_bytes = if self.is_greenplum { GREENPLUM_BLOCK_BYTES } else { POSTGRES_BLOCK_BYTES };
        let written = used[Metric::TempWritten].saturating_mul(block_bytes);
        let are_too_large =
            !self.is_greenplum && used[Metric::SpillBytes] > written.saturating_mul(MAX_BLOCK_FACTOR);
        if self.has_leftovers || are_too_large {
            used.clear(MetricSet::SPILL);
        }
        let has_deleted_none = used[Metric::SpillFiles] == 0 && (self.has_leftovers || !self.is_greenplum);
        let deleted = used[Metric::SpillBytes];
        if written <= deleted || !(self.keeps_portal || has_deleted_none) {
            return None;
        }
        used[Metric::SpillBytes] = written;
        Some(written - deleted)
    }
}
