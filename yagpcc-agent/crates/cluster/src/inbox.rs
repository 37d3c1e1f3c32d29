//! What the master remembers of one agent process, so that each of its batches counts once.

use std::sync::Arc;

use yagpcc_model::{HostReport, Report, Timestamp};
use yagpcc_proto::cluster::v1 as proto;
use yagpcc_store::Store;

use crate::wire::Reader;

#[derive(Debug, Default)]
pub struct Inbox {
    incarnation: u64,
    receipt: proto::Receipt,
    /// As they came. Converted again, their times would differ a little and pass for news.
    segments: Option<Vec<proto::Segment>>,
}

impl Inbox {
    pub fn register(&mut self, incarnation: u64) {
        if self.incarnation != incarnation {
            *self = Self { incarnation, ..Self::default() };
        }
        (self.receipt.rosters, self.segments) = (0, None);
    }

    /// `None` if it must not be applied: it is old, or `can_place` is false and it has work to lose.
    fn read(
        &mut self,
        host: &Arc<str>,
        mut message: proto::Report,
        can_place: bool,
        now: Timestamp,
    ) -> Option<HostReport> {
        message.batches.retain(|batch| batch.sequence > self.receipt.batch);
        if message.sequence <= self.receipt.report
            || (!can_place && message.batches.iter().any(|batch| !batch.sessions.is_empty()))
        {
            return None;
        }
        self.receipt.report = message.sequence;
        let (reader, mut report) =
            (Reader(message.clock_offset), HostReport { host: Arc::clone(host), ..HostReport::default() });
        for batch in message.batches {
            self.receipt.batch = batch.sequence;
            report.finished.extend(batch.sessions.into_iter().flat_map(|session| reader.works(session)));
            report.missed.extend(batch.missed.map(|span| reader.time(span.start)..reader.time(span.end)));
        }
        if let Some(present) = message.present {
            report.through = reader.time(present.through).min(now);
            report.running =
                Some(present.running.into_iter().flat_map(|session| reader.works(session)).collect());
            if let Some(rosters) = present.rosters.filter(|it| can_place || it.sessions.is_empty()) {
                self.receipt.rosters = rosters.version;
                report.executors =
                    Some(rosters.sessions.into_iter().map(|roster| reader.roster(roster)).collect());
            }
            if self.segments.as_ref() != Some(&present.segments) {
                report.segments = Some(
                    self.segments.insert(present.segments).iter().map(|it| reader.segment(it)).collect(),
                );
            }
        }
        Some(report)
    }

    /// Returns what to answer.
    pub fn apply(
        &mut self,
        host: &Arc<str>,
        message: proto::Report,
        store: &parking_lot::RwLock<Store>,
    ) -> proto::Receipt {
        let can_place = store.read().has_coordinator();
        if let Some(report) = self.read(host, message, can_place, Timestamp::now()) {
            store.write().apply(Report::Host(Box::new(report)));
        }
        self.receipt
    }
}
