//! How often each probe has fired in one server. The programs count hits only for the whole host, so
//! this goes by the server's records.

use yagpcc_common::{Probe, Record, kind};

/// The probes that can be checked and are wanted now, each with how often it has fired.
pub type ProbeFirings = Vec<(Probe, u64)>;

/// How many records of each kind one server's processes have made.
#[derive(Debug, Default)]
pub struct RecordCounts {
    by_kind: [u64; 32],
    /// The records whose process had deleted some temporary file.
    with_spill: u64,
}

impl RecordCounts {
    #[inline]
    pub fn add(&mut self, record: &Record) {
        if let Some(count) = self.by_kind.get_mut(usize::from(record.kind)) {
            *count += 1;
        }
        let has_counters = !matches!(
            record.kind,
            kind::TEXT_PART
                | kind::INTERCONNECT
                | kind::REQUEST_PART
                | kind::REPLY_PART
                | kind::UNSEEN_FLUSH
                | kind::LABELS
        );
        self.with_spill += u64::from(has_counters && record.counters.spill_files != 0);
    }

    /// How often a probe has fired. `None` for one whose firing leaves no trace of its own in the records.
    pub fn firings_of(&self, probe: Probe) -> Option<u64> {
        let kind = match probe {
            Probe::TempFile => return Some(self.with_spill),
            Probe::Error => kind::ERROR,
            Probe::Worker => kind::WORKER,
            Probe::SocketSend | Probe::SyscallEnter => kind::ROUND_TRIP,
            Probe::Activity => kind::BEGIN,
            Probe::Execute => kind::EXECUTE,
            Probe::Complete => kind::COMPLETE,
            Probe::NestedStart => kind::NESTED_START,
            Probe::NestedEnd | Probe::DistributedEnd => kind::NESTED_END,
            Probe::Teardown => kind::INTERCONNECT,
            _ => return None,
        };
        Some(self.by_kind[usize::from(kind)])
    }
}
