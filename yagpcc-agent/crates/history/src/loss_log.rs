//! Logs how many records history has dropped or set aside, without flooding the log.

use std::time::{Duration, Instant};

use crate::{Progress, rejected::Rejected};

const LOG_EVERY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct LossLog {
    logged_at: Option<Instant>,
    /// These two are the totals that the log has told of.
    dropped: u64,
    rejected: u64,
    /// The last record that was set aside, until it is logged.
    pub last_rejected: Option<Rejected>,
}

impl LossLog {
    pub fn log_if_due(&mut self, progress: &Progress) {
        if self.logged_at.is_none_or(|at| at.elapsed() >= LOG_EVERY) {
            self.log(progress);
        }
    }

    /// Logs the losses since the last line, if there were any.
    pub fn log(&mut self, progress: &Progress) {
        if progress.dropped > self.dropped {
            tracing::warn!(
                "history dropped {} records, {} in all, since too many wait to be written; the least valuable go first",
                progress.dropped - self.dropped,
                progress.dropped
            );
            self.dropped = progress.dropped;
            self.logged_at = Some(Instant::now());
        }
        if let Some(Rejected { key, reason, .. }) = self.last_rejected.take() {
            tracing::warn!(
                "history set aside {} records that its database refuses, {} in all; see its table `rejected`. The last was {key}: {reason:?}",
                progress.rejected - self.rejected,
                progress.rejected
            );
            self.rejected = progress.rejected;
            self.logged_at = Some(Instant::now());
        }
    }
}
