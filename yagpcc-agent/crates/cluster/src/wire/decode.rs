//! Reads the messages of another host, which may hold anything.

use std::sync::Arc;

use yagpcc_model::{
    ExecutorId, HostSlices, Metric, Metrics, NodeReadings, Owner, PackedSlices, Quality, SegmentKey,
    SessionExecutors, SessionRef, Timestamp, WatchedSegment, unpack_metrics,
};
use yagpcc_proto::cluster::v1 as proto;

use super::quality;

/// The most slice ids kept for a statement. No plan has more, and each costs its reader a search.
const MAX_SLICES: usize = 4096;

/// Decodes another host's messages, and moves their times to this host's clock.
#[derive(Clone, Copy)]
pub struct Decoder {
    /// How far the sender's clock is behind this host's, in nanoseconds.
    pub clock_offset: i64,
}

impl Decoder {
    pub const fn time(self, senders_time: i64) -> Timestamp {
        Timestamp(senders_time.saturating_add(self.clock_offset))
    }

    pub fn session(self, message: proto::Session) -> SessionRef {
        let proto::Session { id, cluster_start, epoch, seen } = message;
        SessionRef { id, cluster_start: cluster_start.map(Timestamp), epoch, seen: self.time(seen) }
    }

    /// Decodes one session's statements. One that comes without a quality has that of the one before.
    pub fn session_work(self, message: proto::SessionWork) -> impl Iterator<Item = HostSlices> {
        let session = self.session(message.session.unwrap_or_default());
        let mut last_quality = Quality::default();
        message.works.into_iter().map(move |mut work| {
            if let Some(changed) = work.quality.take() {
                last_quality = quality::decode(changed);
            }
            HostSlices { session, ccnt: work.ccnt, slices: Arc::new(self.slices(work, last_quality)) }
        })
    }

    fn slices(self, work: proto::Work, quality: Quality) -> PackedSlices {
        let mut slices = PackedSlices {
            quality: Some(quality),
            waits_for_lock: work.waits_for_lock,
            clock_offset: self.clock_offset,
            nodes: NodeReadings(work.nodes),
            packed: work.shares,
            ..PackedSlices::default()
        };
        let mut slice_ids = work.slices;
        if let Some(total) = unpack_metrics(&work.total, Metric::LAST) {
            slices.total = total;
        } else {
            // A small message comes without its total and its slice ids.
            let mut total = Metrics::default();
            for (_, stats) in slices.iter() {
                total.merge(&stats.metrics);
                slice_ids.push(stats.slice);
            }
            slices.total = total;
        }
        slice_ids.sort_unstable();
        slice_ids.dedup();
        slices.slices.extend(slice_ids.into_iter().take(MAX_SLICES));
        slices
    }

    /// Decodes the list of a session's executors.
    pub fn roster(self, message: proto::Roster) -> (SessionRef, SessionExecutors) {
        let proto::Roster { session, user, database, executors } = message;
        let (triples, _) = executors.as_chunks();
        let executors = triples
            .iter()
            .map(|&[index, dbid, pid]| ExecutorId { segment: SegmentKey { index, dbid }, pid })
            .collect();
        let owner = Arc::new(Owner { user, database, ..Owner::default() });
        (self.session(session.unwrap_or_default()), SessionExecutors { owner, executors })
    }

    pub fn segment(self, message: &proto::Segment) -> WatchedSegment {
        let proto::Segment { index, dbid, port, watched_since } = *message;
        WatchedSegment {
            segment: SegmentKey { index, dbid },
            port: port.try_into().unwrap_or(0),
            since: self.time(watched_since),
        }
    }
}
