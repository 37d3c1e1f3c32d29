//! Logs how many records history has dropped or set aside, without flooding the log.

use std::time::{Duration, Instant};

use super::rejected::RejectedRecord;
use crate::shared::Progress;

const LOG_EVERY: Duration = Duration::from_secs(10);

/// What the log has said so far about lost records.
#[derive(Default)]
pub struct LossLog {
    logged_at: Option<Instant>,
    logged_dropped: u64,
    logged_rejected: u64,
    /// The last record that was set aside, until it is logged.
    pub last_rejected: Option<RejectedRecord>,
}

impl LossLog {
    pub fn log_if_due(&mut self, progress: &Progress) {
        if self.logged_at.is_none_or(|logged_at| logged_at.elapsed() >= LOG_EVERY) {
            self.log(progress);
        }
    }

    /// Logs the losses since the last line, if there were any.
    pub fn log(&mut self, progress: &Progress) {
        if progress.dropped > self.logged_dropped {
            tracing::warn!(
                "history dropped {} records, {} in all, since too many wait to be written; the least valuable go first",
                progress.dropped - self.logged_dropped,
                progress.dropped
            );
            self.logged_dropped = progress.dropped;
            self.logged_at = Some(Instant::now());
        }
        if let Some(RejectedRecord { key, reason, .. }) = self.last_rejected.take() {
            tracing::warn!(
                "history set aside {} records that its database refuses, {} in all; see its table `rejected`. The last was {key}: {reason:?}",
                progress.rejected - self.logged_rejected,
                progress.rejected
            );
            self.logged_rejected = progress.rejected;
            self.logged_at = Some(Instant::now());
        }
    }
}
