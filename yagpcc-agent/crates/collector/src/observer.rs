//! The hook by which development tools see what the probes send.

use std::fmt::Debug;

use yagpcc_target::{Postmaster, Target};

/// Is shown all that is needed to replay the probes' records later. It is called on the collector's thread.
pub trait RecordObserver: Debug + Send + Sync {
    /// The probes are about to follow this server, whose records will name it by `slot`.
    fn on_server(&self, slot: u8, postmaster: &Postmaster, target: &Target);

    /// A record has been read from the ring. It can hold a statement as it was sent, credentials and all.
    fn on_record(&self, bytes: &[u8]);
}
