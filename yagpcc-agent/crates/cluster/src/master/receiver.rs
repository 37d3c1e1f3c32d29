//! Applies one agent's reports to the store, so that each of its batches counts once.

use std::sync::Arc;

use yagpcc_model::{HostReport, Timestamp};
use yagpcc_proto::cluster::v1 as proto;
use yagpcc_store::SharedStore;

use crate::{store_access, wire::Decoder};

/// What the master remembers of the reports of one agent process.
#[derive(Debug, Default)]
pub struct ReportReceiver {
    incarnation: u64,
    /// The numbers of the last report, batch and rosters that were applied.
    receipt: proto::Receipt,
    /// The host's segments as they last came. Decoded again, with a newer clock offset, their times
    /// would differ a little and pass for a change.
    segments: Option<Vec<proto::Segment>>,
}

impl ReportReceiver {
    /// Prepares for a new registration. A new process numbers its reports and batches afresh.
    pub fn on_registration(&mut self, incarnation: u64) {
        if self.incarnation != incarnation {
            *self = Self { incarnation, ..Self::default() };
        }
        self.receipt.rosters = 0;
        self.segments = None;
    }

    /// Puts what is new in a report into the store, and returns the receipt to answer with.
    ///
    /// Without a coordinator the store cannot tell whose work it is given. So finished work and
    /// rosters then go unacknowledged, and their host sends them again.
    pub fn apply(
        &mut self,
        host: &Arc<str>,
        mut message: proto::Report,
        store: &SharedStore,
    ) -> proto::Receipt {
        let has_coordinator = store_access::has_coordinator(store);
        if message.sequence <= self.receipt.report {
            return self.receipt;
        }
        message.batches.retain(|batch| batch.sequence > self.receipt.batch);
        if !has_coordinator {
            if message.batches.iter().any(|batch| !batch.sessions.is_empty()) {
                return self.receipt;
            }
            if let Some(present) = &mut message.present {
                present.rosters.take_if(|rosters| !rosters.sessions.is_empty());
            }
        }
        store_access::apply_host_report(store, self.decode(host, message));
        self.receipt
    }

    /// Decodes a report, and counts all of it as received.
    fn decode(&mut self, host: &Arc<str>, message: proto::Report) -> HostReport {
        let decoder = Decoder { clock_offset: message.clock_offset };
        let now = Timestamp::now();
        let mut report = HostReport { host: Arc::clone(host), ..HostReport::default() };
        self.receipt.report = message.sequence;
        for batch in message.batches {
            self.receipt.batch = batch.sequence;
            report.finished.extend(batch.sessions.into_iter().flat_map(|work| decoder.session_work(work)));
            report.missed.extend(batch.missed.map(|span| decoder.time(span.start)..decoder.time(span.end)));
        }
        let Some(present) = message.present else { return report };
        report.through = decoder.time(present.through).min(now);
        report.running =
            Some(present.running.into_iter().flat_map(|work| decoder.session_work(work)).collect());
        if let Some(rosters) = present.rosters {
            self.receipt.rosters = rosters.version;
            report.executors =
                Some(rosters.sessions.into_iter().map(|roster| decoder.roster(roster)).collect());
        }
        if self.segments.as_ref() != Some(&present.segments) {
            report.segments = Some(present.segments.iter().map(|segment| decoder.segment(segment)).collect());
            self.segments = Some(present.segments);
        }
        report
    }
}
